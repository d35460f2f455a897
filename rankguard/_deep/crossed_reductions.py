"""Two all-reduces that ranks reach in opposite orders, by the rule that finds crossed gathers."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from rankguard._call import ALL_REDUCE, Group
from rankguard._checks.crossing import CrossingWatch, crossing_problem
from rankguard._deep.evidence import Comparison, ranks_by_value
from rankguard._deep.watched import Check, Watched
from rankguard._finding import Problem
from rankguard._journal.group import GroupState
from rankguard._site import Site

_MOST_SITES = 8


class CrossedReductions:
    def __init__(self) -> None:
        self._groups: WeakKeyDictionary[GroupState, CrossingWatch] = WeakKeyDictionary()

    def check(self, watched: Watched) -> Check:
        site, state = watched.call.site, watched.state
        # Under `Join`, a rank that has finished makes the others' calls from lines of its own.
        if watched.call.route.pattern is not ALL_REDUCE or site.by_ddp or site.shadows:
            return
        yield
        if (crossings := self._groups.get(state)) is None:
            crossings = self._groups[state] = CrossingWatch()
        explain = partial(_explain, crossings, state.group, site, watched.number)
        watched.submit(COMPARISON, lambda: site.signature, explain)


def _explain(
    crossings: CrossingWatch, group: Group, site: Site, number: int, sites: Mapping[int, bytes]
) -> Problem | None:
    by_group_rank = {group.global_ranks.index(rank): theirs for rank, theirs in sites.items()}
    crossing = crossings.see(ALL_REDUCE, site, number, by_group_rank)
    return None if crossing is None else crossing_problem(group, crossing)


def _compare(values: Mapping[int, Any]) -> dict[int, Any]:
    sites = itertools.islice(ranks_by_value(values).items(), _MOST_SITES)
    first_ranks = {ranks[0]: site for site, ranks in sites}
    return dict.fromkeys(values, first_ranks) if len(first_ranks) > 1 else {}


COMPARISON = Comparison("crossing", _compare, each_logs=True)
