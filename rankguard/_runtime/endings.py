"""Reads from an exception, or from a call of `sys.exit`, how this process is ending."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterator
from types import FrameType

from rankguard._base.exit import final_error, status_from
from rankguard._base.signals import has_a_handler
from rankguard._base.text import first_line, short_site
from rankguard._hooks.sites import frames_from, read_site
from rankguard._hooks.threads import is_from_a_lost_call
from rankguard._logging.log_context import copy_log_context
from rankguard._model.ending import Ending, ending_with_status
from rankguard._model.finding import RankGuardError

_LONGEST_TEXT = 300

_last_handled: tuple[object, str] = None, ""


def is_consequence(error: BaseException | None) -> bool:
    """Whether it comes of another rank's doing, or of a finding."""
    return any(isinstance(e, RankGuardError) or is_from_a_lost_call(e) for e in _chain(error))


def handled_exception() -> str:
    """What the current thread is handling, or its process is ending with, in words. Often ""."""
    global _last_handled
    if not isinstance(error := sys.exc_info()[1] or final_error(), Exception):
        return ""
    # A program may do all its work inside a handler, so the words are not made anew for each call.
    trace = error.__traceback__
    key = id(error), type(error), trace and (id(trace), trace.tb_lineno)
    if _last_handled[0] != key:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        where = _placed(Ending("", ""), frames[::-1], error).where
        words = _words_for(error) + (where and f", raised at {short_site(where)}")
        _last_handled = key, "" if is_consequence(error) else words
    return _last_handled[1]


def ending_by_exception(error: BaseException) -> Ending:
    how, kind = f"raised {_words_for(error)}", type(error).__name__
    if (cause := error.__cause__) is not None and cause.__traceback__ is not None:
        how, error = f"{how}, from {_words_for(cause)}", cause
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    ending = Ending(how, kind)
    if isinstance(error, SystemExit):
        ending = ending_with_status(status_from(error.code))
    ending = _placed(ending, frames[::-1], error)
    is_stop = isinstance(error, KeyboardInterrupt) or has_a_handler(frames)
    return ending._replace(is_stop=is_stop or ending.is_stop)


def ending_by_exit_call(status: int) -> Ending | None:
    """For the thread that makes the call. None if the rank is not failing of itself."""
    if is_consequence(error := sys.exc_info()[1]):
        return None
    if isinstance(error, Exception | KeyboardInterrupt):  # The program has caught it only to exit.
        return ending_by_exception(error)
    frames = frames_from(sys._getframe(1))  # With this frame among them, that would be a cycle.
    ending = _placed(ending_with_status(status), frames)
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


def _words_for(error: BaseException) -> str:
    kind = type(error).__name__
    try:
        text = first_line(error)[:_LONGEST_TEXT]
    except Exception:  # Its `__str__` is the program's.
        return kind
    return kind if text == kind else f"{kind}: {text}"


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
