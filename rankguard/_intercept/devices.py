"""What a program does with a GPU itself: wait for it, or make a CUDA graph."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from rankguard._context import holding
from rankguard._intercept.listener import CallListener
from rankguard._intercept.patches import Patches
from rankguard._intercept.runtime import untraced
from rankguard._reporting.internal_errors import log_internal_errors

_SYNCHRONIZERS = ("_cuda_synchronize", "_accelerator_synchronizeDevice")

# Inductor runs a graph once before capture, in a memory pool where it forbids tensors of ours.
_warming_up = ContextVar("rankguard_warming_up", default=False)


def capturing_graph(device_type: str) -> bool:
    return _warming_up.get() or (device_type == "cuda" and torch.cuda.is_current_stream_capturing())


def install_device_hooks(patches: Patches, listener: CallListener) -> None:
    def telling(inner: Any) -> Any:
        def synchronize(*args: Any) -> Any:
            result = inner(*args)
            with log_internal_errors:
                listener.device_synchronized()
            return result

        return untraced(synchronize)

    def patch_inductor(module: Any) -> None:
        patches.wrap(module, "_use_cuda_memory_pool_manager", _in_graph_pool)

    for name in _SYNCHRONIZERS:
        if hasattr(torch._C, name):
            patches.replace(torch._C, name, telling(getattr(torch._C, name)))
    patches.when_imported("torch._inductor.cudagraph_trees", patch_inductor)


@contextmanager
def _in_graph_pool(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Iterator[None]:
    with wrapped(*args, **kwargs), holding(_warming_up, True):
        yield
