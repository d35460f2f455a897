"""From the ranks' positions: who waits for whom, and which of those waits can never end.

A wait is not proved hopeless if a rank that it depends on is busy or does not answer, gave its own
wait a timeout, or has another thread that might make the call. A rank counts as exited once its
exit handlers have run. A later call from a `__del__` is allowed for only if the other ranks make
theirs from a `__del__` too.

Which handle a thread waits for is not known. So that wait is hopeless only if each of the rank's
asynchronous calls either lacks a peer for good, or was matched too long ago to be under way.
"""

from __future__ import annotations

import graphlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from rankguard._hangs.streams import without_calls_behind_a_deadlock
from rankguard._model.call import SEND
from rankguard._model.description import (
    ABSENT,
    ANY_SOURCE,
    KILLED,
    LEFT,
    MEETING,
    RUNNING,
    SILENT,
    UNASKED,
    UNKNOWN_THREAD,
    Description,
    Launched,
    Position,
    Positions,
    ends_of,
    key_of,
    message_channel,
)


@dataclass(eq=False)
class Wait:
    """One call that has not completed, and the ranks that it lacks."""

    number: int
    missing: Sequence[int]
    behind: Sequence[int]  # Of the missing, those that are known not to have made it.
    needs_all: bool  # Any one of the missing holds it up.
    calls: dict[int, Description] = field(default_factory=dict)  # By waiting rank.
    has_everyone: bool = False  # All hosts have launched it. The missing ranks' devices lag.


class WaitGraph:
    def __init__(self, positions: Positions) -> None:
        self.positions = without_calls_behind_a_deadlock(positions)
        self._members = _members_of_groups(self.positions)
        self._found: dict[tuple[str, int], Wait | None] = {}
        self._lost: dict[tuple[str, int], Wait | None] = {}
        self._unfinished: dict[tuple[str, int], Wait | None] = {}
        self._fresh: dict[str, bool] = {}  # By key.
        self._accounted_for: set[int] = set()  # Ranks that can be waiting for nothing else.
        # For each rank, the calls that it may be waiting for, with the likeliest first.
        self.waits: dict[int, list[Wait]] = {}
        for rank, position in self.positions.items():
            if position.state == RUNNING and (waits := self._waits_of(rank, position)):
                self.waits[rank] = waits
        self.hopeless = self._find_hopeless()
        self._drop_passing_waits()

    def cycle(self) -> list[int]:
        """Some ranks, each of which waits for the next and the last for the first, if any do."""
        sorter: graphlib.TopologicalSorter[int | Wait] = graphlib.TopologicalSorter()
        for rank, (wait, *_) in sorted(self.waits.items()):
            sorter.add(rank, wait)
        for wait in dict.fromkeys(waits[0] for waits in self.waits.values()):
            sorter.add(wait, *wait.missing)
        try:
            sorter.prepare()
        except graphlib.CycleError as error:
            ranks = [node for node in reversed(error.args[1][1:]) if isinstance(node, int)]
            start = ranks.index(min(ranks))
            return ranks[start:] + ranks[:start]
        return []

    def _find_hopeless(self) -> set[int]:
        """The ranks that are blocked for good: on a cycle, or behind a rank that has ended."""
        hopeless = set(self._accounted_for)
        stuck = {rank for rank in hopeless if not self.positions[rank].threads.may_go_on}
        stuck |= {rank for rank, p in self.positions.items() if p.state in (LEFT, KILLED)}
        # The host of such a rank may go on, but no call that it makes on its device can run.
        queued = {rank for rank in hopeless if _is_stuck_on_its_device(self.positions[rank])}
        waits = {wait for rank in hopeless for wait in self.waits[rank]}
        holders: dict[Wait, int] = {}
        held_by = defaultdict(list)
        for wait in waits:
            waiter, call = next(iter(wait.calls.items()))
            on_device = call.key in self.positions[waiter].on_device
            holding = [r for r in wait.behind if r in stuck or (on_device and r in queued)]
            holders[wait] = len(holding)
            for rank in holding:
                held_by[rank].append(wait)

        def may_end(wait: Wait) -> bool:
            return holders[wait] < (1 if wait.needs_all else len(wait.missing))

        # All start as hopeless. Each wait that may end frees its ranks, which may end other waits.
        ending = list(filter(may_end, waits))
        while ending:
            for rank in hopeless.intersection(ending.pop().calls):
                hopeless.remove(rank)
                for wait in held_by[rank]:
                    could_end = may_end(wait)
                    holders[wait] -= 1
                    if may_end(wait) and not could_end:
                        ending.append(wait)
        return hopeless

    def _drop_passing_waits(self) -> None:
        """A rank that was asked in the midst of a run of calls is busy, and not held up."""
        passing = set(filter(self._is_passing, {w for waits in self.waits.values() for w in waits}))
        lasting = {r: [w for w in waits if w not in passing] for r, waits in self.waits.items()}
        self.waits = {rank: waits for rank, waits in lasting.items() if waits}

    def _is_passing(self, wait: Wait) -> bool:
        callers = [(self.positions[rank], call.key) for rank, call in wait.calls.items()]
        return (
            all(key in p.moving and key not in p.stalled and not p.has_failed for p, key in callers)
            and all(self.positions[rank].state == RUNNING for rank in wait.missing)
            and self.hopeless.isdisjoint(wait.calls)
            and not any(self.is_timing_out(rank, wait) for rank in wait.calls)
        )

    def is_timing_out(self, rank: int, wait: Wait) -> bool:
        return self.positions[rank].is_timing_out(wait.calls[rank].channel(rank), wait.number)

    def _waits_of(self, rank: int, position: Position) -> list[Wait]:
        found: dict[str, tuple[Wait, Launched]] = {}  # The first open call of each channel.
        awaited: dict[int, str] = {}  # The channel of each waiting thread's last call, if open.
        needed: set[str] = set()  # The channels with an open call that is not just posted.
        for launched, is_awaited in _possibly_open(position):
            wait = self._wait_for(rank, launched)
            if wait is None and is_awaited and not needed:
                wait = self._wait_for_the_lost(rank, launched)
            if wait is not None and (is_awaited or _is_open(rank, position, launched, wait)):
                found.setdefault(channel := launched.call.channel(rank), (wait, launched))
                awaited |= {launched.thread: channel} if is_awaited else {}
                if is_awaited or not _is_posted(rank, position, launched):
                    needed.add(channel)
        is_blocked = _is_in_blocking_calls(position, awaited)
        unwanted = found.keys() - needed if position.is_busy or is_blocked else set()
        # One of those may yet free the rank: by its callback, or as a wait for it has just begun.
        threads = position.threads
        is_known = not (
            unwanted and (threads.may_be_waiting or (threads.waiting and not is_blocked))
        )
        found = {channel: call for channel, call in found.items() if channel not in unwanted}
        if is_known and self._is_accounted_for(rank, position, found, awaited):
            self._accounted_for.add(rank)

        def likelihood(channel: str) -> tuple[bool, ...]:
            number, call = found[channel][1][:2]
            is_latest = channel in list(awaited.values())[-1:]
            is_urgent = position.is_timing_out(channel, number), call.key in position.stalled
            return *is_urgent, is_latest, call.blocking, not call.is_message

        if not found:
            return self._waits_with_everyone(rank, position)
        for wait, launched in found.values():
            wait.calls[rank] = launched.call
        return [found[channel][0] for channel in sorted(found, key=likelihood, reverse=True)]

    def _waits_with_everyone(self, rank: int, position: Position) -> list[Wait]:
        """For a rank none of whose calls lacks a peer."""
        if (launched := _unfinished_call(position)) is None:
            return []
        if (place := (launched.call.channel(rank), launched.number)) not in self._unfinished:
            self._unfinished[place] = self._wait_with_everyone(rank, launched)
        if (wait := self._unfinished[place]) is None:
            return []
        wait.calls[rank] = launched.call
        return [wait]

    def _wait_with_everyone(self, rank: int, launched: Launched) -> Wait | None:
        """None unless all its ranks are known to have launched it long ago."""
        number, call = launched[:2]
        channel = call.channel(rank)
        members = ends_of(channel) or self._members[call.key]
        if any(member not in self.positions for member in members):
            return None
        if any(map(self._is_absent, members)):  # It may only run no guard.
            return None
        if lost := [member for member in members if self._is_lost(member)]:
            return Wait(number, lost, (), False)
        peers = {member: self.positions[member] for member in members}
        if not all(
            p.counts.get(channel, 0) >= number and (p.device or call.key in p.still)
            for p in peers.values()
        ):
            return None
        own = self.positions[rank].device
        is_exact = own is None or own.is_exact
        lagging = [r for r, p in peers.items() if _device_lags(p, launched, is_exact)]
        return Wait(number, lagging, (), True, has_everyone=True)

    def _is_accounted_for(
        self,
        rank: int,
        position: Position,
        found: Mapping[str, tuple[Wait, Launched]],
        awaited: Mapping[int, str],
    ) -> bool:
        """Whether the rank is blocked, and can go on only once one of the `found` calls ends."""
        waiting = position.threads.waiting
        if not waiting:
            return any(
                launched.call.key in position.on_device
                and (channel, launched.number) not in position.posted
                for channel, (_, launched) in found.items()
            )
        last = {launched.thread: launched.call for launched in position.calls}
        in_blocking_calls = [
            thread for thread in waiting if thread in last and last[thread].blocking
        ]
        if not found or not awaited.keys() >= set(in_blocking_calls):
            return False
        return len(in_blocking_calls) == len(waiting) or not self._may_get_a_handle(rank, position)

    def _may_get_a_handle(self, rank: int, position: Position) -> bool:
        """Whether an asynchronous call may complete, of those that are not known to lack a peer."""
        for launched in position.calls:
            call = launched.call
            is_on_host = call.key in position.counts and call.key not in position.on_device
            if is_on_host and not call.blocking and self._wait_for(rank, launched) is None:
                has_one_peer = call.is_message and call.root != ANY_SOURCE
                if self._is_fresh(call.key, call.root if has_one_peer else None):
                    return True
        # The handle may be that of a message which is older than those calls.
        known = {launched.call.channel(rank) for launched in position.calls}
        return any(
            peer not in self.positions
            or self.positions[peer].counts.get(channel, 0) < count
            or self._is_fresh(key_of(channel), peer)
            for channel, count in position.counts.items()
            for peer in ends_of(channel)
            if peer != rank and channel not in known
        )

    def _is_fresh(self, key: str, peer: int | None) -> bool:
        """Whether a call that `peer`, or any member, has matched in a group may be under way."""
        if peer is None:
            if key not in self._fresh:
                self._fresh[key] = any(self._is_fresh(key, each) for each in self._members[key])
            return self._fresh[key]
        if not self._has_been_asked(peer):
            return True
        position = self.positions[peer]
        if position.state != RUNNING:
            return False
        launched = _unfinished_call(position)  # A huge transfer can outlast a stall.
        is_in_transfer = launched is not None and self._wait_for(peer, launched) is None
        return is_in_transfer or key not in position.still

    def _wait_for(self, rank: int, launched: Launched) -> Wait | None:
        number, call = launched[:2]
        channel = call.channel(rank)
        if call.is_message:
            return self._wait_for_message(rank, number, call)
        if (channel, number) not in self._found:
            wait = self._lacking(self._members[call.key], call, channel, number)
            self._found[channel, number] = wait
        return self._found[channel, number]

    def _wait_for_message(self, rank: int, number: int, call: Description) -> Wait | None:
        peer, key, tag = call.root, call.key, call.tag
        assert peer is not None
        if call.pattern == SEND.name:  # A receive from any source may have taken it.
            number -= self._count(peer, key, message_channel(key, ANY_SOURCE, peer, tag)) or 0
            return self._lacking([peer], call, call.channel(rank), number)
        taken = self.positions[rank].counts
        from_anyone = taken.get(message_channel(key, ANY_SOURCE, rank, tag), 0)
        if not from_anyone:
            return self._lacking([peer], call, call.channel(rank), number)
        others = [member for member in self._members[key] if member not in (rank, peer)]
        channels = {other: message_channel(key, other, rank, tag) for other in others}
        sent = {other: self._count(other, key, channels[other]) for other in others}
        spare = sum(max((sent[other] or 0) - taken.get(channels[other], 0), 0) for other in others)
        is_known = None not in sent.values()
        if peer != ANY_SOURCE:  # Receives from any source have had what no other rank sent.
            if is_known:
                number += max(from_anyone - spare, 0)
            return self._lacking([peer], call, call.channel(rank), number)
        missing = list(filter(self._has_been_asked, others))
        if spare >= number or not missing or len(missing) < len(others):
            return None
        return Wait(number, missing, missing if is_known else [], needs_all=False)

    def _lacking(
        self, members: Sequence[int], call: Description, channel: str, number: int
    ) -> Wait | None:
        if call.in_destructor:
            members = [
                r for r in members if r not in self.positions or self.positions[r].state != LEFT
            ]
        counts = {rank: self._count(rank, call.key, channel) for rank in members}
        behind = [rank for rank, count in counts.items() if count is not None and count < number]
        unknown = [r for r, count in counts.items() if count is None and self._has_been_asked(r)]
        if call.pattern == MEETING:
            unknown += [r for r in members if r in self.positions and self._is_absent(r)]
        if not (behind or unknown):
            return None
        return Wait(number, sorted(behind + unknown), behind, call.needs_everyone)

    def _wait_for_the_lost(self, rank: int, launched: Launched) -> Wait | None:
        """All its ranks have launched it, but one may have been killed or frozen in it."""
        number, call = launched[:2]
        if (place := (call.channel(rank), number)) not in self._lost:
            ranks = [call.root or 0] if call.is_message else self._members[call.key]
            lost = [r for r in ranks if r in self.positions and self._is_lost(r)]
            self._lost[place] = Wait(number, lost, (), False) if lost else None
        return self._lost[place]

    def _is_lost(self, rank: int) -> bool:
        return self.positions[rank].state in (KILLED, SILENT, ABSENT)

    def _is_absent(self, rank: int) -> bool:
        return self.positions[rank].state == ABSENT

    def _has_been_asked(self, rank: int) -> bool:
        return rank in self.positions and self.positions[rank].state not in (UNASKED, ABSENT)

    def _count(self, rank: int, key: str, channel: str) -> int | None:
        """How many calls `rank` has launched in a channel of a group, if that is known."""
        position = self.positions.get(rank)
        if position is None or not self._has_been_asked(rank):
            return None
        # A guard counts all channels of the groups that it watches, and has each group's own.
        is_whole = position.is_whole or (key in position.counts and not self._is_lost(rank))
        return position.counts.get(channel, 0 if is_whole else None)


def _possibly_open(position: Position) -> Iterator[tuple[Launched, bool]]:
    """The calls that may be incomplete, each with whether it is the last of a waiting thread."""
    last_of_thread = {launched.thread: launched for launched in position.calls}
    for launched in position.calls:
        call = launched.call
        is_awaited = last_of_thread[launched.thread] is launched and (
            launched.thread in position.threads.waiting
            or (position.has_failed and launched is position.calls[-1])
        )
        has_returned = call.blocking and not is_awaited and launched.thread != UNKNOWN_THREAD
        # Without a count, its group has been destroyed or is out of step.
        if call.key in position.counts and (call.key in position.on_device or not has_returned):
            yield launched, is_awaited


def _unfinished_call(position: Position) -> Launched | None:
    """The call in which a rank's device or one of its threads is known to be."""
    if position.device is not None:
        return None if position.device.is_before else position.device.launched
    last = {launched.thread: launched for launched in position.calls}
    sure = [last[thread] for thread in position.threads.in_last_call if thread in last]
    sure += position.calls[-1:] if position.has_failed else ()
    # A handle that is waited for may be that of a message which is older than these calls.
    has_messages = any(map(ends_of, position.counts))
    for launched in reversed(sure):
        call = launched.call
        if call.key in position.counts and (call.blocking or call.by_ddp or not has_messages):
            return launched
    return None


def _device_lags(position: Position, launched: Launched, is_exact: bool) -> bool:
    """Whether a rank's device has yet to get to a call, in which another is known to wait.

    Unless that `is_exact`, the other may wait in an earlier call, which this device has reached.
    """
    if (device := position.device) is None:
        return False
    is_elsewhere = device.launched.call.key != launched.call.key
    if device.is_before:
        return is_elsewhere or device.launched.number <= launched.number
    is_earlier = is_elsewhere or device.launched.number < launched.number
    return is_earlier and is_exact and device.is_exact


def _is_posted(rank: int, position: Position, launched: Launched) -> bool:
    """Whether the rank can go on with this call left open, as with a flag that it polls."""
    number, call = launched[:2]
    if position.has_failed or position.is_timing_out(call.channel(rank), number):
        return False
    if call.key in position.on_device:
        return (call.channel(rank), number) in position.posted
    return not call.blocking


def _is_in_blocking_calls(position: Position, awaited: Mapping[int, str]) -> bool:
    """Whether each waiting thread is in a blocking call that is open, and so waits for no other."""
    last = {launched.thread: launched.call for launched in position.calls}
    waiting = position.threads.waiting
    return bool(waiting) and all(thread in awaited and last[thread].blocking for thread in waiting)


def _is_stuck_on_its_device(position: Position) -> bool:
    """For a rank that is accounted for. With no thread waiting, it is its stream that waits."""
    return position.has_one_queue and not position.threads.waiting


def _is_open(rank: int, position: Position, launched: Launched, wait: Wait) -> bool:
    """For a call that some rank lacks, and that no thread is known to be in."""
    call = launched.call
    if call.key in position.on_device:  # The host runs ahead. A send may be buffered.
        is_unpaired = launched.number > position.paired.get(call.channel(rank), 0)
        return call.pattern != SEND.name and (bool(wait.behind) or is_unpaired)
    if not wait.behind:
        return False
    if call.is_message:  # A receive may be posted for a message that never comes.
        return position.has_failed or bool(position.threads.waiting)
    # Any other rank may get through a rooted call alone with its root.
    needs_them = call.nbytes != 0 and (call.root == rank or call.root in wait.behind)
    return (
        call.needs_everyone or needs_them or bool(position.threads.waiting) or position.has_failed
    )


def _members_of_groups(positions: Positions) -> Mapping[str, Sequence[int]]:
    """If no member has listed a group, those that answered stand for it."""
    members: dict[str, list[int]] = defaultdict(list)
    listed: dict[str, Sequence[int]] = {}
    for rank, position in positions.items():
        listed |= position.members
        for channel in position.counts:
            members[channel].append(rank)
    return {**members, **listed}
