"""This rank's side of one group's deep checks: it posts its evidence, and reports what is found."""

from __future__ import annotations

import math
from collections.abc import Hashable

from rankguard._audit import budget, messages
from rankguard._audit.messages import Row
from rankguard._audit.outcomes import Outcomes
from rankguard._audit.peers import Peers
from rankguard._deep.evidence import LATER, Evidence
from rankguard._journal.group import GroupState

_MOST_UNREAD, _MOST_POSTED = 1 << 12, 1 << 14
_ITEMS_IN_A_ROW = 256
_BYTES_PER_ITEM = 64  # Once compressed, about.


class EvidenceMember:
    def __init__(self, state: GroupState, collector: int, peers: Peers, outcomes: Outcomes) -> None:
        self._state, self._collector, self._peers = state, collector, peers
        self._outcomes = outcomes
        self._unread: list[Evidence] = []  # A device or the program has yet to give their values.
        self._posted: dict[tuple[str, Hashable], Evidence] = {}
        self._unsent: list[Row] = []  # The collector's guard may have yet to start.
        self._requests = self._served = 0
        self._poll: Row | None = None  # Its serial number, and its last call.
        self._reply_by = math.inf

    def post(self) -> int:
        """Send the evidence that can be read. Returns about how many bytes that takes."""
        queue = self._state.evidence
        if not (queue or self._unread or self._unsent):
            return 0
        waiting = self._unread[-_MOST_UNREAD:] + [queue.popleft() for _ in range(len(queue))]
        self._unread, self._unsent, items = [], [], self._unsent[-_MOST_POSTED:]
        for evidence in waiting:
            if (value := evidence.read()) is LATER:
                self._unread.append(evidence)
            elif value is not None and evidence.comparison is None:
                self._report(evidence, value, logs=True)
            elif value is not None and evidence.comparison is not None:
                self._posted[key := (evidence.comparison.name, evidence.subject)] = evidence
                items.append((*key, value))
        for key in list(self._posted)[:-_MOST_POSTED] if len(self._posted) > _MOST_POSTED else ():
            del self._posted[key]
        has_arrived = self._state.all_arrived  # Read first: a rank announces before it arrives.
        if not items or not self._peers.is_reachable(self._collector):
            if not has_arrived and self._collector not in self._peers.departed:
                self._unsent = items
            return 0
        for at in range(0, len(items), _ITEMS_IN_A_ROW):
            self._send(items=items[at : at + _ITEMS_IN_A_ROW])
        return len(items) * _BYTES_PER_ITEM

    def hurry(self) -> int:
        """Have all members' evidence so far compared. Returns a request, for `is_settled`."""
        self.post()
        if (self._posted or self._unread) and self._peers.is_reachable(self._collector):
            self._requests += 1
            self._send(request=(self._requests, self._state.trace.launched))
        return self._requests

    def is_settled(self, request: int) -> bool:
        return self._served >= request or self._collector in self._peers.departed

    def on_poll(self, poll: Row, now: float) -> None:
        self._poll = poll
        self._reply_by = now + budget.longest_silence(self._peers.world_size) / 2

    def advance(self, now: float) -> bool:
        """Answer a poll, once the evidence that it asks for is in. Returns True until then."""
        if self._poll is None:
            return False
        self.post()
        serial, through = self._poll
        if now < self._reply_by and any(e.is_coming and e.number <= through for e in self._unread):
            return True
        self._send(reply=serial)
        self._poll = None
        return False

    def on_results(self, rows: list[Row]) -> None:
        for results, served in rows:
            for name, subject, result, logs in results:
                if (evidence := self._posted.get((name, subject))) is not None:
                    self._report(evidence, result, logs)
            self._served = max(self._served, served)

    def _send(self, items: object = (), request: object = None, reply: int = 0) -> None:
        row = items, request, reply
        self._peers.post(self._collector, messages.EVIDENCE, self._state.key, row)

    def _report(self, evidence: Evidence, result: object, logs: bool) -> None:
        if (problem := evidence.explain(result)) is not None:
            self._outcomes.report_evidence(problem, evidence, self._state, logs)
