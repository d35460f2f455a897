"""Follows the passes over `DataLoader`s, and which of them the program trains on."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rankguard._hooks.loaders import batches_drawn, batches_held_back

_MOST_PASSES = 16


@dataclass(eq=False)
class Pass:
    iterator: Callable[[], Any]
    held_back: int
    on_batch: Callable[[Pass], None] | None  # It is called after `trained` has grown.
    drawn: int = 0  # Batches, at the latest backward pass.
    trained: int = 0  # The backward passes that came after a draw,
    untouched: int = 0  # and those that did not. A loader for validation has mostly these.


class Loaders:
    def __init__(self) -> None:
        self._passes: list[Pass] = []
        self.position: int | None = None  # The batch that is being trained on, from 0.

    def pass_started(self, iterator: Any, on_batch: Callable[[Pass], None] | None) -> None:
        """With persistent workers, the iterator is that of the pass before."""
        others = [each for each in self._passes if each.iterator() is not iterator]
        started = Pass(weakref.ref(iterator), batches_held_back(), on_batch)
        self._passes = [*(each for each in others if each.iterator() is not None), started]
        del self._passes[:-_MOST_PASSES]

    def backward_starting(self) -> None:
        advanced = []
        for each in self._passes:
            if (drawn := batches_drawn(each.iterator())) <= each.drawn:
                each.untouched += 1
                continue
            each.drawn, each.trained = drawn, each.trained + 1
            advanced.append(each)
            if each.on_batch is not None:
                each.on_batch(each)
        if advanced:
            busiest = max(advanced, key=lambda each: each.trained)
            self.position = busiest.drawn - 1 - busiest.held_back
