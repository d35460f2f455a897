"""A GPU's backward pass runs on a thread of torch's, for the one that waits in `backward()`."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from contextvars import Context, ContextVar, copy_context
from types import FrameType
from typing import Any, NamedTuple, TypeVar, cast

import torch

from rankguard._hooks.patches import Patches
from rankguard._hooks.runtime import hide_from_dynamo, untraced
from rankguard._logging.log_context import copy_log_context
from rankguard._model.context import current_label
from rankguard._model.taps import backward_taps

T = TypeVar("T")

_ENTRY = "_engine_run_backward"
_NOT_STARTED_BY_PYTHON = type(None), threading._DummyThread
_graph_task = torch._C._current_graph_task_id
_listed: dict[int, threading.Thread] = cast(Any, threading)._active


class Caller(NamedTuple):
    thread: int
    frame: FrameType
    context: Context


callers: dict[int, Caller] = {}  # The program's threads that are in `backward()`.
passes = 0  # How many times one has entered it.
served: dict[int, int] = {}  # For each of torch's threads, the caller that it last made a call for.


def install_backward_hook(patches: Patches, on_end: Callable[[BaseException | None], None]) -> None:
    """`on_end` is called after each outermost pass, with its exception if it has one."""
    inner = getattr(torch.autograd, _ENTRY)

    def register(frame: FrameType) -> None:
        global passes
        thread, passes = threading.get_ident(), passes + 1
        for tap in backward_taps:
            tap()
        if _graph_task() < 0:  # If not it is nested, as for a checkpoint.
            callers[thread] = Caller(thread, frame, copy_context())

    register_caller, tell_of_end = untraced(register), untraced(on_end)

    # Not through `untraced`, since Dynamo must go on tracing whatever the pass runs.
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        is_outermost = threading.get_ident() not in callers
        try:
            register_caller(sys._getframe())
            result = inner(*args, **kwargs)
        except BaseException as error:
            if is_outermost:
                tell_of_end(error)
            raise
        finally:
            if is_outermost:
                callers.pop(threading.get_ident(), None)
        if is_outermost and _graph_task() < 0:
            tell_of_end(None)
        return result

    # Torch's compiler copies the one name to the other.
    for module in (torch.autograd.graph, torch.autograd):
        patches.replace(module, _ENTRY, hide_from_dynamo(run_backward))


def is_running_backward() -> bool:
    return _graph_task() >= 0


def is_any_backward_running() -> bool:
    """On any thread. DDP waits for its calls only at the end of the pass."""
    return bool(callers)


def is_in_custom_forward() -> bool:
    """Whether an `autograd.Function` is running its `forward`, which need leave no frame."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def is_in_backward(frame: FrameType) -> bool:
    return frame.f_code.co_name == _ENTRY


def backward_caller() -> Caller | None:
    """On torch's backward thread, the one that it works for, unless there may be several."""
    if not callers or _graph_task() < 0 or not _is_foreign(own := threading.get_ident()):
        return None
    waiting = list(callers.values())
    if len(waiting) != 1 or own in callers:
        return None
    served[own] = waiting[0].thread
    return waiting[0]


def program_thread() -> int:
    """The current thread, or the one whose backward pass it runs."""
    caller = backward_caller() if callers else None
    return threading.get_ident() if caller is None else caller.thread


def circumstances_of_call() -> tuple[int, str | None, str]:
    """The current call's `thread`, `label` and `context`, as `Call` has them."""
    thread, own = threading.get_ident(), current_label.get()
    if not isinstance(_listed.get(thread), _NOT_STARTED_BY_PYTHON):
        return thread, own, copy_log_context()
    if (caller := backward_caller()) is None:
        return thread, own or None, copy_log_context()
    outer = caller.context.get(current_label, "")
    is_inside = f"{own}/".startswith(f"{outer}/")  # A compiled backward may run in that context.
    label = own if is_inside else "/".join(filter(None, (outer, own)))
    return caller.thread, label, copy_log_context(caller.context)


def context_of_call() -> str:
    """The program's log context, here or around the `backward()` that this thread runs."""
    caller = backward_caller() if callers else None
    return copy_log_context(caller and caller.context)


def inherited(variable: ContextVar[T]) -> T:
    """Its value on this thread, or else around the `backward()` that this thread runs."""
    own, caller = variable.get(), backward_caller()
    return own if own or caller is None else caller.context.get(variable, own)


def _is_foreign(thread: int) -> bool:
    """Whether C++ started it, as for a callback or a GPU's backward. It has no context."""
    return isinstance(_listed.get(thread), _NOT_STARTED_BY_PYTHON)
