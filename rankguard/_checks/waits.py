"""From the ranks' positions: who waits for whom, and which of those waits can never end."""

from __future__ import annotations

import graphlib
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from rankguard._call import SEND
from rankguard._description import (
    ANY_SOURCE,
    KILLED,
    LEFT,
    RUNNING,
    SILENT,
    UNASKED,
    Description,
    Launched,
    Position,
    message_channel,
)

Positions = Mapping[int, Position]


@dataclass(eq=False)
class Wait:
    """One call that has not completed, and the ranks that it lacks."""

    number: int
    missing: Sequence[int]
    behind: Sequence[int]  # Of the missing, those that are known not to have made it.
    needs_all: bool  # Any one of the missing holds it up.
    calls: dict[int, Description] = field(default_factory=dict)  # By waiting rank.


class WaitGraph:
    def __init__(self, positions: Positions) -> None:
        self.positions = _without_calls_behind_a_deadlock(positions)
        self._members = _members_of_groups(self.positions)
        self._found: dict[tuple[str, int], Wait | None] = {}
        self._lost: dict[tuple[str, int], Wait | None] = {}
        # For each rank, the calls that it may be waiting for, with the likeliest first.
        self.waits: dict[int, list[Wait]] = {}
        for rank, position in self.positions.items():
            if position.state == RUNNING and (waits := self._waits_of(rank, position)):
                self.waits[rank] = waits

    def doomed(self) -> set[int]:
        """The ranks that are blocked for good: on a cycle, or behind a rank that has ended."""
        doomed = {rank for rank in self.waits if self._is_blocked(rank)}
        stuck = {rank for rank in doomed if not self.positions[rank].threads.may_go_on}
        stuck |= {rank for rank, p in self.positions.items() if p.state in (LEFT, KILLED)}
        waits = {wait for rank in doomed for wait in self.waits[rank]}
        holders = {wait: len(stuck.intersection(wait.behind)) for wait in waits}
        held_by = defaultdict(list)
        for wait in waits:
            for rank in wait.behind:
                held_by[rank].append(wait)

        def may_end(wait: Wait) -> bool:
            return holders[wait] < (1 if wait.needs_all else len(wait.missing))

        # All start as doomed. Each wait that may end frees its ranks, which may end other waits.
        ending = list(filter(may_end, waits))
        while ending:
            for rank in doomed.intersection(ending.pop().calls):
                doomed.remove(rank)
                for wait in held_by[rank] if rank in stuck else ():
                    could_end = may_end(wait)
                    holders[wait] -= 1
                    ending += [wait] * (may_end(wait) and not could_end)
        return doomed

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

    def _is_blocked(self, rank: int) -> bool:
        position = self.positions[rank]
        call = self.waits[rank][0].calls[rank]
        return bool(position.threads.waiting) or (call.blocking and call.key in position.on_device)

    def _waits_of(self, rank: int, position: Position) -> list[Wait]:
        found: dict[str, tuple[Wait, Description]] = {}  # The first open call of each channel.
        likeliest = None
        for launched, is_awaited in _possibly_open(position):
            call, channel = launched.call, launched.call.channel(rank)
            wait = self._wait_for(rank, launched)
            if wait is None and is_awaited and not found:
                wait = self._wait_for_the_lost(rank, launched)
            may_block_device = call.key in position.on_device and (
                launched.number > position.paired.get(channel, 0)
            )
            if wait is not None and (wait.behind or is_awaited or may_block_device):
                found.setdefault(channel, (wait, call))
                if is_awaited or (likeliest is None and call.blocking):
                    likeliest = channel
        for wait, call in found.values():
            wait.calls[rank] = call
        if likeliest is not None and found[likeliest][1].blocking:
            return [found[likeliest][0]]
        return [wait for _, (wait, _) in sorted(found.items(), key=lambda f: f[0] != likeliest)]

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
        if peer != ANY_SOURCE:
            if call.pattern == SEND.name:  # A receive from any source may have taken it.
                number -= self._count(peer, key, message_channel(key, ANY_SOURCE, peer, tag)) or 0
            return self._lacking([peer], call, call.channel(rank), number)
        senders = [member for member in self._members[key] if member != rank]
        channels = {sender: message_channel(key, sender, rank, tag) for sender in senders}
        sent = {sender: self._count(sender, key, channels[sender]) for sender in senders}
        taken = self.positions[rank].counts
        spare = sum(max((sent[s] or 0) - taken.get(channels[s], 0), 0) for s in senders)
        if spare >= number or not senders:
            return None
        return Wait(number, senders, senders * (None not in sent.values()), needs_all=False)

    def _lacking(
        self, members: Sequence[int], call: Description, channel: str, number: int
    ) -> Wait | None:
        counts = {rank: self._count(rank, call.key, channel) for rank in members}
        behind = [rank for rank, count in counts.items() if count is not None and count < number]
        unknown = [r for r, count in counts.items() if count is None and self._has_been_asked(r)]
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
        return self.positions[rank].state in (KILLED, SILENT)

    def _has_been_asked(self, rank: int) -> bool:
        return rank in self.positions and self.positions[rank].state != UNASKED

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
    is_waiting = position.has_failed or bool(position.threads.waiting)
    for launched in position.calls:
        call = launched.call
        is_awaited = last_of_thread[launched.thread] is launched and (
            launched.thread in position.threads.waiting
            or (position.has_failed and launched is position.calls[-1])
        )
        if call.key not in position.counts:  # Its group has been destroyed, or is out of step.
            continue
        if is_awaited:
            is_open = True
        elif call.key in position.on_device:  # The host runs ahead. A send may be buffered.
            is_open = call.pattern != SEND.name
        else:  # A receive may be posted for a message that never comes.
            is_open = not call.blocking and (is_waiting or call.needs_everyone)
        if is_open:
            yield launched, is_awaited


def _members_of_groups(positions: Positions) -> Mapping[str, Sequence[int]]:
    """If no member has listed a group, those that answered stand for it."""
    members: dict[str, list[int]] = defaultdict(list)
    listed: dict[str, Sequence[int]] = {}
    for rank, position in positions.items():
        listed |= position.members
        for channel in position.counts:
            members[channel].append(rank)
    return {**members, **listed}


def _without_calls_behind_a_deadlock(positions: Positions) -> Positions:
    """A stream runs its blocking calls in order, so ranks that have launched all may yet be stuck.

    A call that is queued behind such a deadlock has not been made, as far as its peers can tell.
    """
    queues: dict[tuple[int, int, int], list[tuple[str, int]]] = defaultdict(list)
    for rank, position in positions.items():
        for number, call, thread, stream in position.calls:
            if call.blocking and call.key in position.on_device and call.needs_everyone:
                queues[rank, thread, stream].append((call.key, number))
    sorter: graphlib.TopologicalSorter[tuple[str, int]] = graphlib.TopologicalSorter()
    for earlier, later in {pair for queue in queues.values() for pair in itertools.pairwise(queue)}:
        sorter.add(later, earlier)
    try:
        sorter.prepare()
    except graphlib.CycleError:
        stuck = {call for queue in queues.values() if queue[1:] for call in queue}
    else:
        return positions
    while ready := sorter.get_ready():
        stuck.difference_update(ready)
        sorter.done(*ready)
    held_back = dict(positions)
    for (rank, _, _), queue in queues.items():
        position = held_back[rank]
        counts = dict(position.counts)
        for key, number in [call for call in queue if call in stuck][1:]:
            counts[key] = min(counts.get(key, number), number - 1)
        calls = [c for c in position.calls if c.number <= counts.get(c.call.channel(rank), 0)]
        if counts != position.counts:  # No thread can make a call that has its number already.
            threads = position.threads._replace(may_go_on=False)
            held_back[rank] = replace(position, calls=calls, counts=counts, threads=threads)
    return held_back
