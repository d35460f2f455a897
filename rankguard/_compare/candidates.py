"""The layouts that are worth undoing in a program's gathers, by what its runs have shown."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from rankguard._compare.evidence import LEAST_BITS, Evidence, as_rows, tolerances_to_try
from rankguard._compare.facts import Facts, Gather, shape_of
from rankguard._compare.orders import BLOCKS, INTERLEAVED, RESHAPED, SCHEMES, ZIGZAG, order_of
from rankguard._compare.pairs import Pair, align, float_tensor
from rankguard._compare.redeal import deal_anew
from rankguard._compare.trial import Redeal
from rankguard._runs.values import Array, Budget, encode


class Candidate(NamedTuple):
    redeal: Redeal
    gathers: Mapping[str, Gather]
    is_proved: (
        bool  # Every gather delivered the rows that it did on one rank, so there is no noise.
    )


def find_candidates(many: Facts, one: Facts, chosen: float | None) -> list[Candidate]:
    """The likeliest come first."""
    by_redeal: dict[Redeal, dict[str, Gather]] = defaultdict(dict)
    is_proved = True
    for key, gather in many.gathers.items():
        if key in one.gathers:
            split = next(_splits_that_fit(gather, one.gathers[key], chosen), None)
            redeals = [] if split is None else _joins_for(*split)
        else:  # The program does not gather on one rank.
            split, redeals = None, [] if many.has_trained else _guesses(gather, many)
        is_proved &= split is not None or not _axes(gather)
        for redeal in redeals:
            if _changes(gather, redeal) and not gather.declared:
                by_redeal[redeal][key] = gather
    together = by_redeal.items()
    singly = [(r, {key: g[key]}) for r, g in together if len(g) > 1 for key in g]
    ordered = sorted([*together, *singly], key=lambda item: item[0].split == BLOCKS)
    return [Candidate(redeal, gathers, is_proved) for redeal, gathers in ordered]


def _axes(gather: Gather) -> list[int]:
    """Those on which the ranks have more than a row each."""
    lengths = shape_of(gather.largest[0])
    return [axis for axis, length in enumerate(lengths) if length > 1]


def _joins_for(split: str, axis: int) -> list[Redeal]:
    joins = (RESHAPED, *SCHEMES[1:]) if split == BLOCKS else (BLOCKS,)
    return [Redeal(split, join, axis) for join in joins]


def _guesses(gather: Gather, facts: Facts) -> list[Redeal]:
    guesses = [Redeal(INTERLEAVED, BLOCKS, 0)]
    for axis in _axes(gather) if not facts.passes else ():
        guesses += Redeal(BLOCKS, RESHAPED, axis), Redeal(BLOCKS, ZIGZAG, axis)
        guesses += [Redeal(ZIGZAG, BLOCKS, axis)]
    return guesses


def _changes(gather: Gather, redeal: Redeal) -> bool:
    slots = gather.largest
    if redeal.join == RESHAPED:
        return math.prod(shape_of(slots[0])[: redeal.axis]) > 1
    count = sum(shape_of(slot)[redeal.axis] for slot in slots)
    split, join = (order_of(scheme, count, len(slots)) for scheme in redeal[:2])
    return split is not None and join is not None and not torch.equal(split, join)


def _splits_that_fit(
    gather: Gather, on_one_rank: Gather, chosen: float | None
) -> Iterator[tuple[str, int]]:
    """The schemes, each with its axis, by which the slots are shares of the one rank's rows."""
    for axis, split in itertools.product(_axes(gather), SCHEMES):
        whole, found = _rows(on_one_rank, BLOCKS, axis), _rows(gather, split, axis)
        count = min(len(whole), len(found))  # The last may be padding.
        pairs = align(*(encode(rows[:count], Budget()) for rows in (whole, found)))
        bits = [_bits_of_agreement(pair, chosen) for _, pair in pairs if isinstance(pair, Pair)]
        if sum(bits) >= LEAST_BITS:
            yield split, axis


def _rows(gather: Gather, split: str, axis: int) -> Any:
    """All that it delivered, in the order that it would have if it had been split by `split`."""

    def others(slot: Any) -> tuple[int, ...]:
        return shape_of(slot)[:axis] + shape_of(slot)[axis + 1 :]

    parts: list[Any] = []
    for call in gather.calls:
        if all(others(slot) == others(gather.largest[0]) for slot in call):
            slots = [_tensor(slot) if isinstance(slot, Array) else list(slot) for slot in call]
            deal_anew(slots, Redeal(split, BLOCKS, axis))
            parts += slots
    if parts and isinstance(parts[0], torch.Tensor):
        return torch.cat(parts, axis).movedim(axis, 0)
    return [row for part in parts for row in part]


def _tensor(array: Array) -> torch.Tensor:
    dtype = getattr(torch, array.dtype).to_real()
    return float_tensor(array.values).to(dtype).view(array.shape)


def _bits_of_agreement(pair: Pair, chosen: float | None) -> float:
    if pair.old.shape != pair.new.shape:
        return -math.inf
    old, new = (as_rows(torch.atleast_1d(tensor), 0) for tensor in pair.tensors)
    fits = (Evidence(pair, each).weigh(old, new, None) for each in tolerances_to_try(pair, chosen))
    return next((fit.bits for fit in fits if fit), -math.inf)
