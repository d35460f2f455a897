"""Turns the program's launches and waits into the spans that are timed, and into marks."""

from __future__ import annotations

from time import monotonic

from rankguard._hangs.meeting import Meeting
from rankguard._hooks.backward import callers, program_thread
from rankguard._hooks.launch import Launch
from rankguard._hooks.threads import unseen_waits
from rankguard._model.call import ALL_REDUCE, BARRIER, RECEIVE, SEND, Call
from rankguard._pace.meter import Meter
from rankguard._record.group import GroupState
from rankguard._record.marks import Marks


class Timeline:
    """DDP waits in C++. So its wait is taken to last from its last launch until it returns."""

    def __init__(self, meter: Meter) -> None:
        self.meter, self._stopwatch = meter, meter.stopwatch
        self.marks = Marks()
        self.meeting: Meeting | None = None
        self._is_on_stream = False  # The latest call.
        self._is_open = False  # The latest call may be waited for where we cannot see it.

    def call_starting(self, call: Call, state: GroupState) -> None:
        stopwatch, meter = self._stopwatch, self.meter
        if call.thread != stopwatch.thread:
            return
        pattern, root = call.route
        if not meter.trains:
            meter.call_starting()
            meter.leads |= pattern.rooted and root == state.group.rank
        if state.on_device or self._is_on_stream:
            self._is_on_stream = state.on_device and state.rules.on_stream
            stopwatch.expect(call.device if self._is_on_stream else None)
            if self._is_on_stream and pattern not in (SEND, RECEIVE) and state.trace.last_calls:
                self.marks.before(call, state)
            elif self._is_on_stream:
                self.marks.leave_gap()
        self._is_open = not call.blocking and (call.site.by_ddp or bool(callers))
        stopwatch.start()
        if pattern is BARRIER and self._is_on_stream:  # It may wait inside its launch.
            unseen_waits[call.thread] = monotonic(), None

    def launch_ended(self, call: Call, launch: Launch) -> None:
        if call.on_device and call.route.pattern is BARRIER:
            unseen_waits.pop(call.thread, None)
        if call.blocking or call.site.blocks or call.site.waits_in_cpp:
            if call.thread == self._stopwatch.thread:
                self._end_wait()
        elif call.site.by_ddp and call.thread in callers and launch.results:
            is_ddps = not call.on_device and call.route.pattern is ALL_REDUCE
            if is_ddps and (work := launch.work()) is not None:
                unseen_waits[call.thread] = monotonic(), work

    def meeting_starting(self, meeting: Meeting) -> None:
        self.meeting = meeting
        unseen_waits[meeting.launched.thread] = meeting.since, None

    def meeting_ended(self) -> None:
        meeting, self.meeting = self.meeting, None
        if meeting is not None:
            unseen_waits.pop(meeting.launched.thread, None)

    def wait_starting(self, thread: int) -> None:
        """Only a device has to be told when a wait begins."""
        if self._is_on_stream and thread == self._stopwatch.thread:
            self._stopwatch.start()

    def wait_ended(self, thread: int, since: float) -> None:
        if thread == self._stopwatch.thread:
            self._is_open = False
            if self._is_on_stream:
                self._end_wait()
            else:
                self._stopwatch.add_wait(since)

    def pass_ended(self) -> None:
        """A backward pass has ended, or what DDP does before a forward pass."""
        if unseen_waits:
            unseen_waits.pop(program_thread(), None)
        if self._is_open and program_thread() == self._stopwatch.thread:
            self._is_open = False
            self._end_wait(is_rare=True)

    def _end_wait(self, is_rare: bool = False) -> None:
        self._stopwatch.stop()
        if self._is_on_stream:
            self.marks.after_wait(is_rare)
