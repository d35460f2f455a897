"""Our threads are not `threading.Thread`s: some programs join or count all of those."""

from __future__ import annotations

import _thread
import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, cast

from rankguard._base.bell import Bell

_listed: dict[int, threading.Thread] = cast(Any, threading)._active


class _Joined(threading._DummyThread):
    def join(self, timeout: float | None = None) -> None:
        pass


@contextlib.contextmanager
def passed_over_by_joins() -> Iterator[None]:
    """To log from one of ours lists it in `threading`, as a thread whose `join` raises."""
    if threading.get_ident() in _listed:
        yield
        return
    _Joined()
    try:
        yield
    finally:
        stay_unlisted()


def stay_unlisted() -> None:
    _listed.pop(threading.get_ident(), None)


class Alarm:
    """Calls `action` on a thread of its own after so many seconds, unless it is cancelled first."""

    def __init__(self, seconds: float, action: Callable[[], object]) -> None:
        self._action: Callable[[], object] | None = action
        self._lock, self._cancelled = threading.RLock(), Bell()
        _thread.start_new_thread(self._run, (seconds,))

    def cancel(self) -> None:
        """Once this has returned, the action is not running and never will be."""
        with self._lock:
            self._action = None
        self._cancelled.ring()

    def _run(self, seconds: float) -> None:
        self._cancelled.wait(min(seconds, threading.TIMEOUT_MAX))
        with self._lock:
            action, self._action = self._action, None
            if action is not None:
                action()
        stay_unlisted()
