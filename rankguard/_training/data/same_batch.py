"""Data-parallel ranks that train on the same inputs, so that several do the work of one."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rankguard._base.teams import ranks_by_value
from rankguard._base.text import first_few
from rankguard._checks.evidence import Comparison
from rankguard._exchange.check import Skip
from rankguard._model import reasons
from rankguard._model.finding import Problem
from rankguard._report.call_table import rank_list
from rankguard._report.ledger import BATCHES

_FEWEST_DIFFERENT_BATCHES = 3  # A benchmark repeats one batch, on purpose.
_NOISE = 0.01  # A GPU's kernels may give two gradients for one batch, but no further apart.


class Batches(NamedTuple):
    """One rank's inputs, in several steps in a row."""

    collectives: int
    tensors: tuple[int, ...]  # A digest for each step.
    plain: int  # One digest of all other arguments.
    is_all: bool  # Every argument could be read.
    is_model_parallel: bool
    random_state: int  # 0 if the last step drew no random number.
    gradient: Sequence[float]  # Sums of parts of the last step's, before it was reduced.


def _compare(values: Mapping[int, Any]) -> dict[int, Any]:
    batches = {rank: Batches(*value) for rank, value in values.items()}
    if len({(each.collectives, len(each.tensors)) for each in batches.values()}) > 1:
        return dict.fromkeys(values, Skip(reasons.OTHER_MOMENT))
    by_inputs = ranks_by_value({rank: each.tensors for rank, each in batches.items()})
    teams = [ranks for ranks in by_inputs.values() if ranks[1:]]
    if not teams:
        return {}
    doubts = [_doubt([batches[rank] for rank in team], len(batches)) for team in teams]
    if all(doubts):
        return dict.fromkeys(values, Skip(doubts[0] or ""))
    teams = [team for team, doubt in zip(teams, doubts, strict=True) if doubt is None]
    steps = len(batches[teams[0][0]].tensors)
    detail = f"{rank_list(teams[0])} trained on the same batches in {steps} steps in a row"
    if teams[1:]:
        detail += f". So did {first_few(teams[1:], rank_list, limit=3)}"
    return dict.fromkeys(values, detail)


def _doubt(team: Sequence[Batches], size: int) -> str | None:
    """Why these ranks may be right to have equal inputs."""
    first = team[0]
    if len(set(first.tensors)) < _FEWEST_DIFFERENT_BATCHES:
        return reasons.CONSTANT_BATCH
    is_model_parallel = any(each.is_model_parallel for each in team)
    if is_model_parallel and len(team) < size:
        return reasons.MAY_SPLIT_INPUT
    if all(_is_close(first.gradient, each.gradient) for each in team[1:]):
        return None
    # The gradients differ. Dropout explains that, and so does a model that takes its rank's part.
    states = {each.random_state for each in team}
    has_own_dropout = 0 not in states and len(states) > 1
    is_all_equal = all(each.is_all and each.plain == first.plain for each in team)
    is_repeated = has_own_dropout and is_all_equal and not is_model_parallel
    return None if is_repeated else reasons.MAY_SPLIT_INPUT


def _is_close(ours: Sequence[float], theirs: Sequence[float]) -> bool:
    return len(ours) == len(theirs) and math.dist(ours, theirs) < _NOISE * math.hypot(*ours)


def problem(detail: str) -> Problem:
    remedy = (
        "They repeat each other's work. Give each rank its own part of the data: use a"
        " `DistributedSampler`, or shard or seed the dataset by the global rank."
    )
    return Problem("same_batch", "warning", detail, remedy)


COMPARISON = Comparison(BATCHES, _compare)
