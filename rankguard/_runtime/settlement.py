"""A request for the verdicts so far, which a program is waiting on."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass, field

from rankguard._exchange.member import Member
from rankguard._record.group import GroupState
from rankguard._record.record import Record, State
from rankguard._record.trace import PAIRING
from rankguard._runtime.checks import GroupChecks


class Scope(enum.IntEnum):
    """Which calls with slots a settlement covers. Each includes those before it."""

    ARRIVED = 0  # Those whose bytes are here, so that their senders are known to have come.
    COMPLETED = 1
    COLLECTED = 2  # Also those that only other ranks judge. It is for a rank that leaves.
    LAUNCHED = 3


@dataclass
class _Wait:
    """What is still open in one group."""

    records: list[Record]
    requests: dict[Member, int]
    late_ranks_through: int = 0  # It waits for late ranks to make the calls up to this number.


@dataclass(eq=False)
class Settlement:
    """It covers each group's calls with slots, up to a number."""

    through: dict[GroupState, int]  # A group is taken out once it is settled.
    scope: Scope
    done: Callable[[], object]
    covers_all_checks: bool = False  # If so, also the other checks' values so far.
    _waits: dict[GroupState, _Wait] = field(default_factory=dict)

    @property
    def awaits_a_device(self) -> bool:
        waits = self._waits.items()
        return any(
            w.records and w.records[-1].awaits_download for s, w in waits if s in self.through
        )

    def start(self, group: GroupChecks) -> None:
        state, calls = group.state, group.roles.calls
        last = self.through[state]
        records = [r for r in group.records() if r.number <= last and self._covers(r)]
        wait = self._waits[state] = _Wait(records, {})
        for record in records:
            if record.state is State.IN_FLIGHT:
                calls.want_in_full(record.plan.route.pattern.name, [record.number])
        if self.covers_all_checks:
            wait.requests = {m: m.request(m.channel.reached) for m in group.roles.members()}
            if self._waits_for_late_ranks(group):
                wait.late_ranks_through = calls.channel.reached
        elif unanswered := [record.number for record in records if record.answer is None]:
            calls.request(max(unanswered))

    def is_settled(self, group: GroupChecks) -> bool:
        if (wait := self._waits.get(group.state)) is None:
            return True
        group.conclude_ready()
        while wait.records and _has_verdict(wait.records[-1]):
            wait.records.pop()
        if last := wait.late_ranks_through:
            calls = group.roles.calls
            if next(iter(calls.events(PAIRING)), last + 1) <= last:
                return False
            wait.late_ranks_through = 0
            if calls.is_served(wait.requests[calls]):  # That poll may have missed the late ranks.
                wait.requests[calls] = calls.request(last)
        # Of the calls, only those in `records` are waited for: another may never complete.
        others = (member for member in wait.requests if member is not group.roles.calls)
        if wait.records or any(map(self._has_more_to_hear, others)):
            return False
        return all(member.is_served(request) for member, request in wait.requests.items())

    def _has_more_to_hear(self, member: Member) -> bool:
        """A rank that leaves waits for late ranks on the channels that it has ended."""
        end = member.channel.end if self.scope is Scope.COLLECTED else None
        return member.awaits_a_fetch or (end is not None and member.has_open(end[0]))

    def _covers(self, record: Record) -> bool:
        if self.scope is Scope.LAUNCHED:
            return True
        if record.state is State.CLOSED:
            return self.scope is Scope.COLLECTED
        if record.state is State.IN_FLIGHT or record.waiter is not None:
            return False
        return self.scope > Scope.ARRIVED or record.has_arrived

    def _waits_for_late_ranks(self, group: GroupChecks) -> bool:
        """A rank that leaves has no later chance, and a broadcast may complete without all."""
        if self.scope is not Scope.COMPLETED:
            return self.scope is Scope.COLLECTED
        last = next(reversed(list(group.roles.calls.events(PAIRING).values())), None)
        return last is not None and last.call.blocking and not group.state.on_device


def _has_verdict(record: Record) -> bool:
    """Or else has its answer, and will be judged by the program's thread."""
    awaits_device = record.state is State.MEASURED and record.waiter is None
    return record.answer is not None and not awaits_device
