"""Keeps our own code out of sight of Dynamo, the program's modes and the profiler."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

F = TypeVar("F", bound=Callable[..., Any])

_C: Any = torch._C
_eval_frame = _C._dynamo.eval_frame
set_eval_frame = _eval_frame.set_eval_frame
_profiling = _C._autograd._profiler_enabled


def hide_from_dynamo(function: F) -> F:
    """Dynamo neither inlines nor compiles `function`. It must stop tracing for what it calls."""
    if hasattr(_eval_frame, "set_code_exec_strategy"):
        skip = _eval_frame._FrameAction.SKIP
        strategy = _eval_frame._FrameExecStrategy(skip, _eval_frame._FrameAction.DEFAULT)
        _eval_frame.set_code_exec_strategy(function.__code__, strategy)
    else:
        _eval_frame.skip_code(function.__code__)
    cast(Any, function)._torchdynamo_disable = True
    return function


def untraced(function: F) -> F:
    """For code that torch calls: after a graph break, Dynamo would trace it."""

    def entry(*args: Any, **kwargs: Any) -> Any:
        tracer = set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            set_eval_frame(tracer)

    return cast(F, hide_from_dynamo(entry))


class quiet:
    """Tensor work in this block reaches no mode, default device, autograd or version counter."""

    __slots__ = ("_guards", "_range")

    def __enter__(self) -> None:
        self._range = _open_range() if _profiling() else None
        self._guards = guards = (
            _C.DisableTorchFunction(),
            _C._DisableTorchDispatch(),
            _C._AutoDispatchBelowADInplaceOrView(),
        )
        for guard in guards:
            guard.__enter__()

    def __exit__(self, *exception: object) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(None, None, None)
        if self._range is not None:
            _C._autograd._enable_record_function(True)
            self._range.__exit__(None, None, None)


def _open_range() -> Any:
    """Show our cost as one range, and keep the tags' collectives out of the trace."""
    opened = _C._profiler._RecordFunctionFast("rankguard::check")
    opened.__enter__()
    _C._autograd._enable_record_function(False)
    return opened
