"""A cache for the hot path."""

from __future__ import annotations

import random
from collections.abc import Hashable
from typing import TypeVar

V = TypeVar("V")

_chance = random.Random(0)  # Our own generator, so that the program's random state is untouched.


class BoundedCache(dict[Hashable, V]):
    """Read it as a dict, which costs no Python call, and fill it with `keep`. It needs no lock.

    When it is full, entries go at random. If the oldest went first, a loop over a few more keys
    than fit would never find one.
    """

    def __init__(self, capacity: int) -> None:
        self._room = capacity
        self._weights: list[tuple[Hashable, int]] = []

    def keep(self, key: Hashable, value: V, weight: int = 1) -> V:
        if key in self:
            self[key] = value
            return value
        self._room -= weight
        while self._room < 0 and (count := len(self._weights)):
            at = _chance.randrange(count)
            # A slice, since another thread may have shortened the list meanwhile.
            evicted, self._weights[at : at + 1] = self._weights[at : at + 1], []
            for old_key, old_weight in evicted:
                self.pop(old_key, None)
                self._room += old_weight
        self._weights.append((key, weight))
        self[key] = value
        return value
