"""Finds the layout, if there is one, that makes the several ranks' array of the one rank's."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from rankguard._base.text import short_list
from rankguard._compare import layouts, orders
from rankguard._compare.any_order import find_order
from rankguard._compare.evidence import LEAST_BITS, Evidence, as_rows, tolerances_to_try
from rankguard._compare.facts import Facts
from rankguard._compare.layouts import IN_ORDER, UNNAMED, Layout
from rankguard._compare.pairs import Pair

_PROBES = 64


@dataclass(frozen=True)
class Match:
    pair: Pair
    layout: Layout
    axis: int
    rows: Tensor | None  # For each row found, its number on one rank. None if rows were cut up.

    @property
    def count(self) -> int:
        return self.pair.old.shape[self.axis]

    @cached_property
    def lost(self) -> int:
        if self.rows is None or self.layout in (UNNAMED, IN_ORDER):
            return 0  # There, equal rows share one source.
        return self.count - len(self.rows.unique())

    @property
    def repeats(self) -> int:
        return 0 if self.rows is None else len(self.rows) - self.count + self.lost


def find_match(pair: Pair, facts: Facts, chosen: float | None) -> Match | None:
    """Named layouts go first, because they can be told although many rows are equal."""
    views = [
        view for view in (pair, pair.joined) if view and min(t.numel() for t in view.tensors) > 1
    ]
    for view in views:
        for tolerance in tolerances_to_try(view, chosen):
            fits = _layouts_that_fit(view, facts, tolerance)
            if best := min(fits, key=lambda fit: fit[0], default=None):
                return best[1]
    for view in views:
        for axis in _axes(view):
            if found := find_order(view, axis, tolerances_to_try(view, chosen)[-1]):
                rows, is_in_order = found
                return Match(view, IN_ORDER if is_in_order else UNNAMED, axis, rows)
    return None


def _axes(pair: Pair) -> list[int]:
    """Those along which the two could have the same rows."""
    old, new = pair.old.shape, pair.new.shape
    return [
        axis
        for axis in range(len(old) if len(old) == len(new) else 0)
        if old[axis] > 1 and old[:axis] + old[axis + 1 :] == new[:axis] + new[axis + 1 :]
    ]


def _layouts_that_fit(pair: Pair, facts: Facts, tolerance: float) -> Iterator[tuple[int, Match]]:
    """Each layout that fits, with the number of elements that do not."""
    evidence = Evidence(pair, tolerance)
    for axis in _axes(pair):
        old, new = (as_rows(tensor, axis) for tensor in pair.tensors)
        in_order = old[torch.arange(len(new)) % len(old)]
        probe = torch.randint(len(new), (_PROBES,), generator=torch.Generator().manual_seed(0))
        for ranks in facts.group_sizes:
            named = layouts.row_layouts(len(old), len(new), axis, ranks, facts)
            for layout, rows, cost in (
                *((*each, 0.0) for each in named),
                *_shards(old, new, ranks),
            ):
                probed = old[rows[probe], :_PROBES], new[probe, :_PROBES]
                if pair.near(*probed, tolerance).float().mean() < 0.8:
                    continue
                extra = in_order[len(old) :], new[len(old) :]
                if layout is IN_ORDER and not pair.near(*extra, tolerance).all():
                    continue
                fit = evidence.weigh(old[rows], new, None if layout is IN_ORDER else in_order)
                if fit and fit.bits - cost >= LEAST_BITS:
                    yield fit.misses, Match(pair, layout, axis, rows)
    for ranks in facts.group_sizes:
        yield from _wrong_axes(pair, evidence, ranks)


def _shards(old: Tensor, new: Tensor, ranks: int) -> Iterator[tuple[Layout, Tensor, float]]:
    """The choices of whole shards that fit best, and how many bits each choice is worth."""
    count = len(old)
    padded = count + -count % ranks
    if len(new) not in (count, padded) or count < ranks:
        return
    blocks = torch.arange(padded).view(ranks, -1)
    in_turn = orders.in_turn(padded, ranks).view(ranks, -1)
    for split, join in ((blocks, blocks), (in_turn, blocks), (in_turn, in_turn)):
        shortest = int((join < len(new)).sum(1).min())
        olds, news = old[split[:, :shortest] % count].flatten(1), new[join[:, :shortest]].flatten(1)
        stride = olds.shape[1] // 4096 + 1
        shards = torch.cdist(news[:, ::stride], olds[:, ::stride], p=1).argmin(1)
        rows = split[shards].flatten()[join.flatten().argsort()][: len(new)] % count
        if len(shards.unique()) < ranks:
            yield (
                layouts.repeated_shards(short_list(shards.tolist())),
                rows,
                ranks * math.log2(ranks),
            )
        elif split is blocks and count == padded:
            layout = layouts.permuted_shards(short_list(shards.tolist()))
            yield layout, rows, math.log2(math.factorial(ranks))


def _wrong_axes(pair: Pair, evidence: Evidence, ranks: int) -> Iterator[tuple[int, Match]]:
    old, new = pair.tensors
    if old.numel() != new.numel():
        return
    for split, joined in itertools.permutations(range(old.ndim), 2):
        if old.shape[split] % ranks:
            continue
        expected = torch.cat(old.chunk(ranks, split), joined)
        # Along an axis of one, it is a stack of the ranks' shards, which hides nothing.
        if new.shape == old.shape or (new.shape == expected.shape and old.shape[joined] > 1):
            rows = (tensor.reshape(len(new), -1) for tensor in (expected, new, old))
            fit = evidence.weigh(*rows)
            if fit and fit.bits >= LEAST_BITS:
                yield fit.misses, Match(pair, layouts.wrong_axis(split, joined), split, None)
