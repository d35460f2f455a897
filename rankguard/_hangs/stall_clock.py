"""For how long each group has stood still, and so when this rank may be in a stall."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from rankguard._exchange.budget import TICK_SECONDS, notice_before_abort
from rankguard._hangs.group import WatchedGroup
from rankguard._hangs.program import Program
from rankguard._model.description import UNKNOWN_THREAD, DeviceWait, Threads
from rankguard._record.trace import Place

DEFAULT_STALL_SECONDS = 60.0

Activity = tuple[int, int]


def activity_of(group: WatchedGroup) -> Activity:
    return group.trace.begun, group.trace.messages_begun


class Timer(NamedTuple):
    """It runs while this rank may be waiting on a group, and stops once anything changes."""

    group: WatchedGroup
    activity: Activity
    since: float
    due: float  # When it becomes a stall.
    is_before_abort: bool = False  # It is due just before the backend would end the process.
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
        self.groups: dict[WatchedGroup, _Seen] = {}
        # A host may launch many more calls after the one whose timeout is running. So for each
        # group whose backend aborts, this has the ticks that saw calls which are still open.
        self._unpaired: dict[WatchedGroup, deque[_Seen]] = {}
        self._posted_since: dict[Place, float] = {}  # Likewise, for those groups' receives.
        self._cleared: set[Timer] = set()
        self._device: tuple[DeviceWait, float] | None = None  # And since when it has been there.

    @property
    def has_open_calls(self) -> bool:
        return any(group.trace.begun > group.trace.paired for group in self.groups)

    def add(self, group: WatchedGroup, now: float) -> None:
        self.groups[group] = _Seen(activity_of(group), now)
        if group.state.aborts_at_timeout:
            self._unpaired[group] = deque()

    def remove(self, group: WatchedGroup) -> None:
        del self.groups[group]
        self._unpaired.pop(group, None)

    def tick(self, now: float) -> None:
        for group, seen in self.groups.items():
            self.groups[group] = seen.at(now, activity_of(group))
        for group, ticks in self._unpaired.items():
            if self.groups[group].since == now:
                ticks.append(self.groups[group])
            while ticks and (group.trace.refusal or ticks[0].activity[0] <= group.trace.paired):
                ticks.popleft()
        receives = [place for group in self._unpaired for place in group.trace.posted_receives()]
        self._posted_since = {place: self._posted_since.get(place, now) for place in receives}
        if (wait := self._program.device_wait()) is None:
            self._device = None
        elif self._device is None or self._device[0] != wait:
            self._device = wait, now

    def activity(self) -> list[Activity]:
        return list(map(activity_of, self.groups))

    def still_since(self, group: WatchedGroup) -> float:
        activity, since, _ = self.groups[group]
        return since if activity == activity_of(group) else math.inf

    def still(self, now: float) -> list[WatchedGroup]:
        """The groups whose last call is too old to be only just completing."""
        latest = now - self._shortest_limit() / 2
        return [group for group in self.groups if self.still_since(group) <= latest]

    def stuck_device(self, now: float, seconds: float | None = None) -> DeviceWait | None:
        """Where this rank's device is, if it has been there for so long, or for about a stall."""
        wait, since = self._device or (None, now)
        is_old = since <= now - (self._shortest_limit() / 2 if seconds is None else seconds)
        return wait if is_old and wait == self._program.device_wait() else None

    def moving(self, now: float) -> list[WatchedGroup]:
        """The groups that have gone on with their calls during a stall, and keep their pace."""
        began = now - max(self._shortest_limit(), 3 * TICK_SECONDS)
        found = []
        for group, seen in self.groups.items():
            first, second, last = seen.at(now, activity_of(group)).changes
            if first > began and now - last <= 2 * max(second - first, last - second):
                found.append(group)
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
        for timer in (timer for timer in self.stalls(now) if timer.is_before_abort):
            group, activity, *_, receive = timer
            old = {group.trace.key: activity[0]}
            if receive is not None:
                old = {receive.channel: receive.numbers[0]}
            elif activity == activity_of(group):
                old |= group.trace.messages
            found |= {channel: max(n, found.get(channel, 0)) for channel, n in old.items()}
        return found

    def is_held_up(self, now: float) -> bool:
        """Whether some group has stood still since the last tick, with a call that is open."""
        return any(
            group.trace.begun > group.trace.paired and self.still_since(group) < now
            for group in self.groups
        )

    def is_in_a_mismatch(self, since: float) -> bool:
        """Whether the program has waited since then in a call that is known to be mismatched."""
        for group in self.groups:
            if group.pairing.mismatched is None or self.still_since(group) > since:
                continue
            (number, call, _, _), cannot_complete = group.pairing.mismatched
            if cannot_complete and group.state.on_device:
                return True
            calls = self._program.last_calls()
            waiting = self._program.threads(calls).waiting
            if waiting and cannot_complete and not call.blocking:
                return True
            last = {launched.thread: (launched.number, launched.call.key) for launched in calls}
            if any(last.get(thread) == (number, call.key) for thread in waiting):
                return True
        return False

    def timers(self) -> set[Timer]:
        used = [
            group
            for group in self.groups
            if group.trace.last_calls is not None and any(activity_of(group))
        ]
        devices = [self.still_since(group) for group in used if group.state.on_device]
        waits = self._program.waiting_since().values()
        found, last_launch = set(), self._last_launch()
        for group in used:
            still, trace = self.still_since(group), group.trace
            starts = [max(still, wait) for wait in waits]
            if trace.begun > trace.paired:  # A wait for it that we cannot see would start later.
                starts += still, last_launch
            # A device may be stuck though every rank has launched the same collectives.
            if group.state.on_device and (devices[1:] or trace.messages_begun):
                starts.append(max(devices))
            starts += self._device_waits_in(group)
            limit = self._program.stall_seconds(group.state)
            found |= {Timer(group, activity_of(group), at, at + limit) for at in starts}
            if group in self._unpaired:
                found |= self._abort_timers(group, devices)
        return found

    def next_stalls(self) -> tuple[float, float]:
        """When the first timer that has not been cleared is due, and the first before an abort."""
        self._cleared &= (timers := self.timers())
        running = timers - self._cleared
        return (
            min((t.due for t in running if not t.is_before_abort), default=math.inf),
            min((t.due for t in running if t.is_before_abort), default=math.inf),
        )

    def stalls(self, now: float) -> set[Timer]:
        return {timer for timer in self.timers() if timer.due <= now}

    def clear(self, timers: Iterable[Timer]) -> None:
        """They need no more explaining."""
        self._cleared.update(timers)

    def _abort_timers(self, group: WatchedGroup, devices: list[float]) -> set[Timer]:
        """`devices` has the time of the last launch on each group on a device."""
        trace, timeout, still = group.trace, group.state.timeout, self.still_since(group)
        if trace.paired <= group.state.extended_after:
            timeout += group.state.extension
        if timeout == math.inf:
            return set()
        starts = [(seen.activity, seen.since) for seen in islice(self._unpaired[group], 1)]
        # In a cycle of groups all calls may be paired, and the host stops at about the same time.
        may_be_in_a_cycle = len(devices) > 1 and max(devices) < still + timeout / 2
        if trace.begun > trace.paired or trace.messages_begun or may_be_in_a_cycle:
            starts.append((activity_of(group), still))
        starts += [(activity_of(group), since) for since in self._device_waits_in(group)]
        limit = timeout - notice_before_abort(timeout, self._world_size)
        found = {Timer(group, activity, at, at + limit, True) for activity, at in starts}
        return found | {
            Timer(group, (0, 0), at, at + limit, True, receive)
            for receive, at in self._posted_since.items()
            if receive.trace is trace
        }

    def _device_waits_in(self, group: WatchedGroup) -> list[float]:
        """Since when, if it does."""
        if self._device is None or self._device[0].is_before:
            return []
        return [self._device[1]] if self._device[0].launched.call.key == group.trace.key else []

    def _last_launch(self) -> float:
        used = (group for group in self.groups if any(activity_of(group)))
        return max(map(self.still_since, used), default=-math.inf)

    def _shortest_limit(self) -> float:
        """Another rank's stall, or its timeout, is at least this old."""
        limits = [
            min(self._program.stall_seconds(group.state), group.state.timeout)
            for group in self.groups
        ]
        return min([DEFAULT_STALL_SECONDS, *limits])
