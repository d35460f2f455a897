"""A request for the verdicts so far, which a program is waiting on."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass, field

from rankguard._audit.group_audit import GroupAudit
from rankguard._journal.group import GroupState
from rankguard._journal.record import Record, State


class Scope(enum.IntEnum):
    """Which calls a settlement covers. Each includes those before it."""

    ARRIVED = 0  # Those whose bytes are here, so that their senders are known to have come.
    COMPLETED = 1
    COLLECTED = 2  # Also those that this rank compares for others.
    LAUNCHED = 3


@dataclass(eq=False)
class Settlement:
    """It covers each group's calls with slots, up to a number."""

    through: dict[GroupState, int]  # A group is taken out once it is settled.
    scope: Scope
    done: Callable[[], object]
    pairs: bool = False  # Whether it also covers the pairing of all calls so far, and deep checks.
    _records: dict[GroupState, list[Record]] = field(default_factory=dict)
    _requests: dict[GroupState, tuple[int, int]] = field(default_factory=dict)
    _evidence_requests: dict[GroupState, int] = field(default_factory=dict)

    def start(self, group: GroupAudit, now: float) -> None:
        state = group.state
        records = [r for r in group.member.records(now) if r.number <= self.through[state]]
        self._records[state] = list(filter(self._covers, records))
        group.member.hurry(self._records[state], now)
        if self.pairs:
            self._requests[state] = group.pairing.hurry()
        if self.scope >= Scope.COLLECTED:
            group.collector.hurry()

    def is_settled(self, group: GroupAudit) -> bool:
        records, request = self._records.get(group.state, []), self._requests.get(group.state)
        while records and group.member.is_settled(records[-1]):
            records.pop()
        if records or (self.scope is Scope.COLLECTED and not group.collector.is_idle):
            return False
        # A rank that leaves has no later chance, and a broadcast may have completed without all.
        is_patient = self.scope is Scope.COLLECTED or (
            self.scope is Scope.COMPLETED and group.pairing.last_has_completed
        )
        if request is None or not group.pairing.is_settled(request, is_patient):
            return request is None
        # Only now, since a member has its evidence on a call by the time that the call is paired.
        if group.state not in self._evidence_requests:
            self._evidence_requests[group.state] = group.evidence.hurry()
        return group.evidence.is_settled(self._evidence_requests[group.state])

    def _covers(self, record: Record) -> bool:
        if self.scope is Scope.LAUNCHED:
            return True
        if record.state is State.IN_FLIGHT or record.waiter is not None:
            return False
        return self.scope > Scope.ARRIVED or record.has_arrived
