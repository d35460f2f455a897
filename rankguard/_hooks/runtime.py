"""Keeps our own code out of sight of Dynamo, the program's modes and the profiler."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, TypeVar, cast

import torch

F = TypeVar("F", bound=Callable[..., Any])

_C: Any = torch._C
_eval_frame = _C._dynamo.eval_frame
set_eval_frame = _eval_frame.set_eval_frame
_profiling = _C._autograd._profiler_enabled
_dispatch_modes = _C._len_torch_dispatch_stack
_autocasting = _C._is_any_autocast_enabled
_transforming = _C._are_functorch_transforms_active
no_function_modes: Callable[[], AbstractContextManager[object]] = _C.DisableTorchFunction


def never_compile(function: F) -> F:
    """Dynamo does not compile `function` when it is called, but may inline it in a caller."""
    if hasattr(_eval_frame, "set_code_exec_strategy"):
        skip = _eval_frame._FrameAction.SKIP
        strategy = _eval_frame._FrameExecStrategy(skip, _eval_frame._FrameAction.DEFAULT)
        _eval_frame.set_code_exec_strategy(function.__code__, strategy)
    else:
        _eval_frame.skip_code(function.__code__)
    return function


def hide_from_dynamo(function: F) -> F:
    """Dynamo neither inlines nor compiles `function`. It must stop tracing for what it calls."""
    cast(Any, function)._torchdynamo_disable = True
    return never_compile(function)


def untraced(function: F) -> F:
    """For code that torch calls: after a graph break, Dynamo would trace it."""

    def entry(*args: Any, **kwargs: Any) -> Any:
        tracer = set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            set_eval_frame(tracer)

    return cast(F, hide_from_dynamo(entry))


def no_torch_modes() -> AbstractContextManager[object]:
    """Tensor work in this block meets no mode, autocast, transform or profiler of the program's."""
    if _profiling() or _dispatch_modes() or _autocasting() or _transforming():
        return _no_modes_at_all()
    return no_function_modes()


def below_autograd() -> AbstractContextManager[object]:
    """Writes in this block are like a backend's: no version counter or inference mode objects."""
    return cast("AbstractContextManager[object]", _C._AutoDispatchBelowADInplaceOrView())


@contextmanager
def _no_modes_at_all() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(no_function_modes())
        stack.enter_context(_C._DisableTorchDispatch())
        stack.enter_context(_C._DisableAutocast())
        stack.enter_context(_C._DisableFuncTorch())
        if _profiling():
            # Our cost shows as one range, without the ops inside it.
            stack.enter_context(_C._profiler._RecordFunctionFast("rankguard::check"))
            _C._autograd._enable_record_function(False)
            stack.callback(_C._autograd._enable_record_function, True)
        yield
