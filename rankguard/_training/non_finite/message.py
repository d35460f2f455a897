"""From what each rank saw in one step to the words of a `non_finite`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from rankguard._base.text import first_few
from rankguard._model.finding import Problem
from rankguard._report.call_table import rank_list
from rankguard._training.readings import Content

_REMEDY = (
    "Look at that step's batch and loss. `torch.autograd.set_detect_anomaly(True)` names the op."
)


class Origin(NamedTuple):
    """A rank's first gradient that was not finite, in an unbroken run of steps that had one."""

    number: int
    reduction: int  # Its place among the step's reductions.
    step: int
    inputs: int | None  # The `Content` of that step's inputs, or None if some were not read.


class Sighting(NamedTuple):
    step: int
    weights: int  # A `Content`.
    inputs: int | None
    origin: Any  # An `Origin`, or None.
    process: str


def problem(detail: str, culprits: tuple[int, ...], step: int) -> Problem:
    return Problem("non_finite", "warning", detail, _REMEDY, culprits=culprits, step=step)


def describe(
    seen: Mapping[int, Sighting], size: int, is_complete: bool
) -> tuple[str, tuple[int, ...], int]:
    """The detail, the culprits, and the step at which it began."""
    reached = {rank: each for rank, each in seen.items() if each.weights}
    step, worst = min(r.step for r in reached.values()), max(r.weights for r in reached.values())
    what = "a NaN" if worst == Content.NAN else "an infinity"
    lines = [f"{what} reached the weights in step {step:,}"]
    if origins := {rank: Origin(*each.origin) for rank, each in seen.items() if each.origin}:
        first = min(origin[:2] for origin in origins.values())
        ranks = [rank for rank in sorted(origins) if origins[rank][:2] == first]
        # Tensor parallelism spreads it in the forward pass, before any gradient is reduced.
        ranks = [rank for rank in ranks if origins[rank].inputs == Content.NAN] or ranks
        step, others = origins[ranks[0]].step, seen.keys() - ranks
        where = f"all {size:,} ranks at once" if len(ranks) == size else _named(ranks, seen)
        inputs = _about({origins[r].inputs for r in ranks}, {seen[r].inputs for r in others})
        lines.append(f"It began in step {step:,} on {where}, before the gradients were reduced.")
        lines[-1] += inputs
    else:
        ranks = sorted(reached) if is_complete else []
        lines[0] += f" on {_named(ranks, seen)}" if 0 < len(ranks) < size else ""
        lines.append(
            "No gradient was seen to have it before its reduction. It may come from the optimizer,"
            " from clipping, or from a write to the weights."
        )
    if not is_complete:
        lines.append("Some ranks were not heard from, so it may have begun on one of those.")
    return "\n".join(lines), tuple(ranks) if len(ranks) < size else (), step


def _named(ranks: list[int], seen: Mapping[int, Sighting]) -> str:
    return f"{rank_list(ranks)} ({first_few(ranks, lambda r: seen[r].process, limit=3)})"


def _about(inputs: set[int | None], other_ranks_inputs: set[int | None]) -> str:
    if inputs == {Content.FINITE}:
        return " The model's input there was finite, so it arose in the model or the loss."
    if inputs == {Content.NAN}:
        return " The model's input there already had a NaN."
    # If the other ranks' inputs add up to an infinity too, that is an attention mask.
    if inputs == {Content.INFINITY} and other_ranks_inputs == {Content.FINITE}:
        return " The model's input there already had an infinity, or numbers too large to add up."
    return ""
