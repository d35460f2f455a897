"""Has a long wait or a failed call of this rank explained, and follows a stall to its end."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from rankguard._audit import budget, messages
from rankguard._audit.inquiry import Inquiry, Ruling, last_positions, ruling_for, ruling_from
from rankguard._audit.messages import Row
from rankguard._audit.open_stall import Routines, Stall
from rankguard._audit.outcomes import Outcomes, Program
from rankguard._audit.pairing_member import PairingMember
from rankguard._audit.peers import Peers
from rankguard._audit.positions import encode_position, own_position
from rankguard._audit.stall_clock import Activity, StallClock, Suspicion
from rankguard._checks.stall import explain
from rankguard._description import KILLED, LEFT, RUNNING, Position

# Before a hopeless rank exits, and its launcher kills the rest, the one that speaks has done so.
_EXIT_SECONDS = 1.0
_PAIRING_SECONDS = 0.2
_TIMEOUT_IS_NEAR = "the timeout is about to run out, and the backend will then abort the process"


class _Answer(NamedTuple):
    """How things stood when this rank last said where it was."""

    activity: dict[PairingMember, Activity]
    waits: dict[int, float]
    stalls: set[Suspicion]
    has_failed: bool


class Watch:
    def __init__(
        self,
        peers: Peers,
        program: Program,
        outcomes: Outcomes,
        partings: Callable[[], dict[str, str]],
    ) -> None:
        self._peers, self._program, self._outcomes = peers, program, outcomes
        self._partings = partings
        self.clock = StallClock(program, peers.world_size)
        self._stall_due = self._abort_due = self._exit_at = math.inf
        self._stall: Stall | None = None
        self._routines = Routines()
        self._looks_for_the_lost = self._has_ended = False
        self._last_look: object = None  # How things stood then.
        self._hurried: set[Suspicion] = set()

        self._turn = 0  # Of the latest inquiry that this rank knows of.
        self._inquiry: Inquiry | None = None  # If this rank was elected to it.
        self._next_inquiry = 0.0
        self._ruling_due = 0.0  # Until then, a ruling is expected.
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
        if now >= self._inquiry_due():
            self._stall_due, self._abort_due = self.clock.next_stalls()  # They are a tick old.
            if now >= self._inquiry_due() and not self._pair_first(now):
                self._call_inquiry(now)
        deadline = self._inquiry.deadline if self._inquiry else math.inf
        return min(self._inquiry_due(), self._exit_at, deadline)

    def tick_without_store(self, now: float) -> None:
        if not self._has_ended:
            self.tick(now)
            self._look_for_the_lost(False, now)
            self._exit_if_due(now)

    def on_departure(self) -> None:
        self._looks_for_the_lost = True

    def forget(self, member: PairingMember) -> None:
        """Its group has been destroyed."""
        self.clock.remove(member)
        if self._stall is not None and self._stall.member is member:
            self.close_stall()

    def on_where(self, sender: int, turn: int, now: float) -> None:
        size = self._peers.world_size
        self._turn = max(self._turn, turn)
        self._ruling_due = now + 2 * budget.longest_silence(size)
        self._next_inquiry = now + budget.interval_after(3, budget.POSITION_BYTES, size)
        self._withdraw_if_ended(now)
        self._answered = self._answer(now)
        neighbours = self._program.neighbours() if self._program.dead_neighbours() else {}
        dead = {r: encode_position(p, r) for r, p in neighbours.items() if p.state == KILLED}
        own = encode_position(self._position(RUNNING, now), self._peers.rank)
        self._peers.post(sender, messages.HERE, "", (turn, own, dead))

    def on_here(self, sender: int, row: Row) -> None:
        if self._inquiry is not None and self._inquiry.turn == row[0]:
            self._inquiry.on_answer(sender, *row[1:])

    def on_ruling(self, row: Row, now: float) -> None:
        self._ruling_due = 0.0
        is_whole, ruling = row[0], row[1] and ruling_from(row[1])
        self.clock.clear(stall for stall in self._answered.stalls if stall.is_last)
        if self._failures and (ruling or self._answered.has_failed):
            self._finish_failure(ruling, has_store=True)
        elif ruling is not None and ruling.mismatch is not None:
            self._report(ruling, has_store=True)
        elif ruling is not None:
            self._open_stall(ruling, self._answered, now)
        elif is_whole:
            self.clock.clear(self._answered.stalls)
            if self._stall and any(s.member is self._stall.member for s in self._answered.stalls):
                self._withdraw(now)

    def on_failure(self, has_store: bool, done: Callable[[], object], now: float) -> None:
        """A call has failed for lack of a peer or of time. Call `done` once that is explained."""
        self._failures.append(done)
        if self._explained == self.clock.activity():
            self._finish_failure(None, has_store)
            return
        # A launcher ends the survivors of a dead rank within moments, so do not wait for others.
        ruling, stall = self._rule_alone(now), self._stall
        if ruling is None and stall is not None and not stall.has_ended(stall.waits):
            ruling = stall.ruling
        if ruling is not None or not has_store:
            self._finish_failure(ruling, has_store)

    def find_the_dead(self, now: float) -> list[int]:
        """The ranks on this host that are newly found dead. A mismatch with one is reported."""
        if not self.clock.has_open_calls:
            return []
        dead = [r for r in self._program.dead_neighbours() if r not in self._peers.departed]
        if dead and (ruling := self._rule_alone(now)) is not None and ruling.mismatch is not None:
            self._report(ruling, has_store=True)
        return dead

    def end(self, has_store: bool, now: float) -> None:
        """The job ends here. A call that is still open may never be made by the others.

        If the store goes meanwhile, this is called again without it.
        """
        if self._has_ended:
            return
        self._withdraw_if_ended(now)
        ruling, stall = None, self._stall if self._stall and not self._stall.is_routine else None
        if self.clock.has_open_calls and self._explained != self.clock.activity():
            ruling = self._rule_alone(now, as_stalled=True)
        if ruling is None or not (ruling.mismatch or ruling.awaits_the_dead):
            # A device may go on waiting for a late rank, inside torch's own teardown.
            is_lost = stall and (stall.ruling.is_doomed or not stall.member.state.on_device)
            ruling = stall.ruling if stall and is_lost else None
        # A thread may listen for messages until its program is done.
        if ruling is not None and not ruling.launched.call.is_message:
            self._report(ruling, has_store)
        self.close_stall()
        self._has_ended = True

    def close_stall(self, notice: str | None = None) -> None:
        if self._stall is not None:
            self._stall, self._next_inquiry = None, 0.0
            self._outcomes.close_stall(notice)

    def last_words(self, now: float) -> bytes:
        return encode_position(self._position(LEFT, now), self._peers.rank, is_brief=True)

    @property
    def _knows_of_abort(self) -> bool:
        return self._stall is not None and self._stall.knows_of_abort

    def _inquiry_due(self) -> float:
        if self._failures:
            return self._ruling_due
        due = max(self._stall_due, self._next_inquiry)
        if not self._knows_of_abort:
            due = min(due, self._abort_due)
        return max(due, self._ruling_due)

    def _answer(self, now: float) -> _Answer:
        activity = dict(zip(self.clock.members, self.clock.activity(), strict=True))
        waits = self._program.waiting_since()
        return _Answer(activity, waits, self.clock.stalls(now), bool(self._failures))

    def _exit_if_due(self, now: float) -> None:
        if now >= self._exit_at:
            self._exit_at = math.inf
            self._withdraw_if_ended(now)
            if (self._stall and self._stall.ruling.is_doomed) or self._is_in_a_mismatch(now):
                self._outcomes.give_up()

    def _look_for_the_lost(self, has_store: bool, now: float) -> None:
        """NCCL may abort as soon as it misses a peer, and tells Python nothing. So speak first."""
        is_due, self._looks_for_the_lost = self._looks_for_the_lost, False
        if not is_due or self._failures or self._knows_of_abort:
            return
        traces = [m.trace for m in self.clock.members if m.state.aborts_at_timeout]
        if not any(trace.begun > trace.paired or trace.messages_begun for trace in traces):
            return
        ended = len(self._peers.last_words) + len(self._program.dead_neighbours())
        look = has_store, ended, self.clock.activity(), [len(trace.posted) for trace in traces]
        if not ended or (look == self._last_look and (has_store or now < self._abort_due)):
            return
        self._last_look, answer = look, self._answer(now)
        ruling = self._rule_alone(now, as_stalled=True)
        if ruling is None or ruling.mismatch or (member := self._member_for(ruling)) is None:
            return
        if member.state.aborts_at_timeout and (ruling.is_doomed or ruling.times_out):
            ruling = ruling._replace(speaks=self._speaks(ruling, has_store), times_out=True)
            self._open_stall(ruling, answer, now)

    def _pair_first(self, now: float) -> bool:
        """Have the open calls paired, if that is still to do: it may explain or end the wait."""
        stalls = self.clock.stalls(now)
        if self._failures or self._hurried >= stalls or now >= self._abort_due:
            return False
        self._hurried = stalls
        for member in {stall.member for stall in stalls}:
            member.hurry()
        self._next_inquiry = now + _PAIRING_SECONDS + budget.usual_lag(self._peers.world_size)
        return True

    def _call_inquiry(self, now: float) -> None:
        self._turn += 1
        self._ruling_due = now + 2 * budget.longest_silence(self._peers.world_size)
        if self._peers.mailbox.is_first_to(f"inquire/{self._turn}"):
            self._inquiry = Inquiry(self._peers, self._turn, now)

    def _position(self, state: str, now: float) -> Position:
        position = own_position(state, self.clock.members, self._program, self._partings())
        position.stalled = [
            stall.member.trace.key for stall in self.clock.stalls(now) if not stall.is_last
        ]
        position.moving = [member.trace.key for member in self.clock.moving(now)]
        position.has_failed = bool(self._failures)
        position.is_busy = self.clock.is_busy(position.threads, now)
        position.timing_out = self.clock.timing_out(now)
        if self._stall is not None and not self._stall.is_routine:
            position.knows_of_abort = self._stall.knows_of_abort
            number, call = self._stall.ruling.launched[:2]
            position.notice = call.channel(self._peers.rank), number
            position.has_spoken = self._stall.has_spoken
            position.is_doomed = self._stall.ruling.is_doomed
        return position

    def _rule_alone(self, now: float, as_stalled: bool = False) -> Ruling | None:
        """A mismatch, or a wait for a rank that has ended, if this host's knowledge shows one."""
        others = self._program.neighbours() | last_positions(self._peers)
        if not any(position.state in (LEFT, KILLED) for position in others.values()):
            return None
        own = self._position(RUNNING, now)
        if as_stalled:
            own.stalled, own.is_busy = list(own.paired), False
        return ruling_for(self._peers.rank, explain(others | {self._peers.rank: own}))

    def _member_for(self, ruling: Ruling) -> PairingMember | None:
        key = ruling.launched.call.key
        return next((member for member in self.clock.members if member.trace.key == key), None)

    def _finish_failure(self, ruling: Ruling | None, has_store: bool) -> None:
        if ruling is not None:
            self._report(ruling, has_store)
        self._explained = self.clock.activity()
        failures, self._failures = self._failures, []
        for done in failures:
            done()

    def _report(self, ruling: Ruling, has_store: bool) -> None:
        """A hang starts as a warning. The reporter makes it an error if the process then fails."""
        if (member := self._member_for(ruling)) is not None:
            number, call = ruling.launched[:2]
            was_logged = ruling.mismatch is None and self._knows_of_abort
            speaks = not was_logged and self._speaks(ruling, has_store)
            if ruling.mismatch is not None:
                member.on_mismatch(number, call, ruling.mismatch, ruling.problem, speaks)
            else:
                hang = replace(ruling.problem, severity="warning")
                self._outcomes.report(hang, call, member.state, number, speaks)
            if ruling.mismatch is None or ruling.mismatch.ends_pairing:
                self.close_stall()
                self.clock.clear(s for s in self.clock.suspicions() if s.member is member)

    def _speaks(self, ruling: Ruling, has_store: bool) -> bool:
        """One of the ranks that each come to this ruling does; with no store, one on each host."""
        number, call = ruling.launched[:2]
        channel = call.channel(self._peers.rank)
        if has_store:
            return self._peers.mailbox.is_first_to(f"explain/{channel}/{number}")
        lower = (p for rank, p in self._program.neighbours().items() if rank < self._peers.rank)
        return not any(p.state != KILLED and p.counts.get(channel) == number for p in lower)

    def _open_stall(self, ruling: Ruling, answer: _Answer, now: float) -> None:
        member = self._member_for(ruling)
        if member is None or member not in answer.activity:
            return
        callers = {c.thread for c in self._program.last_calls() if c[:2] == ruling.launched[:2]}
        waits = {t: since for t, since in answer.waits.items() if t in callers} or answer.waits
        limit = self._program.stall_seconds(member.state)
        starts = [suspicion.since for suspicion in answer.stalls if suspicion.member is member]
        began = min(starts, default=min([now, self.clock.still_since(member), *waits.values()]))
        stall = Stall(ruling, member, answer.activity[member], member.trace.paired, waits, began)
        if stall.has_ended(self._program.waiting_since()):
            return
        earlier, self._stall = self._stall or stall, stall
        is_new = earlier is stall or earlier.is_routine
        if is_new and not ruling.times_out and self._routines.covers(stall, now):
            stall.is_routine = True
        else:
            self._tell(stall, earlier, now)
        # Ask again from time to time: a rank that was only slow may have ended since.
        self._next_inquiry = max(self._next_inquiry, now + limit)
        self._withdraw_if_ended(now)  # The program has run while that was written.

    def _tell(self, stall: Stall, earlier: Stall, now: float) -> None:
        """Keep the `hang` that the stall would be. If the process is about to end, give it now."""
        ruling, state = stall.ruling, stall.member.state
        fate = "the job cannot go on" if ruling.is_doomed else "so far it is no error"
        notice = f"stall of {round(now - stall.began, 1):g} s; {fate}"
        has_notice = ruling.speaks and not ruling.times_out
        is_last_word = ruling.times_out and not earlier.knows_of_abort
        problem = ruling.problem
        if ruling.times_out:
            ending = fate if ruling.is_doomed else _TIMEOUT_IS_NEAR
            problem = replace(problem, detail=f"{problem.detail}\n{ending}")
        stands = self._outcomes.open_stall(
            problem, ruling.launched, state, stall.waits, notice if has_notice else None
        )
        if is_due := stands and (ruling.is_doomed or is_last_word):
            self._outcomes.give_hang(is_last_word and ruling.speaks, not earlier.was_handed_on)
        stall.was_handed_on = is_due or earlier.was_handed_on
        stall.knows_of_abort = ruling.times_out or earlier.knows_of_abort
        stall.has_spoken = ruling.speaks or earlier.has_spoken
        stall.was_logged = (stands and ruling.speaks) or earlier.was_logged
        if stands and ruling.is_doomed:
            self._exit_at = min(self._exit_at, now + _EXIT_SECONDS)

    def _withdraw_if_ended(self, now: float) -> None:
        if self._stall is not None and self._stall.has_ended(self._program.waiting_since()):
            self._routines.learn(self._stall, now)
            self._withdraw(now)

    def _withdraw(self, now: float) -> None:
        if (stall := self._stall) is not None:
            notice = f"the ranks moved on after about {now - stall.began:.0f} s: no error"
            is_watched = stall.member.trace.last_calls is not None  # If not, nothing is known.
            self.close_stall(notice if stall.was_logged and is_watched else None)

    def _is_in_a_mismatch(self, now: float) -> bool:
        """Whether the program waits in a call that is known to be mismatched."""
        for member in self.clock.members:
            if member.mismatched is None or now < self.clock.still_since(member) + _EXIT_SECONDS:
                continue
            (number, call, _, _), cannot_complete = member.mismatched
            if cannot_complete and member.state.on_device:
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
