"""On the program's threads: cuts a rank's time into steps and windows, and hands those in."""

from __future__ import annotations

import os
import socket
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median
from time import monotonic

from rankguard._checks.evidence import count_skip
from rankguard._hooks.devices import capturing_anywhere
from rankguard._model import reasons
from rankguard._model.description import ends_of
from rankguard._pace.check import LatenessCheck, Timing
from rankguard._pace.profile import Profile
from rankguard._pace.stopwatch import Lap, Stopwatch
from rankguard._pace.window import STEPS, Window
from rankguard._record.group import GroupState
from rankguard._report.ledger import LATENESS
from rankguard._report.reporter import reporter

# A job with no optimizer starts with steps of one call. They double in length after this many,
# until one is sure to hold a whole turn of the program's loop.
_STEPS_OF_ONE_LENGTH, _MOST_CALLS_PER_STEP = 64, 256
_MOST_UNREAD_WINDOWS = 4


@dataclass
class _Unread:
    """A window whose device may still be at work."""

    channel: str
    number: int
    laps: list[Lap]
    window: Window


class Meter:
    def __init__(
        self, world: Callable[[], GroupState | None], states: Callable[[], Sequence[GroupState]]
    ) -> None:
        self._world, self._states = world, states
        self.profile = Profile()
        self.stopwatch = Stopwatch(self.profile)
        self.leads = False  # For `Window.leads`.
        self.trains = False
        self._calls_per_step = self._calls_left = 1
        self._steps = 0
        self._laps: list[Lap] = []
        self._lap_began = monotonic()
        self._paces: deque[float] = deque(maxlen=STEPS)
        self._counts: dict[str, int] = {}  # Of each channel's calls, at the last window's end.
        self._unread: deque[_Unread] = deque()

    @property
    def seconds_per_step(self) -> float | None:
        """Of the optimizer's latest steps. Any thread may ask."""
        return median(paces) if (paces := list(self._paces)) else None

    def call_starting(self) -> None:
        """For a job that has yet to take an optimizer's step."""
        if not self._calls_left:
            self._end_step()
            if self._steps % _STEPS_OF_ONE_LENGTH == 0:
                self._calls_per_step = min(2 * self._calls_per_step, _MOST_CALLS_PER_STEP)
            self._calls_left = self._calls_per_step
        self._calls_left -= 1

    def step_ended(self) -> None:
        if self.trains:
            self._paces.append(monotonic() - self._lap_began)
            self._end_step()
            return
        self.trains, self.stopwatch.thread = True, threading.get_ident()
        self._steps, self._calls_per_step, self._laps = 0, 0, []
        self.stopwatch.lap, self._lap_began = Lap(), monotonic()

    def _end_step(self) -> None:
        lap, now = self.stopwatch.lap, monotonic()
        self.stopwatch.lap, lap.seconds, self._lap_began = Lap(), now - self._lap_began, now
        self._laps.append(lap)
        self._steps += 1
        if self._steps % STEPS == 0:
            laps, self._laps = self._laps, []
            window, number = self._describe(laps), self._steps // STEPS - 1
            if number and window.groups:  # The first window is the warm-up.
                channel = "steps" if self.trains else "runs of calls"
                self._unread.append(_Unread(channel, number, laps, window))
        while self._unread and self._hand_in(self._unread[0]):
            self._unread.popleft()

    def _describe(self, laps: list[Lap]) -> Window:
        counts: dict[str, int] = {}
        for state in self._states():
            counts |= {state.key: state.trace.launched, **state.trace.messages}
        made = {channel: n - self._counts.get(channel, 0) for channel, n in counts.items()}
        # A pipeline sends in every step. A metric that is sent now and then makes none.
        least = STEPS // 2 if self.trains else 1
        self._counts, leads, self.leads = counts, self.leads and not self.trains, False
        return Window(
            sum(lap.seconds for lap in laps),
            (),
            self._calls_per_step,
            tuple(channel for channel, n in made.items() if n and not ends_of(channel)),
            tuple({end for channel, n in made.items() if n >= least for end in ends_of(channel)}),
            leads,
            any(lap.on_device for lap in laps),
            socket.gethostname(),
            os.getpid(),
        )

    def _hand_in(self, unread: _Unread) -> bool:
        """Returns False if its device is not that far yet."""
        if (world := self._world()) is None:
            return True
        channel = world.channels.get(unread.channel)
        if not self._read_device(unread.laps):
            if len(self._unread) <= _MOST_UNREAD_WINDOWS:
                return False
            count_skip(LATENESS, reasons.NO_VALUE)
        elif not channel.has_room:
            count_skip(LATENESS, reasons.OVER_BUDGET)
        else:
            window = unread.window._replace(waits=tuple(lap.waited for lap in unread.laps))
            reporter.ledger.add_time(window.seconds, sum(window.waits))
            timing = Timing(window, self.profile, self._lap_began)
            timing.tally.seen += 1
            channel.add(LatenessCheck.name, unread.number, timing)
        channel.reached = unread.number
        return True

    def _read_device(self, laps: list[Lap]) -> bool:
        for lap in (lap for lap in laps if lap.on_device):
            clock = self.stopwatch.clock
            assert clock is not None
            if capturing_anywhere(clock.device.type):
                return False
            if (seconds := clock.seconds_in(lap.on_device)) is None:
                return False
            lap.waited, lap.on_device = lap.waited + seconds, []
        return True
