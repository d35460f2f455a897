"""One process's part in the audit. It has no thread, clock or store, so it can be simulated."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Protocol

from rankguard._exchange import budget
from rankguard._exchange.check import Skip
from rankguard._exchange.exchange import Exchange
from rankguard._exchange.messages import (
    DoneWithStore,
    Explained,
    Here,
    Leaving,
    Message,
    Pieces,
    Question,
    StoreClosing,
    Where,
    one_piece,
)
from rankguard._exchange.peers import Mailbox, Peers
from rankguard._hangs.program import Program
from rankguard._hangs.watch import Watch, WatchOutcomes
from rankguard._model import reasons
from rankguard._model.description import decode_description
from rankguard._model.status import NO_ANSWER, RankStatus
from rankguard._record.group import GroupState
from rankguard._runtime.checks import GroupChecks
from rankguard._runtime.settlement import Scope, Settlement


class Host(WatchOutcomes, Program, Protocol):
    """The process that the auditor runs in."""

    def add_findings_and_pace(self, status: RankStatus) -> None: ...


class Auditor:
    """Its methods only post messages. `step` delivers them."""

    def __init__(self, mailbox: Mailbox, rank: int, world_size: int, host: Host) -> None:
        self._peers, self._host = Peers(mailbox, rank, world_size), host
        self._pieces = Pieces()
        self.exchange = Exchange(self._peers)
        self.watch = Watch(self._peers, host, host)
        self._groups: dict[GroupState, GroupChecks] = {}
        self._settlements: list[Settlement] = []
        self._store_users: set[int] = set()
        self._on_store_free: Callable[[], object] | None = None
        self._all_started = self._looks_for_the_dead = False
        self._next_tick = self._last_event = 0.0
        self._question = self._answered = 0  # The latest from `rankguard status`.

    def open(self, state: GroupState, now: float) -> None:
        self.exchange.open(self.follow(state, now).roles, now)
        self._note_if_all_started()

    def follow(self, state: GroupState, now: float) -> GroupChecks:
        """The part of `open` that needs no store. A mismatch with a dead rank can then be found."""
        if state not in self._groups:
            self._groups[state] = GroupChecks(state, self._peers, self._host)
            self.watch.clock.add(self._groups[state].watched, now)
        return self._groups[state]

    def drop(self, state: GroupState, now: float) -> None:
        """Stop auditing a group that is being destroyed."""
        if (group := self._groups.get(state)) is not None:
            state.refuse(reasons.TAGS_LOST)
            self._leave_groups([group], Skip(reasons.TAGS_LOST, is_final=True), now)
            self._abandon(group, reasons.TAGS_LOST)
            self.exchange.forget(group.roles)
            self.watch.forget(group.watched)
            del self._groups[state]
            decode_description.cache_clear()  # Or the calls of past groups would fill it.

    def hurry(self, state: GroupState, now: float) -> None:
        """The program has launched a call that it, or another rank's, is about to wait for."""
        if (group := self._groups.get(state)) is not None:
            self.exchange.hurry(group.roles.calls, now)
            self._last_event = now

    def request(self, state: GroupState, number: int, now: float) -> None:
        """The program is waiting for a call's verdict, which the peers may not send unasked."""
        if (group := self._groups.get(state)) is not None:
            group.roles.calls.request(number)
            self.hurry(state, now)

    def settle(self, settlement: Settlement, now: float) -> None:
        for state in settlement.through:
            if (group := self._groups.get(state)) is not None:
                group.note_arrivals()
                settlement.start(group)
                self.exchange.keep_looking(group.roles.calls, now)
        self._settlements.append(settlement)
        self._last_event = now

    def look_for_the_dead(self, now: float) -> None:
        """Have the next step find the ranks on this host that have died, so we do not wait."""
        self._looks_for_the_dead = True

    def close_store(self, done: Callable[[], object], now: float) -> None:
        """Tell all ranks that the store is about to go. `done` is called once none needs it."""
        peers = self._peers
        self._store_users = set(filter(peers.is_reachable, range(peers.world_size))) - {peers.rank}
        self._on_store_free = done
        message = StoreClosing(self.watch.last_position(now))
        for rank in self._store_users:
            peers.post(rank, message)

    def leave(self, job_goes_on: bool, now: float) -> None:
        """Send this process's last messages."""
        self._note_if_all_started()
        self._leave_groups(self._groups.values(), None, now)
        if job_goes_on:
            self.watch.close_stall()
        else:
            self.watch.end(has_store=True, now=now)
        self._peers.flush()
        status = self.watch.status(has_left=True, now=now)
        if job_goes_on:
            status.state, status.detail = NO_ANSWER, "its guard has been switched off"
        self._publish(status)
        position = None if job_goes_on else self.watch.last_position(now)
        leaving = Leaving(job_goes_on, position, self.exchange.collected())
        self._peers.mailbox.leave(one_piece(leaving))

    def abandon(self, reason: str) -> None:
        """Count each completed call that is still open with `reason`. It does not use the store."""
        for group in list(self._groups.values()):
            self._abandon(group, reason)

    def step(self, mail: Iterable[tuple[int, bytes]], now: float) -> float:
        """Take in `mail`, and send what is due. Returns the longest wait before the next step."""
        peers = self._peers
        for sender, piece in mail:
            if peers.departed.pop(sender, None):  # Only an earlier process of that rank had left.
                peers.last_positions.pop(sender, None)
            for message in self._pieces.add(sender, piece):
                self._receive(sender, message, now)
            self._last_event = now
        if self._question > self._answered:
            self._answered = self._question
            self._publish(self.watch.status(has_left=False, now=now))
        if now >= self._next_tick:
            self._tick(now)
        if self._looks_for_the_dead:  # After the mail, which may hold their last positions.
            self._looks_for_the_dead = False
            for rank in self.watch.find_the_dead(now):
                self._receive(rank, Leaving(False, None, {}), now)
        due = min(self._exchange_with_self(now), self.watch.advance(now), self._next_tick)
        if self._settlements:
            self._settlements = [s for s in self._settlements if not self._finish_if_settled(s)]
        if peers.has_own_mail:
            self._exchange_with_self(now)
            due = now
        peers.flush()
        if self._on_store_free is not None and not self._store_users:
            self._on_store_free()
            self._on_store_free = None
        pause = max(due - now, 0.0)
        # Nothing wakes this thread when a device delivers, or when a call completes.
        if self.exchange.awaits_values or self._awaits_a_device():
            pause = min(pause, max((now - self._last_event) / 8, 5e-4), 0.05)
        return pause

    def _publish(self, status: RankStatus) -> None:
        status.question = self._answered
        self._host.add_findings_and_pace(status)
        self._peers.mailbox.publish(status)

    def _exchange_with_self(self, now: float) -> float:
        """Returns when the exchange will next have something to do."""
        while True:
            due = self.exchange.advance(now)
            if not (messages := self._peers.take_own()):
                return due
            self._peers.flush()  # Our own verdicts may run the program's logging handlers.
            for message in messages:
                self._receive(self._peers.rank, message, now)

    def _receive(self, sender: int, message: Message, now: float) -> None:
        if isinstance(message, Where):
            self.watch.on_where(sender, message.turn, now)
        elif isinstance(message, Here):
            self.watch.on_here(sender, message)
        elif isinstance(message, Explained):
            self.watch.on_explained(message, now)
        elif isinstance(message, Question):
            self._question = max(self._question, message.number)
        elif isinstance(message, StoreClosing):
            self._peers.last_positions[sender] = message.position
            through = {state: state.trace.launched for state in self._groups}
            reply = partial(self._peers.post, sender, DoneWithStore())
            self.settle(Settlement(through, Scope.LAUNCHED, reply, covers_all_checks=True), now)
        elif isinstance(message, DoneWithStore):
            self._store_users.discard(sender)
        elif isinstance(message, Leaving):
            self._store_users.discard(sender)
            self._peers.departed[sender] = message
            if message.position is not None:
                self._peers.last_positions[sender] = message.position
            self.exchange.on_departure(sender, now)
            self.watch.on_departure()
        else:
            self.exchange.receive(sender, message, now)

    def _leave_groups(self, groups: Collection[GroupChecks], skip: Skip | None, now: float) -> None:
        """Post all that the peers may still need. With `skip`, this process stays in the job."""
        for member in [member for group in groups for member in group.roles.members()]:
            member.leave()
        self._exchange_with_self(now)
        for collector in [each for group in groups for each in group.roles.collectors.values()]:
            collector.close(skip, now)
        self._exchange_with_self(now)

    def _abandon(self, group: GroupChecks, reason: str) -> None:
        group.state.refuse(reason)
        for member in group.roles.members():
            member.abandon(Skip(reason, is_final=True))
        for check in group.deliveries:
            check.abandon(reason)

    def _tick(self, now: float) -> None:
        self._next_tick = now + budget.TICK_SECONDS
        for group in self._groups.values():
            group.note_arrivals()
            group.conclude_ready()
        self.exchange.tick(now)
        self.watch.tick(now)
        self._looks_for_the_dead |= self.watch.clock.is_held_up(now)
        self._note_if_all_started()

    def _finish_if_settled(self, settlement: Settlement) -> bool:
        for state in list(settlement.through):
            if (group := self._groups.get(state)) is None or settlement.is_settled(group):
                del settlement.through[state]
        if not settlement.through:
            settlement.done()
        return not settlement.through

    def _awaits_a_device(self) -> bool:
        return any(settlement.awaits_a_device for settlement in self._settlements)

    def _note_if_all_started(self) -> None:
        size = self._peers.world_size
        groups = (state for state in self._groups if state.group.size == size)
        if not self._all_started and any(state.channels.all_started for state in groups):
            self._all_started = True
            self._peers.mailbox.note_all_started()
