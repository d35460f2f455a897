"""Notices that this rank has waited long, has that explained, and follows it to its end."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from rankguard._audit import budget, messages
from rankguard._audit.inquiry import Inquiry, Ruling, last_positions, ruling_for, ruling_from
from rankguard._audit.messages import Row
from rankguard._audit.outcomes import Outcomes, Program
from rankguard._audit.pairing_member import PairingMember
from rankguard._audit.peers import Peers
from rankguard._audit.positions import encode_position, own_position
from rankguard._checks.stall import explain
from rankguard._description import KILLED, LEFT, RUNNING, Position
from rankguard._journal.trace import Trace

# Before a hopeless rank exits, and its launcher kills the rest, the one that speaks has done so.
_EXIT_SECONDS = 1.0


def _activity(trace: Trace) -> tuple[int, int]:
    return trace.begun, trace.messages_begun


@dataclass
class _Stall:
    ruling: Ruling
    member: PairingMember
    activity: tuple[int, int]
    paired: int
    waits: Mapping[int, float]  # The threads that were in a wait, and since when.
    began: float
    was_logged: bool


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
        # For each group: its activity when it was last seen to change, and when that was.
        self.members: dict[PairingMember, tuple[tuple[int, int], float]] = {}
        self._turn = 0  # Of the latest inquiry that this rank knows of.
        self._inquiry: Inquiry | None = None
        self._next_inquiry = 0.0
        self._ruling_due = 0.0  # Until then, a ruling is expected.
        self._answered: tuple[object, bool] | None = None  # In what state, and whether as failed.
        self._cleared: object = None  # A state in which this rank was found not to be waiting.
        self._stall: _Stall | None = None
        self._failures: list[Callable[[], object]] = []  # To call once they are explained.
        self._explained: object = None  # The state in which the last failure was.
        self._exit_at = math.inf

    def add(self, member: PairingMember, now: float) -> None:
        self.members[member] = _activity(member.trace), now

    def remove(self, member: PairingMember) -> None:
        del self.members[member]

    def tick(self, now: float) -> None:
        for member, (activity, _) in self.members.items():
            if activity != _activity(member.trace):
                self.members[member] = _activity(member.trace), now
        if self._stall is not None and self._has_moved_on(self._stall):
            self._withdraw(now)
        if self._exit_at == math.inf and any(self._is_blocked(m, now) for m in self.members):
            self._exit_at = now + _EXIT_SECONDS

    def advance(self, now: float) -> float:
        """Do what is due. Returns when something will be, unless mail or a tick comes first."""
        if self._inquiry is not None and self._inquiry.is_complete(now):
            inquiry, self._inquiry = self._inquiry, None
            inquiry.conclude(self._position(RUNNING, now), self._program.neighbours())
        if now >= self._exit_at:
            self._exit_at = math.inf
            is_doomed = self._stall is not None and self._stall.ruling.is_doomed
            if (is_doomed and not self._has_moved_on(self._stall)) or any(  # type: ignore[arg-type]
                self._is_blocked(member, now) for member in self.members
            ):
                self._outcomes.give_up()
        due = max(self._stall_time(), self._next_inquiry, self._ruling_due)
        if self._failures:
            due = self._ruling_due
        if now >= due:
            self._call_inquiry(now)
            due = self._ruling_due
        return min(due, self._exit_at, self._inquiry.deadline if self._inquiry else math.inf)

    def on_where(self, sender: int, turn: int, now: float) -> None:
        size = self._peers.world_size
        self._turn = max(self._turn, turn)
        self._ruling_due = now + 2 * budget.longest_silence(size)
        self._next_inquiry = now + budget.interval_after(3, budget.POSITION_BYTES, size)
        self._answered = self._state(), bool(self._failures)
        dead = self._program.dead_neighbours() and self._program.neighbours()
        row = (
            turn,
            encode_position(self._position(RUNNING, now), self._peers.rank),
            {r: encode_position(p, r) for r, p in (dead or {}).items() if p.state == KILLED},
        )
        self._peers.post(sender, messages.HERE, "", row)

    def on_here(self, sender: int, row: Row) -> None:
        if self._inquiry is not None and self._inquiry.turn == row[0]:
            self._inquiry.on_answer(sender, *row[1:])

    def on_ruling(self, row: Row, now: float) -> None:
        self._ruling_due = 0.0
        state, as_failed = self._answered or (None, False)
        ruling = ruling_from(row)
        if self._failures and (ruling or as_failed):
            self._finish_failure(ruling, has_store=True)
        elif ruling is not None and ruling.mismatch is not None:
            self._report(ruling, has_store=True)
        elif state == self._state():  # Otherwise the program has moved on since our answer.
            if ruling is not None:
                self._open_stall(ruling, now)
            elif self._waited(now) is not None:
                self._cleared = state
                self._withdraw(now)

    def on_failure(self, has_store: bool, done: Callable[[], object], now: float) -> None:
        """A call has failed for lack of a peer or of time. Call `done` once that is explained."""
        self._failures.append(done)
        if self._explained == self._state()[0]:
            self._finish_failure(None, has_store)
            return
        # A launcher ends the survivors of a dead rank within moments, so do not wait for others.
        ruling, stall = self._rule_alone(now), self._stall
        if ruling is None and stall is not None and stall.paired == stall.member.trace.paired:
            ruling = stall.ruling
        if ruling is not None or not has_store:
            self._finish_failure(ruling, has_store)

    def is_waiting(self, now: float) -> bool:
        """Whether some group has stood still since the last tick, with a call that is open."""
        return any(
            m.trace.begun > m.trace.paired and at < now for m, (_, at) in self.members.items()
        )

    def forget_stall(self) -> None:
        self._close_stall(None)

    def look_for_the_dead(self, now: float) -> list[int]:
        """The ranks on this host that have just been found dead. A mismatch is reported."""
        if all(m.trace.begun <= m.trace.paired for m in self.members):
            return []
        dead = [r for r in self._program.dead_neighbours() if r not in self._peers.departed]
        if dead and (ruling := self._rule_alone(now)) is not None and ruling.mismatch is not None:
            self._report(ruling, has_store=True)
        return dead

    def end(self, has_store: bool, now: float) -> None:
        """The job ends here. A call that is still open may never be made by the others."""
        if (stall := self._stall) is not None and self._has_moved_on(stall):
            self._withdraw(now)
        if self._explained == self._state()[0]:
            return
        ruling = None
        if any(m.trace.begun > m.trace.paired for m in self.members):
            ruling = self._rule_alone(now, as_stalled=True)
        # A device may go on waiting for a late rank, inside torch's own teardown.
        if ruling is None and (stall := self._stall) is not None:
            ruling = (
                stall.ruling
                if stall.ruling.awaits_the_dead or not stall.member.state.on_device
                else None
            )
        if ruling is not None:
            self._report(ruling, has_store)
        self._close_stall(None)

    def last_words(self, now: float) -> bytes:
        return encode_position(self._position(LEFT, now), self._peers.rank, is_brief=True)

    def _state(self) -> tuple[object, object]:
        """It changes whenever the program launches a call, or enters or leaves a wait."""
        return [_activity(m.trace) for m in self.members], self._program.waiting_since()

    def _stall_time(self) -> float:
        """When this rank will have waited for long enough, if it goes on as it is."""
        began, waits = math.inf, self._program.waiting_since()
        devices = [m for m in self.members if m.state.on_device and any(_activity(m.trace))]
        for member, (activity, since) in self.members.items():
            trace = member.trace
            if trace.last_calls is None or activity != _activity(trace) or not any(activity):
                continue
            seconds = self._program.stall_seconds(member.state)
            # A device may be stuck though every rank has launched the same.
            if trace.begun > trace.paired or (member in devices and (devices[1:] or activity[1])):
                began = min(began, since + seconds)
            elif waits:
                began = min(began, max(since, min(waits.values())) + seconds)
        return math.inf if began < math.inf and self._cleared == self._state() else began

    def _waited(self, now: float) -> float | None:
        due = self._stall_time()
        limits = (self._program.stall_seconds(member.state) for member in self.members)
        return now - due + min(limits, default=0.0) if now >= due else None

    def _call_inquiry(self, now: float) -> None:
        self._turn += 1
        self._ruling_due = now + 2 * budget.longest_silence(self._peers.world_size)
        if self._peers.mailbox.is_first_to(f"inquire/{self._turn}"):
            self._inquiry = Inquiry(self._peers, self._turn, now)

    def _position(self, state: str, now: float) -> Position:
        position = own_position(state, self.members, self._program, self._partings())
        position.waited, position.has_failed = self._waited(now), bool(self._failures)
        position.has_notice = self._stall is not None
        position.is_doomed = self._stall is not None and self._stall.ruling.is_doomed
        return position

    def _rule_alone(self, now: float, as_stalled: bool = False) -> Ruling | None:
        """A mismatch, or a wait for a rank that has ended, if this host's knowledge shows one."""
        own = self._position(RUNNING, now)
        own.waited = 0.0 if as_stalled else own.waited
        others = self._program.neighbours() | last_positions(self._peers)
        if not any(position.state in (LEFT, KILLED) for position in others.values()):
            return None
        return ruling_for(self._peers.rank, explain(others | {self._peers.rank: own}))

    def _speaks(self, ruling: Ruling, has_store: bool) -> bool:
        """One of the ranks that each come to this ruling does; with no store, one on each host."""
        number, call = ruling.launched[:2]
        if has_store:
            channel = call.channel(self._peers.rank)
            return self._peers.mailbox.is_first_to(f"explain/{channel}/{number}")
        return not any(
            rank < self._peers.rank
            and other.state != KILLED
            and other.counts.get(call.key) == number
            for rank, other in self._program.neighbours().items()
        )

    def _member_for(self, ruling: Ruling) -> PairingMember | None:
        return next((m for m in self.members if m.trace.key == ruling.launched.call.key), None)

    def _finish_failure(self, ruling: Ruling | None, has_store: bool) -> None:
        if ruling is not None:
            self._report(ruling, has_store)
        self._explained = self._state()[0]
        failures, self._failures = self._failures, []
        for done in failures:
            done()

    def _report(self, ruling: Ruling, has_store: bool) -> None:
        if (member := self._member_for(ruling)) is not None:
            (number, call), speaks = ruling.launched[:2], self._speaks(ruling, has_store)
            if ruling.mismatch is not None:
                member.on_mismatch(number, call, ruling.mismatch, ruling.problem, speaks)
            else:
                self._outcomes.report(ruling.problem, call, member.state, number, speaks)
            self._close_stall(None)
            self._cleared = self._state()

    def _open_stall(self, ruling: Ruling, now: float) -> None:
        if (member := self._member_for(ruling)) is None:
            return
        earlier, notice = self._stall, None
        waited = self._waited(now) or self._program.stall_seconds(member.state)
        if ruling.speaks:
            fate = "the job cannot go on" if ruling.is_doomed else "so far it is no error"
            notice = f"stall of {round(waited, 1):g} s; {fate}"
        stands = self._outcomes.open_stall(ruling.problem, ruling.launched, member.state, notice)
        self._stall = _Stall(
            ruling,
            member,
            _activity(member.trace),
            member.trace.paired,
            self._program.waiting_since(),
            earlier.began if earlier else now - waited,
            (stands and ruling.speaks) or (earlier is not None and earlier.was_logged),
        )
        if stands and ruling.is_doomed:
            self._exit_at = min(self._exit_at, now + _EXIT_SECONDS)
        # Ask again from time to time: a rank that was only slow may have ended since.
        self._next_inquiry = max(
            self._next_inquiry, now + self._program.stall_seconds(member.state)
        )

    def _has_moved_on(self, stall: _Stall) -> bool:
        trace, (number, call) = stall.member.trace, stall.ruling.launched[:2]
        if stall.activity != _activity(trace):
            return True
        if not call.is_message and stall.paired < number <= trace.paired:
            return True
        waits = self._program.waiting_since()
        return bool(stall.waits) and all(waits.get(t) != since for t, since in stall.waits.items())

    def _is_blocked(self, member: PairingMember, now: float) -> bool:
        """Whether the program is waiting in a call that is known to be mismatched."""
        if member.blocked is None or now < self.members[member][1] + _EXIT_SECONDS:
            return False
        number, call = member.blocked[:2]
        if member.state.on_device:
            return True
        is_open = number == member.trace.begun or not call.blocking
        return is_open and bool(self._program.threads(self._program.last_calls()).waiting)

    def _withdraw(self, now: float) -> None:
        if (stall := self._stall) is not None:
            notice = f"the ranks moved on after about {now - stall.began:.0f} s: all is well"
            self._close_stall(notice if stall.was_logged else None)

    def _close_stall(self, notice: str | None) -> None:
        if self._stall is not None:
            self._stall, self._next_inquiry = None, 0.0
            self._outcomes.close_stall(notice)
