"""A GPU's backward pass runs on a thread of torch's, for the one that waits in `backward()`."""

from __future__ import annotations

import sys
import threading
from contextvars import Context, ContextVar
from types import FrameType
from typing import Any, TypeVar, cast

import torch

from rankguard._context import current_label

T = TypeVar("T")

_C: Any = torch._C
_graph_task = _C._current_graph_task_id
_listed: dict[int, threading.Thread] = cast(Any, threading)._active
_NOT_STARTED_BY_PYTHON = type(None), threading._DummyThread

# For each of torch's threads, the program's thread that it last made a call for.
served: dict[int, int] = {}


def is_foreign(thread: int) -> bool:
    """Whether C++ started it, as for a callback or a GPU's backward. It has no context."""
    return isinstance(_listed.get(thread), _NOT_STARTED_BY_PYTHON)


def is_in_backward(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_engine_run_backward"


def backward_caller() -> tuple[int, FrameType] | None:
    """On torch's backward thread: the thread that it works for, and that one's innermost frame.

    None on any other thread, and if several are in `backward()` at once.
    """
    if _graph_task() < 0 or not is_foreign(own := threading.get_ident()):
        return None
    frames = sys._current_frames()
    del frames[own]  # It is this very frame, and the cycle would keep the whole stack alive.
    callers = [(t, frame) for t, frame in frames.items() if is_in_backward(frame)]
    callers = [caller for caller in callers if not is_foreign(caller[0])]
    if len(callers) != 1:
        return None
    served[own] = callers[0][0]
    return callers[0]


def program_thread() -> int:
    """The current thread, or the one whose backward pass it runs."""
    caller = backward_caller()
    return threading.get_ident() if caller is None else caller[0]


def label_of_call() -> str | None:
    """The label around the current call, or None if this thread cannot know it."""
    own = current_label.get()
    if not is_foreign(threading.get_ident()):
        return own
    if (context := _context_of_backward()) is None:
        return own or None
    outer = context.get(current_label, "")
    if f"{own}/".startswith(f"{outer}/"):  # A compiled backward runs in that context already.
        return own
    return "/".join(filter(None, (outer, own)))


def inherited(variable: ContextVar[T]) -> T:
    """Its value on this thread, or else around the `backward()` that this thread runs."""
    own = variable.get()
    context = _context_of_backward() if not own and is_foreign(threading.get_ident()) else None
    return own if context is None else context.get(variable, own)


def _context_of_backward() -> Context | None:
    if _graph_task() < 0 or not _C._is_key_in_tls("context"):  # An older torch keeps none.
        return None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_in_backward(frame):
        frame = frame.f_back
    # A nested pass, as for reentrant checkpoints, has replaced it with this thread's empty one.
    return _C._get_obj_in_tls("context") if frame is None else None
