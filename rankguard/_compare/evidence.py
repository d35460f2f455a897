"""Weighs the claim that one array is a rearrangement of another."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from rankguard._compare.pairs import Pair

LEAST_BITS = 24  # Class labels repeat, so a few rows that fit prove nothing.
_MOST_VALUES = 1 << 16  # More would only add to evidence that is ample.
_MOST_MISSES = 0.02  # An argmax may flip on rounding.
_ACROSS_BATCH_SIZES = 2.0**-10  # Another batch may go through other kernels.


class Fit(NamedTuple):
    misses: int
    bits: float


def tolerances_to_try(pair: Pair, chosen: float | None) -> list[float]:
    """A looser one does no harm here, since rows that it confuses count for less."""
    strict = pair.tolerance(chosen)
    return [strict, _ACROSS_BATCH_SIZES] if 0 < strict < _ACROSS_BATCH_SIZES else [strict]


def as_rows(tensor: Tensor, axis: int) -> Tensor:
    return tensor.movedim(axis, 0).reshape(tensor.shape[axis], -1)


class Evidence:
    def __init__(self, pair: Pair, tolerance: float) -> None:
        self._pair, self._tolerance = pair, tolerance

    def weigh(self, expected: Tensor, found: Tensor, otherwise: Tensor | None) -> Fit | None:
        """How well `found` bears out `expected`, or None if it does not. Each is a matrix of rows.

        Only the elements count in which `expected` is not what would be there `otherwise`.
        """
        fits = self._pair.near(expected, found, self._tolerance)
        telling = torch.ones_like(fits)
        if otherwise is not None:
            telling = ~self._pair.near(expected, otherwise, self._tolerance)
        misses = int((~fits).sum())
        if not telling.any() or misses > _MOST_MISSES * int(telling.sum()):
            return None
        values = expected.where(telling & fits, torch.inf).sort(dim=1).values
        # A value that a row repeats, as a mask or a broadcast does, is one coincidence.
        is_new = values.diff(dim=1, prepend=values.new_full((len(values), 1), -torch.inf)) > 0
        values = values[is_new & values.isfinite()][:_MOST_VALUES]
        return Fit(misses, float(self._surprise(values).sum()))

    def _surprise(self, values: Tensor) -> Tensor:
        """In bits, of meeting each value by chance: the rarer it is in the array, the more."""
        known, reach = self._sorted, self._tolerance * self._pair.scale
        alike = torch.searchsorted(known, values + reach, right=True)
        alike -= torch.searchsorted(known, values - reach)
        return -torch.log2((alike - 1 + 1 / len(known)) / len(known))

    @cached_property
    def _sorted(self) -> Tensor:
        return self._pair.tensors[0].flatten().sort().values
