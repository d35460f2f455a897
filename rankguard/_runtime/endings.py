"""Reads from an exception, or from a call of `sys.exit`, how this process is ending."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterator
from types import FrameType

from rankguard._base.exit import status_from
from rankguard._base.signals import has_a_handler
from rankguard._base.text import first_line
from rankguard._hooks.sites import frames_from, read_site
from rankguard._hooks.threads import is_from_a_lost_call
from rankguard._logging.log_context import copy_log_context
from rankguard._model.ending import Ending, ending_with_status
from rankguard._model.finding import RankGuardError

_LONGEST_TEXT = 300


def is_consequence(error: BaseException | None) -> bool:
    """Whether it comes of another rank's doing, or of a finding."""
    return any(isinstance(e, RankGuardError) or is_from_a_lost_call(e) for e in _chain(error))


def ending_by_exception(error: BaseException) -> Ending:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    kind = type(error).__name__
    text = _text_of(error)[:_LONGEST_TEXT]
    how = f"raised {kind}" if text == kind else f"raised {kind}: {text}"
    ending = Ending(how, kind)
    if isinstance(error, SystemExit):
        ending = ending_with_status(abs(status_from(error.code)))
    ending = _placed(ending, frames[::-1], error)
    is_stop = isinstance(error, KeyboardInterrupt) or has_a_handler(frames)
    return ending._replace(is_stop=is_stop or ending.is_stop)


def ending_by_exit_call(status: int) -> Ending | None:
    """For the thread that makes the call. None if the rank is not failing of itself."""
    if is_consequence(error := sys.exc_info()[1]):
        return None
    if isinstance(error, Exception | KeyboardInterrupt):  # The program has caught it only to exit.
        return ending_by_exception(error)
    frames = frames_from(sys._getframe())
    ending = _placed(ending_with_status(abs(status)), frames)
    if has_a_handler(frames[::-1]):
        return ending._replace(how=f"got a signal, and {ending.how}", is_stop=True)
    return ending


def _placed(ending: Ending, frames: list[FrameType], error: BaseException | None = None) -> Ending:
    """`frames` start with the innermost."""
    if error is not None:  # A frame that has run a `finally` since is no longer at its line.
        lines = dict(traceback.walk_tb(error.__traceback__))
        outer = frames_from(frames[-1].f_back) if frames else []
        frames = [_AtLine.of(frame, lines[frame]) for frame in frames] + outer
    site = read_site(frames)
    where = site.where if site.stack else ""
    context = copy_log_context()
    return ending._replace(where=where, via=site.via, stack=site.short_stack, context=context)


class _AtLine:
    """A frame as it was when an exception passed through it."""

    def __init__(self, frame: FrameType, line: int) -> None:
        self.f_code, self.f_globals, self.f_lasti = frame.f_code, frame.f_globals, frame.f_lasti
        self.f_lineno = line

    @classmethod
    def of(cls, frame: FrameType, line: int) -> FrameType:
        return cls(frame, line)  # type: ignore[return-value]


def _text_of(error: BaseException) -> str:
    try:
        return first_line(error)
    except Exception:  # Its `__str__` is the program's.
        return type(error).__name__


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
