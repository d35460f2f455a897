"""Tells the exceptions of the program's signal handlers from our own.

Python runs a handler between any two bytecodes, so its exception may surface inside the guard.
"""

from __future__ import annotations

import inspect
import itertools
import signal
import traceback
from types import FrameType


def is_interruption(error: BaseException) -> bool:
    """Whether `error` belongs to the program, and must be passed on wherever it is caught."""
    if not isinstance(error, Exception):
        return True
    return has_a_handler([frame for frame, _ in traceback.walk_tb(error.__traceback__)])


def has_a_handler(frames: list[FrameType]) -> bool:
    """Whether one of `frames`, which start with the outermost, is a signal handler's."""
    installed = {getattr(signal.getsignal(n), "__code__", None) for n in signal.valid_signals()}
    return any(
        frame.f_code in installed or _was_given(frame, caller)
        for caller, frame in itertools.pairwise(frames)
    )


def _was_given(frame: FrameType, caller: FrameType) -> bool:
    # A handler may have uninstalled itself, but its arguments show it: a signal, and its caller.
    names, rest, _, values = inspect.getargvalues(frame)
    arguments = [values.get(name) for name in names]
    if rest is not None and isinstance(values.get(rest), tuple):
        arguments += values[rest]
    return any(type(a) is int and b is caller for a, b in itertools.pairwise(arguments))
