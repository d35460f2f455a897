"""Coalescing and time-estimate windows, in which NCCL only records a call and runs it later."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch

from rankguard._hooks.listener import CallListener
from rankguard._hooks.patches import Patches
from rankguard._hooks.runtime import untraced
from rankguard._logging.internal_errors import log_internal_errors

_WINDOWS = (
    ("_start_coalescing", "_end_coalescing"),
    ("_start_time_estimate", "_end_time_estimate"),
    ("_group_start", "_group_end"),
)


class _Depth(threading.local):
    value = 0  # NCCL's groups belong to the thread, not to a communicator.
    estimating = False


_depth = _Depth()


def inside_window() -> bool:
    return _depth.value > 0


def estimating_time() -> bool:
    """Whether the window's calls will never run."""
    return _depth.estimating


def install_window_hooks(patches: Patches, listener: CallListener) -> None:
    for name in ("ProcessGroup", "Backend", "ProcessGroupNCCL", "ProcessGroupXCCL"):
        owner = getattr(torch._C._distributed_c10d, name, object)
        for start, end in _WINDOWS:
            if start in vars(owner):
                patches.replace(owner, start, _opening(getattr(owner, start), "estimate" in start))
                patches.replace(owner, end, _closing(getattr(owner, end), listener.window_closed))


def _opening(inner: Any, estimates: bool = False) -> Any:
    def start(*args: Any, **kwargs: Any) -> Any:
        result = inner(*args, **kwargs)
        _depth.value += 1
        _depth.estimating |= estimates
        return result

    return untraced(start)


def _closing(inner: Any, closed: Callable[[Any], None]) -> Any:
    def end(*args: Any, **kwargs: Any) -> Any:
        _depth.value = max(_depth.value - 1, 0)
        _depth.estimating &= _depth.value > 0
        result = None
        try:
            return (result := inner(*args, **kwargs))
        finally:
            if not _depth.value:
                with log_internal_errors:
                    closed(result if isinstance(result, torch.distributed.Work) else None)

    return untraced(end)
