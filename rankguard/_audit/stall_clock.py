"""For how long each group has stood still, and so when this rank may be in a stall."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from rankguard._audit.outcomes import Program
from rankguard._audit.pairing_member import PairingMember

Activity = tuple[int, int]


def activity_of(member: PairingMember) -> Activity:
    return member.trace.begun, member.trace.messages_begun


class Suspicion(NamedTuple):
    """A reason to think that this rank waits on a group, for as long as nothing changes."""

    member: PairingMember
    activity: Activity
    since: float
    due: float  # When it becomes a stall.


class StallClock:
    def __init__(self, program: Program) -> None:
        self._program = program
        # For each group: its activity when it was last seen to change, and when that was.
        self.members: dict[PairingMember, tuple[Activity, float]] = {}
        self._cleared: set[Suspicion] = set()

    @property
    def has_open_calls(self) -> bool:
        return any(member.trace.begun > member.trace.paired for member in self.members)

    def add(self, member: PairingMember, now: float) -> None:
        self.members[member] = activity_of(member), now

    def tick(self, now: float) -> None:
        for member, (activity, _) in self.members.items():
            if activity != activity_of(member):
                self.add(member, now)

    def activity(self) -> list[Activity]:
        return list(map(activity_of, self.members))

    def still_since(self, member: PairingMember) -> float:
        activity, since = self.members[member]
        return since if activity == activity_of(member) else math.inf

    def is_held_up(self, now: float) -> bool:
        """Whether some group has stood still since the last tick, with a call that is open."""
        return any(
            m.trace.begun > m.trace.paired and self.still_since(m) < now for m in self.members
        )

    def suspicions(self) -> set[Suspicion]:
        used = [m for m in self.members if m.trace.last_calls is not None and any(activity_of(m))]
        devices = [self.still_since(member) for member in used if member.state.on_device]
        waits = self._program.waiting_since().values()
        found = set()
        for member in used:
            still, trace = self.still_since(member), member.trace
            starts = [still] * (trace.begun > trace.paired) + [max(still, wait) for wait in waits]
            # A device may be stuck though every rank has launched the same collectives.
            if member.state.on_device and (devices[1:] or trace.messages_begun):
                starts.append(max(devices))
            limit = self._program.stall_seconds(member.state)
            found |= {Suspicion(member, activity_of(member), at, at + limit) for at in starts}
        return found

    def next_stall(self) -> float:
        """When the first suspicion that has not been cleared becomes a stall."""
        self._cleared &= (current := self.suspicions())
        return min((suspicion.due for suspicion in current - self._cleared), default=math.inf)

    def stalls(self, now: float) -> set[Suspicion]:
        return {suspicion for suspicion in self.suspicions() if suspicion.due <= now}

    def clear(self, suspicions: Iterable[Suspicion]) -> None:
        """They need no more explaining."""
        self._cleared.update(suspicions)
