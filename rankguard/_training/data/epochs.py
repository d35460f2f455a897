"""A `DistributedSampler` that is never told the epoch, and so shuffles each one alike."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.utils.data import BatchSampler

from rankguard._hooks.sites import find_site
from rankguard._model.finding import Problem
from rankguard._model.site import Site
from rankguard._training.data.deals import is_torchs
from rankguard._training.data.loaders import OnStep, Pass

_MOST_ORDERS = 16
_REMEDY = "Call `sampler.set_epoch(epoch)` on every rank, before each epoch's loop."


@dataclass
class _Order:
    """One pass in which an optimizer trained on a dataset."""

    sampler: Callable[[], Any]
    batch_size: int
    site: Site
    # The rest is read at its second step: a program may set the epoch after it has begun the pass.
    dataset: Callable[[], Any] | None = None  # Or the sampler, if that takes no weak reference.
    optimizer: int = 0
    key: tuple[int, ...] = ()  # All that decides the order.
    passes: int = 1  # In a row, with this key.
    was_finished: bool = False


class Epochs:
    def __init__(self, warn: Callable[[Problem, Site], None]) -> None:
        self._warn = warn
        self._orders: list[_Order] = []

    def start_over(self) -> None:
        """For a new optimizer: each model of a search may rightly begin at epoch 0."""
        self._orders = []

    def watcher_for(self, loader: Any) -> OnStep | None:
        """For a pass that is starting. None unless torch's own code decides its order."""
        batches: Any = vars(loader).get("batch_sampler")
        is_batched = type(batches) is BatchSampler
        sampler: Any = batches.sampler if is_batched else vars(loader).get("sampler")
        if not (is_torchs(sampler, "__iter__") and sampler.shuffle):
            return None
        batch_size = batches.batch_size if is_batched else 1
        return partial(self._on_step, _Order(weakref.ref(sampler), batch_size, find_site()))

    def _on_step(self, order: _Order, current: Pass, optimizer: Any) -> None:
        sampler = order.sampler()
        if sampler is None or current.steps < 2 or current.other_steps > 4 * current.steps:
            return
        if order.dataset is None:
            try:
                order.dataset = weakref.ref(sampler.dataset)
            except TypeError:
                order.dataset = order.sampler
            order.optimizer = id(optimizer)
            order.key = int(sampler.seed), int(sampler.epoch), int(sampler.num_samples)
            self._compare_with_the_last(order)
        order.was_finished |= current.drawn >= sampler.num_samples // order.batch_size

    def _compare_with_the_last(self, order: _Order) -> None:
        last = next((each for each in self._orders if _is_same_training(each, order)), None)
        self._orders = [*(each for each in self._orders[-_MOST_ORDERS:] if each is not last), order]
        if last is None or last.key != order.key:
            return
        order.passes += last.passes
        # A few steps that warm up, or that look for a learning rate, are no epoch.
        if last.was_finished or order.passes > 3:
            detail = (
                "this epoch has the same batches as the one before, in the same order: the"
                f" `DistributedSampler` shuffles by its epoch, which is still {order.key[1]}"
            )
            self._warn(Problem("epoch_not_set", "warning", detail, _REMEDY), order.site)


def _is_same_training(one: _Order, other: _Order) -> bool:
    assert one.dataset is not None
    assert other.dataset is not None
    return one.optimizer == other.optimizer and one.dataset() is other.dataset()
