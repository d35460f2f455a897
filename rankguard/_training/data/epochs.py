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
from rankguard._training.data.loaders import Pass

_MOST_ORDERS = 16
_REMEDY = "Call `sampler.set_epoch(epoch)` on every rank, before each epoch's loop."


@dataclass
class _Order:
    """The order in which a dataset was last trained on."""

    owner: Callable[[], Any]  # The dataset or, if that takes no weak reference, the sampler.
    key: tuple[int, ...]
    passes: int = 0
    was_finished: bool = False


class Epochs:
    def __init__(self, warn: Callable[[Problem, Site], None]) -> None:
        self._warn = warn
        self._orders: list[_Order] = []

    def start_over(self) -> None:
        """For a new optimizer: each model of a search may rightly begin at epoch 0."""
        self._orders = []

    def watcher_for(self, loader: Any) -> Callable[[Pass], None] | None:
        """For a pass that is starting. None unless torch's own code decides its order."""
        batches = vars(loader).get("batch_sampler")
        sampler: Any = (
            batches.sampler if type(batches) is BatchSampler else vars(loader).get("sampler")
        )
        if not (is_torchs(sampler, "__iter__") and sampler.shuffle):
            return None
        try:
            owner = weakref.ref(sampler.dataset)
        except TypeError:
            owner = weakref.ref(sampler)
        key = int(sampler.seed), int(sampler.epoch), int(sampler.num_samples)
        length = key[2] // (batches.batch_size if type(batches) is BatchSampler else 1)
        return partial(self._on_batch, _Order(owner, key), length, find_site())

    def _on_batch(self, order: _Order, length: int, site: Site, current: Pass) -> None:
        if current.trained < 2 or current.untouched > 4 * current.trained:
            return
        if not order.passes:
            self._begin(order, site)
        order.was_finished |= current.drawn >= length

    def _begin(self, order: _Order, site: Site) -> None:
        owner = order.owner()
        last = next((each for each in self._orders if each.owner() is owner), None)
        others = [each for each in self._orders if each is not last and each.owner() is not None]
        self._orders = [*others[-_MOST_ORDERS:], order]
        order.passes = 1
        if last is None or last.key != order.key:
            return
        order.passes += last.passes
        # A few steps that warm up, or that look for a learning rate, are no epoch.
        if last.was_finished or order.passes > 3:
            detail = (
                "this epoch has the same batches as the one before, in the same order: the"
                f" `DistributedSampler` shuffles by its epoch, which is still {order.key[1]}"
            )
            self._warn(Problem("epoch_not_set", "warning", detail, _REMEDY), site)
