"""The check of the weights, as the exchange sees it."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from xxhash import xxh3_64_intdigest

from rankguard._exchange import budget
from rankguard._exchange.check import LATER, Check, Later, Skip, Value, Values, summary_of, value_of
from rankguard._model.site import Site
from rankguard._record.values import RUN_BYTES
from rankguard._training.job import this_process
from rankguard._training.weights import sample
from rankguard._training.weights.compare import Difference, compare_samples

MOST_SWEPT = 128  # Parameters in one sweep. A larger model takes several.
_EQUAL = Difference()
# For each rank: a fetch, its reply and a result, and the largest sample.
_FETCH_BYTES = 3 * budget.SECONDS_PER_MESSAGE / budget.SECONDS_PER_BYTE + MOST_SWEPT * (
    sample.RUNS_IN_A_SWEEP * RUN_BYTES + 8
)


class Exchange(enum.Enum):
    """What the program has sent by itself since the sample before, judging by its size."""

    NONE = enum.auto()
    PERHAPS = enum.auto()  # Some of the weights, or else metrics.
    WEIGHTS = enum.auto()


@dataclass(slots=True, eq=False)
class Sample:
    """It holds no tensor, since the audit's thread reads it."""

    collectives: int
    step: int
    probes: sample.Readings
    sweep: sample.Readings | None
    facts: sample.Facts
    site: Site
    context: str
    on_outcome: Callable[[], None]
    total: int = 0  # The parameters of which these are some.
    is_exact: bool = False  # The ranks' gradients came from one reduction, so not a bit may differ.
    exchange: Exchange = Exchange.NONE
    notes: Mapping[str, str] = field(default_factory=dict)  # By name, as `Parameters` gives them.
    outcome: Difference | Skip | None = None


class WeightsCheck(Check[Sample]):
    """The samples stay on their ranks unless their hashes differ."""

    name = "weights"

    def read(self, event: Sample, in_full: bool) -> Value | Later:
        probes, sweep = event.probes.part(), event.sweep and event.sweep.part()
        if probes is None or (event.sweep and sweep is None):
            return LATER
        if in_full:
            parts = probes[:], sweep and sweep[:]
            value = sample.Value(event.collectives, *parts, event.facts[:], this_process())
            return value_of(value[:])
        weights = [b"%d %d" % (event.collectives, probes.layout), probes.runs]
        if sweep:
            weights += [b"%d" % sweep.layout, sweep.digests or _weight_runs(sweep)]
        return summary_of(xxh3_64_intdigest(b"".join(weights)))

    def expires(self, event: Sample) -> bool:
        return True  # Another rank may have stopped training.

    def bytes_to_fetch(self, size: int) -> float:
        return size * _FETCH_BYTES

    def compare(self, values: Values) -> Mapping[int, Any]:
        given = values.by_rank()
        result = compare_samples(given)
        return dict.fromkeys(given, result if isinstance(result, Skip) else result[:])

    def on_pass(self, number: int, event: Sample) -> None:
        self._conclude(event, _EQUAL)

    def on_result(self, number: int, event: Sample, result: Any) -> None:
        self._conclude(event, Difference(*result))

    def on_skip(self, number: int, event: Sample, skip: Skip) -> None:
        self._conclude(event, skip)

    def _conclude(self, event: Sample, outcome: Difference | Skip) -> None:
        event.outcome = outcome
        event.on_outcome()


def _weight_runs(sweep: sample.Part) -> bytes:
    starts = range(0, len(sweep.runs), sample.RUNS_IN_A_SWEEP * RUN_BYTES)
    return b"".join([sweep.runs[start : start + RUN_BYTES] for start in starts])
