"""Has a long wait or a failed call of this rank explained, and follows a stall to its end."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, Protocol

from rankguard._checks.outcomes import Outcomes
from rankguard._exchange import budget
from rankguard._exchange.messages import Explained, Here
from rankguard._exchange.peers import Peers
from rankguard._hangs.failure import failure_from, find_failure
from rankguard._hangs.group import WatchedGroup
from rankguard._hangs.inquiry import (
    Diagnosis,
    Inquiry,
    diagnosis_for,
    diagnosis_from,
    last_positions,
)
from rankguard._hangs.meeting import Meeting, absent_ranks
from rankguard._hangs.open_stall import Routines, Stall
from rankguard._hangs.own_failure import OwnFailure
from rankguard._hangs.positions import encode_position, own_position
from rankguard._hangs.program import Program, StallOutcomes
from rankguard._hangs.speaker import Speaker
from rankguard._hangs.stall import explain
from rankguard._hangs.stall_clock import Activity, StallClock, Timer
from rankguard._hangs.status import status_at
from rankguard._model.description import KILLED, LEFT, RUNNING, UNASKED, DeviceWait, Position
from rankguard._model.ending import Ending
from rankguard._model.status import RankStatus

# Before a hopeless rank exits, and its launcher kills the rest, the one that speaks has done so.
_EXIT_SECONDS = 1.0
_PAIRING_SECONDS = 0.2
_TIMEOUT_IS_NEAR = "the timeout is about to run out, and the backend will then abort the process"


class WatchOutcomes(Outcomes, StallOutcomes, Protocol):
    """A meeting has no checks, so the watch makes its findings itself."""


class _Answer(NamedTuple):
    """How things stood when this rank last said where it was."""

    activity: dict[WatchedGroup, Activity]
    waits: dict[int, float]
    stalls: set[Timer]
    has_failed: bool
    device: DeviceWait | None = None
    is_ending: bool = False


class Watch:
    def __init__(
        self,
        peers: Peers,
        program: Program,
        outcomes: WatchOutcomes,
    ) -> None:
        self._peers, self._program, self._outcomes = peers, program, outcomes
        self.clock = StallClock(program, peers.world_size)
        self.speaker = Speaker(peers, program, outcomes, self.clock)
        self._stall_due = self._abort_due = self._exit_at = math.inf
        self._stall: Stall | None = None
        self._routines = Routines()
        self._meeting: tuple[Meeting, WatchedGroup] | None = None
        self._looks_for_the_lost = self._has_ended = False
        self._last_look: object = None  # How things stood then.
        self._hurried: set[Timer] = set()

        self._turn = 0  # Of the latest inquiry that this rank knows of.
        self._inquiry: Inquiry | None = None  # If this rank was elected to it.
        self._next_inquiry = 0.0
        self._diagnosis_due = 0.0  # Until then, a diagnosis is expected.
        self._answered = _Answer({}, {}, set(), has_failed=False)

        self._failures: list[Callable[[], object]] = []  # To call once they are explained.
        self._explained: list[Activity] | None = None  # As it was at the last failure.
        self._has_a_cause = False  # That failure has a finding, on this rank or on another.
        # The peer that a call has lost was asked to stop, as this rank may be in a moment.
        self.suspects_a_stop = False
        self.own_failure = OwnFailure()

    def tick(self, now: float) -> None:
        self._follow_meeting(now)
        self.clock.tick(now)
        self._stall_due, self._abort_due = self.clock.next_stalls()
        self._withdraw_if_ended(now)
        self._note_excuse()
        self._looks_for_the_lost = True
        if self._exit_at == math.inf and self.clock.is_in_a_mismatch(now - _EXIT_SECONDS):
            self._exit_at = now + _EXIT_SECONDS

    def advance(self, now: float) -> float:
        """Do what is due. Returns when something will be, unless mail or a tick comes first."""
        if self._inquiry is not None and self._inquiry.is_complete(now):
            inquiry, self._inquiry = self._inquiry, None
            inquiry.conclude(self._position(RUNNING, now), self._program.neighbours())
        self._look_for_the_lost(True, now)
        self._exit_if_due(now)
        if now >= (due := self._inquiry_due()):
            self._stall_due, self._abort_due = self.clock.next_stalls()  # They are a tick old.
            if now >= self._inquiry_due() and not self._pair_first(now):
                self._call_inquiry(now)
            due = self._inquiry_due()
        deadline = self._inquiry.deadline if self._inquiry else math.inf
        return min(due, self._exit_at, deadline)

    def tick_without_store(self, now: float) -> None:
        if not self._has_ended:
            self.tick(now)
            self._look_for_the_lost(False, now)
            self._exit_if_due(now)

    def on_departure(self) -> None:
        self._looks_for_the_lost = True

    def forget(self, group: WatchedGroup) -> None:
        """Its group has been destroyed."""
        self.clock.remove(group)
        if self._stall is not None and self._stall.group is group:
            self.close_stall()

    def on_where(self, sender: int, turn: int, now: float) -> None:
        size = self._peers.world_size
        self._turn = max(self._turn, turn)
        self._diagnosis_due = now + 2 * budget.longest_silence(size)
        self._next_inquiry = now + budget.interval_after(3, budget.POSITION_BYTES, size)
        self._withdraw_if_ended(now)
        own = self._position(RUNNING, now)
        self._answered = self._answer(now)._replace(is_ending=own.ending is not None)
        neighbours = self._program.neighbours() if self._program.dead_neighbours() else {}
        dead = {r: encode_position(p, r) for r, p in neighbours.items() if p.state != UNASKED}
        self._peers.post(sender, Here(turn, encode_position(own, self._peers.rank), dead))

    def on_here(self, sender: int, here: Here) -> None:
        if self._inquiry is not None and self._inquiry.turn == here.turn:
            self._inquiry.on_answer(sender, here.position, here.dead)

    def on_explained(self, explained: Explained, now: float) -> None:
        self._diagnosis_due = 0.0
        diagnosis = diagnosis_from(explained.diagnosis) if explained.diagnosis else None
        self.clock.clear(stall for stall in self._answered.stalls if stall.is_before_abort)
        if self._answered.is_ending:
            failure, is_awaited = explained.failure or (None, False)
            self.own_failure.conclude(failure_from(failure), is_awaited)
        if self._failures and (diagnosis or self._answered.has_failed):
            self._finish_failure(diagnosis, has_store=True)
        elif diagnosis is not None and diagnosis.mismatch is not None:
            self._report(diagnosis, has_store=True)
        elif diagnosis is not None:
            self._open_stall(diagnosis, self._answered, now)
        elif explained.is_whole:
            self.clock.clear(self._answered.stalls)
            if self._stall and any(s.group is self._stall.group for s in self._answered.stalls):
                self._withdraw(now)

    def on_failure(self, has_store: bool, done: Callable[[], object], now: float) -> None:
        """A call has failed for lack of a peer or of time. Call `done` once that is explained."""
        self._follow_meeting(now)
        self._failures.append(done)
        if self._explained == self.clock.activity():
            self._finish_failure(None, has_store)
            return
        # A launcher ends the survivors of a dead rank within moments, so do not wait for others.
        diagnosis, stall = self._diagnose_alone(now), self._stall
        if diagnosis is None and stall is not None and not stall.has_ended(stall.waits):
            diagnosis = stall.diagnosis
        was_suspected, self.suspects_a_stop = self.suspects_a_stop, False
        if diagnosis and diagnosis.failure and diagnosis.failure.is_stop and not was_suspected:
            self.suspects_a_stop = True
            self._failures.pop()()
        elif diagnosis is not None or not has_store:
            self._finish_failure(diagnosis, has_store)

    def conclude_own_failure_alone(self, now: float) -> None:
        """The ranks cannot be asked, so what this host knows has to do."""
        positions = self._known_positions() | {self._peers.rank: self._position(RUNNING, now)}
        self.own_failure.conclude(find_failure(positions, self._peers.world_size), False)

    def find_the_dead(self, now: float) -> list[int]:
        """The ranks on this host that are newly found dead. The cause is reported, if it shows."""
        if not self.clock.has_open_calls:
            return []
        dead = [r for r in self._program.dead_neighbours() if r not in self._peers.departed]
        diagnosis = self._diagnose_alone(now) if dead else None
        if diagnosis is not None and diagnosis.mismatch is not None:
            self._report(diagnosis, has_store=True)
        elif dead and not self._own_ending:
            failure = find_failure(self._known_positions(), self._peers.world_size)
            if failure is not None and not failure.is_stop:
                self.speaker.report_failure(failure, has_store=True)
        return dead

    def end(self, has_store: bool, now: float) -> None:
        """The job ends here. A call that is still open may never be made by the others.

        If the store goes meanwhile, this is called again without it.
        """
        if self._has_ended:
            return
        self._follow_meeting(now)
        self._withdraw_if_ended(now)
        diagnosis, stall = None, self._stall if self._stall and not self._stall.is_routine else None
        has_sent = any(group.trace.messages_begun for group in self.clock.groups)
        if (self.clock.has_open_calls or has_sent) and self._explained != self.clock.activity():
            diagnosis = self._diagnose_alone(now, as_stalled=True)
        if diagnosis is None or not (diagnosis.mismatch or diagnosis.awaits_the_dead):
            # A device may go on waiting for a late rank, inside torch's own teardown.
            is_lost = stall and (stall.diagnosis.is_hopeless or not stall.group.state.on_device)
            diagnosis = stall.diagnosis if stall and is_lost else None
        # A thread may listen for messages until its program is done.
        if diagnosis is not None and (diagnosis.mismatch or not diagnosis.launched.call.is_message):
            is_stop = diagnosis.failure is not None and diagnosis.failure.is_stop
            if diagnosis.mismatch or not (is_stop or self._own_ending):
                self._report(diagnosis, has_store)
        if self.speaker.has_mismatch:
            self._outcomes.excuse_the_dead()
        self.close_stall()
        self._has_ended = True

    def close_stall(self, notice: str | None = None) -> None:
        if self._stall is not None:
            self._stall, self._next_inquiry = None, 0.0
            self._outcomes.close_stall(notice)

    def status(self, has_left: bool, now: float) -> RankStatus:
        position = self._position(LEFT if has_left else RUNNING, now)
        position.device = self.clock.stuck_device(now, seconds=0)
        return status_at(position, self._peers.rank)

    def last_position(self, now: float) -> bytes:
        return encode_position(self._position(LEFT, now), self._peers.rank, is_brief=True)

    @property
    def _knows_of_abort(self) -> bool:
        return self._stall is not None and self._stall.knows_of_abort

    @property
    def _own_ending(self) -> Ending | None:
        self._program.identify(position := Position(RUNNING))
        return position.ending

    def _follow_meeting(self, now: float) -> None:
        """Most are over long before this thread looks."""
        meeting = self._program.meeting
        if self._meeting is not None and self._meeting[0] is not meeting:
            (_, group), self._meeting = self._meeting, None
            if self._stall is not None and self._stall.group is group:
                self._withdraw(now)
            self.forget(group)
        if meeting is not None and self._meeting is None:
            self._meeting = meeting, meeting.watched(self._outcomes)
            self.clock.add(self._meeting[1], meeting.since)

    def _note_excuse(self) -> None:
        has_lost = self._has_a_cause and self._explained == self.clock.activity()
        is_hopeless = self._stall is not None and self._stall.diagnosis.is_hopeless
        self._outcomes.note_excuse(
            has_lost or is_hopeless or self._knows_of_abort or self.speaker.has_mismatch
        )

    def _inquiry_due(self) -> float:
        if self._failures:
            return self._diagnosis_due
        due = max(self._stall_due, self._next_inquiry)
        if not self._knows_of_abort:
            due = min(due, self._abort_due)
        return max(min(due, self.own_failure.inquiry_due), self._diagnosis_due)

    def _answer(self, now: float) -> _Answer:
        activity = dict(zip(self.clock.groups, self.clock.activity(), strict=True))
        waits = self._program.waiting_since()
        device = self.clock.stuck_device(now)
        return _Answer(activity, waits, self.clock.stalls(now), bool(self._failures), device)

    def _exit_if_due(self, now: float) -> None:
        if now >= self._exit_at:
            self._exit_at = math.inf
            self._withdraw_if_ended(now)
            if (self._stall and self._stall.diagnosis.is_hopeless) or self.clock.is_in_a_mismatch(
                now - _EXIT_SECONDS
            ):
                self._outcomes.give_up()

    def _look_for_the_lost(self, has_store: bool, now: float) -> None:
        """NCCL may abort as soon as it misses a peer, and tells Python nothing. So speak first."""
        is_due, self._looks_for_the_lost = self._looks_for_the_lost, False
        if not is_due or self._failures or self._knows_of_abort:
            return
        traces = [group.trace for group in self.clock.groups if group.state.aborts_at_timeout]
        if not any(trace.begun > trace.paired or trace.messages_begun for trace in traces):
            return
        ended = len(self._peers.last_positions) + len(self._program.dead_neighbours())
        look = has_store, ended, self.clock.activity(), [len(trace.posted) for trace in traces]
        if not ended or (look == self._last_look and (has_store or now < self._abort_due)):
            return
        self._last_look, answer = look, self._answer(now)
        diagnosis = self._diagnose_alone(now, as_stalled=True)
        if diagnosis is None or diagnosis.mismatch or (group := self._group_for(diagnosis)) is None:
            return
        if diagnosis.failure and diagnosis.failure.is_stop and not diagnosis.times_out:
            return  # This rank's own signal may be waiting for its host to come back from a sync.
        if group.state.aborts_at_timeout and (diagnosis.is_hopeless or diagnosis.times_out):
            speaks = diagnosis.is_a_hang and self.speaker.speaks(diagnosis, has_store)
            diagnosis = diagnosis._replace(speaks=speaks, times_out=True)
            self._open_stall(diagnosis, answer, now, has_store)

    def _pair_first(self, now: float) -> bool:
        """Have the open calls paired, if that is still to do: it may explain or end the wait."""
        stalls = self.clock.stalls(now)
        is_urgent = now >= min(self._abort_due, self.own_failure.inquiry_due)
        if self._failures or self._hurried >= stalls or is_urgent:
            return False
        self._hurried = stalls
        for group in {stall.group for stall in stalls}:
            group.hurry()
        self._next_inquiry = now + _PAIRING_SECONDS + budget.usual_lag(self._peers.world_size)
        return True

    def _call_inquiry(self, now: float) -> None:
        self._turn += 1
        self._diagnosis_due = now + 2 * budget.longest_silence(self._peers.world_size)
        if self._peers.mailbox.is_first_to(f"inquire/{self._turn}"):
            absent = absent_ranks(self._peers, self.clock.groups, self._program.meeting)
            self._inquiry = Inquiry(self._peers, self._turn, absent, now)

    def _position(self, state: str, now: float) -> Position:
        self._follow_meeting(now)
        position = own_position(state, self.clock.groups, self._program)
        position.still = [group.trace.key for group in self.clock.still(now)]
        position.device = self.clock.stuck_device(now)
        position.stalled = [
            stall.group.trace.key for stall in self.clock.stalls(now) if not stall.is_before_abort
        ]
        position.moving = [group.trace.key for group in self.clock.moving(now)]
        position.has_failed = bool(self._failures)
        position.is_busy = self.clock.is_busy(position.threads, now)
        position.timing_out = self.clock.timing_out(now)
        if self._stall is not None and not self._stall.is_routine:
            position.knows_of_abort = self._stall.knows_of_abort
            number, call = self._stall.diagnosis.launched[:2]
            position.notice = call.channel(self._peers.rank), number
            position.has_spoken = self._stall.has_spoken
            position.is_hopeless = self._stall.diagnosis.is_hopeless
        return position

    def _diagnose_alone(self, now: float, as_stalled: bool = False) -> Diagnosis | None:
        """A mismatch, or a wait for a rank that has ended, if this host's knowledge shows one."""
        others = self._known_positions()
        if not any(position.state in (LEFT, KILLED) for position in others.values()):
            return None
        own = self._position(RUNNING, now)
        if as_stalled:
            own.stalled, own.is_busy = list(own.paired), False
        rank, size = self._peers.rank, self._peers.world_size
        return diagnosis_for(rank, explain(others | {rank: own}, size))

    def _known_positions(self) -> dict[int, Position]:
        return self._program.neighbours() | last_positions(self._peers)

    def _group_for(self, diagnosis: Diagnosis) -> WatchedGroup | None:
        key = diagnosis.launched.call.key
        return next((group for group in self.clock.groups if group.trace.key == key), None)

    def _finish_failure(self, diagnosis: Diagnosis | None, has_store: bool) -> None:
        if diagnosis is not None:
            self._report(diagnosis, has_store)
        if self._explained != self.clock.activity():
            self._explained, self._has_a_cause = self.clock.activity(), diagnosis is not None
        self._note_excuse()
        failures, self._failures = self._failures, []
        for done in failures:
            done()

    def _report(self, diagnosis: Diagnosis, has_store: bool) -> None:
        if (group := self._group_for(diagnosis)) is not None:
            self.speaker.report(diagnosis, group, has_store, was_logged=self._knows_of_abort)
            if diagnosis.mismatch is None or diagnosis.mismatch.ends_pairing:
                self.close_stall()
                self.clock.clear(s for s in self.clock.timers() if s.group is group)

    def _open_stall(
        self, diagnosis: Diagnosis, answer: _Answer, now: float, has_store: bool = True
    ) -> None:
        group = self._group_for(diagnosis)
        if group is None or group not in answer.activity:
            return
        callers = {c.thread for c in self._program.last_calls() if c[:2] == diagnosis.launched[:2]}
        waits = {t: since for t, since in answer.waits.items() if t in callers} or answer.waits
        limit = self._program.stall_seconds(group.state)
        starts = [timer.since for timer in answer.stalls if timer.group is group]
        began = min(starts, default=min([now, self.clock.still_since(group), *waits.values()]))
        stall = Stall(diagnosis, group, answer.activity[group], group.trace.paired, waits, began)
        stall.device = answer.device if diagnosis.has_everyone else None
        if self._has_ended_by_now(stall):
            return
        earlier, self._stall = self._stall or stall, stall
        is_new = earlier is stall or earlier.is_routine
        if not diagnosis.is_a_hang:
            stands = not diagnosis.failure or self.speaker.report_failure(
                diagnosis.failure, has_store
            )
            stall.knows_of_abort = diagnosis.times_out or earlier.knows_of_abort
            self._outcomes.close_stall(None)
            if stands and diagnosis.is_hopeless:
                self._exit_at = min(self._exit_at, now + _EXIT_SECONDS)
        elif is_new and not diagnosis.times_out and self._routines.covers(stall, now):
            stall.is_routine = True
        else:
            self._tell(stall, earlier, now)
        # Ask again from time to time: a rank that was only slow may have ended since.
        self._next_inquiry = max(self._next_inquiry, now + limit)
        self._withdraw_if_ended(now)  # The program has run while that was written.
        self._note_excuse()

    def _tell(self, stall: Stall, earlier: Stall, now: float) -> None:
        """Keep the `hang` that the stall would be. If the process is about to end, give it now."""
        diagnosis, state = stall.diagnosis, stall.group.state
        fate = "the job cannot go on" if diagnosis.is_hopeless else "so far it is no error"
        notice = f"stall of {round(now - stall.began, 1):g} s; {fate}"
        has_notice = diagnosis.speaks and not diagnosis.times_out
        is_last_word = diagnosis.times_out and not earlier.knows_of_abort
        problem = diagnosis.problem
        if diagnosis.times_out:
            ending = fate if diagnosis.is_hopeless else _TIMEOUT_IS_NEAR
            problem = replace(problem, detail=f"{problem.detail}\n{ending}")
        stands = self._outcomes.open_stall(
            problem, diagnosis.launched, state, stall.waits, notice if has_notice else None
        )
        if is_due := stands and (diagnosis.is_hopeless or is_last_word):
            self._outcomes.give_hang(is_last_word and diagnosis.speaks, not earlier.was_handed_on)
        stall.was_handed_on = is_due or earlier.was_handed_on
        stall.knows_of_abort = diagnosis.times_out or earlier.knows_of_abort
        stall.has_spoken = diagnosis.speaks or earlier.has_spoken
        stall.was_logged = (stands and diagnosis.speaks) or earlier.was_logged
        if stands and diagnosis.is_hopeless:
            self._exit_at = min(self._exit_at, now + _EXIT_SECONDS)

    def _has_ended_by_now(self, stall: Stall) -> bool:
        if stall.device is not None:
            return stall.device != self._program.device_wait()
        return stall.has_ended(self._program.waiting_since())

    def _withdraw_if_ended(self, now: float) -> None:
        if self._stall is not None and self._has_ended_by_now(self._stall):
            self._routines.learn(self._stall, now)
            self._withdraw(now)

    def _withdraw(self, now: float) -> None:
        if (stall := self._stall) is not None:
            notice = f"the ranks moved on after about {now - stall.began:.0f} s: no error"
            is_watched = stall.group.trace.last_calls is not None  # If not, nothing is known.
            self.close_stall(notice if stall.was_logged and is_watched else None)
