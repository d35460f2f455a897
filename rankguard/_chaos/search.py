"""Finds the gathers whose order a command's results depend on."""

from __future__ import annotations

import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rankguard._base.text import plural
from rankguard._chaos.baseline import Baseline
from rankguard._chaos.narrowing import minimal_subset
from rankguard._merged.merge import MergedFinding
from rankguard._model import chaos_selection as selection
from rankguard._model.site import Site, glob_for
from rankguard._report.ledger import PERMUTED
from rankguard._runs.runner import LEAST_TIMEOUT, NoVerdict, Run, run_once

GUILTY = ("order_dependent", "crashed", "hung")
_NONDETERMINISTIC = "the baseline is nondeterministic"
_SEED_IT = "Seed the program, or pass its repeatable results to rankguard.observe"


@dataclass(frozen=True)
class SiteVerdict:
    site: str
    verdict: str
    reason: str
    source: str
    via: tuple[str, ...]
    replay: str
    changes: tuple[str, ...] = ()


class Effect(NamedTuple):
    verdict: str
    reason: str
    changes: tuple[str, ...] = ()


@dataclass
class Search:
    command: Sequence[str]
    seed: int
    globs: Sequence[str]
    timeout: float | None
    tolerance: float | None
    progress: Callable[[str], None]
    errors: list[MergedFinding] = field(default_factory=list)  # The guard's, in the baseline.
    left_out: list[str] = field(default_factory=list)  # It differs between plain runs.

    def run(self) -> list[SiteVerdict]:
        self._runs = 0
        self._effects: dict[frozenset[str], Effect | None] = {}
        self._run_baselines()
        outcomes: dict[str, Counter[str]] = defaultdict(Counter)
        for place in self._coverage:
            if place.chaos:
                outcomes[place.site] += place.chaos
        # The baseline excludes every site, and says which ones it would otherwise have permuted.
        self._candidates = [site for site in outcomes if outcomes[site][selection.EXCLUDED]]
        self._candidates = [site for site in self._candidates if not self._is_excluded(site)]

        guilty: list[str] = []
        if self._candidates and self._effect(frozenset()):
            self._effects[frozenset(self._candidates)] = None
            guilty = minimal_subset(self._candidates, lambda spared: not self._effect(spared))
        if not guilty and not self._baseline.leaves_a_result:
            raise NoVerdict(
                f"{_NONDETERMINISTIC}: its results differ between plain runs. {_SEED_IT}"
            )
        return [self._verdict(site, counts, guilty) for site, counts in outcomes.items()]

    def _run_baselines(self) -> None:
        runs = [self._run_plain("baseline"), self._run_plain("baseline again")]
        self._take_as_baseline(runs)
        self._coverage = runs[0].report.coverage
        self.timeout = self.timeout or max(LEAST_TIMEOUT, 4 * max(run.seconds for run in runs))

    def _run_plain(self, name: str) -> Run:
        run = self._run(name, ["!*"])
        self.errors = [finding for finding in run.report.findings if finding.is_error]
        run.require_success("the baseline")
        return run

    def _take_as_baseline(self, runs: Sequence[Run]) -> None:
        self._baseline = Baseline(runs, self.tolerance)
        self.left_out = self._baseline.left_out
        if change := self._baseline.change_in(runs[-1]):  # As when lines come in another order.
            reason = f"{_NONDETERMINISTIC}: {change.what} between two plain runs. {_SEED_IT}"
            raise NoVerdict(reason, "\n".join(change.lines))

    def _effect(self, spared: frozenset[str]) -> Effect | None:
        """What permuting all candidates but `spared` does, if anything."""
        if spared not in self._effects:
            count = len(self._candidates)
            name = f"{count - len(spared)} of {plural(count, 'site')} permuted"
            effect = self._effect_in(run := self._run(name, _excluding(spared)))
            if not (effect or spared or any(p.chaos[PERMUTED] for p in run.report.coverage)):
                raise NoVerdict("nothing was permuted: the gathers differ from run to run")
            self._effects[spared] = effect
            self.progress(f"    {effect.reason if effect else 'same as the baseline'}")
        return self._effects[spared]

    def _effect_in(self, run: Run) -> Effect | None:
        if run.status is None:
            return Effect("hung", f"the run had not finished after {self.timeout:.0f} s")
        if run.status:
            return Effect("crashed", f"the run ended with exit status {run.status}")
        change, plain = self._baseline.change_in(run), self._baseline.runs
        if change and self.left_out and len(plain) == 2:  # Two may have agreed by chance.
            self._take_as_baseline([*plain, self._run_plain("baseline, to rule out noise")])
            change = self._baseline.change_in(run)
        return change and Effect("order_dependent", *change)

    def _run(self, name: str, globs: list[str]) -> Run:
        self._runs += 1
        self.progress(f"run {self._runs}: {name}")
        return run_once(self.command, self._variables(globs), self.timeout)

    def _variables(self, globs: list[str]) -> dict[str, str]:
        return {
            "RANKGUARD_CHAOS": "fuzz",
            "RANKGUARD_CHAOS_SEED": str(self.seed),
            "RANKGUARD_CHAOS_SITES": ",".join([*self.globs, *globs]),
        }

    def _is_excluded(self, site: str) -> bool:
        vias = (via for p in self._coverage if p.site == site for via in p.via or [None])
        return all(selection.is_excluded(Site(site, via), self.globs) for via in vias)

    def _verdict(self, site: str, counts: Counter[str], guilty: list[str]) -> SiteVerdict:
        spared = frozenset(guilty) - {site}
        changes: tuple[str, ...] = ()
        if site in guilty:
            verdict, reason, changes = self._effect(spared) or Effect("order_dependent", "")
        elif site in self._candidates:
            verdict, reason = "independent", "permuting it changed nothing that was compared"
        elif counts[selection.DECLARED]:
            verdict, reason = "declared", selection.DECLARED
        else:
            verdict, reason = "not_exercised", "; ".join(counts)
        places = [place for place in self._coverage if place.site == site]
        variables = self._variables(_excluding(spared))
        words = [f"{name}={shlex.quote(value)}" for name, value in variables.items() if value]
        replay = " ".join([*words, shlex.join(self.command)])
        via = tuple(sorted(via for place in places for via in place.via))
        return SiteVerdict(site, verdict, reason, places[0].source, via, replay, changes)


def _excluding(sites: Iterable[str]) -> list[str]:
    return [f"!{glob_for(site)}" for site in sorted(sites)]
