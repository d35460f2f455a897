"""Whose line puts a value out. Unlike `_hooks/sites.py`, this works without torch."""

from __future__ import annotations

import sys
from types import FrameType

from rankguard._model.site import STANDARD_LIBRARY, Site, is_installed, line_of

_RECORDING = ("rankguard._runs.", "rankguard._compare.")
_PASSING_ON = ("structlog", "wrapt")
_NOT_THE_PROGRAM = ("torch", "rankguard", "warnings", "_py_warnings", "traceback")


def find_caller() -> Site | None:
    """The program's line, or None if torch, rankguard or a warning is what speaks."""
    frames: list[FrameType] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module, path = str(frame.f_globals.get("__name__")), frame.f_code.co_filename
        package = module.partition(".")[0]
        if package in _NOT_THE_PROGRAM:
            if not (frames or module.startswith(_RECORDING)):
                return None
        elif package not in _PASSING_ON and not _is_standard(path):
            frames.append(frame)
        frame = frame.f_back
    if not frames:
        return None
    own = [frame for frame in frames if not is_installed(frame.f_code.co_filename)] or frames
    via = None if own[0] is frames[0] else line_of(frames[0])
    return Site(line_of(own[0]), via, tuple(map(line_of, frames)))


def _is_standard(path: str) -> bool:
    return path.startswith((STANDARD_LIBRARY, "<frozen")) and not is_installed(path)
