"""For how long each group has stood still, and so when this rank may be in a stall."""

from __future__ import annotations

import math
from typing import NamedTuple

from rankguard._audit.outcomes import Program
from rankguard._audit.pairing_member import PairingMember

Activity = tuple[int, int]


def activity_of(member: PairingMember) -> Activity:
    return member.trace.begun, member.trace.messages_begun


class Moment(NamedTuple):
    """It changes whenever the program launches a call, or enters or leaves a wait."""

    activity: list[Activity]
    waits: dict[int, float]


class StallClock:
    def __init__(self, program: Program) -> None:
        self._program = program
        # For each group: its activity when it was last seen to change, and when that was.
        self.members: dict[PairingMember, tuple[Activity, float]] = {}
        self.cleared: Moment | None = None  # At which this rank needs no more explaining.

    @property
    def has_open_calls(self) -> bool:
        return any(member.trace.begun > member.trace.paired for member in self.members)

    def add(self, member: PairingMember, now: float) -> None:
        self.members[member] = activity_of(member), now

    def tick(self, now: float) -> None:
        for member, (activity, _) in self.members.items():
            if activity != activity_of(member):
                self.add(member, now)

    def moment(self) -> Moment:
        return Moment(list(map(activity_of, self.members)), self._program.waiting_since())

    def still_since(self, member: PairingMember) -> float:
        activity, since = self.members[member]
        return since if activity == activity_of(member) else math.inf

    def is_held_up(self, now: float) -> bool:
        """Whether some group has stood still since the last tick, with a call that is open."""
        return any(
            m.trace.begun > m.trace.paired and self.still_since(m) < now for m in self.members
        )

    def stall_time(self) -> tuple[float, float]:
        """When this rank will be in a stall if it goes on as it is, and since when it waits."""
        used = [m for m in self.members if m.trace.last_calls is not None and any(activity_of(m))]
        limit, devices = self._program.stall_seconds, sum(m.state.on_device for m in used)
        times = [
            (self.still_since(member) + limit(member.state), self.still_since(member))
            for member in used
            if member.trace.begun > member.trace.paired
            # A device may be stuck though every rank has launched the same collectives.
            or (member.state.on_device and (devices > 1 or member.trace.messages_begun))
        ]
        if used and (waits := self._program.waiting_since()):
            latest = max(used, key=lambda member: (self.members[member][1], limit(member.state)))
            times.append((min(waits.values()) + limit(latest.state), min(waits.values())))
        if not times or self.cleared == self.moment():
            return math.inf, math.inf
        return min(times)

    def waited(self, now: float) -> float | None:
        """For how long this rank has waited, if that is a stall."""
        due, since = self.stall_time()
        return now - since if now >= due else None
