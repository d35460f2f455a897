"""Ranks that reach the same collectives in different orders."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from rankguard._base.text import printable, short_site
from rankguard._checks.branches import are_in_other_branches, part_in_a_conditional
from rankguard._model.call import Group, Pattern
from rankguard._model.description import CallsByRank
from rankguard._model.finding import Problem
from rankguard._model.site import LEVEL_BYTES, SIGNATURE_LEVELS, Site

_REMEMBERED_CALLS = 32
_MOST_SITES = 8


class _Pairing(NamedTuple):
    sequence: int
    site: Site
    signatures: dict[int, bytes]  # By sender.

    def mine(self, level: int) -> bytes:
        return _levels(self.site.signature)[level]

    def theirs(self, peer: int, level: int) -> bytes:
        return _levels(self.signatures.get(peer, self.site.signature))[level]


class Crossing(NamedTuple):
    peer: int
    level: int
    cycle: list[_Pairing]  # The latest call is first.


class CrossingWatch:
    """Different lines alone prove nothing: ranks may take different branches to one call.

    A crossing is a cycle. This rank was at A while a peer was at B, and is at B while that peer
    is at A; or the same through more sites. A and B are the inner parts of stacks, to any level,
    because the ranks may have come to them from different branches.
    """

    def __init__(self) -> None:
        self._mismatched: dict[Pattern, deque[_Pairing]] = defaultdict(
            lambda: deque(maxlen=_REMEMBERED_CALLS)
        )

    def see(
        self, pattern: Pattern, site: Site, number: int, sites: Mapping[int, bytes]
    ) -> Crossing | None:
        """`sites` has the site's signature for each of some peers."""
        # A callback runs on the caller's stack or on a worker's, as timing has it.
        others = {
            peer: signature
            for peer, signature in sites.items()
            if signature != site.signature and _root(signature) == _root(site.signature)
        }
        if not others or (site.in_rooted_helper and not pattern.rooted):
            return None  # `gather_object` all-gathers sizes, and its root may rotate.
        history = self._mismatched[pattern]
        now = _Pairing(number, site, others)
        visited = {part for s in {p.site for p in history} for part in _levels(s.signature)}
        visited.difference_update(_levels(site.signature))
        for signature in dict.fromkeys(others.values()):
            for level, part in enumerate(_levels(signature)):
                if part in visited:
                    peer = next(peer for peer in others if others[peer] == signature)
                    if cycle := _cycle(history, now, peer, level):
                        for pairing in cycle:
                            history.remove(pairing)
                        crossing = Crossing(peer, level, [now, *cycle])
                        return None if _is_of_branches(crossing) else crossing
        history.append(now)
        return None


def sites_of(calls: CallsByRank, group: Group) -> dict[int, bytes]:
    """For `CrossingWatch.see`: each signature, by the first group rank that has it.

    It is empty if the lines agree, or if no rank looks for a crossing.
    """
    firsts = sorted((min(ranks), call.stack) for call, ranks in calls.items() if call.stack)
    by_stack = {stack: rank for rank, stack in reversed(firsts)}
    if len(by_stack) < 2 or not any(call.may_cross for call in calls):
        return {}
    kept = sorted(by_stack, key=by_stack.__getitem__)[:_MOST_SITES]
    return {group.global_ranks.index(by_stack[stack]): bytes.fromhex(stack) for stack in kept}


def _root(signature: bytes) -> bytes:
    return signature[:LEVEL_BYTES]


@lru_cache(maxsize=1024)
def _levels(signature: bytes) -> tuple[bytes, ...]:
    starts = range(LEVEL_BYTES, len(signature), LEVEL_BYTES)
    return tuple(signature[at : at + LEVEL_BYTES] for at in starts)


def _cycle(history: deque[_Pairing], now: _Pairing, peer: int, level: int) -> list[_Pairing]:
    latest = {p.mine(level): p for p in history if p.theirs(peer, level) != p.mine(level)}
    cycle, theirs = [], now.theirs(peer, level)
    while theirs != now.mine(level):
        if theirs not in latest:
            return []
        cycle.append(latest.pop(theirs))
        theirs = cycle[-1].theirs(peer, level)
    return cycle


def _is_of_branches(crossing: Crossing) -> bool:
    """Whether the ranks only took turns in the branches of one function."""
    peer, level, cycle = crossing

    def is_swapped(at: int) -> bool:
        return {p.mine(at) for p in cycle} == {p.theirs(peer, at) for p in cycle}

    # Only the lines that the two ranks have swapped count, and not each rank's own way to them.
    level = max(filter(is_swapped, range(level, SIGNATURE_LEVELS)))
    now, *earlier = (pairing.site for pairing in cycle)
    return any(
        part_in_a_conditional(now.stack, site.stack)
        or are_in_other_branches(now.lines_in(level), site.lines_in(level))
        for site in earlier
    )


def crossing_problem(group: Group, crossing: Crossing) -> Problem:
    peer, level, cycle = crossing
    stacks = [pairing.site.stack for pairing in cycle]
    # Through a shared helper, the innermost lines agree. Show the first that do not.
    depth = next(
        (i for i, lines in enumerate(zip(*stacks, strict=False)) if len(set(lines)) > 1), 0
    )
    line = {p.mine(level): short_site((p.site.stack or [p.site.where])[depth]) for p in cycle}
    steps = [
        f"call {p.sequence} paired {line[p.mine(level)]} here with"
        f" {line[p.theirs(peer, level)]} on {group.describe(peer)}"
        for p in sorted(cycle, key=lambda pairing: pairing.sequence)[:4]
    ]
    remedy = (
        "The program's ranks reach these calls in different orders, so each gets the other call's"
        " data. Use one order on all ranks."
    )
    return Problem("crossed_calls", "warning", printable("; ".join(steps)), remedy)
