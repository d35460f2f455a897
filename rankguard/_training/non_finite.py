"""Where a NaN began: at the optimizer every rank has it, but a reduction's input shows its source.

An overflow that a scaler or the program discards is ordinary. So nothing is told until the weights
have it, and a rank gives no value at all for a step in which it saw only finite numbers.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from rankguard._base.text import first_few
from rankguard._checks.outcomes import Outcomes
from rankguard._exchange.check import LATER, Check, Later, Skip, Value, Values, value_of
from rankguard._hooks.backward import context_of_call
from rankguard._model import reasons
from rankguard._model.call import Unreadable
from rankguard._model.finding import Problem
from rankguard._model.site import Site
from rankguard._record.group import GroupState
from rankguard._record.values import as_flat
from rankguard._report.call_table import rank_list
from rankguard._training.clock import Clock
from rankguard._training.readings import Content, Sums, can_sum, readable
from rankguard._training.weights.sample import this_process

_MOST_SUMS = 1024  # In one step, of gradients and of inputs.
# A gradient above this size is read in stripes, one part in eight. A NaN nearly always fills rows.
_WHOLE_ELEMENTS, _STRIPES = 1 << 20, 256
_PROBES, _PROBE_ELEMENTS = 3, 4096
# A NaN in one rank's shard takes a step to reach the others, which should get the finding too.
_STEPS_TO_SPREAD = 3
_REMEDY = (
    "Look at that step's batch and loss. `torch.autograd.set_detect_anomaly(True)` names the op."
)


class _Origin(NamedTuple):
    """A rank's first gradient that was not finite, in an unbroken run of steps that had one."""

    number: int
    reduction: int  # Its place among the step's reductions.
    step: int


class _Report(NamedTuple):
    step: int
    weights: int  # A `Content`, as are the inputs.
    origin: Any  # An `_Origin`, or None.
    inputs: int | None  # At the origin, or else now. None if some of them were not read.
    process: str


@dataclass(slots=True, eq=False)
class _Step:
    watch: NonFinite
    state: GroupState
    number: int
    step: int
    inputs: list[Sums] | None
    gradients: list[Sums]
    weights: Sums
    site: Site
    context: str
    report: _Report | None = None


class NonFinite:
    """The program's threads give it tensors, and the audit's thread calls `read`."""

    def __init__(self, outcomes: Outcomes) -> None:
        self._outcomes, self._clock = outcomes, Clock()
        # One for each forward pass since the last step. It is None if that could not be read.
        self._inputs: list[Sums | None] = []
        self._inputs_with_gradients = 0  # The first so many have been followed by a backward pass.
        self._gradients: list[Sums] = []
        self._last_gradients: list[Sums] = []
        self._full_looks = self._steps = 0
        # The audit's thread writes these.
        self._origin: tuple[_Origin, int | None] | None = None
        self._steps_with_nan = 0
        self._is_reported = False

    @property
    def is_done(self) -> bool:
        return self._steps_with_nan > _STEPS_TO_SPREAD

    def see_inputs(self, tensors: Sequence[torch.Tensor], is_all: bool) -> None:
        sums = None
        if len(self._inputs) < _MOST_SUMS:
            with contextlib.suppress(Unreadable):
                sums = Sums([each for each in tensors if can_sum(each)]) if is_all else None
        self._inputs[_MOST_SUMS:] = [sums]

    def backward_starting(self) -> None:
        self._inputs_with_gradients = len(self._inputs)

    def gradients_dropped(self) -> None:
        """A program that skips a step does this, and so does a scaler's."""
        del self._inputs[: self._inputs_with_gradients]
        self._gradients, self._inputs_with_gradients = [], 0

    def see_gradients(self, tensors: Sequence[torch.Tensor]) -> None:
        """Before their reduction."""
        dense = [each for each in map(readable, tensors) if each is not None and can_sum(each)]
        if dense and len(self._gradients) < _MOST_SUMS:
            with contextlib.suppress(Unreadable):
                self._gradients.append(Sums([_stripes_of(each) for each in dense]))

    def step_ended(self, optimizer: Any, state: GroupState, step: int, site: Site) -> None:
        read = [each for each in self._inputs if each is not None]
        inputs = read if read and len(read) == len(self._inputs) else None
        gradients, self._gradients = self._gradients, []
        self._inputs, self._inputs_with_gradients = [], 0
        number = self._clock.tick(state.trace.launched).number
        channel = state.channels.get("non-finite")
        if getattr(optimizer, "found_inf", None) is not None:
            gradients = []  # A fused optimizer skips the step by itself, for the scaler.
        if channel.has_room and channel.end is None and state.trace.refusal is None:
            with contextlib.suppress(Unreadable):
                if tensors := self._weights_to_read(optimizer, gradients):
                    sums = inputs, gradients, Sums(tensors)
                    event = _Step(self, state, number, step, *sums, site, context_of_call())
                    channel.add(NonFiniteCheck.name, number, event)
        channel.reached, self._last_gradients = number, gradients

    def _weights_to_read(self, optimizer: Any, gradients: list[Sums]) -> list[torch.Tensor]:
        """A few, or all after a bad gradient. If those recur, all are read ever more rarely."""
        groups = [group["params"] for group in optimizer.param_groups if group["params"]]
        self._steps += 1
        is_suspect = any(each.worst() for each in (*gradients, *self._last_gradients))
        if is_full := is_suspect and self._steps >= 1 << max(self._full_looks - 4, 0):
            self._full_looks, self._steps = self._full_looks + 1, 0
            chosen = [each for group in groups for each in group]
        else:
            ends = [(group[0], group[len(group) // 2], group[-1]) for group in groups[:_PROBES]]
            chosen = [each for three in ends for each in three][:: len(ends) or 1]
        # A parameter that no gradient reaches may never have been initialized.
        tensors = [readable(each) for each in chosen if each.grad is not None]
        found = [each for each in tensors if each is not None and can_sum(each)]
        found = [each for each in found if each.device == found[0].device]
        return found if is_full else [_end_of(each) for each in found]

    def read(self, event: _Step) -> _Report | Later | None:
        """Each step is read once it has arrived, and they arrive in order."""
        if event.report is not None:
            return event.report
        weights, gradients = event.weights.worst(), [each.worst() for each in event.gradients]
        contents = [each.worst() for each in event.inputs or ()]
        if weights is None or None in gradients or None in contents:
            return LATER
        inputs = None if event.inputs is None else int(max(filter(None, contents), default=0))
        first = next((place for place, content in enumerate(gradients) if content), None)
        if first is not None and self._origin is None:
            self._origin = _Origin(event.number, first, event.step), inputs
        elif first is None and not (weights or self._steps_with_nan):
            self._origin = None
        # A trained table may hold infinities on purpose, as a mask does.
        if weights is Content.INFINITY and self._origin is None:
            weights = Content.FINITE
        self._steps_with_nan = self._steps_with_nan + 1 if weights else 0
        origin, inputs = (self._origin[0][:], self._origin[1]) if self._origin else (None, inputs)
        if weights or origin:
            event.report = _Report(event.step, int(weights), origin, inputs, this_process())
        return event.report

    def tell(self, event: _Step, problem: Problem, logs: bool) -> None:
        if not self._is_reported:
            self._is_reported = True
            place = "optimizer.step", event.site, event.state, None, event.context
            self._outcomes.report(problem, *place, logs)


class NonFiniteCheck(Check[_Step]):
    name = "non-finite"
    needs_all_ranks = False

    def read(self, event: _Step, in_full: bool) -> Value | Skip | Later:
        if (report := event.watch.read(event)) is None:
            return Skip(reasons.NO_VALUE)
        return report if report is LATER else value_of(report[:])

    def is_coming(self, event: _Step) -> bool:
        return True

    def expires(self, event: _Step) -> bool:
        return True  # Some of the world's ranks may never train.

    def compare(self, values: Values) -> Mapping[int, Any]:
        reports = {rank: _Report(*value) for rank, value in values.by_rank().items()}
        if not any(report.weights for report in reports.values()):
            return {}
        if not (values.is_complete or any(report.origin for report in reports.values())):
            return {}
        found = _describe(reports, len(reports) + len(values.missing), values.is_complete)
        return {rank: (*found, rank == min(reports)) for rank in reports}

    def on_pass(self, number: int, event: _Step) -> None:
        pass

    def on_result(self, number: int, event: _Step, result: Any) -> None:
        *found, logs = result
        event.watch.tell(event, _problem(*found), logs)

    def on_skip(self, number: int, event: _Step, skip: Skip) -> None:
        """The other ranks cannot be heard, so this rank tells what it has seen itself."""
        report, group = event.watch.read(event), event.state.group
        if isinstance(report, _Report) and report.weights:
            found = _describe({group.global_ranks[group.rank]: report}, group.size, False)
            event.watch.tell(event, _problem(*found), logs=True)


def _problem(detail: str, culprits: tuple[int, ...], step: int) -> Problem:
    return Problem("non_finite", "warning", detail, _REMEDY, culprits=culprits, step=step)


def _describe(
    reports: Mapping[int, _Report], size: int, is_complete: bool
) -> tuple[str, tuple[int, ...], int]:
    """The detail, the culprits, and the step at which it began."""
    reached = {rank: report for rank, report in reports.items() if report.weights}
    step, worst = min(r.step for r in reached.values()), max(r.weights for r in reached.values())
    what = "a NaN" if worst == Content.NAN else "an infinity"
    lines = [f"{what} reached the weights in step {step:,}"]
    origins = {rank: _Origin(*report.origin) for rank, report in reports.items() if report.origin}
    if origins:
        first = min(origin[:2] for origin in origins.values())
        ranks = [rank for rank in sorted(origins) if origins[rank][:2] == first]
        # Tensor parallelism spreads it in the forward pass, before any gradient is reduced.
        ranks = [rank for rank in ranks if reports[rank].inputs == Content.NAN] or ranks
        step, inputs = origins[ranks[0]].step, _about_inputs([reports[rank] for rank in ranks])
        where = f"all {size:,} ranks at once" if len(ranks) == size else _named(ranks, reports)
        lines.append(f"It began in step {step:,} on {where}, before the gradients were reduced.")
        lines[-1] += inputs
    else:
        ranks = sorted(reached) if is_complete else []
        lines.append(
            "No gradient was seen to have it before its reduction. It may come from the optimizer,"
            " from clipping, or from a write to the weights."
        )
        lines[0] += f" on {_named(ranks, reports)}" if 0 < len(ranks) < size else ""
    if not is_complete:
        lines.append("Some ranks were not heard from, so it may have begun on one of those.")
    return "\n".join(lines), tuple(ranks) if len(ranks) < size else (), step


def _named(ranks: list[int], reports: Mapping[int, _Report]) -> str:
    return f"{rank_list(ranks)} ({first_few(ranks, lambda r: reports[r].process, limit=3)})"


def _about_inputs(reports: list[_Report]) -> str:
    contents = {report.inputs for report in reports}
    if contents == {Content.FINITE}:
        return " The model's input there was finite, so it arose in the model or the loss."
    if contents == {Content.NAN}:
        return " The model's input there already had a NaN."
    if contents == {Content.INFINITY}:
        return " The model's input there already had an infinity, or numbers too large to add up."
    return ""


def _stripes_of(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.numel() <= _WHOLE_ELEMENTS:
        return tensor
    stride = tensor.numel() // _STRIPES
    return tensor.detach().as_strided((_STRIPES, stride // 8), (stride, 1))


def _end_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.numel() <= _PROBE_ELEMENTS else as_flat(tensor)[-_PROBE_ELEMENTS:]
