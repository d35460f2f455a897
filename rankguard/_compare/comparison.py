"""Runs a command on several ranks and on one, and judges each result that they share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rankguard._base.text import plural
from rankguard._compare import verdicts
from rankguard._compare.candidates import Candidate, find_candidates
from rankguard._compare.facts import Facts
from rankguard._compare.interventions import MOST_CANDIDATES, Interventions, Outputs
from rankguard._compare.keys import reason_order_is_free
from rankguard._compare.layouts import UNNAMED
from rankguard._compare.matching import find_match
from rankguard._compare.pairs import Pair
from rankguard._compare.results import Result, ResultId, name_of, pair_up, shared_pairs
from rankguard._compare.scales import Scales
from rankguard._compare.series import series_of
from rankguard._compare.trial import Trial
from rankguard._compare.verdicts import Verdict
from rankguard._model.finding import RESULT_KINDS
from rankguard._model.settings import is_ignored
from rankguard._model.site import Site
from rankguard._runs.numbered import Runs
from rankguard._runs.runner import NoVerdict


@dataclass
class Comparison:
    runs: Runs
    tolerance: float | None
    ignore: Sequence[str]
    untried: int = 0  # Layouts that were left out, to bound the number of runs.

    @property
    def ranks(self) -> int:
        return self.runs.ranks

    def run(self) -> list[Verdict]:
        self._left_wrong_files = False
        # Several ranks go first, because that run shows which layouts are possible.
        self._many, self._facts = self._run_plainly(self.ranks)
        self._one, self._facts_on_one = self._run_plainly(1)
        if (size := self._facts.world_size) and size == self._facts_on_one.world_size:
            raise NoVerdict(f"both runs had {plural(size, 'rank')}, so {{ranks}} does not set that")

        results, left_out = [], []
        for id, series, pair in pair_up(self._one, self._many):
            if isinstance(pair, Pair):
                results.append(Result(id, series, pair))
            else:
                left_out.append(verdicts.not_compared(name_of(id, series), series, pair.reason))
        changed = [result for result in results if not self._is_same(result.pair)]
        judged = dict(self._judge_rows(results, changed))
        if not any(verdict.verdict in RESULT_KINDS for verdict in judged.values()):
            judged |= self._judge_numbers([r for r in changed if r.id not in judged])
            judged |= self._judge_scales([r for r in changed if r.id not in judged])
        if self._left_wrong_files:
            self._run_for_outputs("again, to leave the command's own files", Trial())
        judged = {r.id: verdicts.differs(r, self.ranks) for r in changed} | judged
        return [*(judged.get(r.id) or verdicts.same(r) for r in results), *dict.fromkeys(left_out)]

    def _is_same(self, pair: Pair) -> bool:
        views = (view.agreement(self.tolerance) for view in (pair, pair.joined) if view)
        return any(same is not None and same.all() for same in views)

    def _judge_rows(
        self, results: Sequence[Result], changed: Sequence[Result]
    ) -> Iterator[tuple[ResultId, Verdict]]:
        found = ((r, find_match(r.pair, self._facts, self.tolerance)) for r in changed)
        matches = {result: match for result, match in found if match}
        unproved = {}
        for result, match in matches.items():
            origin = self._facts.origin_of(match.pair.new, match.pair.new.shape[match.axis])
            free = reason_order_is_free(result, results, matches, self.tolerance)
            sites = [origin.site] if origin else []
            verdict = verdicts.rearranged(result, match, sites, is_keyed=free is not None)
            if free and not match.repeats:
                verdict = verdict.excused(free)
            verdict = self._unless_meant(verdict, result, sites, bool(origin and origin.declared))
            if match.layout is not UNNAMED or verdict.verdict not in RESULT_KINDS:
                yield result.id, verdict
            elif origin is not None:
                unproved[result.id] = verdict
        yield from ((id, unproved[id]) for id in self._repeatable(list(unproved)))

    def _repeatable(self, ids: list[ResultId]) -> list[ResultId]:
        """A shuffle or a set's order also gives the same rows, but in another order each time."""
        if ids:
            again = self._run_for_outputs("again", Trial(), ranks=1)
            first, second = (shared_pairs(one, self._many) for one in (self._one, again))
            ids = [
                i for i in ids if i in second and self._is_same(Pair(first[i].old, second[i].old))
            ]
        if ids:
            pairs = shared_pairs(self._many, self._run_for_outputs("again", Trial()))
            ids = [id for id in ids if id in pairs and self._is_same(pairs[id])]
        return ids

    def _judge_numbers(self, results: Sequence[Result]) -> dict[ResultId, Verdict]:
        search = Interventions(
            self._run_for_outputs, self._one, self._many, self._facts, self.tolerance
        )
        causes, judged = search.explain(results, self._candidates), {}
        for result in (result for result in results if result.id in causes):
            verdict = verdicts.explained(result, cause := causes[result.id], self.ranks)
            judged[result.id] = self._unless_meant(verdict, result, cause.sites)
        return judged

    def _judge_scales(self, results: Sequence[Result]) -> dict[ResultId, Verdict]:
        factors = Scales(self._run_for_outputs, self._one, self._many, self._facts).explain(results)
        return {
            r.id: self._unless_meant(verdicts.scaled(r, factors[r.id], self.ranks), r, ())
            for r in results
            if r.id in factors
        }

    def _candidates(self) -> Sequence[Candidate]:
        candidates = find_candidates(self._facts, self._facts_on_one, self.tolerance)
        self.untried = len(candidates[MOST_CANDIDATES:])
        return candidates[:MOST_CANDIDATES]

    def _unless_meant(
        self, verdict: Verdict, result: Result, origins: Sequence[Site], is_declared: bool = False
    ) -> Verdict:
        if is_declared or result.series.declared:
            return verdict.excused("it is inside `order_matters`")
        sites = result.series.site, *origins
        if any(is_ignored(verdict.verdict, site, self.ignore) for site in sites):
            return verdict.excused("it is ignored")
        return verdict

    def _run_plainly(self, ranks: int) -> tuple[Outputs, Facts]:
        run = self.runs.run(ranks, "", Trial().as_variables(), is_required=True)
        return series_of(run.observations), Facts(run.observations, ranks)

    def _run_for_outputs(self, name: str, trial: Trial, ranks: int | None = None) -> Outputs:
        self._left_wrong_files = trial != Trial()
        run = self.runs.run(ranks or self.ranks, name, trial.as_variables())
        return series_of(run.observations) if run.status == 0 else {}
