"""Two all-reduces that ranks reach in opposite orders, by the rule that finds crossed gathers."""

from __future__ import annotations

import ast
import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any
from weakref import WeakKeyDictionary

from rankguard._call import ALL_REDUCE, Group
from rankguard._checks.crossing import Crossing, CrossingWatch, crossing_problem
from rankguard._deep.evidence import Comparison, ranks_by_value
from rankguard._deep.source import own_nodes, statements_around
from rankguard._deep.watched import Check, Watched
from rankguard._finding import Problem
from rankguard._journal.group import GroupState
from rankguard._site import Site

_MOST_SITES, _MOST_LINES, _MOST_STACKS = 8, 8, 1024
_BRANCHES = ast.If, ast.For, ast.While, ast.ExceptHandler, ast.match_case


class CrossedReductions:
    def __init__(self) -> None:
        self._groups: WeakKeyDictionary[GroupState, _Group] = WeakKeyDictionary()

    def check(self, watched: Watched) -> Check:
        site, state = watched.call.site, watched.state
        # Under `Join`, a rank that has finished makes the others' calls from lines of its own.
        if watched.call.route.pattern is not ALL_REDUCE or site.by_ddp or site.shadows:
            return
        yield
        if (group := self._groups.get(state)) is None:
            group = self._groups[state] = _Group(state.group)
        explain = partial(group.explain, site, watched.number)
        watched.submit(COMPARISON, partial(_value, site), explain)


class _Group:
    """It is used on the audit's thread."""

    def __init__(self, group: Group) -> None:
        self._group, self._crossings = group, CrossingWatch()
        self._lines: dict[bytes, tuple[str, ...]] = {}  # Of the ranks' stacks, by signature.

    def explain(self, site: Site, number: int, sites: Mapping[int, Any]) -> Problem | None:
        if len(self._lines) > _MOST_STACKS:
            self._lines.clear()
        self._lines.update(sites.values())
        ranks = self._group.global_ranks
        signatures = {ranks.index(rank): signature for rank, (signature, _) in sites.items()}
        crossing = self._crossings.see(ALL_REDUCE, site, number, signatures)
        if crossing is None or self._is_of_branches(crossing):
            return None
        return crossing_problem(self._group, crossing)

    def _is_of_branches(self, crossing: Crossing) -> bool:
        """Whether the ranks only took turns in the branches of one function.

        A rank with nothing to add commonly reduces zeros from an `else`, or after its loop.
        """
        now, *earlier = crossing.cycle
        if any(_part_in_a_conditional(now.site.stack, p.site.stack) for p in earlier):
            return True
        peers_now, *peers_earlier = (
            self._lines.get(p.signatures[crossing.peer], ()) for p in crossing.cycle
        )
        # The lines that the two ranks have swapped.
        first = _also_in([now.site.stack], peers_earlier)
        second = _also_in([p.site.stack for p in earlier], [peers_now])
        pairs = itertools.product(first - second, second - first)
        return any(itertools.starmap(_are_alternatives, pairs))


def _also_in(mine: Iterable[Sequence[str]], theirs: Iterable[Sequence[str]]) -> set[str]:
    shared = set(itertools.chain(*theirs))
    return {line for line in itertools.chain(*mine) if _portable(line) in shared}


@lru_cache(maxsize=4096)
def _value(site: Site) -> tuple[bytes, tuple[str, ...]]:
    own = site.stack.index(site.where) if site.where in site.stack else 0
    lines = dict.fromkeys([*site.stack[:_MOST_LINES], *site.stack[own : own + _MOST_LINES]])
    return site.signature, tuple(map(_portable, lines))


def _portable(line: str) -> str:
    return os.path.basename(line)


def _are_alternatives(first: str, second: str) -> bool:
    """Whether one function may run either line without the other."""
    one, other = _statements(first), _statements(second)
    if not one or not other or _place(one[0]) != _place(other[0]):
        return False
    is_one_file = first.rpartition(":")[0] == second.rpartition(":")[0]
    return is_one_file and set(_branches(one)) != set(_branches(other))


def _part_in_a_conditional(stack: Sequence[str], other: Sequence[str]) -> bool:
    """Whether the last line that two stacks share is like `f() if ready else g()`."""
    pairs = zip(reversed(stack), reversed(other), strict=False)
    shared = list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
    statement = _statements(shared[-1][0])[-1:] if shared else []
    return any(isinstance(node, ast.IfExp) for node in own_nodes(statement))


def _statements(line: str) -> list[ast.AST]:
    path, _, number = line.rpartition(":")
    return list(statements_around(path, int(number))) if number.isdecimal() else []


def _branches(chain: list[ast.AST]) -> Iterable[tuple[object, bool]]:
    for node, inner in itertools.pairwise(chain):
        if isinstance(node, _BRANCHES):
            yield _place(node), inner in node.body


def _place(node: ast.AST) -> object:
    return getattr(getattr(node, "pattern", node), "lineno", 0)


def _compare(values: Mapping[int, Any]) -> dict[int, Any]:
    sites = itertools.islice(ranks_by_value(values).items(), _MOST_SITES)
    first_ranks = {ranks[0]: site for site, ranks in sites}
    return dict.fromkeys(values, first_ranks) if len(first_ranks) > 1 else {}


COMPARISON = Comparison("crossing", _compare, each_logs=True)
