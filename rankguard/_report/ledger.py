"""This process's counters and findings, in bounded memory."""

from __future__ import annotations

import itertools
from collections import Counter, deque
from dataclasses import dataclass, field, replace

from rankguard._model import reasons
from rankguard._model.call import PAIRED_OPS
from rankguard._model.finding import Finding, identity_of
from rankguard._model.notice import Notice

PERMUTED = "permuted"
# Keys of `Stats.compared`. A sweep of all bits counts as weights, and a few values as a sample.
WEIGHTS, WEIGHT_SAMPLES, BATCHES = "weights", "weight samples", "batches"
LATENESS = "lateness"

# Past these limits, groups and sites are counted together under one name.
_NAMED_GROUPS, _NAMED_PLACES, _NAMED_FINDINGS = 256, 4096, 1000
_OTHER = "(other)"
_FINDINGS_AT_EACH_END = 500
_NOTICES_OF_A_KIND = 20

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
    # The values of the other checks across ranks: by check, and by why they were not compared.
    compared: dict[str, int] = field(default_factory=dict)
    not_compared: dict[str, int] = field(default_factory=dict)
    steps: int = 0  # Of the optimizers.

    def as_metrics(self) -> dict[str, int]:
        """Each field as one number, such as `"rankguard/verified"`. The names never vary."""
        checks = {f"{name}_compared": self.compared.get(name, 0) for name in (WEIGHTS, BATCHES)}
        return {
            f"rankguard/{name}": sum(value.values()) if isinstance(value, dict) else value
            for name, value in (vars(self) | checks).items()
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
    had_wrong_own_slot: bool = False

    @property
    def pending(self) -> int:
        return self.seen - self.verified - self.skipped.total()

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
        self.checks: dict[str, Tally] = {}
        self.entries: dict[tuple[object, ...], Entry] = {}
        self.notices: list[Notice] = []
        self.steps = 0
        self.seconds = self.seconds_waited = 0.0  # Of the steps that were timed.
        self.drift: tuple[int, float] | None = None  # When its weights parted, and how far.
        self._groups: set[str] = set()
        self._earliest: list[tuple[int, Finding]] = []
        self._latest: deque[tuple[int, Finding]] = deque(maxlen=_FINDINGS_AT_EACH_END)

    def tally(self, place: Place) -> Tally:
        tally = self.tallies.get(place)
        if tally is None:
            if len(self._groups) < _NAMED_GROUPS:
                self._groups.add(place[0])
            elif place[0] not in self._groups:
                place = _OTHER, *place[1:]
            if len(self.tallies) >= _NAMED_PLACES and place not in self.tallies:
                place = _OTHER, _OTHER, None, place[3]
            tally = self.tallies.setdefault(place, Tally())
        return tally

    def tally_of_check(self, name: str) -> Tally:
        return self.checks.get(name) or self.checks.setdefault(name, Tally())

    def close_pending(self, reason: str) -> None:
        """Count each call that has no verdict with `reason`. None will get one now."""
        for tally in [*self.tallies.values(), *self.checks.values()]:
            if pending := tally.counts()[1][reasons.PENDING]:
                tally.skipped[reason] += pending

    def add(self, finding: Finding, ignored: bool, serial: int) -> Entry:
        first, identity = finding, identity_of(vars(finding) | {"ignored": ignored})
        if len(self.entries) >= _NAMED_FINDINGS and identity not in self.entries:
            first = replace(finding, site=_OTHER, via=None)
            identity = identity_of(vars(first) | {"ignored": ignored})
        entry = self.entries.setdefault(identity, Entry(first, ignored))
        entry.count += 1
        if not ignored:
            has_room = len(self._earliest) < _FINDINGS_AT_EACH_END
            (self._earliest if has_room else self._latest).append((serial, finding))
        return entry

    def add_time(self, seconds: float, waited: float) -> None:
        self.seconds += seconds
        self.seconds_waited += min(waited, seconds)

    def add_notice(self, notice: Notice) -> None:
        """Only the first few of each kind are kept."""
        if sum(other.kind == notice.kind for other in self.notices) < _NOTICES_OF_A_KIND:
            self.notices.append(notice)

    def entries_with_error(self, warning: Finding) -> dict[tuple[object, ...], Entry]:
        """The entries as they would be if the latest repeat of `warning` had been an error."""
        entries, error = dict(self.entries), replace(warning, severity="error")
        if (was := entries.pop(key := identity_of(vars(warning)), None)) and was.count > 1:
            entries[key] = replace(was, count=was.count - 1)
        now = entries.get(key := identity_of(vars(error))) or Entry(error, ignored=False)
        return entries | {key: replace(now, count=now.count + 1)}

    def make_error(self, warning: Finding) -> Finding:
        self.entries = self.entries_with_error(warning)
        self._replace(warning, error := replace(warning, severity="error"))
        return error

    def refine(self, early: Finding, full: Finding) -> bool:
        """Replace what a rank could tell alone. Returns whether it was a first occurrence."""
        self._replace(early, full)
        firsts = [entry for entry in list(self.entries.values()) if entry.first is early]
        for entry in firsts:
            entry.first = full
        return bool(firsts)

    def findings(self) -> list[Finding]:
        kept = sorted([*self._earliest, *self._latest], key=lambda pair: pair[0])
        return [finding for _, finding in kept]

    def stats(self) -> Stats:
        places, checks = list(self.tallies.items()), list(self.checks.items())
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
            compared={name: tally.verified for name, tally in checks if tally.verified},
            not_compared=_totals([tally for _, tally in checks])[1],
            steps=self.steps,
        )

    def _replace(self, old: Finding, new: Finding) -> None:
        for kept in (self._latest, self._earliest):
            for index, (serial, finding) in enumerate(list(kept)):
                if finding is old:
                    kept[index] = serial, new


def _totals(tallies: list[Tally]) -> tuple[int, dict[str, int]]:
    counts = [tally.counts() for tally in tallies]
    return sum(done for done, _ in counts), dict(sum((rest for _, rest in counts), Counter[str]()))
