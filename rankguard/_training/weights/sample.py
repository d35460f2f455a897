"""One rank's sample of some replicated parameters, at the start of an optimizer's step.

Every step has a sample of the *probes*: a run of values from each of a few parameters. They date a
drift to its step, and show the one step in many at which local SGD's ranks agree. Some steps also
have a *sweep*: a digest of every bit of many parameters, which finds a single flipped bit.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from xxhash import xxh3_64_intdigest

from rankguard._base.text import dtype_name
from rankguard._model import reasons
from rankguard._model.call import Unreadable
from rankguard._record.record import Reading, peek
from rankguard._training.readings import (
    is_on_host,
    read_memory_digests,
    read_runs,
    readable,
)

# A swept parameter has these runs, in this order. Its optimizer's state has two.
WEIGHT, GRADIENT, FIRST_STATE = range(3)
RUNS_IN_A_SWEEP = 4


class Facts(NamedTuple):
    """What happened on a rank in the step before a sample. They explain a difference."""

    previous: int = 0  # The number of that step's sample.
    was_averaged: bool | None = None  # None if there was no such step.
    forwards: int = 0  # Through the wrapper, with gradients.
    reducing_forwards: int = 0  # Of those, the ones outside `no_sync`.
    settings: tuple[list[dict[str, Any]], ...] = ()  # Of each optimizer that stepped, by group.
    load: tuple[int, str] | None = None  # The step and the line of the latest `load_state_dict`.


class Part(NamedTuple):
    """The probes or the sweep, as the collector gets them."""

    layout: int  # A hash of the parameters' shapes and dtypes.
    dtypes: tuple[str, ...]
    runs: bytes
    digests: bytes  # Empty for the probes, and where the device could not make them.


class Value(NamedTuple):
    """The nested tuples travel as plain ones."""

    collectives: int
    probes: Any  # A `Part`.
    sweep: Any  # A `Part`, or None.
    facts: Any  # `Facts`.
    process: str


@dataclass(slots=True)
class Readings:
    """A `Part`, which a device may still be reading."""

    names: Sequence[str]
    layout: int
    dtypes: tuple[str, ...]
    runs: Reading
    digests: Reading = b""
    why_no_digests: str | None = None

    def part(self) -> Part | None:
        runs, digests = peek(self.runs), peek(self.digests)
        if runs is None or digests is None:
            return None
        return Part(self.layout, self.dtypes, runs, digests)


def layout_of(tensors: Sequence[torch.Tensor]) -> tuple[int, tuple[str, ...]]:
    """Names are left out, since a rank that compiles its model has others."""
    dtypes = tuple([dtype_name(each.dtype) for each in tensors])
    forms = [(*each.shape, *each.stride()) for each in tensors]
    return xxh3_64_intdigest(repr((dtypes, forms, is_on_host(tensors[0]))).encode()), dtypes


def read_sweep(named: Sequence[tuple[str, Any, torch.Tensor]], optimizer: Any) -> Readings:
    """`named` has each parameter's name, the parameter, and its readable tensor."""
    tensors = [tensor for _, _, tensor in named]
    wanted: list[torch.Tensor | None] = []
    for _, parameter, tensor in named:
        state = optimizer.state.get(parameter)
        values = state.values() if type(state) is dict else ()
        moments = [each for each in values if isinstance(each, torch.Tensor) and each.dim()]
        beside = [parameter.grad, *moments, None, None][: RUNS_IN_A_SWEEP - 1]
        wanted += [tensor, *[_beside(each, tensor) for each in beside]]
    names = [name for name, _, _ in named]
    sweep = Readings(names, *layout_of(tensors), read_runs(wanted, tensors[0]))
    try:
        sweep.digests = read_memory_digests(tensors)
    except Unreadable as unreadable:
        sweep.why_no_digests = unreadable.reason
    return sweep


def _beside(value: Any, weight: torch.Tensor) -> torch.Tensor | None:
    tensor = None if value is None else readable(value)
    return tensor if tensor is not None and tensor.device == weight.device else None


def read_probes(names: Sequence[str], parameters: Sequence[Any], known: Any) -> Readings:
    """`known` is their `layout_of` from when they were chosen."""
    tensors = [None if each is None else readable(each) for each in parameters]
    found = [each for each in tensors if each is not None]
    if len(found) < len(tensors) or len({each.device for each in found}) != 1:
        raise Unreadable(reasons.UNREADABLE_WEIGHTS)
    layout, dtypes = known
    if any(dtype_name(each.dtype) != dtype for each, dtype in zip(found, dtypes, strict=True)):
        layout, dtypes = layout_of(found)
    return Readings(names, layout, dtypes, read_runs(found, found[0]))
