"""Keeps the gradients of `torch.distributed.nn`'s gathers true to what fuzz handed the program."""

from __future__ import annotations

from typing import Any

import torch

from rankguard._hooks.patches import Patches
from rankguard._memory.reorder import inverse
from rankguard._model.context import applied_orders, holding


def install_gradient_hooks(patches: Patches) -> None:
    def patch(module: Any) -> None:
        for function in (module._AllGather, module._Gather, module._AllGatherBase):
            patches.wrap(function, "forward", _remember_order)
            patches.wrap(function, "backward", _undo_order)

    patches.when_imported("torch.distributed.nn.functional", patch)


def _remember_order(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    args[0].rankguard_orders = orders = list[tuple[int, ...]]()
    with holding(applied_orders, orders):
        return wrapped(*args, **kwargs)


def _undo_order(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    context, *gradients = args
    for order in getattr(context, "rankguard_orders", ()):
        slots = inverse(order)
        if len(gradients) == 1:  # The flat form.
            chunks = gradients[0].chunk(len(order))
            gradients = [torch.cat([chunks[slot] for slot in slots])]
        else:
            gradients = [gradients[slot] for slot in slots]
    return wrapped(context, *gradients, **kwargs)
