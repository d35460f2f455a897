"""What the difference between two gradients looks like, parameter by parameter."""

from __future__ import annotations

import enum
import math
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from rankguard._gradients.gradients import Sketches
from rankguard._gradients.reading import Key

# A difference is put down to rounding if it is within so many times that between two runs, but it
# passes only if it is small as well.
_NOISE_MARGIN, _MOST_ROUNDING = 3, 0.05
_LEAST_NUMBERS = 8  # Fewer may point the same way by chance.
_MOST_UNEXPLAINED = 0.1  # Of a difference that is put down to the weights of two batches.


class Form(enum.Enum):
    SAME = enum.auto()
    ZERO = enum.auto()  # Neither has a gradient that stands out from rounding.
    NOISY = enum.auto()  # They differ, but so do two runs on one rank.
    MISSING = enum.auto()
    SCALED = enum.auto()
    OTHER = enum.auto()


class Difference(NamedTuple):
    form: Form
    distance: float  # As a part of the expected gradient's length.
    factor: float = 1.0  # That best makes the one of the other.

    @property
    def is_wrong(self) -> bool:
        return self.form not in (Form.SAME, Form.ZERO)

    @property
    def is_plain(self) -> bool:
        """Whether it is missing or off by a whole factor, which neither data nor rounding does."""
        if self.form is not Form.SCALED or self.factor <= 0:
            return self.form is Form.MISSING
        times = max(self.factor, 1 / self.factor)
        return round(times) > 1 and math.isclose(times, round(times), rel_tol=0.02)


Differences = Mapping[Key, Difference]


@dataclass
class Judge:
    size_of: Callable[[Key], int]
    tolerance: float
    noise: Mapping[Key, float] = field(default_factory=dict)  # Distances between two runs.

    def differences(self, expected: Sketches, found: Sketches, factor: float = 1) -> Differences:
        """Of each parameter's worst copy, from the `expected` gradient times `factor`."""
        wanted = {key: copies[0] * factor for key, copies in expected.items() if key in found}
        # A gradient that is truly zero, as of a bias before a norm, is all rounding. So a small one
        # is measured against the usual size of an element.
        elements = [
            _length(each) / math.sqrt(self.size_of(key) or 1) for key, each in wanted.items()
        ]
        usual = statistics.median([size for size in elements if size] or [0.0])
        return {
            key: max(
                (self._difference(key, sketch, copy, usual) for copy in found[key]),
                key=lambda difference: (difference.is_wrong, difference.distance),
            )
            for key, sketch in wanted.items()
        }

    def agree(self, expected: Sketches, found: Sketches, factor: float = 1) -> bool:
        return not any(each.is_wrong for each in self.differences(expected, found, factor).values())

    def _difference(self, key: Key, expected: Tensor, found: Tensor, usual: float) -> Difference:
        length, gap = _length(expected), _length(found - expected)
        scale = max(length, usual * math.sqrt(self.size_of(key))) or gap
        distance, noise = gap and gap / scale, _NOISE_MARGIN * self.noise.get(key, 0.0)
        is_rounding = distance <= max(self.tolerance, min(noise, _MOST_ROUNDING))
        if is_rounding and length and gap <= max(self.tolerance, _MOST_ROUNDING) * length:
            return Difference(Form.SAME, distance)
        factor = float(found @ expected) / length**2 if length else 0.0
        rest = _length(found - factor * expected)
        # However small a gradient is, rounding does not multiply all its elements alike.
        is_multiple = (
            rest <= self.tolerance * _length(found) and found.count_nonzero() >= _LEAST_NUMBERS
        )
        if is_rounding and not is_multiple:
            return Difference(Form.ZERO, distance)
        if not found.any():
            return Difference(Form.MISSING, distance, 0.0)
        if factor and rest <= self.tolerance * abs(factor) * scale:
            return Difference(Form.SCALED, distance, factor)
        return Difference(Form.NOISY if distance <= noise else Form.OTHER, distance, factor)


def is_close(first: Tensor, second: Tensor, tolerance: float) -> bool:
    return first.shape == second.shape and _length(first - second) <= tolerance * _length(first)


def share_of_first_batch(
    first: Sketches, averaged: Sketches, joined: Sketches, ranks: int
) -> float | None:
    """The weight of one rank's batch in the `joined` gradient, if that is all that sets it apart.

    One of the `ranks` had the `first` batch and the rest had another, which gave `averaged`.
    """
    keys = [key for key in joined if key in first and key in averaged]
    one, mean, whole = (torch.cat([each[k][0] for k in keys]) for each in (first, averaged, joined))
    towards, shift = one - mean, whole - mean
    if len(whole) < _LEAST_NUMBERS or not _length(towards):
        return None
    part = float(shift @ towards) / _length(towards) ** 2
    share = (1 + part * (ranks - 1)) / ranks
    is_explained = _length(shift - part * towards) <= _MOST_UNEXPLAINED * _length(shift)
    return share if is_explained and 0 < share < 1 else None


def _length(sketch: Tensor) -> float:
    return float(sketch.norm())
