"""Takes a sample of one set of replicas at each step, on the program's thread."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rankguard._checks.evidence import count_skip
from rankguard._checks.outcomes import Outcomes
from rankguard._exchange.channel import Channel
from rankguard._hooks.backward import context_of_call
from rankguard._hooks.frameworks.dtensor import local_of
from rankguard._hooks.frameworks.wrapper import Finder, Parameters, Wrapper
from rankguard._logging.internal_errors import log_internal_error, reason_for
from rankguard._model import reasons
from rankguard._model.call import Unreadable
from rankguard._model.site import Site
from rankguard._record.group import GroupState
from rankguard._report.ledger import WEIGHT_SAMPLES, WEIGHTS
from rankguard._training.clock import Clock, Moment
from rankguard._training.readings import readable
from rankguard._training.traffic import Traffic
from rankguard._training.weights import sample
from rankguard._training.weights.check import MOST_SWEPT, Exchange, Sample
from rankguard._training.weights.drift import Drift
from rankguard._training.weights.trust import Trust

_PROBES = 4
# A sweep comes at each of the first steps, then often while the job may be a short trial, and then
# at a steady rate: drifts begin late. The periods are multiples, so that all ranks share the rarer.
_FIRST_STEPS, _EARLY_STEPS, _EARLY_PERIOD, _PERIOD = 3, 64, 3, 12
# A large model has longer periods: by the sweeps that it takes, or by its size, up to a limit.
_BYTES_FOR_A_PERIOD, _MOST_PERIODS = 4 << 20, 8
_MOST_METRICS = 1 << 16
_MOST_OPTIMIZERS, _MOST_GROUPS = 4, 16  # Whose settings are kept.
_SETTINGS = "lr", "weight_decay", "momentum", "betas", "eps"


@dataclass
class Source:
    """Who says that the parameters are replicas."""

    parameters: Parameters
    owner: str | None  # A framework's name.
    wrapper: Wrapper | None = None
    trust: Trust = field(default_factory=Trust)
    # None if they are data-parallel only when FSDP is seen to reduce on their group.
    is_data_parallel: bool | None = True


@dataclass
class _Step:
    """What is known of the step that is under way."""

    passes: int = -1
    optimizers: set[int] = field(default_factory=set)
    settings: list[Any] = field(default_factory=list)
    was_averaged: bool | None = None
    forwards: int = 0
    reducing_forwards: int = 0


class Watch:
    def __init__(
        self,
        source: Source,
        state: GroupState,
        place: tuple[Channel, Clock],
        traffic: Traffic,
        outcomes: Outcomes,
    ) -> None:
        self.source, self.state, self._traffic = source, state, traffic
        self.channel, self._clock = place
        self.drift = Drift(source.owner, state, self.channel, source.trust, outcomes)
        self.load: tuple[int, str] | None = None
        self.ids: set[int] = set()  # Of its parameters, at the latest sweep.
        self._step, self._samples, self._is_closed = _Step(), 0, False
        self._elements_sent = traffic.elements_sent
        self._forwards = self._reducing_forwards = 0
        self._reductions_at_last_step = 0
        # These are chosen at each sweep.
        self._probes: dict[str, Finder] = {}
        self._probe_layout: Any = None
        self._notes: dict[str, str] = {}
        self._total = self._trainable_elements = 0
        self._periods = 1

    @property
    def is_open(self) -> bool:
        return not self._is_closed and self.state.backend is not None

    def close(self) -> None:
        """Its group has ended, or another watch is taking over its channel."""
        self._is_closed = True
        self.drift.conclude(is_the_end=True)

    def forward_seen(self, will_reduce: bool) -> None:
        self._forwards += 1
        self._reducing_forwards += will_reduce

    def step_starting(self, optimizer: Any, step: int, site: Site) -> None:
        """Optimizers that step in turn, with no backward pass between, share one sample."""
        last = self._step
        if last.passes != self._traffic.passes or id(optimizer) in last.optimizers:
            self._step = _Step(self._traffic.passes)
            self._sample(last, optimizer, step, site)
        self._step.optimizers.add(id(optimizer))
        if len(self._step.settings) < _MOST_OPTIMIZERS:
            self._step.settings.append(_settings_of(optimizer))

    def step_ended(self) -> None:
        """Only now is the step known, since a closure runs its passes inside it."""
        step, reductions = self._step, self._reductions_by_wrappers()
        step.forwards += self._forwards
        step.reducing_forwards += self._reducing_forwards
        is_reduced = reductions > self._reductions_at_last_step
        if self.source.wrapper and self.source.wrapper.needs_forward:
            is_reduced &= bool(step.reducing_forwards)  # If not, that was for another model.
        step.was_averaged = step.was_averaged or is_reduced or self._is_averaged_by_hand()
        self._forwards = self._reducing_forwards = 0
        self._reductions_at_last_step = reductions

    def _is_averaged_by_hand(self) -> bool:
        if not self._is_data_parallel():
            return True  # There is nothing to average.
        traffic, elements = self._traffic, self._trainable_elements
        return traffic.has_averaged(self.state, elements, is_declared=self.source.owner is not None)

    def _is_data_parallel(self) -> bool:
        if self.source.is_data_parallel is None:
            return bool(self._traffic.of(self.state).by_fsdp)
        is_guess = self.source.owner is None
        return self.source.is_data_parallel and not (is_guess and self._traffic.is_model_parallel)

    def _reductions_by_wrappers(self) -> int:
        reductions = self._traffic.of(self.state)
        return reductions.by_ddp + reductions.by_fsdp

    def _sample(self, last: _Step, optimizer: Any, step: int, site: Site) -> None:
        if (moment := self._clock.tick(self.state.trace.launched)) is None:
            count_skip(WEIGHT_SAMPLES, reasons.OTHER_MOMENT)
            return
        turn = self._turn_at(moment)
        sent = self._traffic.elements_sent - self._elements_sent
        self._elements_sent += sent
        try:
            self._require_a_check()
            sweep = None if turn is None else self._sweep(turn, optimizer)
            parameters = [find() for find in self._probes.values()]
            probes = sample.read_probes(list(self._probes), parameters, self._probe_layout)
        except Exception as error:
            reason = error.reason if isinstance(error, Unreadable) else reason_for(error)
            count_skip(WEIGHT_SAMPLES if turn is None else WEIGHTS, reason)
            self.channel.reached = moment.number
            if not isinstance(error, Unreadable):
                log_internal_error(error)
            return
        happened = last.was_averaged, last.forwards, last.reducing_forwards, tuple(last.settings)
        facts = sample.Facts(moment.previous, *happened, self.load)
        place = site, context_of_call(), self.drift.on_outcome
        taken = Sample(moment.collectives, step, probes, sweep, facts, *place)
        taken.total, taken.notes, taken.is_exact = (
            self._total,
            self._notes,
            self._is_data_parallel(),
        )
        taken.exchange = _exchange_of(sent, max(self._trainable_elements, 1))
        self.drift.add(moment.number, taken)

    def _turn_at(self, moment: Moment) -> int | None:
        self._samples += 1
        if self._samples <= _FIRST_STEPS and (self._samples == 1 or self._periods == 1):
            return 0
        period = _EARLY_PERIOD if self._samples <= _EARLY_STEPS else _PERIOD
        return moment.turn(period * self._periods)

    def _require_a_check(self) -> None:
        wrapper, end = self.source.wrapper, self.channel.end
        reason = (
            self.state.trace.refusal
            or (end and end[1].reason)
            or (wrapper and wrapper.owner is not None and wrapper.why_not_now())
            or (not self.channel.has_room and reasons.OVER_BUDGET)
        )
        if reason:
            raise Unreadable(reason)

    def _sweep(self, turn: int, optimizer: Any) -> sample.Readings:
        parameters = self.source.parameters
        listing = [(name, p) for name, p in parameters.listing() if local_of(p).numel()]
        trainable = [(name, each) for name, each in listing if each.requires_grad]
        self.ids, self._total = {id(each) for _, each in listing}, len(listing)
        self._trainable_elements = sum([local_of(each).numel() for _, each in trainable])
        sweeps = max(-(-len(listing) // MOST_SWEPT), 1)
        nbytes = sum([each.numel() * each.itemsize for _, each in listing])
        self._periods = min(max(sweeps, -(-nbytes // _BYTES_FOR_A_PERIOD)), _MOST_PERIODS)
        probes = _readable(_spread(trainable or listing, 2 * _PROBES))
        probes = _spread(probes, _PROBES)
        swept = _readable(listing[turn % sweeps :: sweeps])
        if not (probes and swept):
            self._probes = {}
            raise Unreadable(reasons.UNREADABLE_WEIGHTS)
        if len(swept) < len(listing[turn % sweeps :: sweeps]):
            count_skip(WEIGHTS, reasons.UNREADABLE_WEIGHTS)
        self._probes = {name: parameters.finder(name) for name, _, _ in probes}
        self._probe_layout = sample.layout_of([tensor for _, _, tensor in probes])
        notes = {name: parameters.note_on(name, each) for name, each, _ in (*probes, *swept)}
        self._notes = {name: note for name, note in notes.items() if note}
        return sample.read_sweep(swept, optimizer)


def _exchange_of(sent: int, weights: int) -> Exchange:
    """A small model may have fewer weights than its metrics have numbers."""
    if sent >= weights and (weights >= _MOST_METRICS or sent % weights == 0):
        return Exchange.WEIGHTS
    return Exchange.PERHAPS if 8 * sent >= weights and sent > 1 else Exchange.NONE


def _spread(items: Sequence[Any], count: int) -> Sequence[Any]:
    """The first, the last, and some evenly between."""
    if len(items) <= count:
        return items
    return [items[index * (len(items) - 1) // (count - 1)] for index in range(count)]


def _readable(named: Sequence[tuple[str, Any]]) -> Sequence[tuple[str, Any, Any]]:
    """With their tensors. Those on another device than the last are left out."""
    found = [(name, each, readable(each)) for name, each in named]
    tensors = [(name, each, tensor) for name, each, tensor in found if tensor is not None]
    return [each for each in tensors if each[2].device == tensors[-1][2].device]


def _settings_of(optimizer: Any) -> list[dict[str, Any]]:
    groups = _spread(optimizer.param_groups, _MOST_GROUPS)
    return [{name: _plain(group[name]) for name in _SETTINGS if name in group} for group in groups]


def _plain(value: Any) -> Any:
    """None for a tensor on a device, since to read it would wait for the device."""
    if type(value) in (float, int) or isinstance(value, numbers.Real):
        return float(value)
    if type(value) in (tuple, list):
        return tuple(map(_plain, value[:4]))
    tensor = readable(value)
    return float(tensor) if tensor is not None and tensor.is_cpu and tensor.numel() == 1 else None
