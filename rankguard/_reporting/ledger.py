"""This process's counters and findings, in bounded memory."""

from __future__ import annotations

import itertools
from collections import Counter, deque
from dataclasses import dataclass, field

from rankguard import _reasons as reasons
from rankguard._call import PAIRED_OPS
from rankguard._finding import Finding, identity_of

PERMUTED = "permuted"

_NAMED_GROUPS = 256
_FINDINGS_AT_EACH_END = 500

# Verdicts come in any order. A finding is listed by the serial number that its call took.
next_serial = itertools.count().__next__


@dataclass(frozen=True)
class Stats:
    """Each call with slots is `verified` or `unverified`, and each other `paired` or `unpaired`."""

    verified: int
    unverified: dict[str, int]
    indistinguishable: int
    permuted: int
    left_alone: dict[str, int]
    ignored: int
    paired: int = 0
    unpaired: dict[str, int] = field(default_factory=dict)
    errors: int = 0  # Findings, with their repeats.
    warnings: int = 0

    def as_metrics(self) -> dict[str, int]:
        """Each field as one number, such as `"rankguard/verified"`. The names never vary."""
        return {
            f"rankguard/{name}": sum(value.values()) if isinstance(value, dict) else value
            for name, value in vars(self).items()
        }


# A group's name, a site, its `via`, and an op.
Place = tuple[str, str, str | None, str]


@dataclass(slots=True)
class Tally:
    """One place's calls. Of an op without slots, those that were paired count as verified."""

    seen: int = 0
    verified: int = 0
    indistinguishable: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    chaos: Counter[str] = field(default_factory=Counter)

    def counts(self) -> tuple[int, Counter[str]]:
        """The verified and the unverified calls. They add up, even while the audit is counting."""
        verified, skipped = self.verified, Counter(dict(self.skipped))
        return verified, skipped + Counter(
            {reasons.PENDING: self.seen - verified - skipped.total()}
        )


@dataclass
class Entry:
    """A distinct finding: its first occurrence, and how often it came."""

    first: Finding
    ignored: bool
    count: int = 0


class Ledger:
    def __init__(self) -> None:
        self.tallies: dict[Place, Tally] = {}
        self.entries: dict[tuple[object, ...], Entry] = {}
        self._groups: set[str] = set()
        self._earliest: list[tuple[int, Finding]] = []
        self._latest: deque[tuple[int, Finding]] = deque(maxlen=_FINDINGS_AT_EACH_END)

    def tally(self, place: Place) -> Tally:
        tally = self.tallies.get(place)
        if tally is None:
            if len(self._groups) < _NAMED_GROUPS:
                self._groups.add(place[0])
            elif place[0] not in self._groups:
                place = "(other)", *place[1:]
            tally = self.tallies.setdefault(place, Tally())
        return tally

    def close_pending(self, reason: str) -> None:
        """Count each call that has no verdict with `reason`. None will get one now."""
        for tally in list(self.tallies.values()):
            if pending := tally.counts()[1][reasons.PENDING]:
                tally.skipped[reason] += pending

    def add(self, finding: Finding, ignored: bool, serial: int) -> Entry:
        identity = identity_of(vars(finding) | {"ignored": ignored})
        entry = self.entries.setdefault(identity, Entry(finding, ignored))
        entry.count += 1
        if not ignored:
            has_room = len(self._earliest) < _FINDINGS_AT_EACH_END
            (self._earliest if has_room else self._latest).append((serial, finding))
        return entry

    def refine(self, early: Finding, full: Finding) -> bool:
        """Replace what a rank could tell alone. Returns whether it was a first occurrence."""
        for kept in (self._latest, self._earliest):
            for index, (serial, finding) in enumerate(list(kept)):
                if finding is early:
                    kept[index] = serial, full
        firsts = [entry for entry in list(self.entries.values()) if entry.first is early]
        for entry in firsts:
            entry.first = full
        return bool(firsts)

    def findings(self) -> list[Finding]:
        kept = sorted([*self._earliest, *self._latest], key=lambda pair: pair[0])
        return [finding for _, finding in kept]

    def stats(self) -> Stats:
        places = list(self.tallies.items())
        tallies = [tally for place, tally in places if place[3] not in PAIRED_OPS]
        chaos = sum((Counter(dict(tally.chaos)) for tally in tallies), Counter[str]())
        verified, unverified = _totals(tallies)
        paired, unpaired = _totals([tally for place, tally in places if place[3] in PAIRED_OPS])
        found: Counter[str] = Counter()
        for entry in list(self.entries.values()):
            found["ignored" if entry.ignored else entry.first.severity] += entry.count
        return Stats(
            verified=verified,
            unverified=unverified,
            paired=paired,
            unpaired=unpaired,
            indistinguishable=sum(tally.indistinguishable for tally in tallies),
            permuted=chaos.pop(PERMUTED, 0),
            left_alone=dict(chaos),
            ignored=found["ignored"],
            errors=found["error"],
            warnings=found["warning"],
        )


def _totals(tallies: list[Tally]) -> tuple[int, dict[str, int]]:
    counts = [tally.counts() for tally in tallies]
    return sum(done for done, _ in counts), dict(sum((rest for _, rest in counts), Counter[str]()))
