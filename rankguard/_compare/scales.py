"""Finds a result that is about N times one rank's, or an Nth of it, and should not be.

Many such numbers are right: a count of steps, a learning rate, a time. So a number is at fault only
if it repeats, depends on the data, and keeps its factor when all samples are made the same. Then a
sum over one shard is just an Nth of the whole, while the loss of some batch is one rank's.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from rankguard._compare.facts import Facts
from rankguard._compare.interventions import Outputs
from rankguard._compare.numbers import significant_digits
from rankguard._compare.pairs import Pair
from rankguard._compare.results import Result, ResultId, shared_pairs
from rankguard._compare.trial import Trial
from rankguard._runs.observations import OBSERVED

# How far from the factor a result may be: with a shard's own samples, with one sample and its
# padding, with no loader to try that on, and once the model has been trained.
_ABOUT, _WITH_PADDING, _NEARLY, _EXACTLY = 0.3, 0.15, 0.02, 1e-3
_SAMPLES_TO_TRY = 3  # A model may get a sample wrong, and then its accuracy is 0 on both sides.
_ROUNDING = 1e-5  # A smaller number may be an error of rounding, and those come in powers of two.
_DIGITS_OF_A_MEASUREMENT = 4
_WORD = r"(?<![a-z])({})(?![a-z])"
_OF_RESOURCES = re.compile(
    _WORD.format(
        r"time|elapsed|took|s|sec|seconds|ms|throughput|speed|memory|mem|[kmg]i?b|tokens|samples|per.step"
    ),
    re.I,
)
_OF_ONE_RANK = re.compile(
    _WORD.format("rank|local|shard|worker|process|gpu|device|own|my|partial"), re.I
)


@dataclass
class Scales:
    run: Callable[[str, Trial, int | None], Outputs]  # With None, on several ranks.
    one: Outputs
    many: Outputs
    facts: Facts

    def explain(self, results: Sequence[Result]) -> dict[ResultId, float]:
        """The factor of each result that is at fault."""
        suspects = {r.id: factor for r in results if (factor := self._factor_of(r)) is not None}
        if suspects:
            again = shared_pairs(self.many, self.run("again", Trial(), None))
            suspects = {id: f for id, f in suspects.items() if _is_times(again.get(id), 1, 0)}
        return self._with_one_sample(suspects) if self.facts.has_loaded else suspects

    def _factor_of(self, result: Result) -> float | None:
        pair, series, facts = result.pair, result.series, self.facts
        # An integer is a count, of which each rank may rightly have its share.
        if not pair.tolerance(None) or pair.scale < _ROUNDING or _OF_RESOURCES.search(result.name):
            return None
        if not facts.has_loaded and (facts.has_trained or not _is_measured(pair)):
            return None
        is_own = _OF_ONE_RANK.search(result.name) or (
            series.differs_by_rank and series.verb != OBSERVED
        )
        factors = [*facts.group_sizes, *([] if is_own else [1 / n for n in facts.group_sizes])]
        within = _ABOUT if facts.has_loaded else _NEARLY
        fitting = [factor for factor in factors if _is_times(pair, factor, within)]
        return min(fitting, key=lambda factor: _distance(pair, factor), default=None)

    def _with_one_sample(self, suspects: Mapping[ResultId, float]) -> dict[ResultId, float]:
        within = _EXACTLY if self.facts.has_trained else _WITH_PADDING
        found: dict[ResultId, float] = {}
        for sample in range(_SAMPLES_TO_TRY):
            if not suspects:
                break
            trial, name = Trial(only_sample=sample), f"with sample {sample} in place of all"
            on_one = self.run(name, trial, 1)
            changes = shared_pairs(self.one, on_one)
            moved = [id for id in suspects if id in changes and not _is_times(changes[id], 1, 0)]
            telling = [id for id in moved if changes[id].tensors[1].any()]
            pairs = shared_pairs(on_one, self.run(name, trial, None)) if telling else {}
            found |= {
                i: suspects[i] for i in telling if _is_times(pairs.get(i), suspects[i], within)
            }
            suspects = {id: suspects[id] for id in moved if id not in telling}
        return found


def _is_times(pair: Pair | None, factor: float, within: float) -> bool:
    return pair is not None and _distance(pair, factor) <= max(within, pair.tolerance(None))


def _distance(pair: Pair, factor: float) -> float:
    """Of the new value from `factor` times the old, as a part of that."""
    if pair.old.shape != pair.new.shape or not pair.is_numeric:
        return math.inf
    old, new = pair.tensors
    gap, length = float((new - factor * old).norm()), factor * float(old.norm())
    return gap / length if 0 < length < math.inf else math.inf if gap else 0.0


def _is_measured(pair: Pair) -> bool:
    """A setting is a round number."""
    return significant_digits(float(pair.tensors[0].abs().max())) >= _DIGITS_OF_A_MEASUREMENT
