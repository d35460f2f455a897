"""Records what a program's gathers deliver, and in a trial deals their rows out anew."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rankguard._compare.redeal import deal_anew
from rankguard._compare.trial import Trial, gather_key
from rankguard._hooks.patches import Patches
from rankguard._hooks.runtime import below_autograd, no_torch_modes
from rankguard._hooks.sites import find_site
from rankguard._logging.internal_errors import log_internal_errors
from rankguard._model.context import holding
from rankguard._model.site import Site
from rankguard._model.taps import gather_taps
from rankguard._runs.observations import GATHERED, record

# From a call's arguments, its slots.
_OBJECT_GATHERS: dict[str, Callable[..., Any]] = {
    "all_gather_object": lambda object_list, *_, **__: object_list,
    "gather_object": lambda obj, object_gather_list=None, *_, **__: object_gather_list,
}
_MOST_FIELDS = 16  # A larger dict is a table, and not a set of columns.

_sending_objects = ContextVar("rankguard_sending_objects", default=False)


class GatherHooks:
    def __init__(self, trial: Trial) -> None:
        self._trial = trial

    def install(self, patches: Patches) -> None:
        gather_taps.append(self._gathered)
        for name in _OBJECT_GATHERS:
            patches.wrap_export(dist, name, self._gathering_objects)

    def _gathering_objects(self, wrapped: Any, instance: None, args: Any, kwargs: Any) -> Any:
        with holding(_sending_objects, True):
            result = wrapped(*args, **kwargs)
        if slots := _OBJECT_GATHERS[wrapped.__name__](*args, **kwargs):
            self._gathered(find_site(), slots)
        return result

    def _gathered(self, site: Site, slots: Sequence[Any]) -> None:
        if site.owner is not None or _sending_objects.get():
            return
        with log_internal_errors, no_torch_modes(), below_autograd():
            for contents, column in _columns(slots):
                self._deal(gather_key(site, contents), column, site)
                if not _are_batches(column):
                    continue
                rows = [torch.cat(batches) for batches in column]
                if self._deal(gather_key(site, f"{contents} of batches"), rows, site):
                    for batches, share in zip(column, rows, strict=True):
                        batches[:] = share.split([len(batch) for batch in batches])

    def _deal(self, key: str, slots: list[Any], site: Site) -> bool:
        """Record the slots, and return whether this trial has then changed them."""
        record(GATHERED, key, slots, site)
        if (redeal := self._trial.redeals.get(key)) is not None:
            deal_anew(slots, redeal, self._trial.seed)
        return redeal is not None


def _are_batches(slots: Sequence[Any]) -> bool:
    """Whether each is a list of tensors that can be joined."""
    if not all(isinstance(slot, list) and slot for slot in slots):
        return False
    kinds = {
        (item.shape[1:], item.dtype, item.device) if _has_rows(item) else None
        for slot in slots
        for item in slot
    }
    return len(kinds) == 1 and None not in kinds


def _has_rows(item: Any) -> bool:
    is_dense = isinstance(item, Tensor) and item.layout is torch.strided and not item.is_meta
    return is_dense and item.ndim > 0


def _columns(slots: Sequence[Any], path: str = "") -> Iterator[tuple[str, list[Any]]]:
    """What the slots hold of rows, each with a description: a tensor or a list from every rank."""
    first = slots[0]
    if any(type(slot) is not type(first) for slot in slots):
        return
    if isinstance(first, list):
        yield f"{path} list", list(slots)
    elif isinstance(first, Tensor):
        if all(_has_rows(slot) and slot.ndim == first.ndim for slot in slots):
            yield f"{path} {first.ndim} {first.dtype}", list(slots)
    elif type(first).__name__ == "ndarray":
        if all(
            slot.dtype.kind in "bif" and slot.flags.forc and slot.flags.writeable for slot in slots
        ):
            yield from _columns([torch.from_numpy(slot) for slot in slots], path)
    elif isinstance(first, dict | tuple) and len(first) <= _MOST_FIELDS:
        fields = [slot if isinstance(slot, dict) else dict(enumerate(slot)) for slot in slots]
        for name in fields[0]:
            yield from _columns([slot.get(name) for slot in fields], f"{path}[{name!r}]")
