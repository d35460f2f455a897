"""Finds the replicas that each optimizer's steps change, and keeps a watch on each set of them."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from rankguard._checks.evidence import count_skip
from rankguard._hooks.frameworks.dtensor import is_dtensor, local_of, replica_groups
from rankguard._hooks.frameworks.wrapper import (
    Finder,
    Named,
    Parameters,
    Wrapper,
    is_expert,
    is_split,
)
from rankguard._hooks.sites import find_site
from rankguard._model import reasons
from rankguard._model.site import Site
from rankguard._record.group import GroupState
from rankguard._report.ledger import WEIGHTS
from rankguard._training.clock import Clock
from rankguard._training.job import Job
from rankguard._training.traffic import Traffic
from rankguard._training.weights.trust import LearnedTrust
from rankguard._training.weights.watch import Source, Watch

# A group has this many channels for each framework. A search that trains thousands of models in
# turn uses them again, and the older watch is dropped.
_CHANNELS = 64

Places = dict[str, tuple[int, int]]  # By name: a parameter's group, and its index there.


class _InOptimizer(Parameters):
    def __init__(self, optimizer: Any, places: Places) -> None:
        self._optimizer, self.places = weakref.ref(optimizer), places

    def listing(self) -> Named:
        found = [(name, self._at(*place)) for name, place in self.places.items()]
        return [(name, each) for name, each in found if each is not None]

    def finder(self, name: str) -> Finder:
        return partial(self._at, *self.places[name])

    def _at(self, group: int, index: int) -> torch.Tensor | None:
        optimizer = self._optimizer()
        groups = optimizer.param_groups[group : group + 1] if optimizer is not None else ()
        return next((each for one in groups for each in one["params"][index : index + 1]), None)


@dataclass
class _Plan:
    """One optimizer's watches. It is made again when its parameters or the wrappers change."""

    modules: Sequence[weakref.ref[torch.nn.Module]] = ()  # They may know its parameters' names.
    made_for: tuple[int, int] | None = None
    wrappers: list[Wrapper] = field(default_factory=list)
    own: dict[tuple[str | None, GroupState], Watch] = field(default_factory=dict)  # By owner.
    undeclared: Places = field(default_factory=dict)
    split: set[str] = field(default_factory=set)  # Of those, the ones with Megatron's mark.
    elements: int = 0  # Of those.
    why_none: str = reasons.NO_REPLICAS


class Replicas:
    def __init__(self, job: Job, traffic: Traffic) -> None:
        self._job, self._traffic = job, traffic
        self._plans = WeakIdKeyDictionary()
        self._wrappers: dict[Wrapper, list[Watch]] = {}
        self._wrapped = 0
        self._channels_taken: Counter[tuple[GroupState, str | None]] = Counter()
        self._watches: dict[tuple[GroupState, str], tuple[Clock, Watch]] = {}  # By channel.

    def optimizer_made(self, optimizer: Any, modules: Sequence[torch.nn.Module]) -> None:
        self._plans[optimizer] = _Plan([weakref.ref(module) for module in modules])

    def wrapped(self, wrapper: Wrapper) -> None:
        self._wrappers = {
            w: watches for w, watches in self._wrappers.items() if w.owner is not None
        }
        self._wrapped += 1
        watches = self._wrappers[wrapper] = []
        for replicas in wrapper.replicas():
            devices = (local_of(each).device.type for _, each in replicas.parameters.listing())
            if state := self._job.checked_state(replicas.group, next(devices, "cpu")):
                source = Source(replicas.parameters, wrapper.name, wrapper)
                if not replicas.is_data_parallel:  # A part that lacks its mark is no replica.
                    source.is_data_parallel, source.trust = False, LearnedTrust(bool, True)
                watches.append(self._watch(source, state))

    def forward_seen(self, wrapper: Wrapper) -> None:
        for watch in self._wrappers.get(wrapper, ()):
            watch.forward_seen(wrapper.will_reduce())

    def state_loaded(self, module: torch.nn.Module, step: int) -> None:
        ids = {id(each) for each in module.parameters()} if self._watches else set()
        for _, watch in self._watches.values():
            wrapper = watch.source.wrapper
            is_wrapped = wrapper and wrapper.owner is not None and not ids.isdisjoint(_ids(wrapper))
            if is_wrapped or not ids.isdisjoint(watch.ids):
                watch.load = step, find_site().where

    def step_starting(self, optimizer: Any, step: int, site: Site) -> None:
        plan = self._plan_for(optimizer)
        self._watch_undeclared(optimizer, plan)
        watches = self._watches_of(plan)
        for watch in watches:
            watch.step_starting(optimizer, step, site)
        if not watches:
            count_skip(WEIGHTS, plan.why_none)

    def step_ended(self, optimizer: Any) -> None:
        if (plan := self._plans.get(optimizer)) is not None:
            for watch in self._watches_of(plan):
                watch.step_ended()
            self._watch_undeclared(optimizer, plan)  # It may have reduced inside its step.

    def job_ending(self) -> None:
        """Ranks whose steps need no collective may be far apart. This has the faster ones wait."""
        for _, watch in list(self._watches.values()):
            watch.channel.stop(reasons.PEER_HAS_NO_VALUE)

    def conclude(self, is_the_end: bool) -> None:
        for _, watch in list(self._watches.values()):
            watch.drift.conclude(is_the_end)

    def _watches_of(self, plan: _Plan) -> list[Watch]:
        watches = [watch for wrapper in plan.wrappers for watch in self._wrappers.get(wrapper, ())]
        return [watch for watch in (*watches, *plan.own.values()) if watch.is_open]

    def _plan_for(self, optimizer: Any) -> _Plan:
        plan: _Plan = self._plans.get(optimizer) or self._plans.setdefault(optimizer, _Plan())
        situation = sum([len(group["params"]) for group in optimizer.param_groups]), self._wrapped
        if plan.made_for != situation:
            plan.made_for = situation
            self._make(plan, optimizer)
        return plan

    def _make(self, plan: _Plan, optimizer: Any) -> None:
        held = {id(each) for _, each in _parameters_of(optimizer)}
        wrapped = {w: _ids(w) for w in self._wrappers if w.owner is not None}
        plan.wrappers = [w for w, ids in wrapped.items() if not held.isdisjoint(ids)]
        if not plan.wrappers:  # It may step on master copies of a model that no optimizer holds.
            others = {id(p) for other in list(self._plans) for _, p in _parameters_of(other)}
            plan.wrappers = [w for w, ids in wrapped.items() if others.isdisjoint(ids)]
        why = [w.why_no_replicas for w in plan.wrappers if w.why_no_replicas]
        plan.why_none = why[0] if why else reasons.NO_REPLICAS
        if any(wrapper.copies_parameters for wrapper in plan.wrappers):
            return
        modules = [*(module() for module in plan.modules), *(w.module() for w in plan.wrappers)]
        names = {id(p): n for m in modules if m is not None for n, p in m.named_parameters()}
        claimed = set().union(*wrapped.values())
        dtensors: dict[GroupState, Places] = {}
        plan.undeclared, plan.split, plan.elements, taken = {}, set(), 0, set()
        for place, each in _parameters_of(optimizer):
            name = names.get(id(each))
            if name is None or name in taken:
                name = _name_by_place(optimizer, place, each)
            taken.add(name)
            if is_dtensor(each):
                for group in replica_groups(each):
                    if state := self._job.checked_state(group, each.device.type):
                        dtensors.setdefault(state, {})[name] = place
            elif id(each) not in claimed and not is_expert(each):
                plan.undeclared[name], plan.elements = place, plan.elements + each.numel()
                plan.split.update([name] if is_split(each) else [])
        for (owner, state), watch in plan.own.items():
            assert isinstance(watch.source.parameters, _InOptimizer)
            watch.source.parameters.places = dtensors.pop(state, {}) if owner else plan.undeclared
        for state, places in dtensors.items():
            source = Source(_InOptimizer(optimizer, places), "DTensor", is_data_parallel=None)
            plan.own["DTensor", state] = self._watch(source, state)

    def _watch_undeclared(self, optimizer: Any, plan: _Plan) -> None:
        """They may be replicas on any group that has just reduced gradients."""
        if not plan.undeclared:
            return
        traffic = self._traffic
        beside = {watch.state for w in plan.wrappers for watch in self._wrappers.get(w, ())}
        for state, reductions in list(traffic.groups.items()):
            # Megatron's marks declare the unmarked parameters, on its tensor-parallel group too.
            is_declared = state in beside or bool(plan.split and reductions.has_any)
            is_averaged = traffic.has_averaged(state, plan.elements, is_declared=False)
            if (None, state) not in plan.own and (is_declared or is_averaged):
                may_follow = partial(_may_follow, plan, traffic)
                source = Source(_InOptimizer(optimizer, plan.undeclared), None)
                source.trust = LearnedTrust(may_follow, has_declared_siblings=is_declared)
                plan.own[None, state] = self._watch(source, state)

    def _watch(self, source: Source, state: GroupState) -> Watch:
        """The ranks make their watches in one order, so the nth of a kind has the nth channel."""
        for key in [key for key in self._watches if key[0].backend is None]:  # Its group has ended.
            _, ended = self._watches.pop(key)
            ended.close()
            self._channels_taken.pop((ended.state, ended.source.owner), None)
        number = self._channels_taken[state, source.owner] % _CHANNELS
        self._channels_taken[state, source.owner] += 1
        name = f"weights {source.owner} {number}"
        clock, older = self._watches.get((state, name), (Clock(), None))
        if older is not None:
            older.close()
        assert self._job.outcomes is not None
        place = state.channels.get(name), clock
        watch = Watch(source, state, place, self._traffic, self._job.outcomes)
        self._watches[state, name] = clock, watch
        return watch


def _may_follow(plan: _Plan, traffic: Traffic, name: str) -> bool:
    """Where activations travel, an unmarked parameter may be a shard, unless shards are marked."""
    return name not in plan.split if plan.split else not traffic.is_model_parallel


def _ids(wrapper: Wrapper) -> set[int]:
    return {id(each) for each in wrapper.module().parameters()}


def _parameters_of(optimizer: Any) -> Iterator[tuple[tuple[int, int], torch.Tensor]]:
    for number, group in enumerate(optimizer.param_groups):
        yield from (((number, index), each) for index, each in enumerate(group["params"]))


def _name_by_place(optimizer: Any, place: tuple[int, int], parameter: torch.Tensor) -> str:
    group, index = place
    if names := optimizer.param_groups[group].get("param_names"):
        return f"{names[index]}"
    shape = "x".join(map(str, parameter.shape))
    return f"param_groups[{group}]['params'][{index}] ({shape or 'a scalar'})"
