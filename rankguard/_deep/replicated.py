"""A tensor is given to `DTensor.from_local` as replicated, but the ranks' tensors differ.

Tensor parallelism does that with each layer's input, so this finds its ranks on different batches.

It samples 256 bytes. After the first 8 calls from one line, only every 61st is compared.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from rankguard._base.teams import minority_of, ranks_by_value
from rankguard._base.text import dtype_name
from rankguard._checks.evidence import Comparison, Evidence, count_skip
from rankguard._exchange.check import LATER, Skip
from rankguard._hooks.backward import is_running_backward
from rankguard._hooks.devices import capturing_anywhere
from rankguard._hooks.frameworks.dtensor import replica_groups
from rankguard._hooks.runtime import no_torch_modes
from rankguard._hooks.sites import find_site
from rankguard._model import reasons
from rankguard._model.call import Unreadable
from rankguard._model.finding import Problem
from rankguard._model.site import Site
from rankguard._record.group import GroupState
from rankguard._record.record import Reading, peek
from rankguard._report.call_table import rank_list, source_of
from rankguard._training.job import Job
from rankguard._training.readings import numbers_in, read_spread_runs, readable

_FIRST_CALLS, _PERIOD = 8, 61  # A prime, so that a loop over layers does not always hit the same.
_MOST_STACKS = 256
_NOISE = 0.02  # Kernels that are not deterministic may leave the ranks' inputs this far apart.
_PLAUSIBLE = 1e-30, 1e30


class Replicated:
    """The nth call from one stack is compared with the other ranks' nth from there."""

    def __init__(self) -> None:
        self._calls: Counter[tuple[str, bytes]] = Counter()  # By group and stack.

    def check(self, dtensor: Any, job: Job) -> None:
        with no_torch_modes():
            if (tensor := readable(dtensor)) is None or is_running_backward():
                return
            states = [job.checked_state(g, tensor.device.type) for g in replica_groups(dtensor)]
            for state in filter(None, states):
                self._check_on(state, tensor, find_site())

    def _check_on(self, state: GroupState, tensor: torch.Tensor, site: Site) -> None:
        key = state.key, site.signature
        if key not in self._calls and len(self._calls) >= _MOST_STACKS:
            return
        calls = self._calls[key] = self._calls[key] + 1
        if calls > _FIRST_CALLS and calls % _PERIOD:
            return
        channel = state.channels.get(f"replicated {site.signature.hex()}")
        number = channel.reached + 1
        try:
            if capturing_anywhere(tensor.device.type):
                raise Unreadable(reasons.GRAPH_CAPTURE)
            if not site.in_forward and "empty" in source_of(site.where):
                raise Unreadable(reasons.UNINITIALIZED)
            form = state.trace.launched, tuple(tensor.shape), tensor.stride()
            value = form, dtype_name(tensor.dtype), site.in_forward
            read = partial(_read, value, read_spread_runs(tensor))
            Evidence(COMPARISON, read, _problem, "DTensor.from_local", site).submit(channel, number)
        except Unreadable as unreadable:
            count_skip(COMPARISON.name, unreadable.reason)
        channel.reached = number


def _read(value: tuple[Any, ...], runs: Reading) -> Any:
    return LATER if (data := peek(runs)) is None else (*value, data)


def _compare(values: Mapping[int, Any]) -> dict[int, Any]:
    if len({value[:3] for value in values.values()}) > 1:
        return dict.fromkeys(values, Skip(reasons.OTHER_MOMENT))
    _, dtype, in_forward, _ = next(iter(values.values()))
    teams = ranks_by_value({rank: value[3] for rank, value in values.items()})
    first, *others = [numbers_in(runs, dtype) for runs in teams]
    if all(first and math.dist(first, each) <= _NOISE * math.hypot(*first) for each in others):
        return {}
    numbers = [abs(number) for each in (first, *others) for number in each if number]
    if not all(_PLAUSIBLE[0] < number < _PLAUSIBLE[1] for number in numbers) and not in_forward:
        return dict.fromkeys(values, Skip(reasons.UNINITIALIZED))
    return dict.fromkeys(values, (rank_list(values), minority_of(teams.values()), in_forward))


def _problem(result: tuple[str, tuple[int, ...], bool]) -> Problem:
    ranks, culprits, in_forward = result
    detail = f"a tensor is declared to be replicated on {ranks}, but its values differ"
    if culprits:
        detail += f" on {rank_list(culprits)}"
    remedy = "Give those ranks the same tensor, or place it as `Shard` or `Partial`."
    if in_forward:
        remedy = (
            "Tensor-parallel ranks must get the same input: shard the data by the data-parallel"
            " rank only, and give them one seed for dropout."
        )
    return Problem("replica_mismatch", "warning", detail, remedy, culprits=culprits)


COMPARISON = Comparison("replicated tensors", _compare)
