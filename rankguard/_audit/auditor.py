"""One process's part in the protocol. It has no thread, clock or store, so it can be simulated."""

from __future__ import annotations

import enum
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

from rankguard import _reasons as reasons
from rankguard._audit import budget, messages
from rankguard._audit.collector import Collector
from rankguard._audit.member import Member, Outcomes
from rankguard._audit.messages import Row, Section, decode
from rankguard._audit.peers import Mailbox, Peers
from rankguard._journal.group import GroupState
from rankguard._journal.record import Record, State

_MOST_HELD_SECTIONS = 1 << 14
_MOST_DROPPED_KEYS = 1024


class Scope(enum.IntEnum):
    """Which calls a settlement covers. Each includes those before it."""

    ARRIVED = 0  # Those whose bytes are here, so that their senders are known to have come.
    COMPLETED = 1
    COLLECTED = 2  # Also those that this rank compares for others.
    LAUNCHED = 3


@dataclass(eq=False)
class Settlement:
    """A request for the verdicts on each group's calls, up to a number."""

    through: dict[GroupState, int]  # A group is taken out once it is settled.
    scope: Scope
    done: Callable[[], object]
    records: dict[GroupState, list[Record]] = field(default_factory=dict)

    def covers(self, record: Record) -> bool:
        if self.scope is Scope.LAUNCHED:
            return True
        if record.state is State.IN_FLIGHT or record.waiter is not None:
            return False
        return self.scope > Scope.ARRIVED or record.has_arrived


@dataclass(eq=False)
class _Part:
    member: Member
    collector: Collector
    group_ranks: dict[int, int]  # By global rank.


class Auditor:
    """Its methods only post rows. `step` delivers them."""

    def __init__(self, mailbox: Mailbox, rank: int, world_size: int, outcomes: Outcomes) -> None:
        self._peers, self._outcomes = Peers(mailbox, rank, world_size), outcomes
        self._parts: dict[str, _Part] = {}
        self._busy: dict[Member, None] = {}
        # Mail about groups that this rank has not made yet, and its senders.
        self._held: deque[tuple[int, Section]] = deque(maxlen=_MOST_HELD_SECTIONS)
        self._dropped: deque[str] = deque(maxlen=_MOST_DROPPED_KEYS)
        self._settlements: list[Settlement] = []
        self._store_users: set[int] = set()
        self._on_store_free: Callable[[], object] | None = None
        self._all_started = False
        self._next_tick = self._next_round = self._last_event = 0.0
        self.interval = budget.TICK_SECONDS

    def open(self, state: GroupState, now: float) -> None:
        ranks = state.group.global_ranks
        part = self._parts[state.key] = _Part(
            Member(state, self._peers, self._outcomes),
            Collector(state.group, state.key, self._peers),
            {rank: member for member, rank in enumerate(ranks)},
        )
        for rank in self._peers.departed.keys() & part.group_ranks.keys():
            part.collector.on_departure(part.group_ranks[rank], now)
        held, self._held = self._held, deque(maxlen=_MOST_HELD_SECTIONS)
        for sender, section in held:
            self._receive(sender, [section], now)
        self._note_if_all_started()

    def drop(self, state: GroupState, reason: str, now: float) -> None:
        """Stop auditing a group. What is still open is counted with `reason`."""
        if (part := self._parts.get(state.key)) is not None:
            part.member.leave_tags(now)
            self._exchange_with_self(now)
            part.member.abandon(reason)
            del self._parts[state.key]
            self._dropped.append(state.key)

    def notice(self, state: GroupState, now: float) -> None:
        """The program has launched a call that someone is waiting for."""
        if (part := self._parts.get(state.key)) is not None:
            self._busy[part.member] = None
            self._last_event = now

    def hurry(self, state: GroupState, record: Record, now: float) -> None:
        if (part := self._parts.get(state.key)) is not None:
            part.member.hurry([record], now)
            self.notice(state, now)

    def settle(self, settlement: Settlement, now: float) -> None:
        for state, through in settlement.through.items():
            if (part := self._parts.get(state.key)) is not None:
                records = [r for r in part.member.records(now) if r.number <= through]
                records = settlement.records[state] = list(filter(settlement.covers, records))
                part.member.hurry(records, now)
                self.notice(state, now)
                if settlement.scope >= Scope.COLLECTED:
                    part.collector.hurry()
        self._settlements.append(settlement)

    def close_store(self, done: Callable[[], object], now: float) -> None:
        """Tell all ranks that the store is about to go. `done` is called once none needs it."""
        peers = self._peers
        self._store_users = set(filter(peers.is_reachable, range(peers.world_size))) - {peers.rank}
        self._on_store_free = done
        for rank in self._store_users:
            peers.post(rank, messages.STORE_CLOSING, "", ())

    def leave(self, job_goes_on: bool, now: float) -> None:
        """Say this process's last word."""
        self._note_if_all_started()
        for part in self._parts.values():
            part.member.leave_tags(now)
        self._exchange_with_self(now)
        self._peers.flush()
        self._peers.mailbox.leave(messages.farewell(job_goes_on))

    def abandon(self, reason: str, unopened: Iterable[GroupState] = ()) -> None:
        """Count each completed call that is still open with `reason`. It does not use the store."""
        members = [part.member for part in list(self._parts.values())]
        for member in members + [Member(s, self._peers, self._outcomes) for s in unopened]:
            member.abandon(reason)

    def step(self, mail: Iterable[tuple[int, bytes]], now: float) -> float:
        """Take in `mail`, and send what is due. Returns the longest wait before the next step."""
        for sender, message in mail:
            self._peers.departed.pop(sender, None)  # Only an earlier process of that rank had left.
            self._receive(sender, decode(message), now)
            self._last_event = now
        if now >= self._next_tick:
            self._tick(now)
        self._exchange_with_self(now)
        if self._settlements:
            self._settlements = [s for s in self._settlements if not self._finish_if_settled(s)]
        self._peers.flush()
        if self._on_store_free is not None and not self._store_users:
            self._on_store_free()
            self._on_store_free = None
        pause = self._next_tick - now
        if self._busy:  # Nothing wakes us when a device delivers, or a call completes.
            pause = min(pause, max((now - self._last_event) / 8, 5e-4), 0.05)
        return pause

    def _exchange_with_self(self, now: float) -> None:
        while True:
            if self._busy:
                self._busy = {member: None for member in self._busy if member.advance(now)}
            if not (sections := self._peers.take_own()):
                return
            self._peers.flush()  # Our own verdicts may run the program's logging handlers.
            self._receive(self._peers.rank, sections, now)

    def _receive(self, sender: int, sections: list[Section], now: float) -> None:
        for kind, key, rows in sections:
            if not key:
                self._on_process_event(kind, sender, rows[0], now)
            elif (part := self._parts.get(key)) is None:
                self._on_unknown_group(sender, (kind, key, rows))
            elif kind in _TO_COLLECTOR:
                _TO_COLLECTOR[kind](part.collector, part.group_ranks[sender], rows, now)
            elif kind == messages.ASK:
                part.member.on_asks(sender, rows, now)
                self._busy[part.member] = None
            else:
                part.member.on_answers(kind, rows, now)

    def _on_unknown_group(self, sender: int, section: Section) -> None:
        kind, key, rows = section
        if key not in self._dropped:
            self._held.append((sender, section))
            return
        for number, *_ in rows:
            if kind == messages.ASK:
                self._peers.post(sender, messages.BLANK, key, (number,))
            elif kind in (messages.SUMMARY, messages.TAG, messages.WANT):
                self._peers.post(sender, messages.FAILED, key, (number, reasons.TAGS_LOST))

    def _on_process_event(self, kind: int, sender: int, row: Row, now: float) -> None:
        if kind == messages.STORE_CLOSING:
            states = [part.member.state for part in self._parts.values()]
            reply = partial(self._peers.post, sender, messages.SETTLED, "", ())
            self.settle(Settlement({s: s.launched for s in states}, Scope.LAUNCHED, reply), now)
            return
        self._store_users.discard(sender)
        if kind == messages.LEAVING:
            (self._peers.departed[sender],) = row
            for part in self._parts.values():
                if sender in part.group_ranks:
                    part.collector.on_departure(part.group_ranks[sender], now)
                    part.member.on_departure(sender, now)

    def _tick(self, now: float) -> None:
        is_first, self._next_tick = not self._next_tick, now + budget.TICK_SECONDS
        if now >= self._next_round and not is_first:
            self._post_round(now)
        lost_before = now - budget.lost_after(self.interval)
        for part in self._parts.values():
            part.member.tick(now, lost_before)
            part.collector.tick(lost_before)
        self._note_if_all_started()

    def _post_round(self, now: float) -> None:
        exchanges: set[tuple[bool, int]] = set()
        nbytes = 0
        for part in self._parts.values():
            member = part.member
            member.post_round(now, now - budget.overdue_after(self.interval))
            exchanges |= member.round_exchanges
            nbytes += member.round_bytes
            member.round_exchanges.clear()
        if exchanges:
            self.interval = budget.interval_after(
                2 * len(exchanges), nbytes, self._peers.world_size
            )
            self._next_round = now + self.interval

    def _finish_if_settled(self, settlement: Settlement) -> bool:
        for state in list(settlement.through):
            part, records = self._parts.get(state.key), settlement.records.get(state, [])
            while part is not None and records and part.member.is_settled(records[-1]):
                records.pop()
            collects = settlement.scope is Scope.COLLECTED and part and not part.collector.is_idle
            if part is None or not (records or collects):
                del settlement.through[state]
        if not settlement.through:
            settlement.done()
        return not settlement.through

    def _note_if_all_started(self) -> None:
        states = (part.member.state for part in self._parts.values())
        size = self._peers.world_size
        if not self._all_started and any(s.all_arrived and s.group.size == size for s in states):
            self._all_started = True
            self._peers.mailbox.note_all_started()


_TO_COLLECTOR = {
    messages.SUMMARY: Collector.on_summaries,
    messages.TAG: Collector.on_tags,
    messages.BLANK: Collector.on_blanks,
    messages.WANT: Collector.on_wants,
}
