"""Whether two runs had the same model, weights and data, so that their gradients must agree."""

from __future__ import annotations

import math
from collections.abc import Sequence

from rankguard._base.text import first_few, ranks_text
from rankguard._gradients.differences import is_close
from rankguard._gradients.gradients import Gradients
from rankguard._gradients.reading import Key
from rankguard._runs.runner import NoVerdict

_SAME_WEIGHTS = 1e-6  # Only the order of a sketch's sums may differ.


def require_the_same_model(one: Gradients, many: Gradients) -> None:
    shapes = [
        {key: each.shape for key, each in run.parameters.items() if each.is_trained}
        for run in (one, many)
    ]
    if unlike := [key for key in shapes[0] | shapes[1] if shapes[0].get(key) != shapes[1].get(key)]:
        names = _names(unlike, many, one)
        raise NoVerdict(
            f"the two runs train other parameters, or ones of other shapes: {names}. Models that"
            " are split by hand, by a pipeline or by DeepSpeed cannot be compared"
        )


def require_finite(run: Gradients, name: str) -> None:
    if keys := [
        k for k, copies in run.sketches.items() if not all(c.isfinite().all() for c in copies)
    ]:
        raise NoVerdict(f"{name} has a NaN or an infinity in the gradient of {_names(keys, run)}")


def other_weights(one: Gradients, many: Gradients) -> list[Key]:
    return [
        key
        for key, copies in many.weights.items()
        if key in one.weights
        and not all(is_close(one.weights[key][0], copy, _SAME_WEIGHTS) for copy in copies)
    ]


def other_inputs(one: Gradients, many: Gradients, tolerance: float) -> list[int]:
    """The ranks whose model was given other data than the one rank's."""
    ranks = enumerate(many.inputs)
    return [rank for rank, inputs in ranks if not is_close(one.inputs[0], inputs, tolerance)]


def has_other_rows(one: Gradients, mixed: Gradients, tolerance: float) -> bool:
    """Whether rank 0 had the one rank's batch, and some others had not."""
    ranks = other_inputs(one, mixed, tolerance)
    is_visible = bool(one.inputs[0].any())  # A model may have no layer that we can see.
    return not other_weights(one, mixed) and 0 not in ranks and (bool(ranks) or not is_visible)


def has_one_loss(run: Gradients, tolerance: float) -> bool:
    return all(math.isclose(loss, run.losses[0], rel_tol=tolerance) for loss in run.losses)


def why_broken(one: Gradients, many: Gradients, tolerance: float, is_plain: bool) -> str | None:
    """For gradients that differ: why that may not be the program's mistake, and what to do.

    If they differ by a factor that `is_plain`, the ranks have the one rank's rows between them.
    """
    if keys := other_weights(one, many):
        return (
            f"the runs start from other weights, in {_names(keys, many)}. Load the same weights in"
            " both, from a file"
        )
    passes = [[step.passes for step in run.steps[0]] for run in (one, many)]
    if passes[0] != passes[1] and (one.first.ran_out or many.first.ran_out):
        return "an epoch ended within the first step, and cut it short. Use more data"
    if is_plain and all(inputs.any() for inputs in many.inputs):
        return None
    if ranks := other_inputs(one, many, tolerance):
        cause = (
            "Something after the DataLoader depends on the rank, such as a slice or noise. Switch"
            " that off"
        )
        if one.first.own_batch is None:
            cause = "Draw the batches from a torch DataLoader, or give all ranks the same one"
        return f"the model gets other inputs on {ranks_text(ranks)} than on one rank. {cause}"
    if not has_one_loss(many, tolerance):
        return (
            "the ranks have different losses for the same inputs, so the labels, some noise or a"
            " shuffle of rows between the ranks depend on the rank. Switch that off"
        )
    return None


def teams_of(many: Gradients) -> list[list[int]]:
    """The ranks that share a batch, as those of a tensor-parallel group do."""
    teams: dict[object, list[int]] = {}
    for reading in many.readings:
        teams.setdefault(reading.own_batch, []).append(reading.rank)
    # We have replaced the seeds, from which each rank may have made data of its own.
    if len(teams) == 1 and _has_own_seeds(many) and not many.first.has_dtensors:
        return [[reading.rank] for reading in many.readings]
    return [ranks for batch, ranks in teams.items() if batch is not None]


def has_own_noise(many: Gradients) -> bool:
    """If not, the ranks may rely on drawing the same numbers."""
    return _has_own_seeds(many) or not many.first.seeds


def _has_own_seeds(many: Gradients) -> bool:
    return any(reading.seeds != many.first.seeds for reading in many.readings)


def _names(keys: Sequence[Key], *runs: Gradients) -> str:
    parameters = {key: each for run in runs for key, each in run.parameters.items()}
    return first_few([parameters[key].name for key in keys], separator=", ")
