"""Has a long wait or a failed call of this rank explained, and follows a stall to its end."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from rankguard._exchange import budget
from rankguard._exchange.messages import Explained, Here
from rankguard._exchange.peers import Peers
from rankguard._hangs.group import WatchedGroup
from rankguard._hangs.inquiry import (
    Diagnosis,
    Inquiry,
    diagnosis_for,
    diagnosis_from,
    last_positions,
)
from rankguard._hangs.open_stall import Routines, Stall
from rankguard._hangs.positions import encode_position, own_position
from rankguard._hangs.program import Program, StallOutcomes
from rankguard._hangs.stall import explain
from rankguard._hangs.stall_clock import Activity, StallClock, Timer
from rankguard._model.description import KILLED, LEFT, RUNNING, Position

# Before a hopeless rank exits, and its launcher kills the rest, the one that speaks has done so.
_EXIT_SECONDS = 1.0
_PAIRING_SECONDS = 0.2
_TIMEOUT_IS_NEAR = "the timeout is about to run out, and the backend will then abort the process"


class _Answer(NamedTuple):
    """How things stood when this rank last said where it was."""

    activity: dict[WatchedGroup, Activity]
    waits: dict[int, float]
    stalls: set[Timer]
    has_failed: bool


class Watch:
    def __init__(
        self,
        peers: Peers,
        program: Program,
        outcomes: StallOutcomes,
    ) -> None:
        self._peers, self._program, self._outcomes = peers, program, outcomes
        self.clock = StallClock(program, peers.world_size)
        self._stall_due = self._abort_due = self._exit_at = math.inf
        self._stall: Stall | None = None
        self._routines = Routines()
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

    def tick(self, now: float) -> None:
        self.clock.tick(now)
        self._stall_due, self._abort_due = self.clock.next_stalls()
        self._withdraw_if_ended(now)
        self._looks_for_the_lost = True
        if self._exit_at == math.inf and self._is_in_a_mismatch(now):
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
        self._answered = self._answer(now)
        neighbours = self._program.neighbours() if self._program.dead_neighbours() else {}
        dead = {r: encode_position(p, r) for r, p in neighbours.items() if p.state == KILLED}
        own = encode_position(self._position(RUNNING, now), self._peers.rank)
        self._peers.post(sender, Here(turn, own, dead))

    def on_here(self, sender: int, here: Here) -> None:
        if self._inquiry is not None and self._inquiry.turn == here.turn:
            self._inquiry.on_answer(sender, here.position, here.dead)

    def on_explained(self, explained: Explained, now: float) -> None:
        self._diagnosis_due = 0.0
        diagnosis = diagnosis_from(explained.diagnosis) if explained.diagnosis else None
        self.clock.clear(stall for stall in self._answered.stalls if stall.is_before_abort)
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
        self._failures.append(done)
        if self._explained == self.clock.activity():
            self._finish_failure(None, has_store)
            return
        # A launcher ends the survivors of a dead rank within moments, so do not wait for others.
        diagnosis, stall = self._diagnose_alone(now), self._stall
        if diagnosis is None and stall is not None and not stall.has_ended(stall.waits):
            diagnosis = stall.diagnosis
        if diagnosis is not None or not has_store:
            self._finish_failure(diagnosis, has_store)

    def find_the_dead(self, now: float) -> list[int]:
        """The ranks on this host that are newly found dead. A mismatch with one is reported."""
        if not self.clock.has_open_calls:
            return []
        dead = [r for r in self._program.dead_neighbours() if r not in self._peers.departed]
        diagnosis = self._diagnose_alone(now) if dead else None
        if diagnosis is not None and diagnosis.mismatch is not None:
            self._report(diagnosis, has_store=True)
        return dead

    def end(self, has_store: bool, now: float) -> None:
        """The job ends here. A call that is still open may never be made by the others.

        If the store goes meanwhile, this is called again without it.
        """
        if self._has_ended:
            return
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
            self._report(diagnosis, has_store)
        self.close_stall()
        self._has_ended = True

    def close_stall(self, notice: str | None = None) -> None:
        if self._stall is not None:
            self._stall, self._next_inquiry = None, 0.0
            self._outcomes.close_stall(notice)

    def last_position(self, now: float) -> bytes:
        return encode_position(self._position(LEFT, now), self._peers.rank, is_brief=True)

    @property
    def _knows_of_abort(self) -> bool:
        return self._stall is not None and self._stall.knows_of_abort

    def _inquiry_due(self) -> float:
        if self._failures:
            return self._diagnosis_due
        due = max(self._stall_due, self._next_inquiry)
        if not self._knows_of_abort:
            due = min(due, self._abort_due)
        return max(due, self._diagnosis_due)

    def _answer(self, now: float) -> _Answer:
        activity = dict(zip(self.clock.groups, self.clock.activity(), strict=True))
        waits = self._program.waiting_since()
        return _Answer(activity, waits, self.clock.stalls(now), bool(self._failures))

    def _exit_if_due(self, now: float) -> None:
        if now >= self._exit_at:
            self._exit_at = math.inf
            self._withdraw_if_ended(now)
            if (self._stall and self._stall.diagnosis.is_hopeless) or self._is_in_a_mismatch(now):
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
        if group.state.aborts_at_timeout and (diagnosis.is_hopeless or diagnosis.times_out):
            diagnosis = diagnosis._replace(
                speaks=self._speaks(diagnosis, has_store), times_out=True
            )
            self._open_stall(diagnosis, answer, now)

    def _pair_first(self, now: float) -> bool:
        """Have the open calls paired, if that is still to do: it may explain or end the wait."""
        stalls = self.clock.stalls(now)
        if self._failures or self._hurried >= stalls or now >= self._abort_due:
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
            self._inquiry = Inquiry(self._peers, self._turn, now)

    def _position(self, state: str, now: float) -> Position:
        position = own_position(state, self.clock.groups, self._program)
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
        others = self._program.neighbours() | last_positions(self._peers)
        if not any(position.state in (LEFT, KILLED) for position in others.values()):
            return None
        own = self._position(RUNNING, now)
        if as_stalled:
            own.stalled, own.is_busy = list(own.paired), False
        return diagnosis_for(self._peers.rank, explain(others | {self._peers.rank: own}))

    def _group_for(self, diagnosis: Diagnosis) -> WatchedGroup | None:
        key = diagnosis.launched.call.key
        return next((group for group in self.clock.groups if group.trace.key == key), None)

    def _finish_failure(self, diagnosis: Diagnosis | None, has_store: bool) -> None:
        if diagnosis is not None:
            self._report(diagnosis, has_store)
        self._explained = self.clock.activity()
        failures, self._failures = self._failures, []
        for done in failures:
            done()

    def _report(self, diagnosis: Diagnosis, has_store: bool) -> None:
        """A hang starts as a warning. The reporter makes it an error if the process then fails."""
        if (group := self._group_for(diagnosis)) is not None:
            number, call = diagnosis.launched[:2]
            was_logged = diagnosis.mismatch is None and self._knows_of_abort
            speaks = not was_logged and self._speaks(diagnosis, has_store)
            if diagnosis.mismatch is not None and call.is_message:
                group.pairing.report(number, call, diagnosis.problem, speaks)
            elif diagnosis.mismatch is not None:
                group.pairing.on_mismatch(
                    number, call, diagnosis.mismatch, diagnosis.problem, speaks
                )
            else:
                hang = replace(diagnosis.problem, severity="warning")
                group.pairing.report(number, call, hang, speaks)
            if diagnosis.mismatch is None or diagnosis.mismatch.ends_pairing:
                self.close_stall()
                self.clock.clear(s for s in self.clock.timers() if s.group is group)

    def _speaks(self, diagnosis: Diagnosis, has_store: bool) -> bool:
        """True on exactly one of the ranks with this diagnosis. With no store, one on each host."""
        number, call = diagnosis.launched[:2]
        channel = call.channel(self._peers.rank)
        if has_store:
            return self._peers.mailbox.is_first_to(f"explain/{channel}/{number}")
        lower = (p for rank, p in self._program.neighbours().items() if rank < self._peers.rank)
        return not any(p.state != KILLED and p.counts.get(channel) == number for p in lower)

    def _open_stall(self, diagnosis: Diagnosis, answer: _Answer, now: float) -> None:
        group = self._group_for(diagnosis)
        if group is None or group not in answer.activity:
            return
        callers = {c.thread for c in self._program.last_calls() if c[:2] == diagnosis.launched[:2]}
        waits = {t: since for t, since in answer.waits.items() if t in callers} or answer.waits
        limit = self._program.stall_seconds(group.state)
        starts = [timer.since for timer in answer.stalls if timer.group is group]
        began = min(starts, default=min([now, self.clock.still_since(group), *waits.values()]))
        stall = Stall(diagnosis, group, answer.activity[group], group.trace.paired, waits, began)
        if stall.has_ended(self._program.waiting_since()):
            return
        earlier, self._stall = self._stall or stall, stall
        is_new = earlier is stall or earlier.is_routine
        if is_new and not diagnosis.times_out and self._routines.covers(stall, now):
            stall.is_routine = True
        else:
            self._tell(stall, earlier, now)
        # Ask again from time to time: a rank that was only slow may have ended since.
        self._next_inquiry = max(self._next_inquiry, now + limit)
        self._withdraw_if_ended(now)  # The program has run while that was written.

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

    def _withdraw_if_ended(self, now: float) -> None:
        if self._stall is not None and self._stall.has_ended(self._program.waiting_since()):
            self._routines.learn(self._stall, now)
            self._withdraw(now)

    def _withdraw(self, now: float) -> None:
        if (stall := self._stall) is not None:
            notice = f"the ranks moved on after about {now - stall.began:.0f} s: no error"
            is_watched = stall.group.trace.last_calls is not None  # If not, nothing is known.
            self.close_stall(notice if stall.was_logged and is_watched else None)

    def _is_in_a_mismatch(self, now: float) -> bool:
        """Whether the program waits in a call that is known to be mismatched."""
        for group in self.clock.groups:
            if (
                group.pairing.mismatched is None
                or now < self.clock.still_since(group) + _EXIT_SECONDS
            ):
                continue
            (number, call, _, _), cannot_complete = group.pairing.mismatched
            if cannot_complete and group.state.on_device:
                return True
            calls = self._program.last_calls()
            waiting = self._program.threads(calls).waiting
            last = {launched.thread: launched for launched in calls}
            if waiting and cannot_complete and not call.blocking:
                return True
            if any(
                t in last and (last[t].number, last[t].call.key) == (number, call.key)
                for t in waiting
            ):
                return True
        return False
