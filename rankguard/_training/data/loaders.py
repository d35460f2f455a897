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
    on_step: OnStep | None
    drawn: int = 0  # Batches, at the latest backward pass.
    trained: int = 0  # The backward passes that came after a draw.
    is_fresh: bool = False  # There has been such a pass since the last step.
    steps: int = 0  # The steps that came after such a pass,
    other_steps: int = 0  # and those that did not. A loader for validation has mostly these.


# It is given the pass and the optimizer, after `steps` has grown.
OnStep = Callable[[Pass, Any], None]


class Loaders:
    def __init__(self) -> None:
        self._passes: list[Pass] = []
        self.position: int | None = None  # The batch that is being trained on, from 0.

    def pass_started(self, iterator: Any, on_step: OnStep | None) -> None:
        """With persistent workers, the iterator is that of the pass before."""
        others = [each for each in self._passes if each.iterator() is not iterator]
        started = Pass(weakref.ref(iterator), batches_held_back(), on_step)
        self._passes = [*(each for each in others if each.iterator() is not None), started]
        del self._passes[:-_MOST_PASSES]

    def backward_starting(self) -> None:
        advanced = []
        for each in self._passes:
            if (drawn := batches_drawn(each.iterator())) > each.drawn:
                each.drawn, each.trained, each.is_fresh = drawn, each.trained + 1, True
                advanced.append(each)
        if advanced:
            busiest = max(advanced, key=lambda each: each.trained)
            self.position = busiest.drawn - 1 - busiest.held_back

    def step_ended(self, optimizer: Any) -> None:
        for each in self._passes:
            if not each.is_fresh:
                each.other_steps += 1
                continue
            each.steps, each.is_fresh = each.steps + 1, False
            if each.on_step is not None:
                each.on_step(each, optimizer)
