"""A stall that this rank is in, and the ones that have ended by themselves."""

from __future__ import annotations

from dataclasses import dataclass

from rankguard._hangs.group import WatchedGroup
from rankguard._hangs.inquiry import Diagnosis
from rankguard._hangs.stall_clock import Activity, activity_of
from rankguard._model.description import DeviceWait

_FAR_LONGER = 5
_MOST_ROUTINES = 256


@dataclass
class Stall:
    diagnosis: Diagnosis
    group: WatchedGroup
    activity: Activity
    paired: int
    waits: dict[int, float]  # The threads that may be waiting for it, and since when.
    began: float
    is_routine: bool = False  # Then it is only followed, to learn how long it lasts.
    has_spoken: bool = False  # This rank was to tell of it, even if an ignore rule forbade that.
    was_logged: bool = False
    was_handed_on: bool = False  # To the callbacks.
    knows_of_abort: bool = False
    device: DeviceWait | None = None  # If it is only the device that shows the wait.

    def has_ended(self, waits: dict[int, float]) -> bool:
        (number, call), trace = self.diagnosis.launched[:2], self.group.trace
        has_everyone = self.diagnosis.has_everyone
        was_unpaired = not (call.is_message or has_everyone) and self.paired < number
        if was_unpaired and number <= trace.paired:
            return True
        is_posted = any(place.call == call for place in trace.posted_receives())
        is_still_open = (
            (was_unpaired and trace.refusal is None)
            or (self.diagnosis.is_hopeless and self.diagnosis.awaits_the_dead)
            or (self.diagnosis.times_out and is_posted)
        )
        if is_still_open and self.group.state.rules.on_stream:
            return False  # The host may go on launching behind the call.
        if self.activity != activity_of(self.group):
            return True
        # Its wait may only have timed out.
        if call.needs_everyone and not (call.blocking or has_everyone):
            return False
        return bool(self.waits) and self.waits.items().isdisjoint(waits.items())


class Routines:
    """A server's workers wait for each request, and a trainer's for each evaluation."""

    def __init__(self) -> None:
        self._longest: dict[tuple[str, ...], float] = {}

    def learn(self, stall: Stall, now: float) -> None:
        """From a stall that has ended by itself."""
        if stall.diagnosis.busy_at:
            lines = _lines_of(stall)
            self._longest[lines] = max(self._longest.pop(lines, 0.0), now - stall.began)
            if len(self._longest) > _MOST_ROUTINES:
                del self._longest[next(iter(self._longest))]

    def covers(self, stall: Stall, now: float) -> bool:
        """Whether a wait at the same lines has ended before, and this one is not far longer."""
        return now - stall.began < _FAR_LONGER * self._longest.get(_lines_of(stall), 0.0)


def _lines_of(stall: Stall) -> tuple[str, ...]:
    """The waiting rank's, and those of the ranks that it waits for."""
    return *stall.diagnosis.launched.call.lines, "for", *stall.diagnosis.busy_at
