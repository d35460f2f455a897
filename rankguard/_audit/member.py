"""This rank's side of one group's audit: it reports its records, and takes in the answers."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from rankguard import _reasons as reasons
from rankguard._audit import budget, messages
from rankguard._audit.answers import Answer, Balanced, Failure, Tags
from rankguard._audit.collector import usual_collector
from rankguard._audit.messages import Known, Row, decode
from rankguard._audit.outcomes import Outcomes
from rankguard._audit.peers import Peers
from rankguard._audit.summaries import can_summarise, summarise
from rankguard._audit.tags import WINDOW, make_tag
from rankguard._journal.group import GroupState
from rankguard._journal.record import Record, State, peek

_MOST_EARLY_ANSWERS = 4096
# What a call adds to a round, there and back, apart from a tag's digests or samples.
_SUMMARY_BYTES, _TAG_BYTES = 20, 250


class _Posted(enum.IntEnum):
    NOTHING = 0
    SUMMARY = 1
    TAG = 2


@dataclass(slots=True)
class _Entry:
    record: Record
    collector: int  # A global rank.
    posted: _Posted = _Posted.NOTHING
    posted_at: float | None = None  # When a round first found its output read.
    wanted: tuple[int, bool] | None = None  # With what proof and urgency it was asked after.

    @property
    def is_done(self) -> bool:
        """Whether the call has been counted, and no peer can need more of it."""
        record = self.record
        return record.state is State.CLOSED and (
            record.answer is not None or self.posted is _Posted.TAG
        )


class _Duty(NamedTuple):
    """A call that is to be reported as soon as possible."""

    collector: int | None  # Whom to tell if there is no record of it.
    needs_tag: bool
    since: float
    urgent: bool = True  # If not, it waits for the next round.
    wants_answer: bool = False  # Someone here is waiting for it.


class Member:
    def __init__(self, state: GroupState, peers: Peers, outcomes: Outcomes) -> None:
        self.state, self._peers, self._outcomes = state, peers, outcomes
        self._ranks = state.group.global_ranks
        self._usual_collector = self._ranks[usual_collector(state.key, len(self._ranks))]
        self._entries: dict[int, _Entry] = {}
        self._duties: dict[int, _Duty] = {}
        self._early_answers: dict[int, Answer] = {}
        self._absence: Failure | None = None
        # The last round's exchanges, each a message and its reply, as whether the collector began
        # it and who that is; and their bytes.
        self.round_exchanges: set[tuple[bool, int]] = set()
        self.round_bytes = 0

    def records(self, now: float) -> list[Record]:
        """Those that this rank or its peers are not done with."""
        self._take_journal(now)
        return [entry.record for entry in self._entries.values()]

    def is_settled(self, record: Record) -> bool:
        """Whether the store has nothing more to do for `record`."""
        entry = self._entries.get(record.number)
        awaits_device = record.state is State.MEASURED and record.waiter is None
        if entry is None or entry.is_done:
            return True
        return record.answer is not None and not awaits_device

    def hurry(self, records: Iterable[Record], now: float) -> None:
        """Report `records` now, and have the collector ask the other members to do the same."""
        for record in records:
            duty = self._duties.get(record.number) or _Duty(None, False, now)
            self._duties[record.number] = duty._replace(urgent=True, wants_answer=True)

    def on_asks(self, collector: int, rows: list[Row], now: float) -> None:
        self.round_exchanges.add((True, collector))
        for number, needs_tag, urgent in rows:
            duty = self._duties.get(number) or _Duty(None, False, now, urgent)
            needs_tag, urgent = needs_tag or duty.needs_tag, urgent or duty.urgent
            self._duties[number] = _Duty(
                collector, needs_tag, duty.since, urgent, duty.wants_answer
            )

    def on_answers(self, kind: int, rows: list[Row], now: float) -> None:
        launched = self.state.launched
        self._take_journal(now)
        for number, *fields in rows:
            answer: Answer
            if kind == messages.FAILED:
                answer = Failure(*fields)
            else:
                answer = Tags(*decode(*fields)) if kind == messages.TAGS else Balanced(*fields)
                self.state.stalled = False
            if (entry := self._entries.get(number)) is not None:
                self._deliver(entry, answer)
            elif number > launched and len(self._early_answers) < _MOST_EARLY_ANSWERS:
                self._early_answers.setdefault(number, answer)  # A scatter's root may run ahead.

    def on_departure(self, rank: int, now: float) -> None:
        self._take_journal(now)
        for entry in list(self._entries.values()):
            if entry.collector == rank and entry.record.answer is None:
                self._can_reach(entry)

    def advance(self, now: float, in_round: bool = False) -> bool:
        """Do the duties that can be done. Returns whether one needs another look soon."""
        state, look_again = self.state, False
        # Before the count is read, lest a launch slip by.
        state.launch_awaited = bool(self._duties)
        launched = state.launched
        self._take_journal(now)
        for number, duty in list(self._duties.items()):
            if not (duty.urgent or in_round):
                continue
            if (entry := self._entries.get(number)) is not None:
                done = self._do(entry, duty, now)
                look_again |= not done
            else:
                done = number <= launched or state.refusal == reasons.OUT_OF_STEP
                if done and duty.collector is not None:
                    self._peers.post(duty.collector, messages.BLANK, state.key, (number,))
            if done:
                del self._duties[number]
        state.launch_awaited = bool(self._duties)
        return look_again

    def post_round(self, now: float, overdue_before: float) -> None:
        """Report the calls that have completed, and ask after the answers that are overdue."""
        self.round_bytes = 0  # What someone waited for is not paced.
        self.advance(now, in_round=True)
        for entry in list(self._entries.values()):
            record = entry.record
            if record.state is State.IN_FLIGHT or record.answer is not None:
                continue
            # A device may wait for a late rank for as long as it likes.
            if entry.posted_at is None and not record.awaits_download:
                entry.posted_at = now
            if not entry.posted:
                self._post(entry, needs_tag=False)
            elif entry.posted_at is not None and entry.posted_at < overdue_before:
                self._want(entry, urgent=False)

    def tick(self, now: float, lost_before: float) -> None:
        """Conclude what has become ready, give up on what is lost, and free what is done."""
        self._take_journal(now)
        for entry in list(self._entries.values()):
            if entry.posted_at is not None and entry.posted_at < lost_before:
                self._deliver(entry, Failure(reasons.TAGS_LOST))
            elif entry.record.answer is not None or entry.posted is _Posted.TAG:
                self._conclude_if_ready(entry)
        self._duties = {n: duty for n, duty in self._duties.items() if duty.since >= lost_before}

    def leave_tags(self, now: float) -> None:
        """Post each tag that a peer may still need."""
        self._take_journal(now)
        for entry in list(self._entries.values()):
            if entry.record.answer is None and entry.posted < _Posted.TAG:
                self._post(entry, needs_tag=True)

    def abandon(self, reason: str) -> None:
        """Expect no more answers."""
        self.state.refuse(reason)
        self._take_journal(now=0.0)
        for entry in list(self._entries.values()):
            self._deliver(entry, Failure(reason))
            if entry.record.state is State.MEASURED and entry.record.waiter is None:
                entry.record.give_up(reason)  # Its device never delivered.
                self._release_if_done(entry)

    def _take_journal(self, now: float) -> None:
        state = self.state
        while state.journal:
            record = state.journal.popleft()
            route = record.plan.route
            collector = self._ranks[route.root] if route.pattern.rooted else self._usual_collector
            entry = self._entries[record.number] = _Entry(record, collector)
            if record.number in self._early_answers:
                self._deliver(entry, self._early_answers.pop(record.number))
            elif record.waiter is not None and state.all_arrived:
                duty = self._duties.get(record.number) or _Duty(None, True, now)
                self._duties[record.number] = duty._replace(needs_tag=True, urgent=True)

    def _do(self, entry: _Entry, duty: _Duty, now: float) -> bool:
        record = entry.record
        if record.answer is not None:
            return self._conclude_if_ready(entry)
        if entry.posted < (_Posted.TAG if duty.needs_tag else _Posted.SUMMARY):
            # One tag makes all the members send theirs, so a summary is worth a moment's wait.
            if not duty.needs_tag and self._summary_is_to_come(record):
                if now < duty.since + budget.usual_lag(len(self._ranks)):
                    return False
                duty = duty._replace(needs_tag=True)
            if not self._post(entry, duty.needs_tag):
                return record.answer is not None
        if duty.wants_answer:
            return self._want(entry, urgent=True)
        return True

    @staticmethod
    def _summary_is_to_come(record: Record) -> bool:
        unread = record.state is not State.CLOSED and peek(record.held) is None
        return unread and can_summarise(record.plan)

    def _post(self, entry: _Entry, needs_tag: bool) -> bool:
        """Post the summary, or else the tag. Returns False if that has to wait."""
        record, state = entry.record, self.state
        plan, sent = record.plan, peek(record.sent)
        if sent is None and record.sent is not None:
            return False
        pattern, summary = plan.route.pattern, None
        if not needs_tag:
            if (held := peek(record.held)) is None and self._summary_is_to_come(record):
                return False
            if sent and held and record.state is State.MEASURED:
                summary = summarise(plan, state.origin, sent, held)
        if not self._can_reach(entry):
            return False
        if summary is not None:
            row: Row = record.number, plan.form, summary, plan.site.signature
            self._send(entry, messages.SUMMARY, row, _SUMMARY_BYTES)
            entry.posted = _Posted.SUMMARY
            return True
        if plan.route.sends(plan.group.rank):
            tag = make_tag(plan, state.origin_for(record.number), sent) if sent else None
            row = record.number, plan.form, record.state is not State.CLOSED, tag
            # A scatter's root speaks for each receiver, who gets a window of the digests.
            nbytes = min(len(sent or b""), 8 * WINDOW) if pattern.rooted else 3 * len(sent or b"")
            self._send(entry, messages.TAG, row, _TAG_BYTES + nbytes)
        entry.posted = _Posted.TAG
        self._release_if_done(entry)
        return True

    def _want(self, entry: _Entry, urgent: bool) -> bool:
        """Returns False while the device has yet to show whether the bytes have arrived."""
        record = entry.record
        is_read = not record.awaits_download
        known = Known.STARTED if self.state.all_arrived else Known.NOTHING
        wanted = int(Known.LAUNCHED if record.has_arrived else known), urgent
        is_news = entry.wanted is None or wanted[0] > entry.wanted[0] or urgent > entry.wanted[1]
        if is_news and record.state is not State.CLOSED and self._can_reach(entry):
            entry.wanted = wanted
            row = record.number, record.plan.form, *wanted
            self._send(entry, messages.WANT, row, _SUMMARY_BYTES)
        return is_read

    def _send(self, entry: _Entry, kind: int, row: Row, nbytes: int) -> None:
        self._peers.post(entry.collector, kind, self.state.key, row)
        self.round_exchanges.add((False, entry.collector))
        self.round_bytes += nbytes

    def _can_reach(self, entry: _Entry) -> bool:
        """Whether the record's collector can be written to. If it never can, the record fails."""
        state, record = self.state, entry.record
        if not state.all_arrived and record.has_arrived and not record.plan.route.pattern.rooted:
            state.all_arrived = True
        has_arrived = state.all_arrived or record.has_arrived
        if self._absence is None and self._peers.is_reachable(entry.collector):
            return True
        failure = self._absence or self._peers.why_unreachable(
            state.group, entry.collector, has_arrived
        )
        if failure is not None:
            self._deliver(entry, failure)
        return False

    def _deliver(self, entry: _Entry, answer: Answer) -> None:
        record = entry.record
        if record.answer is None:
            if type(answer) is Failure and answer.reason == reasons.INACTIVE:
                self._absence = answer
                self.state.explanation = answer.explanation
                self._outcomes.warn_inactive(record.plan.op.name, record.plan.site, self.state)
                self.state.refuse(*answer)
            elif type(answer) is Failure and answer.reason == reasons.OUT_OF_STEP:
                self.state.slip_at(record.number)
            record.answer = answer
            if (waiter := record.waiter) is not None:
                waiter.ring()
        self._conclude_if_ready(entry)

    def _conclude_if_ready(self, entry: _Entry) -> bool:
        """Returns False while the record has its answer, but its device has yet to deliver."""
        record = entry.record
        # The program sets the waiter before this state and clears it after the next, so the state
        # is read on both sides of it.
        is_ours = record.state is State.MEASURED and record.waiter is None
        if is_ours and record.state is State.MEASURED and record.answer is not None:
            if peek(record.held) is None:
                return False
            self._outcomes.conclude(record, self.state)
        self._release_if_done(entry)
        return True

    def _release_if_done(self, entry: _Entry) -> None:
        if entry.is_done and self._entries.pop(entry.record.number, None) is not None:
            self._outcomes.release(entry.record)
