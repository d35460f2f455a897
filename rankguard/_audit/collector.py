"""The rank that compares a call for the rest: its root, or else one member of the group."""

from __future__ import annotations

from dataclasses import dataclass, field

from xxhash import xxh3_64_intdigest

from rankguard import _reasons as reasons
from rankguard._audit import budget, messages
from rankguard._audit.answers import Failure
from rankguard._audit.messages import Known, Row, encode
from rankguard._audit.peers import Peers
from rankguard._audit.summaries import MODULUS
from rankguard._audit.tags import WINDOW, Tag, deal
from rankguard._call import PATTERNS, SCATTER, Group, Pattern

Form = tuple[str, int]

_MOST_SITES = 8
_MOST_EARLY_TAGS = 1 << 16
_SUMMARISED, _TAGGED = 1, 2


def usual_collector(key: str, size: int) -> int:
    """The group rank that collects the calls without a root. Groups spread the work by key."""
    return xxh3_64_intdigest(key.encode()) % size


@dataclass(slots=True)
class _Collection:
    """What has come in about one call."""

    form: Form
    pattern: Pattern
    opened: float
    heard: bytearray  # For each member: 0, `_SUMMARISED` or `_TAGGED`.
    unheard: int
    due_since: float | None = None  # When all its senders were known to have launched it.
    summaries: int = 0
    balance: int = 0
    sites: dict[bytes, int] = field(default_factory=dict)
    tags: dict[int, Tag] = field(default_factory=dict)
    indifferent: set[int] = field(default_factory=set)  # Members that want no answer.
    needs_tags: bool = False
    chased: tuple[bool, bool] | None = None  # With what proof and urgency the unheard were asked.


class Collector:
    """Gathers one group's summaries and tags, and answers each member that is waiting for one."""

    def __init__(self, group: Group, key: str, peers: Peers) -> None:
        self._group, self._key, self._peers = group, key, peers
        self._open: dict[int, _Collection] = {}
        # Calls finished in this tick and the last, so that a late row does not open them again.
        self._finished: dict[int, Failure | None] = {}
        self._finished_earlier: dict[int, Failure | None] = {}
        self._departed: set[int] = set()
        self._absence: Failure | None = None
        self._allowance = budget.TagAllowance(group.size, peers.world_size)

    @property
    def is_idle(self) -> bool:
        return not self._open

    def on_summaries(self, sender: int, rows: list[Row], now: float) -> None:
        for number, form, summary, site in rows:
            call = self._collection(number, form, sender, now)
            if call is not None and not call.heard[sender]:
                call.heard[sender] = _SUMMARISED
                call.unheard -= 1
                call.summaries += 1
                call.due_since = call.due_since or now
                call.balance += summary
                if call.sites.get(site, sender) >= sender:
                    call.sites[site] = sender
                if not call.unheard or self._departed:
                    self._advance(number, call, now)

    def on_tags(self, sender: int, rows: list[Row], now: float) -> None:
        for number, form, wants_answer, tag in rows:
            call = self._collection(number, form, sender, now)
            if call is None or call.heard[sender] == _TAGGED:
                continue
            if not call.heard[sender]:
                call.unheard -= 1
            call.heard[sender], call.tags[sender] = _TAGGED, tag
            if not wants_answer:
                call.indifferent.add(sender)
            if tag is None:
                self._fail(number, call, Failure(reasons.PEER_UNREADABLE))
            else:
                self._advance(number, call, now)

    def on_blanks(self, sender: int, rows: list[Row], now: float) -> None:
        for (number,) in rows:
            call = self._open.get(number)
            # A member forgets a tag once it is sent, so a blank may follow the real thing.
            if call is not None and call.heard[sender] != _TAGGED:
                self._fail(number, call, Failure(reasons.PEER_UNREADABLE))

    def on_wants(self, sender: int, rows: list[Row], now: float) -> None:
        for number, form, known, urgent in rows:
            if (call := self._collection(number, form, sender, now)) is not None:
                if known == Known.LAUNCHED:
                    call.due_since = call.due_since or now
                self._chase(number, call, known >= Known.STARTED, urgent)

    def on_departure(self, member: int, now: float) -> None:
        self._departed.add(member)
        for number, call in list(self._open.items()):
            self._advance(number, call, now)

    def hurry(self) -> None:
        for number, call in list(self._open.items()):
            self._chase(number, call, has_arrived=False, urgent=True)

    def tick(self, lost_before: float) -> None:
        self._finished_earlier, self._finished = self._finished, {}
        # A call that no rank has completed may be waiting for one that is merely late.
        surplus = len(self._open) - max(_MOST_EARLY_TAGS // self._group.size, 64)
        for index, (number, call) in enumerate(list(self._open.items())):
            if call.due_since is None and index >= surplus:
                if call.opened < lost_before:
                    self._chase(number, call, has_arrived=False, urgent=False)
            elif (call.due_since or call.opened) < lost_before:
                self._fail(number, call, Failure(reasons.TAGS_LOST))

    def _collection(self, number: int, form: Form, sender: int, now: float) -> _Collection | None:
        """The call's collection. If the call is over: None, and `sender` is told of a failure."""
        call = self._open.get(number)
        if call is not None:
            if call.form == form:
                return call
            self._fail(number, call, Failure(reasons.OUT_OF_STEP))
        for finished in (self._finished, self._finished_earlier):
            if number in finished:
                if (failure := finished[number]) is not None:
                    self._tell(sender, messages.FAILED, (number, *failure))
                return None
        size = self._group.size
        call = self._open[number] = _Collection(form, PATTERNS[form[0]], now, bytearray(size), size)
        return call

    def _senders(self, call: _Collection) -> range:
        rank = self._group.rank
        return range(rank, rank + 1) if call.pattern is SCATTER else range(self._group.size)

    def _advance(self, number: int, call: _Collection, now: float) -> None:
        size, senders = self._group.size, self._senders(call)
        if call.summaries == size and not call.balance % MODULUS:
            sites = sorted((rank, site) for site, rank in call.sites.items())[:_MOST_SITES]
            row = number, dict(sites) if sites[1:] else {}
            for member in range(size):
                self._tell(member, messages.BALANCED, row)
            self._finish(number, None)
        elif len(call.tags) == len(senders):
            self._deal(number, call)
        elif not call.unheard and not call.needs_tags:
            self._ask_for_tags(number, call, now)
        elif self._departed:
            needed = _TAGGED if call.needs_tags else _SUMMARISED
            gone = (m for m in self._departed if m in senders and call.heard[m] < needed)
            if (missing := next(gone, None)) is not None:
                self._ask(number, call, missing, has_arrived=False, urgent=False)

    def _deal(self, number: int, call: _Collection) -> None:
        pattern, size = call.pattern, self._group.size
        tags = [call.tags[sender] for sender in self._senders(call)]
        receivers = [member for member in range(size) if member not in call.indifferent]
        if receivers:
            for members, told in deal(pattern, number, tags, receivers, self._peers.world_size):
                row = number, encode(told[:])
                for member in members:
                    self._tell(member, messages.TAGS, row)
        self._finish(number, None)

    def _ask_for_tags(self, number: int, call: _Collection, now: float) -> None:
        size, dealt = self._group.size, call.pattern.dealt
        # Each member sends a tag, and is told about each sender.
        nbytes = size * (200 + size * (8 * min(size, WINDOW) + 24 if dealt else 16))
        too_large = dealt and 8 * size * size > budget.COLLECTION_BYTES
        if too_large or not self._allowance.spend(nbytes, now):
            self._fail(number, call, Failure(reasons.DISAGREEMENT))
            return
        call.needs_tags = True
        for member, heard in enumerate(call.heard):
            if heard != _TAGGED and not self._ask(number, call, member, True, urgent=True):
                return

    def _chase(self, number: int, call: _Collection, has_arrived: bool, urgent: bool) -> None:
        earlier = call.chased or (False, False)
        chased = has_arrived or earlier[0], urgent or earlier[1]
        if chased != call.chased:
            call.chased = chased
            for member in self._senders(call):
                if not call.heard[member] and not self._ask(number, call, member, *chased):
                    return

    def _ask(
        self, number: int, call: _Collection, member: int, has_arrived: bool, urgent: bool
    ) -> bool:
        """Returns whether the call is still open, which it is not if `member` can never answer."""
        rank = self._group.global_ranks[member]
        if self._absence is None and self._peers.is_reachable(rank):
            self._tell(member, messages.ASK, (number, call.needs_tags, urgent))
            return True
        failure = self._absence or self._peers.why_unreachable(self._group, rank, has_arrived)
        if failure is not None:
            if failure.reason == reasons.INACTIVE:
                self._absence = failure
            self._fail(number, call, failure)
        return failure is None

    def _fail(self, number: int, call: _Collection, failure: Failure) -> None:
        # The unheard are told if they write. A scatter's receivers have nothing to write.
        for member, heard in enumerate(call.heard):
            if heard or call.pattern is SCATTER:
                self._tell(member, messages.FAILED, (number, *failure))
        self._finish(number, failure)

    def _finish(self, number: int, failure: Failure | None) -> None:
        del self._open[number]
        self._finished[number] = failure

    def _tell(self, member: int, kind: int, row: Row) -> None:
        self._peers.post(self._group.global_ranks[member], kind, self._key, row)
