"""Where the program's thread spends its time. It is sampled only while a rank is suspected."""

from __future__ import annotations

import math
import random
from collections import Counter, deque

from rankguard._base.frames import innermost_frames
from rankguard._hooks.sites import find_site
from rankguard._pace.window import Line
from rankguard._report.call_table import source_of

_MEAN_PAUSE = 0.02
_FEWEST_SAMPLES, _MOST_SAMPLES = 50, 1000
_MOST_LINES = 24
_WINDOWS_TO_KEEP = 3


class Profile:
    """The audit's thread takes the samples, and the program's drops those that were in a wait."""

    def __init__(self) -> None:
        self.fresh: deque[tuple[float, str, str]] = deque()  # When, the line, and its `via`.
        self._counts: Counter[tuple[str, str]] = Counter()
        self._taken = self._unwanted_for = 0
        self._due = math.inf
        # Even pauses could keep step with the program. `compare --gradients` would take a seed
        # here for one of the program's.
        self._random = random.Random()

    def note_no_interest(self) -> None:
        """A window's answer has not asked for the profile."""
        self._unwanted_for += 1
        if self._unwanted_for == _WINDOWS_TO_KEEP:
            self.stop()

    def start(self) -> None:
        self._unwanted_for = 0
        if self._due == math.inf and self._taken < _MOST_SAMPLES:
            self._due = 0.0

    def stop(self) -> None:
        self._due, self._taken = math.inf, 0
        self.fresh.clear()
        self._counts.clear()

    def sample(self, thread: int, now: float) -> float:
        """Take a sample if one is due. Returns the seconds until the next."""
        if now >= self._due:
            self._taken += 1
            self._due = now + 2 * _MEAN_PAUSE * self._random.random()
            if self._taken >= _MOST_SAMPLES:
                self._due = math.inf
            if (frame := innermost_frames().get(thread)) is not None:
                site = find_site(frame)
                self.fresh.append((now, site.where, site.via or ""))
        return self._due - now

    def drop_since(self, start: float) -> None:
        """For the program's thread, as a wait ends."""
        try:
            while self.fresh[-1][0] >= start:
                self.fresh.pop()
        except IndexError:  # There are none left, or the audit has just taken the last.
            pass

    def lines(self, before: float) -> tuple[tuple[str, str, str, float], ...]:
        """The busiest, once there are enough samples. No wait is open that began `before`."""
        try:
            while self.fresh[0][0] < before:
                self._counts[self.fresh.popleft()[1:]] += 1
        except IndexError:
            pass
        if (taken := self._taken - len(self.fresh)) < _FEWEST_SAMPLES:
            return ()
        by_line: Counter[str] = Counter()
        for (where, _), count in self._counts.items():
            by_line[where] += count
        vias = {where: via for (where, via), n in self._counts.items() if 2 * n > by_line[where]}
        return tuple(
            Line(where, source_of(where), vias.get(where, ""), count / taken)[:]
            for where, count in by_line.most_common(_MOST_LINES)
        ) or (Line("", "", "", 0.0)[:],)
