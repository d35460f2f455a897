"""Ranks that reach the same collectives in different orders."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

from rankguard._checks.evidence import Evidence
from rankguard._finding import Problem
from rankguard._site import Site
from rankguard._tags.layout import Tags
from rankguard._text import short_site

_REMEMBERED_CALLS = 32


class _Pairing(NamedTuple):
    sequence: int
    site: Site
    theirs: dict[int, int]  # Each sender's site signature.


class CrossingWatch:
    """Different lines alone prove nothing: ranks may take different branches to one call.

    A crossing is a cycle. This rank was at A while a peer was at B, and is at B while that peer
    is at A; or the same through more sites.
    """

    def __init__(self) -> None:
        self._mismatched: deque[_Pairing] = deque(maxlen=_REMEMBERED_CALLS)

    def see(self, evidence: Evidence, site: Site, tags: Tags) -> Problem | None:
        if tags.sites.count(site.signature) == len(tags.sites):
            return None
        if site.in_rooted_helper and not evidence.route.pattern.rooted:
            return None  # `gather_object` all-gathers sizes, and its root may rotate.
        now = _Pairing(evidence.sequence, site, dict(zip(tags.senders, tags.sites, strict=True)))
        visited = {pairing.site.signature for pairing in self._mismatched} - {site.signature}
        for signature in visited.intersection(tags.sites):
            peer = tags.senders[tags.sites.index(signature)]
            if cycle := self._cycle(now, peer):
                for pairing in cycle:
                    self._mismatched.remove(pairing)
                return _crossed(evidence, peer, [now, *cycle])
        self._mismatched.append(now)
        return None

    def _cycle(self, now: _Pairing, peer: int) -> list[_Pairing]:
        latest = {
            pairing.site.signature: pairing
            for pairing in self._mismatched
            if pairing.theirs.get(peer, pairing.site.signature) != pairing.site.signature
        }
        cycle, theirs = [], now.theirs[peer]
        while theirs != now.site.signature:
            if theirs not in latest:
                return []
            cycle.append(latest.pop(theirs))
            theirs = cycle[-1].theirs[peer]
        return cycle


def _crossed(evidence: Evidence, peer: int, cycle: list[_Pairing]) -> Problem:
    stacks = [pairing.site.stack for pairing in cycle]
    # Through a shared helper, the innermost lines agree. Show the first that do not.
    depth = next(
        (i for i, lines in enumerate(zip(*stacks, strict=False)) if len(set(lines)) > 1), 0
    )
    line = {p.site.signature: short_site((p.site.stack or [p.site.where])[depth]) for p in cycle}
    steps = [
        f"call {p.sequence} paired {line[p.site.signature]} here with {line[p.theirs[peer]]}"
        f" on {evidence.group.describe(peer)}"
        for p in sorted(cycle, key=lambda pairing: pairing.sequence)[:4]
    ]
    remedy = (
        "The program's ranks reach these calls in different orders, so each gets the other call's"
        " data. Use one order on all ranks. If they are two branches that ranks take in turn,"
        " move the call out of the branches."
    )
    return Problem("crossed_calls", "warning", "; ".join(steps), remedy)
