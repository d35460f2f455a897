"""Digests the inputs of some training steps in a row, for the check of `same_batch`.

They are read at the wrapper's forward pass. The loader's output would not do, since context
parallelism and accelerate's dispatch cut it up later.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from xxhash import xxh3_64_intdigest

from rankguard._checks.evidence import Evidence, count_skip
from rankguard._digests.host import as_bytes, host_digests
from rankguard._exchange.check import LATER
from rankguard._hooks.backward import context_of_call
from rankguard._hooks.sites import find_site
from rankguard._model import reasons
from rankguard._model.call import Chunks, Unreadable
from rankguard._model.site import Site
from rankguard._record.group import GroupState
from rankguard._record.record import Reading, peek
from rankguard._record.values import as_flat
from rankguard._report.ledger import BATCHES
from rankguard._training.clock import Clock
from rankguard._training.data import same_batch
from rankguard._training.data.inputs import Inputs
from rankguard._training.readings import Sums, can_sum, is_on_host, read_memory_digests, readable

# The first series is short, for short jobs. The later ones are many, so each must be less likely to
# be equal by chance.
_FIRST_STEPS, _STEPS, _PERIOD = 4, 8, 16
_GRADIENT_SUMS = 13  # A prime, so that its parts do not line up with rows, which may add up to 0.
_MOST_FORWARDS = 8  # That are read in one step.


@dataclass
class _Series:
    """A step here is all the forward passes up to a reduction of gradients."""

    number: int
    length: int
    site: Site
    context: str
    steps: list[list[Reading]] = field(default_factory=list)
    forwards: list[Reading] = field(default_factory=list)  # Of the step that is under way.
    plain: list[int] = field(default_factory=list)  # Hashes of the arguments that are no tensors.
    is_all: bool = True
    random_states: list[int] = field(default_factory=list)


class Batches:
    """For one group. All its wrappers count, or a GAN's generator would be judged by its noise."""

    def __init__(self, state: GroupState) -> None:
        self._state, self._channel = state, state.channels.get(BATCHES)
        self._clock = Clock()
        self._series: _Series | None = None
        self._number, self._is_first = 0, True

    def forward_seen(self, inputs: Inputs) -> None:
        launched, is_due = self._state.trace.launched, False
        if self._clock.has_moved(launched) and (moment := self._clock.tick(launched)):
            self._number, is_due = moment.number, moment.turn(_PERIOD) is not None
        if self._series is None and (is_due or self._is_first):
            length, self._is_first = _FIRST_STEPS if self._is_first else _STEPS, False
            self._series = _Series(self._number, length, find_site(), context_of_call())
        if (series := self._series) is None:
            self._channel.reached = self._number
        elif len(series.forwards) < _MOST_FORWARDS:
            try:
                self._read(series, inputs)
            except Unreadable as unreadable:
                self._give_up(unreadable.reason)

    def reduction_starting(
        self, gradients: Sequence[torch.Tensor], is_model_parallel: bool
    ) -> None:
        if (series := self._series) is None or not series.forwards:
            return
        series.steps.append(series.forwards)
        series.forwards = []
        if len(series.steps) >= series.length - 1:
            series.random_states.append(_random_state(gradients[0].device))
        if len(series.steps) < series.length:
            return
        try:
            gradient = _read_gradient(gradients[0])
        except Unreadable as unreadable:
            self._give_up(unreadable.reason)
            return
        read = partial(_value_of, series, self._state.trace.launched, gradient, is_model_parallel)
        place = "forward", series.site
        evidence = Evidence(same_batch.COMPARISON, read, same_batch.problem, *place)
        evidence.context, evidence.is_coming, evidence.expires = series.context, False, True
        evidence.submit(self._channel, series.number)
        self._series, self._channel.reached = None, self._number

    def _read(self, series: _Series, inputs: Inputs) -> None:
        if refusal := self._state.trace.refusal:
            raise Unreadable(refusal)
        if not inputs.tensors:
            raise Unreadable(reasons.NO_TENSOR)
        series.forwards.append(_read_digests(inputs.tensors))
        series.plain.append(xxh3_64_intdigest(ascii(inputs.plain).encode()))
        series.is_all &= inputs.is_all

    def _give_up(self, reason: str) -> None:
        count_skip(BATCHES, reason)
        self._series, self._channel.reached = None, self._number


def _read_digests(tensors: Sequence[torch.Tensor]) -> Reading:
    if is_on_host(tensors[0]):
        return host_digests([Chunks(tensors, ())])
    # To gather a slice such as `tokens[:, :-1]` would take a kernel, so its gaps are read with it.
    spans = [as_flat(each) for each in tensors]
    if any(span.numel() > 2 * each.numel() for span, each in zip(spans, tensors, strict=True)):
        raise Unreadable(reasons.NO_TENSOR)
    return read_memory_digests(spans)


def _read_gradient(value: torch.Tensor) -> Sums:
    """Sums and not samples, because most of an embedding's gradient is zero."""
    gradient = readable(value)
    if gradient is None or not can_sum(gradient):
        return Sums(())
    return Sums(as_flat(gradient).chunk(_GRADIENT_SUMS))


def _random_state(device: torch.device) -> int:
    if device.type == "cpu":
        state = torch.get_rng_state()
    else:
        state = torch.get_device_module(device).get_rng_state(device)
    return xxh3_64_intdigest(as_bytes(state))


def _value_of(series: _Series, collectives: int, gradient: Sums, is_model_parallel: bool) -> Any:
    steps = [[peek(reading) for reading in forwards] for forwards in series.steps]
    if (sums := gradient.numbers()) is None or any(None in forwards for forwards in steps):
        return LATER
    digests = tuple(xxh3_64_intdigest(b"".join(filter(None, forwards))) for forwards in steps)
    before, after = series.random_states
    return same_batch.Batches(
        collectives,
        digests,
        hash(tuple(series.plain)),
        series.is_all,
        is_model_parallel,
        after if after != before else 0,
        sums,
    )[:]
