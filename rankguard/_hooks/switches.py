"""Switches off parts of torch and Python, for a trial of `rankguard compare --gradients`."""

from __future__ import annotations

import gc
import math
from typing import Any

import torch
from torch.nn.utils import clip_grad

from rankguard._hooks.patches import Patches


def switch_off_clipping(patches: Patches) -> None:
    """The functions that return a norm still do."""

    def without_limit(wrapped: Any, model: Any, args: Any, kwargs: Any) -> Any:
        others = {name: value for name, value in kwargs.items() if name != "max_norm"}
        return wrapped(math.inf, *args[1:], **others)

    patches.wrap_export(clip_grad, "_clip_grads_with_norm_", _skip)
    patches.wrap_export(clip_grad, "clip_grad_value_", _skip)
    patches.wrap_export(torch.nn.utils, "clip_grads_with_norm_", _skip)
    patches.wrap_export(torch.nn.utils, "clip_grad_value_", _skip)
    patches.when_imported(
        "torch.distributed.fsdp.fully_sharded_data_parallel",
        lambda fsdp: patches.wrap(fsdp.FullyShardedDataParallel, "clip_grad_norm_", without_limit),
    )


def switch_off_compiling(patches: Patches) -> None:
    """`torch.compile` still wraps what it is given, which then runs eagerly."""
    patches.when_imported("torch._dynamo", lambda dynamo: dynamo.set_stance("force_eager"))


def switch_off_freezing(patches: Patches) -> None:
    """A trial finds the program's modules through the garbage collector, which hides the frozen."""
    patches.wrap(gc, "freeze", _skip)


def _skip(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> None:
    pass
