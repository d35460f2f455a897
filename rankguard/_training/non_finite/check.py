"""On the audit's thread: what each step's sums show, and the comparison across ranks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rankguard._checks.outcomes import Outcomes
from rankguard._exchange.check import LATER, Check, Later, Skip, Value, Values, value_of
from rankguard._model import reasons
from rankguard._model.finding import Problem
from rankguard._model.site import Site
from rankguard._record.group import GroupState
from rankguard._training.job import this_process
from rankguard._training.non_finite.message import Origin, Sighting, describe, problem
from rankguard._training.readings import Content, Sums

# A NaN in one rank's shard takes a step to reach the others, which should get the finding too.
_STEPS_TO_SPREAD = 3
# A reduction whose NaN has so often left the weights finite is of metrics, or is cleaned up after.
_TIMES_HARMLESS = 2


@dataclass(slots=True, eq=False)
class Step:
    history: History
    state: GroupState
    number: int
    step: int
    inputs: list[Sums] | None
    gradients: list[Sums]
    weights: Sums
    has_all_weights: bool
    site: Site
    context: str
    is_read: bool = False
    sighting: Sighting | None = None


class History:
    """One rank's steps. They are read in order, since their sums arrive in order."""

    def __init__(self, outcomes: Outcomes) -> None:
        self._outcomes = outcomes
        self._origin: Origin | None = None
        self._harmless: Counter[int] = Counter()  # By a reduction's place in its step.
        self._has_masks: bool | None = None  # Some weights hold infinities on purpose.
        self._steps_with_nan = 0
        self._is_reported = False

    @property
    def is_done(self) -> bool:
        return self._steps_with_nan > _STEPS_TO_SPREAD

    def read(self, event: Step) -> Sighting | Later | None:
        if event.is_read:
            return event.sighting
        weights, gradients = event.weights.worst(), [each.worst() for each in event.gradients]
        contents = [each.worst() for each in event.inputs or ()]
        if weights is None or None in gradients or None in contents:
            return LATER
        inputs = None if event.inputs is None else int(max(filter(None, contents), default=0))
        if self._has_masks is None:
            self._has_masks = weights is Content.INFINITY and not any(gradients)
        if weights is Content.INFINITY and self._has_masks:
            weights = Content.FINITE
        bad = [at for at, each in enumerate(gradients) if each]
        self._follow([at for at in bad if self._harmless[at] < _TIMES_HARMLESS], event, inputs)
        if event.has_all_weights and not weights:
            self._harmless.update(bad)
        self._steps_with_nan = self._steps_with_nan + 1 if weights else 0
        if not (weights or bad):
            self._origin = None
        if weights or self._origin:
            origin = self._origin and self._origin[:]
            event.sighting = Sighting(event.step, int(weights), inputs, origin, this_process())
        event.is_read = True
        return event.sighting

    def _follow(self, bad: list[int], event: Step, inputs: int | None) -> None:
        """The weights may show a NaN a step after the gradient did, if only a few are read."""
        origin = self._origin
        if (
            origin
            and not self._steps_with_nan
            and self._harmless[origin.reduction] >= _TIMES_HARMLESS
        ):
            self._origin = None
        if bad and self._origin is None:
            self._origin = Origin(event.number, bad[0], event.step, inputs)

    def tell(self, event: Step, found: Problem, logs: bool) -> None:
        if not self._is_reported:
            self._is_reported = True
            place = "optimizer.step", event.site, event.state, None, event.context
            self._outcomes.report(found, *place, logs)


class NonFiniteCheck(Check[Step]):
    name = "non-finite"
    needs_all_ranks = False

    def read(self, event: Step, in_full: bool) -> Value | Skip | Later:
        if (sighting := event.history.read(event)) is None:
            return Skip(reasons.NO_VALUE)
        return sighting if sighting is LATER else value_of(sighting[:])

    def expires(self, event: Step) -> bool:
        return True  # Some of the world's ranks may never train.

    def compare(self, values: Values) -> Mapping[int, Any]:
        seen = {rank: Sighting(*value) for rank, value in values.by_rank().items()}
        if not any(each.weights for each in seen.values()):
            return {}
        if not (values.is_complete or any(each.origin for each in seen.values())):
            return {}
        found = describe(seen, len(seen) + len(values.missing), values.is_complete)
        return {rank: (*found, rank == min(seen)) for rank in seen}

    def on_pass(self, number: int, event: Step) -> None:
        pass

    def on_result(self, number: int, event: Step, result: Any) -> None:
        *found, logs = result
        event.history.tell(event, problem(*found), logs)

    def on_skip(self, number: int, event: Step, skip: Skip) -> None:
        """The other ranks cannot be heard, so this rank tells what it has seen itself."""
        sighting, group = event.history.read(event), event.state.group
        if isinstance(sighting, Sighting) and sighting.weights:
            found = describe({group.global_ranks[group.rank]: sighting}, group.size, False)
            event.history.tell(event, problem(*found), logs=True)
