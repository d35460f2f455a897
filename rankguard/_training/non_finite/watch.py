"""Takes the sums of each step's inputs, gradients and weights, on the program's threads."""

from __future__ import annotations

import contextlib
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from rankguard._checks.outcomes import Outcomes
from rankguard._hooks.backward import context_of_call
from rankguard._model.call import Unreadable
from rankguard._model.site import Site
from rankguard._record.group import GroupState
from rankguard._record.values import as_flat
from rankguard._training.clock import Clock
from rankguard._training.non_finite.check import History, NonFiniteCheck, Step
from rankguard._training.readings import Sums, can_sum, readable

_MOST_SUMS = 1024  # In one step, of gradients and of inputs.
# A gradient above this size is read in stripes, one part in eight. A NaN nearly always fills rows.
_WHOLE_ELEMENTS, _STRIPES = 1 << 18, 256
# Of a group's reductions in one step, this many are read at each end, and one in so many between.
# A NaN from the loss is in all of them, and one from a layer in all that come later.
_REDUCTIONS = 8
_PROBE_ELEMENTS, _STEPS_WITH_ONE_CHOICE = 4096, 64


class _Probes:
    """Where the first, the middle and the last of an optimizer's trained parameters are."""

    def __init__(self, optimizer: Any) -> None:
        places = [
            (number, index)
            for number, group in enumerate(optimizer.param_groups)
            for index, each in enumerate(group["params"])
            if each.grad is not None
        ]
        self._places = {places[0], places[len(places) // 2], places[-1]} if places else set()
        self.steps_left = _STEPS_WITH_ONE_CHOICE if places else 0

    def of(self, optimizer: Any) -> list[torch.Tensor]:
        groups = optimizer.param_groups
        lists = [(groups[n]["params"], index) for n, index in self._places if n < len(groups)]
        return [parameters[index] for parameters, index in lists if index < len(parameters)]


class NonFinite:
    def __init__(self, outcomes: Outcomes) -> None:
        self.history, self._clock = History(outcomes), Clock(forgets=False)
        # One for each forward pass since the last step. It is None if that could not be read.
        self._inputs: list[Sums | None] = []
        self._inputs_with_gradients = 0  # The first so many have been followed by a backward pass.
        self._gradients: list[Sums] = []
        self._undelivered: deque[Sums] = deque(maxlen=_MOST_SUMS)  # Of earlier steps' gradients.
        self._reductions: Counter[GroupState] = Counter()
        self._reductions_before: Counter[GroupState] = Counter()  # In the step before.
        self._was_zeroed = False
        self._probes = WeakIdKeyDictionary()  # By optimizer.
        self._full_looks = self._steps_since_full_look = 0

    def see_inputs(self, tensors: Sequence[torch.Tensor], is_all: bool) -> None:
        sums = None
        if len(self._inputs) < _MOST_SUMS:
            with contextlib.suppress(Unreadable):
                sums = Sums([each for each in tensors if can_sum(each)]) if is_all else None
        self._inputs[_MOST_SUMS:] = [sums]

    def gradients_zeroed(self) -> None:
        self._was_zeroed = True

    def backward_starting(self) -> None:
        """Forget the passes since the last step if the program has thrown their gradients away."""
        if self._inputs_with_gradients or self._gradients:
            probes = [p for optimizer, each in self._probes.items() for p in each.of(optimizer)]
            if self._was_zeroed or (probes and all(each.grad is None for each in probes)):
                del self._inputs[: self._inputs_with_gradients]
                self._gradients, self._reductions = [], Counter()
        self._inputs_with_gradients, self._was_zeroed = len(self._inputs), False

    def see_gradients(self, tensors: Sequence[torch.Tensor], state: GroupState) -> None:
        """Before their reduction."""
        place = self._reductions[state] = self._reductions[state] + 1
        is_at_an_end = not _REDUCTIONS < place <= self._reductions_before[state] - _REDUCTIONS
        if place % _REDUCTIONS and not is_at_an_end:
            return
        dense = [each for each in map(readable, tensors) if each is not None and can_sum(each)]
        if dense and len(self._gradients) < _MOST_SUMS:
            with contextlib.suppress(Unreadable):
                self._gradients.append(Sums([_stripes_of(each) for each in dense]))

    def choose_probes(self, optimizer: Any) -> _Probes:
        """It is tried before a step and after it: a closure makes gradients, and some drop them."""
        probes: _Probes | None = self._probes.get(optimizer)
        if probes is None or not probes.steps_left:
            probes = self._probes[optimizer] = _Probes(optimizer)
        return probes

    def step_ended(self, optimizer: Any, state: GroupState, step: int, site: Site) -> None:
        read = [each for each in self._inputs if each is not None]
        inputs = read if read and len(read) == len(self._inputs) else None
        gradients, self._gradients = self._gradients, []
        self._inputs, self._inputs_with_gradients = [], 0
        if self._reductions:
            self._reductions_before, self._reductions = self._reductions, Counter()
        if getattr(optimizer, "found_inf", None) is not None:
            gradients = []  # A fused optimizer skips the step by itself, for the scaler.
        moment, channel = self._clock.tick(state.trace.launched), state.channels.get("non-finite")
        assert moment is not None
        if channel.has_room and channel.end is None and state.trace.refusal is None:
            is_full = self._is_full_look_due(gradients)
            with contextlib.suppress(Unreadable):
                if tensors := self._weights_to_read(optimizer, is_full):
                    sums = inputs, gradients, Sums(tensors), is_full
                    place = site, context_of_call()
                    event = Step(self.history, state, moment.number, step, *sums, *place)
                    channel.add(NonFiniteCheck.name, moment.number, event)
        channel.reached = moment.number

    def _is_full_look_due(self, gradients: list[Sums]) -> bool:
        """At the first step, and after a bad gradient. If those recur, it is ever more rarely."""
        self._undelivered.extend(gradients)
        is_suspect = not self._full_looks
        while self._undelivered and (content := self._undelivered[0].worst()) is not None:
            is_suspect |= bool(content)
            self._undelivered.popleft()
        self._steps_since_full_look += 1
        if not is_suspect or self._steps_since_full_look < 1 << max(self._full_looks - 5, 0):
            return False
        self._full_looks, self._steps_since_full_look = self._full_looks + 1, 0
        return True

    def _weights_to_read(self, optimizer: Any, is_full: bool) -> list[torch.Tensor]:
        probes = self.choose_probes(optimizer)
        chosen, probes.steps_left = probes.of(optimizer), max(probes.steps_left - 1, 0)
        if is_full:  # A parameter that no gradient reaches may never have been initialized.
            every = (each for group in optimizer.param_groups for each in group["params"])
            chosen += [each for each in every if each.grad is not None]
        elif chosen:
            chosen = [chosen[probes.steps_left % len(chosen)]]
        found = [each for each in map(readable, chosen) if each is not None and can_sum(each)]
        found = [each for each in found if each.device == found[0].device]
        return found if is_full else [_end_of(each) for each in found]


def _stripes_of(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.numel() <= _WHOLE_ELEMENTS:
        return tensor
    stride = tensor.numel() // _STRIPES
    return tensor.detach().as_strided((_STRIPES, stride // 8), (stride, 1))


def _end_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.numel() <= _PROBE_ELEMENTS else as_flat(tensor)[-_PROBE_ELEMENTS:]
