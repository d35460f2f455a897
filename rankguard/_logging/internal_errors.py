"""Our own bugs. They are logged once each, and never reach the program."""

from __future__ import annotations

import traceback
from types import TracebackType

from rankguard._base.signals import is_interruption
from rankguard._logging import log
from rankguard._model import reasons
from rankguard._model.finding import RankGuardError

_seen: set[tuple[object, ...]] = set()


def log_internal_error(error: BaseException) -> None:
    """Log `error`, the first time that its line raises it. Raise it if it is not a bug of ours."""
    if isinstance(error, RankGuardError) or is_interruption(error):
        try:
            raise error
        finally:
            del error  # A cycle through its traceback would keep the program's tensors alive.
    frames = traceback.extract_tb(error.__traceback__)
    key = type(error), *((frame.filename, frame.lineno) for frame in frames[-1:])
    if key in _seen:
        return
    _seen.add(key)
    try:
        log.warning(
            "internal_error",
            f"internal error ({type(error).__name__}). The job goes on, and the calls that it"
            " touches are counted as unverified.",
            traceback="".join(traceback.format_exception(error)).rstrip(),
        )
    except Exception as second:  # The log itself may be what is broken.
        if is_interruption(second):
            raise


def reason_for(error: BaseException) -> str:
    """What to count a call as, when `error` has cut its check short."""
    if isinstance(error, RankGuardError):
        return reasons.NEVER_WAITED
    return reasons.INTERRUPTED if is_interruption(error) else reasons.INTERNAL_ERROR


class _LogInternalErrors:
    """A `with` block whose exceptions go to `log_internal_error`."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> bool:
        if error is None or isinstance(error, RankGuardError) or is_interruption(error):
            return False
        log_internal_error(error)
        return True


log_internal_errors = _LogInternalErrors()
