"""For how long each group has stood still, and so when this rank may be in a stall."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from rankguard._audit.budget import TICK_SECONDS
from rankguard._audit.outcomes import Program
from rankguard._audit.pairing_member import PairingMember

DEFAULT_STALL_SECONDS = 60.0

Activity = tuple[int, int]


def activity_of(member: PairingMember) -> Activity:
    return member.trace.begun, member.trace.messages_begun


class Suspicion(NamedTuple):
    """A reason to think that this rank waits on a group, for as long as nothing changes."""

    member: PairingMember
    activity: Activity
    since: float
    due: float  # When it becomes a stall.


class _Seen(NamedTuple):
    """A group's activity when it was last seen to change, and when it did so."""

    activity: Activity
    since: float
    changes: tuple[float, float, float] = (-math.inf,) * 3  # The last three, oldest first.

    def at(self, now: float, activity: Activity) -> _Seen:
        return self if activity == self.activity else _Seen(activity, now, (*self.changes[1:], now))


class StallClock:
    def __init__(self, program: Program) -> None:
        self._program = program
        self.members: dict[PairingMember, _Seen] = {}
        self._cleared: set[Suspicion] = set()

    @property
    def has_open_calls(self) -> bool:
        return any(member.trace.begun > member.trace.paired for member in self.members)

    def add(self, member: PairingMember, now: float) -> None:
        self.members[member] = _Seen(activity_of(member), now)

    def tick(self, now: float) -> None:
        for member, seen in self.members.items():
            self.members[member] = seen.at(now, activity_of(member))

    def activity(self) -> list[Activity]:
        return list(map(activity_of, self.members))

    def still_since(self, member: PairingMember) -> float:
        activity, since, _ = self.members[member]
        return since if activity == activity_of(member) else math.inf

    def moving(self, now: float) -> list[PairingMember]:
        """The groups that have gone on with their calls during a stall, and still keep their pace.

        Another rank's stall, or its timeout, is at least as old as the shortest limit of a group.
        """
        limits = [min(self._program.stall_seconds(m.state), m.state.timeout) for m in self.members]
        began = now - max(min([DEFAULT_STALL_SECONDS, *limits]), 3 * TICK_SECONDS)
        found = []
        for member, seen in self.members.items():
            first, second, last = seen.at(now, activity_of(member)).changes
            if first > began and now - last <= 2 * max(second - first, last - second):
                found.append(member)
        return found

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
