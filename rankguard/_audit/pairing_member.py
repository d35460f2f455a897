"""This rank's side of one group's pairing: it posts its calls, and counts what comes of them."""

from __future__ import annotations

import itertools
from collections import Counter, deque

from rankguard import _reasons as reasons
from rankguard._audit import messages
from rankguard._audit.answers import Failure
from rankguard._audit.collector import usual_collector
from rankguard._audit.messages import Row, encode
from rankguard._audit.outcomes import Outcomes
from rankguard._audit.peers import Peers
from rankguard._checks.pairing import Mismatch
from rankguard._description import Description, Launched
from rankguard._finding import Problem
from rankguard._journal.group import GroupState
from rankguard._journal.steps import Step

_CALLS_IN_A_ROW = 2048


class PairingMember:
    def __init__(self, state: GroupState, peers: Peers, outcomes: Outcomes) -> None:
        self.state, self.trace = state, state.trace
        self._peers, self._outcomes = peers, outcomes
        self.collector = state.group.global_ranks[usual_collector(state.key, state.group.size)]
        self._open: deque[Step] = deque()  # The calls after `_closed`.
        self._closed = self._posted = 0
        self._notes: dict[int, Row] = {}  # What is wrong with a call, until it is closed.
        self._last: int | None = None  # No later call will be paired, for `_failure`.
        self._failure = Failure(reasons.TAGS_LOST)
        self._lost_through = 0  # The collector made the calls up to this one, and then left.
        self._has_ended = False  # The collector knows that no more calls will come.
        self._has_parted = False
        self._blocked: int | None = None  # The barrier that the last round found in its launch.
        self._requests = self._served = 0
        self.reported = 0  # The last call that has had a finding which blocks it.
        # A call that the program may be stuck in, and whether it is sure not to complete.
        self.mismatched: tuple[Launched, bool] | None = None
        self.round_bytes = 0  # What it has posted unasked since the last round.

    @property
    def first_open(self) -> tuple[int, Step] | None:
        """The first call that not every member is known to have made."""
        self._take()
        return (self._closed + 1, self._open[0]) if self._open else None

    def post_round(self) -> None:
        """Also post a barrier that has been inside its launch since the last round.

        Not any other call: one that torch rejects after a while takes no number.
        """
        self._take()
        number = self._closed + len(self._open) + 1
        if number == self._blocked:
            self._open += self.trace.barriers.pop(number, ())
        self._blocked = number if number in self.trace.barriers else None
        self.post()

    def post(self, is_reply: bool = False, wanted: int = 0, end: str | None = None) -> None:
        """Send the calls that the collector lacks.

        With `wanted`, ask for an answer through that call. `end` is why no more will come.
        """
        refusal = self.trace.refusal or end
        self._take()  # After that, so that no call comes after the end.
        steps = list(itertools.islice(self._open, max(self._posted - self._closed, 0), None))
        end = None if self._has_ended or self._last is not None else refusal
        if not (steps or is_reply or wanted or end) or not self._can_reach_collector():
            self._served = self._requests if wanted else self._served
            return
        self._has_ended |= end is not None
        why = end and (end, self.state.explanation)
        for at in range(0, len(steps) or 1, _CALLS_IN_A_ROW):
            part = steps[at : at + _CALLS_IN_A_ROW]
            fingerprints = encode(b"".join([step.fingerprint for step in part]))
            table = encode({step.fingerprint: step.text for step in set(part)})
            row: Row = self._posted + 1, self.trace.key, fingerprints, table
            is_final = at + _CALLS_IN_A_ROW >= len(steps)
            row += (is_reply, wanted, self._requests, why) if is_final else (False, 0, 0, None)
            self._peers.post(self.collector, messages.CALLS, self.state.key, row)
            self._posted += len(part)
            self.round_bytes += 0 if is_reply or wanted else len(fingerprints) + len(table)

    def hurry(self) -> tuple[int, int]:
        """Have the calls so far paired now. Returns a request, for `is_settled`."""
        self._take()
        through = self._closed + len(self._open)
        if self._open:
            self._requests += 1
            self.post(wanted=through)
        return through, self._requests

    @property
    def last_has_completed(self) -> bool:
        return bool(self._open) and self._open[-1].call.blocking and not self.state.on_device

    def is_settled(self, request: tuple[int, int], is_patient: bool) -> bool:
        """Only a patient request waits for late ranks."""
        through, serial = request
        if self._closed >= through or not self._open:
            return True
        return self._served >= serial and not is_patient

    def on_poll(self, reached: int) -> None:
        if self._last is None:
            self._posted = max(reached, self._closed)
        self.post(is_reply=True)

    def on_answers(self, rows: list[Row]) -> None:
        for paired, served, notes, end in rows:
            self.state.stalled = False
            self._served = max(self._served, served)
            self._notes.update(notes)
            self._take()
            self._close_through(paired)
            if end is not None:
                self.end_after(end[0], Failure(*end[1:]))

    def on_departure(self, rank: int) -> None:
        if rank == self.collector:
            self._can_reach_collector()

    def on_mismatch(
        self, number: int, call: Description, mismatch: Mismatch, problem: Problem, logs: bool
    ) -> None:
        """Report it, unless that has been done: the collector and an inquiry may both find it."""
        if mismatch.blocks:
            if number == self.reported or self._has_parted:
                return
            self.reported = number
        stands = self._outcomes.report(problem, call, self.state, number, logs)
        if stands and mismatch.blocks:
            self.mismatched = Launched(number, call), mismatch.cannot_complete
        if mismatch.ends_pairing:
            self.trace.refuse(reasons.AFTER_MISMATCH)
            if stands:  # Any hang from here on has been explained.
                self._has_parted, self.trace.last_calls = True, None

    def end_after(self, number: int, failure: Failure) -> None:
        """Expect no answer about any call after `number`."""
        if self._last is None or number < self._last:
            self._last, self._failure = max(number, self._closed), failure
        self._take()

    def _take(self) -> None:
        untaken = self.trace.untaken
        self._open.extend([untaken.popleft() for _ in range(len(untaken))])
        if self._notes:
            for number in [n for n in self._notes if n <= self._closed + len(self._open)]:
                self._report_note(number)
        while self._open and self._closed < self._lost_through:
            self._closed += 1
            if (tally := self._open.popleft().tally) is not None:
                tally.skipped[reasons.TAGS_LOST] += 1
        if self._last is None or self._closed + len(self._open) <= self._last:
            return
        reason, explanation = self._failure
        late = [self._open.pop() for _ in range(self._closed + len(self._open) - self._last)]
        for step, count in Counter(late).items():
            if step.tally is not None:
                step.tally.skipped[reason] += count
        if reason == reasons.INACTIVE and self.trace.refusal != reason:
            # A call with slots has its own warning, and rankguard's functions need no guard.
            call = next((step.call for step in reversed(late) if step.tally is not None), None)
            if call is None:
                return
            self.state.explanation = explanation
            self._outcomes.warn_inactive(call.op, call.site, self.state)
        self.trace.refuse(reason)

    def _report_note(self, number: int) -> None:
        """A note with a finding is reported as soon as this rank has made the call."""
        if number <= self._closed:
            del self._notes[number]
        elif len(note := self._notes[number]) > 1:
            del self._notes[number]
            mismatch, problem, speaker = note
            call, logs = self._open[number - self._closed - 1].call, speaker == self._peers.rank
            self.on_mismatch(number, call, Mismatch(*mismatch), Problem(*problem), logs)

    def _close_through(self, paired: int) -> None:
        count = min(paired - self._closed, len(self._open))
        if count <= 0:
            return
        steps = [self._open.popleft() for _ in range(count)]
        first, self._closed = self._closed + 1, self._closed + count
        counts = Counter(steps)
        for number in [number for number in self._notes if number <= self._closed]:
            (reason,), step = self._notes.pop(number), steps[number - first]
            counts[step] -= 1
            if step.tally is not None:
                step.tally.skipped[reason] += 1
        for step, count in counts.items():
            if step.tally is not None:
                step.tally.verified += count
        self.trace.paired, self.state.all_arrived = self._closed, True
        self._outcomes.counted()

    def _can_reach_collector(self) -> bool:
        has_started = self.state.all_arrived
        if self._peers.is_reachable(self.collector):
            return True
        if self._last is None or self._open:
            failure = self._peers.why_unreachable(self.state.group, self.collector, has_started)
            if failure is not None:
                # A host may leave before a slower one has launched the calls that both make.
                made = self._peers.calls_made.get(self.collector, {}).get(self.state.key, 0)
                self._lost_through = made if self._last is None else min(made, self._last)
                self.end_after(self._lost_through, failure)
        return False
