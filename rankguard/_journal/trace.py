"""Every collective that this rank launches on one backend, and a count of its messages."""

from __future__ import annotations

from collections import Counter, deque
from typing import NamedTuple

from rankguard import _reasons as reasons
from rankguard._call import BARRIER, RECEIVE, Group
from rankguard._description import Description
from rankguard._intercept.backward import context_of_call, program_thread
from rankguard._intercept.launch import Launch
from rankguard._intercept.rules import Rules
from rankguard._journal.contexts import Contexts
from rankguard._journal.steps import Step, Steps
from rankguard._reporting.internal_errors import reason_for
from rankguard._reporting.last_calls import MOST_CALLS, LastCalls

MOST_UNPAIRED = 1 << 17
_RECEIVES_WATCHED = 8

# With these the calls cannot be paired, but their numbers still hold.
_ONLY_UNPAIRED = (
    reasons.AFTER_MISMATCH,
    reasons.OVER_BUDGET,
    reasons.STORE_GONE,
    reasons.TAGS_LOST,
    reasons.UNSURE_NUMBERS,
)


class Place(NamedTuple):
    """A call on a stream, by the numbers that it took."""

    trace: Trace
    channel: str
    numbers: range
    call: Description
    serial: int  # Among all of the process's calls.

    def post(self) -> None:
        """The program has its handle, and has yet to wait for it."""
        self.trace.posted.add(self)

    def end(self, is_joined: bool) -> None:
        """`is_joined` if the stream from which it was launched now waits for it."""
        trace = self.trace
        trace.posted.discard(self)
        is_latest = trace.last_calls is not None and trace.last_calls.written == self.serial
        if is_joined and is_latest and self.channel == trace.key:
            trace.joined.extend(self.numbers)


class Trace:
    """The program's threads write it, and the audit reads it."""

    def __init__(self, group: Group, key: str, rules: Rules, last_calls: LastCalls | None) -> None:
        self.key = key
        self.steps = Steps(group, key, rules)
        self.contexts = Contexts()
        self.untaken: deque[Step] = deque()  # For the audit.
        # A barrier, by its number, during its launch. NCCL's blocks there, so the audit takes it.
        self.barriers: dict[int, tuple[Step, ...]] = {}
        self.launched = 0
        self.begun = 0  # It runs ahead of `launched` during a launch, which may block.
        self.paired = 0  # The audit sets it.
        self.messages: Counter[str] = Counter()  # By channel.
        self.messages_begun = 0
        self.refusal: str | None = None  # Why its calls are no longer paired, as a reason.
        self.last_calls = last_calls  # None once its numbers mean nothing.
        self.posted: set[Place] = set()
        # The asynchronous calls that were waited for before any other was launched. On a stream
        # they hold up the later ones just as blocking calls do.
        self.joined: deque[int] = deque(maxlen=MOST_CALLS)
        self._on_stream = rules.on_stream
        self._launching = False

    def refuse(self, reason: str) -> None:
        self.refusal = self.refusal or reason
        if reason not in _ONLY_UNPAIRED:
            self.last_calls = None

    def posted_receives(self) -> list[Place]:
        """The oldest few. Any thread may ask."""
        receives = [place for place in list(self.posted) if place.call.pattern == RECEIVE.name]
        return sorted(receives, key=lambda place: place.serial)[:_RECEIVES_WATCHED]

    def launch(self, launch: Launch, steps: tuple[Step, ...], stream: int = 0) -> str:
        """Launch a call, and number and count it. The caller holds the group's lock.

        Returns the call's log context.
        """
        if self._launching:  # A signal handler has cut into a launch.
            self.refuse(reasons.OUT_OF_STEP)
        tally, last_calls, number, places = steps[0].tally, self.last_calls, self.launched, []
        is_offered = False
        if tally is not None:
            tally.seen += 1
        try:
            self._launching, thread = True, program_thread()
            self.contexts.note(self.key, number + 1, context := context_of_call(), self.paired)
            for step in steps:
                number += 1
                if last_calls is not None:
                    places.append(
                        last_calls.write(step.text, step.checksum, number, thread, stream)
                    )
            self.begun = number
            if self._on_stream and last_calls is not None:
                numbers = range(self.launched + 1, number + 1)
                launch.place = Place(self, self.key, numbers, steps[0].call, last_calls.written)
            if steps[0].call.pattern == BARRIER.name and self.refusal is None:
                self.barriers[number], is_offered = steps, True
            launch()
            if number - self.paired > MOST_UNPAIRED:
                self.refuse(reasons.OVER_BUDGET)
            if is_offered and not self.barriers.pop(number, None):
                pass  # The audit has it.
            elif self.refusal is None:
                self.untaken += steps  # First, so that the audit never misses a numbered call.
            elif tally is not None:
                tally.skipped[self.refusal] += 1
            self.launched, self._launching = number, False
        except BaseException as error:
            self._launching, self.begun = False, self.launched
            was_taken = not self.barriers.pop(number, None) and is_offered
            if was_taken or not launch.was_rejected:  # The peers may count this call, or not.
                self.refuse(reasons.OUT_OF_STEP)
            if tally is not None and not (launch.results or was_taken):
                tally.skipped[reasons.FAILED if launch.was_rejected else reason_for(error)] += 1
            if last_calls is not None:
                last_calls.erase(*places)
            raise
        return context

    def launch_message(self, launch: Launch, step: Step, stream: int = 0) -> None:
        """Launch a send or a receive. It is only counted, so no lock is needed."""
        if (last_calls := self.last_calls) is None:
            launch()
            return
        context = context_of_call()
        self.messages[step.channel] += 1
        self.messages_begun += 1
        number = self.messages[step.channel]
        self.contexts.note(step.channel, number, context, settled=number)
        at = last_calls.write(step.text, step.checksum, number, program_thread(), stream)
        if self._on_stream:
            numbers = range(number, number + 1)
            launch.place = Place(self, step.channel, numbers, step.call, last_calls.written)
        try:
            launch()
        except Exception:
            if launch.was_rejected:
                self.messages[step.channel] -= 1
                last_calls.erase(at)
            raise
