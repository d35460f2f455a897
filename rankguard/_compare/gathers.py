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
from rankguard._context import holding
from rankguard._intercept.patches import Patches
from rankguard._intercept.runtime import below_autograd, no_torch_modes
from rankguard._intercept.sites import find_site
from rankguard._reporting.internal_errors import log_internal_errors
from rankguard._runs.observations import GATHERED, record
from rankguard._site import Site
from rankguard._taps import gather_taps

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
                key = gather_key(site, contents)
                record(GATHERED, key, column, site)
                if (redeal := self._trial.redeals.get(key)) is not None:
                    deal_anew(column, redeal, self._trial.seed)


def _columns(slots: Sequence[Any], path: str = "") -> Iterator[tuple[str, list[Any]]]:
    """What the slots hold of rows, each with a description: a tensor or a list from every rank."""
    first = slots[0]
    if any(type(slot) is not type(first) for slot in slots):
        return
    if isinstance(first, list):
        yield f"{path} list", list(slots)
    elif isinstance(first, Tensor):
        if first.ndim and first.layout is torch.strided and not first.is_meta:
            yield f"{path} {first.ndim} {first.dtype}", list(slots)
    elif hasattr(first, "__array_interface__"):
        if first.ndim and all(slot.dtype.kind in "bif" and slot.flags.carray for slot in slots):
            yield from _columns([torch.from_numpy(slot) for slot in slots], path)
    elif isinstance(first, dict | tuple) and len(first) <= _MOST_FIELDS:
        fields = [slot if isinstance(slot, dict) else dict(enumerate(slot)) for slot in slots]
        for name in fields[0]:
            yield from _columns([slot.get(name) for slot in fields], f"{path}[{name!r}]")
