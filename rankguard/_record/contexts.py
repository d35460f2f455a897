"""The log context of each of a group's calls that may yet get a finding from pairing or a stall."""

from __future__ import annotations

from collections import deque

from rankguard._report.last_calls import MOST_CALLS

_MOST_CHANGES = 4096


class Contexts:
    """Only changes are kept, so a program that binds nothing costs nothing."""

    def __init__(self) -> None:
        self.changes: dict[str, deque[tuple[int, str]]] = {}  # By channel: from which call on.

    def note(self, channel: str, number: int, context: str, settled: int) -> None:
        """Before a call's launch. Those well before `settled` will not be asked for."""
        changes = self.changes.get(channel)
        if context == (changes[-1][1] if changes else ""):
            return
        if changes is None:
            changes = self.changes[channel] = deque(maxlen=_MOST_CHANGES)
        changes.append((number, context))
        while len(changes) > 1 and changes[1][0] <= settled - MOST_CALLS:
            changes.popleft()

    def of(self, channel: str, number: int) -> str:
        """Empty for a call that is too old. Any thread may ask."""
        changes = reversed(list(self.changes.get(channel, ())))
        return next((context for first, context in changes if first <= number), "")
