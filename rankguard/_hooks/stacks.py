"""The few frames of a stack that tell a reader how a call came about."""

from __future__ import annotations

import dis
import inspect
import itertools
from types import FrameType

from rankguard._model.site import is_installed, line_of

_MOST_FRAMES = 8
_MOST_CALLERS = 3
_STARS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_STARRED_CALL = dis.opmap["CALL_FUNCTION_EX"]


def is_decorators(frame: FrameType) -> bool:
    """Whether it is a library's wrapper, just now handing on whatever arguments it was given."""
    code = frame.f_code
    return (
        code.co_flags & _STARS == _STARS
        and (bool(code.co_freevars) or code.co_name == "__call__")
        and code.co_code[frame.f_lasti] == _STARRED_CALL
        and is_installed(code.co_filename)
    )


def short_stack(frames: list[FrameType], site: FrameType) -> tuple[str, ...]:
    """`frames` down to `site`, and its nearest callers in the program, as `path:line in name`.

    Of too many, each file keeps its innermost: those where it calls on the next.
    """
    at = frames.index(site)
    callers = [frame for frame in frames[at + 1 :] if not is_installed(frame.f_code.co_filename)]
    runs = itertools.groupby(frames[:at], lambda frame: frame.f_code.co_filename)
    depths = [depth for _, run in runs for depth, _ in enumerate(run)]
    depths += [-1, *range(len(callers[:_MOST_CALLERS]))]
    kept = sorted(sorted(range(len(depths)), key=depths.__getitem__)[:_MOST_FRAMES])
    shown = map([*frames[: at + 1], *callers].__getitem__, kept)
    return tuple(f"{line_of(frame)} in {frame.f_code.co_name}" for frame in shown)
