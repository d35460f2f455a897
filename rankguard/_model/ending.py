"""How a rank's process ends, if that is not in good order."""

from __future__ import annotations

import signal
from collections.abc import Sequence
from typing import Any, NamedTuple

# A person or a scheduler sends these to stop a job, and usually to all of its ranks.
STOP_SIGNALS = signal.SIGTERM, signal.SIGINT, signal.SIGHUP


class Ending(NamedTuple):
    how: str  # As in "raised ValueError: bad batch", or "was killed by SIGKILL".
    cause: str  # Without the details, so that it is equal on ranks that fail alike.
    where: str = ""  # The program's line, if it is known.
    via: str | None = None
    stack: tuple[str, ...] = ()
    context: str = ""  # The program's log context.
    is_stop: bool = False  # The process was asked to stop, and perhaps all the others were too.
    # If not, the rank has left its job with an exception in flight, which it may yet catch.
    is_sure: bool = True
    is_told: bool = False  # It has been logged.


# For a process that has called `os._exit(0)`.
CLEAN = Ending("exited with status 0", "status 0")


def ending_from(plain: Sequence[Any] | None) -> Ending | None:
    if plain is None:
        return None
    ending = Ending(*plain)
    return ending._replace(stack=tuple(ending.stack))


def ending_with_status(status: int) -> Ending:
    """`status` is as `subprocess` gives it, so that -9 stands for SIGKILL."""
    if status >= 0:
        # A shell, and many a program that has caught the signal, exits with 128 more than it.
        is_stop = status - 128 in STOP_SIGNALS
        return Ending(f"exited with status {status}", f"status {status}", is_stop=is_stop)
    name = next((each.name for each in signal.Signals if each == -status), f"signal {-status}")
    return Ending(f"was killed by {name}", name, is_stop=-status in STOP_SIGNALS)
