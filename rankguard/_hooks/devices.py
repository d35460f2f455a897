"""What a program does with a GPU itself: wait for it, or capture and replay a graph."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from rankguard._hooks.listener import CallListener, Captured
from rankguard._hooks.patches import Patches
from rankguard._hooks.runtime import untraced
from rankguard._hooks.threads import polls
from rankguard._logging.internal_errors import log_internal_errors
from rankguard._model.context import holding

_SYNCHRONIZERS = ("_cuda_synchronize", "_xpu_synchronize", "_accelerator_synchronizeDevice")
_GRAPHS = ("cuda", "CUDAGraph"), ("xpu", "XPUGraph"), ("accelerator", "Graph")

# Inductor runs a graph once before capture, in a memory pool where it forbids tensors of ours.
_warming_up = ContextVar("rankguard_warming_up", default=False)
_xpu_is_capturing = getattr(torch.xpu, "is_current_stream_capturing", bool)
_being_captured: dict[int, Captured] = {}  # By the graph's id.
_captured = WeakIdKeyDictionary()  # By the graph.


def capturing_graph(device_type: str) -> bool:
    """Whether a call made now would be recorded in a graph, and not run."""
    if device_type == "cuda":
        return _warming_up.get() or torch.cuda.is_current_stream_capturing()
    return _warming_up.get() or (device_type == "xpu" and _xpu_is_capturing())


def capturing_anywhere(device_type: str) -> bool:
    """Whether to keep off the device. An allocation or query by any thread can spoil a capture."""
    return bool(_being_captured) or capturing_graph(device_type)


def is_warming_up() -> bool:
    """Whether the calls that `capturing_graph` tells of do run all the same."""
    return _warming_up.get() and not _being_captured


def is_any_graph_being_captured() -> bool:
    return bool(_being_captured)


def graph_being_captured() -> Captured | None:
    """None if the capture was begun where we cannot see it, or if it may be any of several."""
    graphs = list(_being_captured.values())
    return graphs[0] if len(graphs) == 1 else None


def is_external(stream: Any) -> bool:
    """Whether torch did not make it. The ids of its own CUDA streams are odd, or else 0."""
    number = stream.stream_id if isinstance(stream, torch.cuda.Stream) else 0
    return number != 0 and number % 2 == 0


def install_device_hooks(patches: Patches, listener: CallListener) -> None:
    def telling(inner: Any) -> Any:
        def synchronize(*args: Any) -> Any:
            try:
                polls.synchronizing_since = time.monotonic()
                result = inner(*args)
            finally:
                polls.synchronizing_since = math.inf
            with log_internal_errors:
                listener.device_synchronized()
            return result

        return untraced(synchronize)

    def replaying(wrapped: Any, graph: Any, args: Any, kwargs: Any) -> Any:
        with log_internal_errors:
            listener.graph_replayed(_captured.get(graph))
        return wrapped(*args, **kwargs)

    def patch_inductor(module: Any) -> None:
        patches.wrap(module, "_use_cuda_memory_pool_manager", _in_graph_pool)

    for name in _SYNCHRONIZERS:
        if hasattr(torch._C, name):
            patches.replace(torch._C, name, telling(getattr(torch._C, name)))
    for module, name in _GRAPHS:
        if (graph := getattr(getattr(torch, module, None), name, None)) is not None:
            patches.wrap(graph, "capture_begin", _beginning_capture)
            patches.wrap(graph, "capture_end", _ending_capture)
            patches.wrap(graph, "replay", replaying)
    patches.on_undo(_being_captured.clear)
    patches.on_undo(_captured.clear)
    patches.when_imported("torch._inductor.cudagraph_trees", patch_inductor)


def _beginning_capture(wrapped: Any, graph: Any, args: Any, kwargs: Any) -> Any:
    captured: Captured = {}
    _being_captured[id(graph)] = captured
    try:
        result = wrapped(*args, **kwargs)
    except BaseException:
        _being_captured.pop(id(graph), None)
        raise
    _captured[graph] = captured
    return result


def _ending_capture(wrapped: Any, graph: Any, args: Any, kwargs: Any) -> Any:
    try:
        return wrapped(*args, **kwargs)
    finally:
        _being_captured.pop(id(graph), None)


@contextmanager
def _in_graph_pool(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Iterator[None]:
    with wrapped(*args, **kwargs), holding(_warming_up, True):
        yield
