"""Moves the chunks of an output between slots, in place."""

from __future__ import annotations

from collections.abc import Sequence

from rankguard._model.call import Parts


def can_reorder(parts: Parts) -> bool:
    return all(chunks.even or len(set(chunks.shapes)) == 1 for chunks in parts)


def reorder(parts: Parts, sources: Sequence[int]) -> None:
    """Give slot i what slot `sources[i]` holds now, with one slot's worth of extra memory."""
    for chunks in parts:
        slots, moved = chunks.views(), set()
        for start, source in enumerate(sources):
            if source == start or start in moved:
                continue
            first, at = slots[start].clone(), start
            while sources[at] != start:
                slots[at].copy_(slots[sources[at]])
                at = sources[at]
                moved.add(at)
            slots[at].copy_(first)


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)
