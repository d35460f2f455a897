"""For how long each group has stood still, and so when this rank may be in a stall."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from rankguard._audit.budget import TICK_SECONDS, notice_before_abort
from rankguard._audit.outcomes import Program
from rankguard._audit.pairing_member import PairingMember
from rankguard._description import UNKNOWN_THREAD, Threads
from rankguard._journal.trace import Place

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
    is_last: bool = False  # It is due just before the backend would end the process.
    receive: Place | None = None  # If it is about one that has been posted.


class _Seen(NamedTuple):
    """A group's activity when it was last seen to change, and when it did so."""

    activity: Activity
    since: float
    changes: tuple[float, float, float] = (-math.inf,) * 3  # The last three, oldest first.

    def at(self, now: float, activity: Activity) -> _Seen:
        return self if activity == self.activity else _Seen(activity, now, (*self.changes[1:], now))


class StallClock:
    def __init__(self, program: Program, world_size: int) -> None:
        self._program, self._world_size = program, world_size
        self.members: dict[PairingMember, _Seen] = {}
        # A host may launch many more calls after the one whose timeout is running. So for each
        # group whose backend aborts, this has the ticks that saw calls which are still open.
        self._unpaired: dict[PairingMember, deque[_Seen]] = {}
        self._posted_since: dict[Place, float] = {}  # Likewise, for those groups' receives.
        self._cleared: set[Suspicion] = set()

    @property
    def has_open_calls(self) -> bool:
        return any(member.trace.begun > member.trace.paired for member in self.members)

    def add(self, member: PairingMember, now: float) -> None:
        self.members[member] = _Seen(activity_of(member), now)
        if member.state.aborts_at_timeout:
            self._unpaired[member] = deque()

    def remove(self, member: PairingMember) -> None:
        del self.members[member]
        self._unpaired.pop(member, None)

    def tick(self, now: float) -> None:
        for member, seen in self.members.items():
            self.members[member] = seen.at(now, activity_of(member))
        for member, ticks in self._unpaired.items():
            if self.members[member].since == now:
                ticks.append(self.members[member])
            while ticks and (member.trace.refusal or ticks[0].activity[0] <= member.trace.paired):
                ticks.popleft()
        receives = [place for member in self._unpaired for place in member.trace.posted_receives()]
        self._posted_since = {place: self._posted_since.get(place, now) for place in receives}

    def activity(self) -> list[Activity]:
        return list(map(activity_of, self.members))

    def still_since(self, member: PairingMember) -> float:
        activity, since, _ = self.members[member]
        return since if activity == activity_of(member) else math.inf

    def moving(self, now: float) -> list[PairingMember]:
        """The groups that have gone on with their calls during a stall, and keep their pace."""
        began = now - max(self._shortest_limit(), 3 * TICK_SECONDS)
        found = []
        for member, seen in self.members.items():
            first, second, last = seen.at(now, activity_of(member)).changes
            if first > began and now - last <= 2 * max(second - first, last - second):
                found.append(member)
        return found

    def is_busy(self, threads: Threads, now: float) -> bool:
        """Whether this rank is seen not to be waiting for the calls that it has only posted.

        To poll a call is to wait for it, unless the rank makes other calls meanwhile.
        """
        waits, last_launch = self._program.waiting_since(), self._last_launch()
        if UNKNOWN_THREAD in waits or threads.may_be_waiting:
            began = -math.inf if threads.may_be_waiting else waits[UNKNOWN_THREAD]
            waits[UNKNOWN_THREAD] = max(began, last_launch)
        return min(waits.values(), default=math.inf) > now - self._shortest_limit() / 2

    def timing_out(self, now: float) -> dict[str, int]:
        """By channel, the last call that is so old that its timeout is about to run out."""
        found: dict[str, int] = {}
        for suspicion in (suspicion for suspicion in self.stalls(now) if suspicion.is_last):
            member, activity, *_, receive = suspicion
            old = {member.trace.key: activity[0]}
            if receive is not None:
                old = {receive.channel: receive.numbers[0]}
            elif activity == activity_of(member):
                old |= member.trace.messages
            found |= {channel: max(n, found.get(channel, 0)) for channel, n in old.items()}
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
        found, last_launch = set(), self._last_launch()
        for member in used:
            still, trace = self.still_since(member), member.trace
            starts = [max(still, wait) for wait in waits]
            if trace.begun > trace.paired:  # A wait for it that we cannot see would start later.
                starts += still, last_launch
            # A device may be stuck though every rank has launched the same collectives.
            if member.state.on_device and (devices[1:] or trace.messages_begun):
                starts.append(max(devices))
            limit = self._program.stall_seconds(member.state)
            found |= {Suspicion(member, activity_of(member), at, at + limit) for at in starts}
            if member in self._unpaired:
                found |= self._last_suspicions(member, devices)
        return found

    def next_stalls(self) -> tuple[float, float]:
        """When the first suspicion that has not been cleared is due, and the first last one."""
        self._cleared &= (current := self.suspicions())
        return (
            min((s.due for s in current - self._cleared if not s.is_last), default=math.inf),
            min((s.due for s in current - self._cleared if s.is_last), default=math.inf),
        )

    def stalls(self, now: float) -> set[Suspicion]:
        return {suspicion for suspicion in self.suspicions() if suspicion.due <= now}

    def clear(self, suspicions: Iterable[Suspicion]) -> None:
        """They need no more explaining."""
        self._cleared.update(suspicions)

    def _last_suspicions(self, member: PairingMember, devices: list[float]) -> set[Suspicion]:
        """`devices` has the time of the last launch on each group on a device."""
        trace, timeout, still = member.trace, member.state.timeout, self.still_since(member)
        if trace.paired <= member.state.extended_after:
            timeout += member.state.extension
        if timeout == math.inf:
            return set()
        starts = [(seen.activity, seen.since) for seen in islice(self._unpaired[member], 1)]
        # In a cycle of groups all calls may be paired, and the host stops at about the same time.
        may_be_in_a_cycle = len(devices) > 1 and max(devices) < still + timeout / 2
        if trace.begun > trace.paired or trace.messages_begun or may_be_in_a_cycle:
            starts.append((activity_of(member), still))
        limit = timeout - notice_before_abort(timeout, self._world_size)
        found = {Suspicion(member, activity, at, at + limit, True) for activity, at in starts}
        return found | {
            Suspicion(member, (0, 0), at, at + limit, True, receive)
            for receive, at in self._posted_since.items()
            if receive.trace is trace
        }

    def _last_launch(self) -> float:
        used = (member for member in self.members if any(activity_of(member)))
        return max(map(self.still_since, used), default=-math.inf)

    def _shortest_limit(self) -> float:
        """Another rank's stall, or its timeout, is at least this old."""
        limits = [min(self._program.stall_seconds(m.state), m.state.timeout) for m in self.members]
        return min([DEFAULT_STALL_SECONDS, *limits])
