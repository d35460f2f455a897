"""The member that compares a group's evidence for the deep checks. It need not be in deep mode."""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from rankguard._audit import budget, messages
from rankguard._audit.messages import Row
from rankguard._audit.peers import Peers
from rankguard._deep.comparisons import COMPARISONS
from rankguard._journal.group import GroupState

_MOST_VALUES = 1 << 17  # Often only some members have evidence, and the rest never will.
_LEAST_SUBJECTS = 64

_Key = tuple[str, Hashable]  # A comparison's name, and a subject.


@dataclass(slots=True)
class _Subject:
    values: dict[int, Any] = field(default_factory=dict)
    told: frozenset[int] = frozenset()


class EvidenceCollector:
    """Members are known by their global ranks."""

    def __init__(self, state: GroupState, peers: Peers) -> None:
        self._key, self._ranks, self._peers = state.key, state.group.global_ranks, peers
        self._subjects: OrderedDict[_Key, _Subject] = OrderedDict()
        self._capacity = max(_MOST_VALUES // max(len(self._ranks), 8), _LEAST_SUBJECTS)
        self._partial: dict[_Key, None] = {}  # With news, and to compare without all members.
        self._results: dict[int, list[Row]] = defaultdict(list)
        self._explained: Counter[str] = Counter()  # In this round.
        self._next_round = 0.0

        self._requests: dict[int, tuple[int, int]] = {}  # Each one's serial number and last call.
        self._polled_for: dict[int, tuple[int, int]] = {}  # Those of the poll that is under way.
        self._polls, self._poll_ends = 0, 0.0
        self._unheard: set[int] = set()
        self._silent: set[int] = set()  # They have let a poll pass.

    def on_evidence(self, sender: int, rows: list[Row]) -> None:
        self._silent.discard(sender)
        for items, request, reply in rows:
            for name, subject, value in items:
                self._take((name, subject), sender, value)
            if request is not None:
                self._requests[sender] = request
            if reply == self._polls:
                self._unheard.discard(sender)

    def on_departure(self, rank: int) -> None:
        self._unheard.discard(rank)

    def advance(self, now: float) -> bool:
        """Send the results, and serve the requests. Returns whether a poll is under way."""
        served = {}
        if self._polled_for and (not self._unheard or now >= self._poll_ends):
            self._silent |= self._unheard
            self._compare_partial()
            served, self._polled_for = self._polled_for, {}
        self._tell({rank: serial for rank, (serial, _) in served.items()})
        if self._requests and not self._polled_for:
            self._start_poll(now)
        return bool(self._polled_for)

    def tick(self, now: float) -> None:
        if now >= self._next_round:
            self._next_round = now + budget.interval_after(3, 0, self._peers.world_size)
            self._explained.clear()
            self.close()

    def close(self) -> None:
        """Tell what the evidence so far shows."""
        self._compare_partial()
        self._tell({})

    def _take(self, key: _Key, sender: int, value: Any) -> None:
        if (subject := self._subjects.get(key)) is None:
            subject = self._subjects[key] = _Subject()
            if len(self._subjects) > self._capacity:
                self._partial.pop(self._subjects.popitem(last=False)[0], None)
        subject.values[sender] = value
        if len(subject.values) == len(self._ranks):
            self._partial.pop(key, None)
            self._compare(key, self._subjects.pop(key))
        elif not COMPARISONS[key[0]].needs_everyone:
            self._partial[key] = None

    def _compare_partial(self) -> None:
        keys, self._partial = self._partial, {}
        for key in keys:
            self._compare(key, self._subjects[key])

    def _compare(self, key: _Key, subject: _Subject) -> None:
        comparison = COMPARISONS[key[0]]
        if self._explained[comparison.name] >= budget.most_findings(len(self._ranks)):
            return
        results = comparison.compare(subject.values)
        if news := sorted(results.keys() - subject.told):
            self._explained[comparison.name] += 1
            for rank in news:
                logs = comparison.each_logs or (rank == news[0] and not subject.told)
                self._results[rank].append((*key, results[rank], logs))
            subject.told = subject.told.union(news)

    def _tell(self, served: dict[int, int]) -> None:
        for rank in self._results.keys() | served.keys():
            row = self._results.pop(rank, []), served.get(rank, 0)
            self._peers.post(rank, messages.FOUND, self._key, row)

    def _start_poll(self, now: float) -> None:
        self._polled_for, self._requests, self._polls = self._requests, {}, self._polls + 1
        self._poll_ends = now + budget.longest_silence(self._peers.world_size)
        through = max(last for _, last in self._polled_for.values())
        asked = (rank for rank in self._ranks if rank not in self._silent)
        self._unheard = set(filter(self._peers.is_reachable, asked))
        for rank in self._unheard:
            self._peers.post(rank, messages.SHOW, self._key, (self._polls, through))
