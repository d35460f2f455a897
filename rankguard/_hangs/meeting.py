"""A wait in `init_process_group` or `new_group`, as the one call of a group that is yet to be."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from xxhash import xxh3_64_hexdigest

from rankguard._checks.outcomes import Outcomes
from rankguard._checks.pairing import Pairing
from rankguard._exchange.peers import Peers
from rankguard._hangs.group import WatchedGroup
from rankguard._model.call import Group
from rankguard._model.description import MEETING, Description, Launched
from rankguard._model.site import Site
from rankguard._record.group import GroupState
from rankguard._report.call_table import rank_list
from rankguard._report.last_calls import LastCalls


class Meeting(NamedTuple):
    state: GroupState
    launched: Launched
    since: float
    # Torch's store keeps this rank until all the others have connected, so it may be there unseen.
    store_host: int | None

    def watched(self, outcomes: Outcomes) -> WatchedGroup:
        return WatchedGroup(self.state, Pairing(self.state, outcomes), None)


def start_meeting(
    op: str, group: Group, site: Site, thread: int, last_calls: LastCalls
) -> tuple[GroupState, Launched]:
    """Ranks that ask for different members under one name are in different meetings."""
    key = xxh3_64_hexdigest(repr((MEETING, group.name, group.global_ranks)).encode())
    state = GroupState(group, MEETING, key)
    state.watch(last_calls)
    state.trace.begun = 1
    call = Description(state.trace.key, group.name, op, MEETING, site.lines, site.via)._replace(
        stack=site.signature.hex(),
        blocking=True,
        label=None,
        library_lines=site.library_lines,
        purpose=f"{op} of {rank_list(group.global_ranks)}" if op == "new_group" else op,
    )
    return state, Launched(1, call, thread)


def absent_ranks(
    peers: Peers, groups: Iterable[WatchedGroup], meeting: Meeting | None
) -> list[int]:
    """Those that have yet to announce a guard, unless they are known to run none."""
    states = (group.state for group in groups)
    if any(s.channels.all_started and s.group.size == peers.world_size for s in states):
        return []
    ranks = (rank for rank in range(peers.world_size) if rank not in peers.departed)
    absent = [rank for rank in ranks if not peers.is_reachable(rank)]
    return [rank for rank in absent if meeting is None or rank != meeting.store_host] or absent
