"""Counts the training steps, for `Finding.step`."""

from __future__ import annotations

from torch.utils.weak import WeakIdKeyDictionary

from rankguard._logging.log_context import set_step
from rankguard._report.reporter import reporter


class Steps:
    """Optimizers that step in turn, as a GAN's two do, take one step together."""

    def __init__(self) -> None:
        self.taken = 0
        # The ids of the optimizers whose next step begins a new one: those that took part in the
        # latest, and those that were made since.
        self._done: set[int] = set()
        self._known = WeakIdKeyDictionary()
        set_step(None)

    def optimizer_made(self, optimizer: object) -> None:
        self._known[optimizer] = None
        self._done.add(id(optimizer))
        set_step(self.taken)

    def step_ended(self, optimizer: object) -> None:
        if id(optimizer) in self._done or optimizer not in self._known or not self.taken:
            self._known[optimizer] = None  # One that was unpickled is first seen here.
            self._done.clear()
            self.taken = reporter.ledger.steps = self.taken + 1
            set_step(self.taken)
        self._done.add(id(optimizer))
