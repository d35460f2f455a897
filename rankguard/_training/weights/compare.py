"""On the collector: how the ranks' samples of one step differ."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rankguard._base.teams import minority_of, ranks_by_value
from rankguard._exchange.check import Skip
from rankguard._model import reasons
from rankguard._record.values import RUN_BYTES
from rankguard._training.readings import numbers_in
from rankguard._training.weights.causes import causes_in
from rankguard._training.weights.sample import (
    FIRST_STATE,
    GRADIENT,
    RUNS_IN_A_SWEEP,
    WEIGHT,
    Facts,
    Part,
    Value,
)

# Rounding in float32 leaves gaps near 1e-7, and the mistakes that we have seen 6e-3 or more.
_ROUNDING = {"bfloat16": 2**-5, "float16": 2**-8}
_USUAL_ROUNDING = 1e-3
_MOST_MINORITIES = _MOST_VARIANTS = 8
_MOST_PROCESSES = 3


class Gap(NamedTuple):
    """How one parameter differs."""

    index: int  # type: ignore[assignment]  # Among the probes, or in the sweep.
    size: float  # The largest, as a part of its largest value. 0 if only its digest differs.
    values: int  # How many of its sampled values differ.
    is_beyond_rounding: bool
    minority: int  # An index into `Difference.minorities`.
    width: float = 0.0  # The sum of the sampled values' gaps.
    gradient_differs: bool = False
    state_differs: bool = False


class Difference(NamedTuple):
    """The result, which is the same for all ranks. The nested tuples travel as plain ones."""

    probes: Sequence[Any] = ()  # `Gap`s.
    sweep: Sequence[Any] | None = ()  # None if the ranks' sweeps could not be compared.
    has_digests: bool = True
    has_noisy_gradients: bool = False  # They differ even where the weights do not.
    minorities: Sequence[tuple[int, ...]] = ()  # An empty one means that there is no majority.
    processes: Mapping[int, str] = {}  # Of the first ranks that a minority or a cause names.
    causes: Sequence[Any] = ()  # `Cause`s.


def compare_samples(given: Mapping[int, Any]) -> Difference | Skip:
    values = {rank: Value(*value) for rank, value in given.items()}
    if len({value.collectives for value in values.values()}) > 1:
        return Skip(reasons.OTHER_MOMENT)
    probes = {rank: Part(*value.probes) for rank, value in values.items()}
    if len({part.layout for part in probes.values()}) > 1:
        return Skip(reasons.UNLIKE_WEIGHTS)
    minorities: dict[tuple[int, ...], int] = {(): 0}
    found = Difference([gap[:] for gap in _Parts(probes, 1, minorities).gaps()], sweep=None)
    sweeps = {rank: Part(*value.sweep) for rank, value in values.items() if value.sweep}
    if len(sweeps) == len(values) and len({part.layout for part in sweeps.values()}) == 1:
        found = _with_sweep(found, _Parts(sweeps, RUNS_IN_A_SWEEP, minorities))
    causes = causes_in({rank: Facts(*value.facts) for rank, value in values.items()})
    named = [*minorities, *(cause.ranks for cause in causes)]
    return found._replace(
        minorities=list(minorities),
        processes={r: values[r].process for ranks in named for r in ranks[:_MOST_PROCESSES]},
        causes=[cause[:] for cause in causes],
    )


def _with_sweep(found: Difference, parts: _Parts) -> Difference:
    """A gradient or a state that differs beside equal weights differs by design, or by rounding."""
    gaps = parts.gaps()
    equal = set(range(parts.count)) - {gap.index for gap in gaps}
    is_noisy = any(parts.differs(index, GRADIENT) for index in equal)
    is_sharded = any(parts.differs(index, FIRST_STATE, runs=2) for index in equal)
    sweep = [
        gap._replace(
            gradient_differs=parts.differs(gap.index, GRADIENT),
            state_differs=not is_sharded and parts.differs(gap.index, FIRST_STATE, runs=2),
        )[:]
        for gap in gaps
    ]
    return found._replace(sweep=sweep, has_digests=parts.has_digests, has_noisy_gradients=is_noisy)


class _Parts:
    """The ranks' probes, or their sweeps. Ranks with equal ones are looked at once."""

    def __init__(
        self, parts: Mapping[int, Part], runs: int, minorities: dict[tuple[int, ...], int]
    ) -> None:
        self._ranks = ranks_by_value(parts)
        self._runs, self._minorities = runs, minorities
        self._first = next(iter(self._ranks))
        self.count = len(self._first.dtypes)
        self.has_digests = all(part.digests for part in self._ranks)

    def differs(self, index: int, run: int, runs: int = 1) -> bool:
        first = self._run(self._first, index, run, runs)
        return any(self._run(part, index, run, runs) != first for part in self._ranks)

    def gaps(self) -> list[Gap]:
        gaps, typical = [], None
        for index in range(self.count):
            variants: dict[tuple[bytes, bytes], list[int]] = {}
            for part, ranks in self._ranks.items():
                digest = part.digests[8 * index : 8 * index + 8] if self.has_digests else b""
                variants.setdefault((self._run(part, index, WEIGHT), digest), []).extend(ranks)
            if len(variants) > 1:
                typical = self._typical_value() if typical is None else typical
                gaps.append(self._gap(index, variants, typical))
        return gaps

    def _gap(
        self, index: int, variants: Mapping[tuple[bytes, bytes], list[int]], typical: float
    ) -> Gap:
        dtype = self._first.dtypes[index]
        runs = list(dict.fromkeys(run for run, _ in variants))[:_MOST_VARIANTS]
        columns = list(zip(*(numbers_in(run, dtype) for run in runs), strict=True))
        spreads = [spread for spread in map(_spread, columns) if spread]
        largest = max((abs(x) for column in columns for x in column if math.isfinite(x)), default=0)
        widest, minority = max(spreads, default=0.0), self._minority(list(variants.values()))
        if runs[1:] and not columns:  # Whole numbers are not rounded.
            return Gap(index, 0.0, len(runs), True, minority)
        # A bias near zero may differ by much of itself, and yet by nothing that matters.
        is_beyond = widest > _ROUNDING.get(dtype, _USUAL_ROUNDING) * max(largest, typical)
        size = widest and widest / (largest or widest)
        return Gap(index, size, len(spreads), is_beyond, minority, sum(spreads))

    def _minority(self, teams: list[list[int]]) -> int:
        others = minority_of(teams)
        if others not in self._minorities and len(self._minorities) > _MOST_MINORITIES:
            return 0
        return self._minorities.setdefault(others, len(self._minorities))

    def _typical_value(self) -> float:
        sizes = sorted(
            abs(number)
            for index, dtype in enumerate(self._first.dtypes)
            for number in numbers_in(self._run(self._first, index, WEIGHT), dtype)
            if number and math.isfinite(number)
        )
        return sizes[len(sizes) // 2] if sizes else 0.0

    def _run(self, part: Part, index: int, run: int, runs: int = 1) -> bytes:
        start = (index * self._runs + run) * RUN_BYTES
        return part.runs[start : start + runs * RUN_BYTES]


def _spread(numbers: Sequence[float]) -> float:
    if all(map(math.isfinite, numbers)):
        return max(numbers) - min(numbers)
    return 0.0 if len(set(map(repr, numbers))) == 1 else math.inf
