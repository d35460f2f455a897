"""Deadlocks on devices, which their hosts have run past.

On a device, a cycle is proved only if each of its ranks has one thread that makes calls, on one
stream. If the ranks have launched all of a cycle's calls, it is found among their last 64 that were
blocking or waited for at once.
"""

from __future__ import annotations

import graphlib
import itertools
from collections import defaultdict
from dataclasses import replace

from rankguard._model.description import Positions


def without_calls_behind_a_deadlock(positions: Positions) -> Positions:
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
