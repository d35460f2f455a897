"""A job evaluates on shards of a dataset, and trains on without having combined the results.

Each rank judges its own pass. So a pass that only rank 0 makes is found too, and so is a score that
rank 0 keeps in a checkpoint: the other ranks' results have then gone nowhere.

Many passes without gradients are no evaluation, and rightly stay on their rank. They are told so:

- Mining hard examples, or updating a batch norm, goes over a set as long as the training set.
  Torch's own `update_bn` may go over any.
- After labelling or generating its own data, a rank trains on something new.
- A look at some samples takes only a batch or two.
"""

from __future__ import annotations

import contextlib
import operator
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sized
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.data import DistributedSampler, IterableDataset

from rankguard._checks.evidence import count_skip
from rankguard._hooks.backward import context_of_call, is_running_backward
from rankguard._hooks.loaders import observe_draws, source_of
from rankguard._hooks.patches import Patches
from rankguard._hooks.sites import find_site, is_called_from
from rankguard._hooks.writes import observe_opens, observe_savers
from rankguard._logging.internal_errors import log_internal_errors
from rankguard._model import reasons
from rankguard._model.call import BARRIER, BROADCAST, MONITORED_BARRIER, Call
from rankguard._model.finding import Problem
from rankguard._model.site import Site
from rankguard._model.taps import backward_taps
from rankguard._record.group import GroupState
from rankguard._report.reporter import reporter
from rankguard._training.data.deals import Deal, deal_of
from rankguard._training.job import Job

_CHECK = "evaluations"  # Its key in `stats().compared`.
_LEAST_BATCHES = 3  # Of a pass that has as many. Accelerate draws two to give one.
_MOST_SITES, _MOST_PASSES = 1024, 16
_REMEDY = (
    "Gather the predictions with `rankguard.gather_by_index`, or all-reduce the sums and the"
    " counts. Or evaluate the whole set, without a distributed sampler."
)


class _Source(NamedTuple):
    """A dataset. It is held weakly, or by way of its sampler."""

    holder: Callable[[], object]
    length: int | None

    def is_the_same(self, other: _Source) -> bool:
        return self.holder() is other.holder() is not None and self.length == other.length


@dataclass
class _Pass:
    """One over a sharded sampler, since the last backward pass."""

    deal: Deal
    site: Site
    context: str
    batches_left: int  # Until it counts as an evaluation.
    was_combined: bool = False
    wrote_a_file: bool = False


class Evaluations:
    def __init__(self, job: Callable[[], Job]) -> None:
        self._job = job
        self._trainer: int | None = None  # The thread that runs the backward passes.
        self._is_in_eval_mode = False  # A module was put into it since the last backward pass.
        self._passes: dict[int, _Pass] = {}  # By the id of their samplers.
        self._drawn: _Source | None = None  # That of the last draw, if it was with gradients.
        self._for_training: deque[_Source] = deque(maxlen=_MOST_PASSES)  # Of all such draws.
        self._trained: deque[_Source] = deque(maxlen=_MOST_PASSES)
        self._on_open = Patches()  # It is in place only while there are `_passes`.
        self._training_calls: set[bytes] = set()  # The signatures of their sites.

    def install(self, patches: Patches) -> None:
        observe_draws(patches, self._batch_drawn)
        observe_savers(patches, lambda path: self._writing())
        patches.on_undo(lambda: self._on_open.undo())
        patches.observe(torch.nn.Module, "train", self._mode_set)
        backward_taps.append(self._backward_starting)
        patches.on_undo(partial(backward_taps.remove, self._backward_starting))

    def call_starting(self, call: Call, state: GroupState) -> None:
        site = call.site
        if not self._passes:
            if len(self._training_calls) < _MOST_SITES:
                self._training_calls.add(site.signature)
        # Once the next batch for training has been drawn, its usual calls are about that batch.
        elif not (self._is_training_again() and site.signature in self._training_calls):
            for each in self._passes.values():
                each.was_combined |= _may_carry_a_result(call, state)

    def _mode_set(self, result: object, module: Any, /, *args: Any, **kwargs: Any) -> None:
        self._is_in_eval_mode = not module.training

    def _batch_drawn(self, iterator: Any) -> None:
        if self._trainer not in (None, threading.get_ident()):
            return
        dataset, sampler = source_of(iterator)
        self._drawn = _source(dataset, sampler) if torch.is_grad_enabled() else None
        if self._trainer is None or (torch.is_grad_enabled() and not self._is_in_eval_mode):
            self._for_training.extend(filter(None, [self._drawn]))
            return
        if id(sampler) not in self._passes and len(self._passes) < _MOST_PASSES:
            deal = _deal_behind(sampler)
            lengths = [source.length for source in self._trained]
            is_new = deal is not None and deal.shards > 1 and deal.length not in lengths
            if deal and is_new and not is_called_from("torch.optim.swa_utils"):
                batches = min(operator.length_hint(sampler, _LEAST_BATCHES), _LEAST_BATCHES)
                if not self._passes:
                    observe_opens(on_open := Patches(), self._writing)
                    self._on_open = on_open
                self._passes[id(sampler)] = _Pass(deal, find_site(), context_of_call(), batches)
        if (current := self._passes.get(id(sampler))) is not None:
            current.batches_left -= 1

    def _writing(self) -> None:
        for each in self._passes.values() if threading.get_ident() == self._trainer else ():
            each.wrote_a_file = True

    def _is_training_again(self) -> bool:
        return self._drawn is not None and any(map(self._drawn.is_the_same, self._trained))

    def _backward_starting(self) -> None:
        if is_running_backward():
            return
        with log_internal_errors:
            passes, self._passes, self._trainer = self._passes, {}, threading.get_ident()
            self._on_open.undo()
            if self._is_training_again():
                for each in passes.values():
                    self._judge(each)
            for source in filter(None, (*self._for_training, self._drawn)):
                if not any(map(source.is_the_same, self._trained)):
                    self._trained.append(source)
            self._for_training.clear()
            self._drawn, self._is_in_eval_mode = None, False

    def _judge(self, evaluation: _Pass) -> None:
        world = self._job().checked_state(None, "cpu")
        if world is None or evaluation.batches_left > 0:
            return
        if evaluation.wrote_a_file and not evaluation.was_combined:
            count_skip(_CHECK, reasons.MAY_BE_IN_A_FILE)
            return
        tally = reporter.ledger.tally_of_check(_CHECK)
        tally.seen, tally.verified = tally.seen + 1, tally.verified + 1
        if not evaluation.was_combined:
            deal, site = evaluation.deal, evaluation.site
            detail = (
                f"this pass without gradients covered 1/{deal.shards} of its {deal.length:,} items"
                " on each rank, and no collective carried its result before training went on. So"
                " a score from it is of one shard only"
            )
            problem = Problem("partial_evaluation", "warning", detail, _REMEDY)
            place = "DataLoader", site, world.group, evaluation.context
            reporter.report(reporter.finding_for(problem, *place), site)


def _source(dataset: Any, sampler: Any) -> _Source | None:
    has_length = isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset)
    for holder in (dataset, sampler):
        with contextlib.suppress(TypeError):  # A list takes no weak reference.
            return _Source(weakref.ref(holder), len(dataset) if has_length else None)
    return None


def _deal_behind(sampler: Any) -> Deal | None:
    for each in (sampler, getattr(sampler, "sampler", None)):
        if isinstance(each, DistributedSampler) or type(each).__name__ == "BatchSamplerShard":
            return deal_of(each)
    return None


def _may_carry_a_result(call: Call, state: GroupState) -> bool:
    site, (pattern, root) = call.site, call.route
    is_the_models = site.by_ddp or site.owner in ("DDP", "FSDP") or (site.owner and site.in_forward)
    if is_the_models or pattern in (BARRIER, MONITORED_BARRIER) or state.group.size == 1:
        return False
    return pattern is not BROADCAST or root == state.group.rank
