"""Tells the collectives that reduce gradients from those by which a model is spread over ranks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch

from rankguard._hooks.backward import is_in_custom_forward, is_running_backward
from rankguard._model.call import (
    ALL_REDUCE,
    BARRIER,
    MONITORED_BARRIER,
    RECEIVE,
    REDUCE,
    REDUCE_SCATTER,
    SEND,
    Call,
    LayOut,
    inputs_of,
)
from rankguard._model.site import Site
from rankguard._record.group import GroupState

_REDUCTIONS = ALL_REDUCE, REDUCE_SCATTER, REDUCE


@dataclass(slots=True)
class Reductions:
    """One group's reductions of gradients."""

    by_ddp: int = 0  # Calls, over the whole job.
    by_fsdp: int = 0
    # Of anyone else's, since the latest backward pass began. Local SGD averages its weights between
    # a step and the next pass, so that is never counted at a step.
    elements: int = 0
    has_any: bool = False  # The group has reduced something in a pass, if only activations.


class Traffic:
    def __init__(self) -> None:
        self.groups: WeakKeyDictionary[GroupState, Reductions] = WeakKeyDictionary()
        # The ranks exchange activations, so they may hold different parts of a model or an input.
        self.is_model_parallel = False
        self.passes = 0  # Backward passes.
        # Floats that the program has reduced or sent by itself, on any group. Local SGD sends many.
        self.elements_sent = 0
        self._awaits_backward = self._awaits_step = False

    def forward_seen(self) -> None:
        self._awaits_backward = True

    def backward_starting(self) -> None:
        self.passes, self._awaits_backward, self._awaits_step = self.passes + 1, False, True
        for reductions in list(self.groups.values()):
            reductions.elements = 0

    def step_ended(self) -> None:
        self._awaits_step = False

    def of(self, state: GroupState) -> Reductions:
        return self.groups.get(state) or self.groups.setdefault(state, Reductions())

    def has_averaged(self, state: GroupState, elements: int, is_declared: bool) -> bool:
        """Whether enough was reduced by hand for so many gradients, and not just some metrics.

        A program that declares no replicas may well have many parameters that are none.
        """
        return self.of(state).elements * (2 if is_declared else 8) >= max(elements, 1)

    def gradients_in(
        self, call: Call, state: GroupState, tensors: LayOut | Sequence[torch.Tensor]
    ) -> Sequence[torch.Tensor]:
        """Take note of a call before its launch. Returns its inputs if they may be gradients."""
        site, pattern = call.site, call.route.pattern
        is_wrappers = _is_wrappers(site)
        is_metric = pattern is ALL_REDUCE and _elements_in(tensors) <= 1
        # A loss may gather features from all ranks, for a classifier of which each has a part.
        is_for_the_loss = self._awaits_backward and pattern.has_slots
        if not (is_wrappers or is_metric) and (is_for_the_loss or _carries_activations(call)):
            self.is_model_parallel = True
            self.of(state).has_any |= pattern in _REDUCTIONS
            if pattern not in (SEND, RECEIVE):
                return ()
        if not (site.by_ddp or site.owner == "FSDP" or site.in_forward or callable(tensors)):
            self.elements_sent += _elements_in([t for t in tensors if t.is_floating_point()])
        if pattern not in _REDUCTIONS or not self._awaits_step:
            return ()
        inputs = [each for each in inputs_of(tensors, state.group.size) if each.is_floating_point()]
        # A single number is far more often a loss or a metric, which may rightly be NaN.
        if (elements := _elements_in(inputs)) <= (0 if is_wrappers else 1):
            return ()
        reductions = self.of(state)
        reductions.has_any = True
        if site.owner == "FSDP":
            reductions.by_fsdp += 1
        elif site.by_ddp:
            reductions.by_ddp += 1
        else:
            reductions.elements += elements
        return inputs


def is_of_interest(call: Call) -> bool:
    """A quick test. Most of the calls in a step are a wrapper's own gathers."""
    site, pattern = call.site, call.route.pattern
    if site.shadows or pattern in (BARRIER, MONITORED_BARRIER):
        return False
    return pattern in _REDUCTIONS or not _is_wrappers(site)


def _is_wrappers(site: Site) -> bool:
    return site.by_ddp or site.owner in ("DDP", "FSDP")


def _elements_in(tensors: LayOut | Sequence[torch.Tensor]) -> int:
    return 0 if callable(tensors) else sum([each.numel() for each in tensors])


def _carries_activations(call: Call) -> bool:
    site, pattern = call.site, call.route.pattern
    if is_running_backward():  # A reduction here may come from a hook that averages a gradient.
        return pattern not in _REDUCTIONS or site.owner == "DTensor"
    return site.in_forward or pattern in (SEND, RECEIVE) or is_in_custom_forward()
