"""One process's part in the protocol. It has no thread, clock or store, so it can be simulated."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Iterable
from functools import partial

from rankguard import _reasons as reasons
from rankguard._audit import budget, messages
from rankguard._audit.answers import Failure
from rankguard._audit.evidence_collector import EvidenceCollector
from rankguard._audit.evidence_member import EvidenceMember
from rankguard._audit.group_audit import GroupAudit
from rankguard._audit.member import Member
from rankguard._audit.messages import Row, Section, decode
from rankguard._audit.outcomes import Outcomes, Program
from rankguard._audit.pairing_collector import PairingCollector
from rankguard._audit.peers import Mailbox, Peers
from rankguard._audit.settlement import Scope, Settlement
from rankguard._audit.watch import Watch
from rankguard._description import decode_description
from rankguard._journal.group import GroupState
from rankguard._journal.record import Record

_MOST_HELD_SECTIONS = 1 << 14
_MOST_DROPPED_KEYS = 1024

_Role = PairingCollector | EvidenceCollector | EvidenceMember


class Auditor:
    """Its methods only post rows. `step` delivers them."""

    def __init__(
        self, mailbox: Mailbox, rank: int, world_size: int, outcomes: Outcomes, program: Program
    ) -> None:
        self._peers, self._outcomes = Peers(mailbox, rank, world_size), outcomes
        self.watch = Watch(self._peers, program, outcomes, self._partings)
        self._active: dict[_Role, None] = {}  # Those that have work to do.
        self._parts: dict[str, GroupAudit] = {}
        self._busy: dict[Member, None] = {}
        # Mail about groups that this rank has not made yet, and its senders.
        self._held: deque[tuple[int, Section]] = deque(maxlen=_MOST_HELD_SECTIONS)
        self._dropped: deque[str] = deque(maxlen=_MOST_DROPPED_KEYS)
        self._settlements: list[Settlement] = []
        self._store_users: set[int] = set()
        self._on_store_free: Callable[[], object] | None = None
        self._all_started = self._looks_for_the_dead = False
        self._next_tick = self._next_round = self._last_event = 0.0
        self.interval = budget.TICK_SECONDS

    def open(self, state: GroupState, now: float) -> None:
        part = self._parts[state.key] = GroupAudit(state, self._peers, self._outcomes)
        self.watch.clock.add(part.pairing, now)
        held, self._held = self._held, deque(maxlen=_MOST_HELD_SECTIONS)
        for sender, section in held:
            self._receive(sender, [section], now)
        for rank in self._peers.departed.keys() & part.group_ranks.keys():
            self._on_departure(part, rank, now)
        self._note_if_all_started()

    def drop(self, state: GroupState, reason: str, now: float) -> None:
        """Stop auditing a group. What is still open is counted with `reason`."""
        if (part := self._parts.get(state.key)) is not None:
            self._leave_groups([part], now, reasons.TAGS_LOST)
            part.member.abandon(reason)
            part.pairing.end_after(0, Failure(reason))
            self.watch.forget(part.pairing)
            del self._parts[state.key]
            self._dropped.append(state.key)
            decode_description.cache_clear()  # Or the calls of past groups would fill it.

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
        for state in settlement.through:
            if (part := self._parts.get(state.key)) is not None:
                settlement.start(part, now)
                self.notice(state, now)
        self._settlements.append(settlement)

    def look_for_the_dead(self, now: float) -> None:
        """Have the next step find the ranks on this host that have died, lest we wait for them."""
        self._looks_for_the_dead = True

    def close_store(self, done: Callable[[], object], now: float) -> None:
        """Tell all ranks that the store is about to go. `done` is called once none needs it."""
        peers = self._peers
        self._store_users = set(filter(peers.is_reachable, range(peers.world_size))) - {peers.rank}
        self._on_store_free = done
        row = (self.watch.last_words(now),)
        for rank in self._store_users:
            peers.post(rank, messages.STORE_CLOSING, "", row)

    def leave(self, job_goes_on: bool, now: float) -> None:
        """Say this process's last word."""
        self._note_if_all_started()
        self._leave_groups(self._parts.values(), now, None)
        if job_goes_on:
            self.watch.close_stall()
        else:
            self.watch.end(has_store=True, now=now)
        self._peers.flush()
        position = None if job_goes_on else self.watch.last_words(now)
        calls = {key: part.state.trace.launched for key, part in self._parts.items() if part.pairer}
        self._peers.mailbox.leave(messages.farewell(job_goes_on, position, calls))

    def abandon(self, reason: str, unopened: Iterable[GroupState] = ()) -> None:
        """Count each completed call that is still open with `reason`. It does not use the store."""
        members = [part.member for part in list(self._parts.values())]
        for member in members + [Member(s, self._peers, self._outcomes) for s in unopened]:
            member.abandon(reason)
        for part in list(self._parts.values()):
            part.pairing.end_after(0, Failure(reason))

    def step(self, mail: Iterable[tuple[int, bytes]], now: float) -> float:
        """Take in `mail`, and send what is due. Returns the longest wait before the next step."""
        for sender, message in mail:
            if sender in self._peers.departed:  # Only an earlier process of that rank had left.
                del self._peers.departed[sender]
                self._peers.last_words.pop(sender, None)
                del self._peers.calls_made[sender]
            self._receive(sender, decode(message), now)
            self._last_event = now
        if now >= self._next_tick:
            self._tick(now)
        if self._looks_for_the_dead:  # After the mail, which may hold their last words.
            self._looks_for_the_dead = False
            for rank in self.watch.find_the_dead(now):
                self._on_process_event(messages.LEAVING, rank, (False, None, {}), now)
        self._exchange_with_self(now)
        due = self.watch.advance(now)
        if self._peers.has_own_mail:
            self._exchange_with_self(now)
            due = now
        if self._settlements:
            self._settlements = [s for s in self._settlements if not self._finish_if_settled(s)]
            due = now if self._peers.has_own_mail else due
        self._peers.flush()
        if self._on_store_free is not None and not self._store_users:
            self._on_store_free()
            self._on_store_free = None
        pause = max(min(self._next_tick, due) - now, 0.0)
        if self._active:
            pause = min(pause, 0.05)
        if self._busy:  # Nothing wakes us when a device delivers, or a call completes.
            pause = min(pause, max((now - self._last_event) / 8, 5e-4), 0.05)
        return pause

    def _exchange_with_self(self, now: float) -> None:
        while True:
            if self._busy:
                self._busy = {member: None for member in self._busy if member.advance(now)}
            if self._active:
                self._active = {role: None for role in self._active if role.advance(now)}
            if not (sections := self._peers.take_own()):
                return
            self._peers.flush()  # Our own verdicts may run the program's logging handlers.
            self._receive(self._peers.rank, sections, now)

    def _receive(self, sender: int, sections: list[Section], now: float) -> None:
        for kind, key, rows in sections:
            if not key:
                for row in rows:
                    self._on_process_event(kind, sender, row, now)
            elif (part := self._parts.get(key)) is None:
                self._on_unknown_group(sender, (kind, key, rows))
            else:
                part.receive(sender, kind, rows, now)
                if kind == messages.ASK:
                    self._busy[part.member] = None
                elif kind == messages.CALLS and part.pairer is not None:
                    self._active[part.pairer] = None
                elif kind == messages.EVIDENCE and part.comparer is not None:
                    self._active[part.comparer] = None
                elif kind == messages.SHOW:
                    self._active[part.evidence] = None

    def _on_unknown_group(self, sender: int, section: Section) -> None:
        kind, key, rows = section
        if key not in self._dropped:
            self._held.append((sender, section))
            return
        for number, *rest in rows:
            if kind == messages.SHOW:
                self._peers.post(sender, messages.EVIDENCE, key, ((), None, number))
            elif kind == messages.EVIDENCE and (request := rest[0]) is not None:
                self._peers.post(sender, messages.FOUND, key, ((), request[0]))
            elif kind == messages.ASK:
                self._peers.post(sender, messages.BLANK, key, (number,))
            elif kind == messages.CALLS:
                self._peers.post(sender, messages.PAIRED, key, (0, 0, {}, (0, reasons.TAGS_LOST)))
            elif kind in (messages.SUMMARY, messages.TAG, messages.WANT):
                self._peers.post(sender, messages.FAILED, key, (number, reasons.TAGS_LOST))

    def _on_process_event(self, kind: int, sender: int, row: Row, now: float) -> None:
        if kind == messages.WHERE:
            self.watch.on_where(sender, row[0], now)
        elif kind == messages.HERE:
            self.watch.on_here(sender, row)
        elif kind == messages.RULING:
            self.watch.on_ruling(row, now)
        elif kind == messages.STORE_CLOSING:
            (self._peers.last_words[sender],) = row
            through = {p.state: p.state.launched for p in self._parts.values()}
            reply = partial(self._peers.post, sender, messages.SETTLED, "", ())
            self.settle(Settlement(through, Scope.LAUNCHED, reply, pairs=True), now)
        else:
            self._store_users.discard(sender)
        if kind == messages.LEAVING:
            self._peers.departed[sender], position, self._peers.calls_made[sender] = row
            if position is not None:
                self._peers.last_words[sender] = position
            for part in self._parts.values():
                if sender in part.group_ranks:
                    self._on_departure(part, sender, now)
            self.watch.on_departure()

    def _on_departure(self, part: GroupAudit, rank: int, now: float) -> None:
        part.on_departure(rank, now)
        self._active |= dict.fromkeys(part.sole_collectors)

    def _leave_groups(self, parts: Collection[GroupAudit], now: float, reason: str | None) -> None:
        """Post all that the peers may still need. With a `reason`, this process stays."""
        for part in parts:
            part.member.leave_tags(now)
            part.pairing.post(end=reason)
            part.evidence.post()
        self._exchange_with_self(now)
        for part in parts:
            for collector in part.sole_collectors:
                collector.close()
        self._exchange_with_self(now)

    def _partings(self) -> dict[str, str]:
        return {p.pairing.trace.key: p.pairer.parting for p in self._parts.values() if p.pairer}

    def _tick(self, now: float) -> None:
        is_first, self._next_tick = not self._next_tick, now + budget.TICK_SECONDS
        if now >= self._next_round and not is_first:
            self._post_round(now)
        lost_before = now - budget.lost_after(self.interval)
        for part in self._parts.values():
            part.tick(now, lost_before)
        self.watch.tick(now)
        self._looks_for_the_dead |= self.watch.clock.is_held_up(now)
        self._note_if_all_started()

    def _post_round(self, now: float) -> None:
        exchanges: set[tuple[bool, int]] = set()
        nbytes = pairings = 0
        for part in self._parts.values():
            member = part.member
            member.post_round(now, now - budget.overdue_after(self.interval))
            exchanges |= member.round_exchanges
            nbytes += member.round_bytes
            member.round_exchanges.clear()
            part.pairing.post_round()
            # Their answers come in a message of their own.
            if posted := part.pairing.round_bytes + part.evidence.post():
                exchanges.add((False, part.pairing.collector))
                nbytes, pairings, part.pairing.round_bytes = nbytes + posted, pairings + 1, 0
        if exchanges:
            count = 2 * len(exchanges) + pairings
            self.interval = budget.interval_after(count, nbytes, self._peers.world_size)
            self._next_round = now + self.interval

    def _finish_if_settled(self, settlement: Settlement) -> bool:
        for state in list(settlement.through):
            if (part := self._parts.get(state.key)) is None or settlement.is_settled(part):
                del settlement.through[state]
        if not settlement.through:
            settlement.done()
        return not settlement.through

    def _note_if_all_started(self) -> None:
        states = (part.state for part in self._parts.values())
        size = self._peers.world_size
        if not self._all_started and any(s.all_arrived and s.group.size == size for s in states):
            self._all_started = True
            self._peers.mailbox.note_all_started()
