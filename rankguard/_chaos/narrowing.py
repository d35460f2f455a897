"""Delta debugging: a minimal subset that still passes a test."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")

_TRY_EVERY_SUBSET_OF = 5


def minimal_subset(items: Sequence[T], passes: Callable[[frozenset[T]], bool]) -> list[T]:
    """`passes` holds for all of `items` and not for none. It should remember its answers."""
    kept = list(items)
    while True:
        smaller = next((c for c in _candidates(kept) if passes(frozenset(c))), None)
        if smaller is None:
            return kept
        kept = smaller


def _candidates(kept: list[T]) -> Iterator[list[T]]:
    length = len(kept)
    while length > 1:
        length = -(-length // 2)
        starts = range(0, len(kept), length)
        yield from (kept[at : at + length] for at in starts)
        yield from (kept[:at] + kept[at + length :] for at in starts)
    # Plain delta debugging stops here, and would keep predictions and targets that can only be
    # dropped together.
    most = len(kept) - 1 if len(kept) <= _TRY_EVERY_SUBSET_OF else 2
    for count in range(2, most + 1):
        for dropped in itertools.combinations(kept, count):
            yield [item for item in kept if item not in dropped]
