"""Other threads' stacks, in a form that is safe to read while those threads run."""

from __future__ import annotations

import gc
import os
import sys
import threading
from types import FrameType

_paused_thresholds: list[int] = []


def innermost_frames() -> dict[int, FrameType]:
    """By thread, for all but the caller's.

    Python 3.11 makes a frame's object when it is first asked for, which can start a collection.
    If that lets the frame's thread run on, the process crashes. So all are made with none allowed.
    """
    try:
        # Not `gc.disable`, which programs use themselves, and which we might then undo.
        if sys.version_info[:2] == (3, 11) and (threshold := gc.get_threshold()[0]):
            _paused_thresholds.append(threshold)
            gc.set_threshold(0)
        frames = sys._current_frames()
        del frames[threading.get_ident()]
        frame: FrameType | None
        for frame in frames.values():
            while frame is not None:
                frame = frame.f_back
        return frames
    finally:
        _resume_collections()


def _resume_collections() -> None:
    for threshold in _paused_thresholds[-1:]:
        if gc.get_threshold()[0] == 0:
            gc.set_threshold(threshold)
    _paused_thresholds.clear()


os.register_at_fork(after_in_child=_resume_collections)
