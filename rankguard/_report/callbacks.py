"""Hands each new finding to the program's callbacks, each on a thread that nothing depends on."""

from __future__ import annotations

import _thread
import contextlib
import copy
import ctypes
import inspect
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue

from rankguard._base.threads import passed_over_by_joins
from rankguard._logging import log
from rankguard._logging.log_context import in_log_context
from rankguard._model.finding import Finding, identity_of

Callback = Callable[[Finding], object]

# How long after a finding was made the program may be kept waiting for its delivery.
BRIEFLY, AT_EXIT = 0.5, 5.0
_MOST_WAITING = 1000
_STOP_SECONDS = 2.0


class _Courier:
    """Its thread starts early, since Python may refuse to start one for a finding made at exit."""

    def __init__(self, callback: Callback) -> None:
        self._callback = callback
        self._queue: SimpleQueue[tuple[Finding, threading.Event] | None] = SimpleQueue()
        self._ended = threading.Event()
        self._undelivered: deque[tuple[float, threading.Event]] = deque()
        self._has_failed = self._is_stopped = False
        self.thread = _thread.start_new_thread(self._run, ())

    def send(self, finding: Finding) -> None:
        if len(self._undelivered) < _MOST_WAITING:
            self._undelivered.append((time.monotonic(), done := threading.Event()))
            self._queue.put((copy.deepcopy(finding), done))  # It may change the context.

    def wait(self, seconds: float) -> None:
        undelivered = list(self._undelivered)
        for _, done in undelivered:
            if not done.wait(max(undelivered[0][0] + seconds - time.monotonic(), 0)):
                return

    def stop(self) -> None:
        """End the thread, which would keep the callback's globals alive past exit.

        Python aborts if it ends while a thread is inside torch, so a callback is cut short.
        """
        self._is_stopped = True
        self._queue.put(None)
        if self._undelivered:
            self._has_failed = True
            thread, error = ctypes.c_ulong(self.thread), ctypes.py_object(SystemExit)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, error)
        self._ended.wait(_STOP_SECONDS)

    def _run(self) -> None:
        try:
            while not self._is_stopped and (delivery := self._queue.get()) is not None:
                self._deliver(*delivery)
        finally:
            del self._callback
            self._ended.set()

    def _deliver(self, finding: Finding, done: threading.Event) -> None:
        try:
            with passed_over_by_joins():
                in_log_context(finding.context, self._callback, finding)
        except BaseException as error:  # No signal comes to this thread.
            self._complain(error)
        self._undelivered.popleft()
        done.set()

    def _complain(self, error: BaseException) -> None:
        if not self._has_failed:
            self._has_failed = True
            with contextlib.suppress(Exception):  # The log's handlers are the program's too.
                log.warning(
                    "callback_failed",
                    f"an on_finding callback raised {type(error).__name__}. The job goes on, and"
                    " the callback gets later findings, but this is not logged again.",
                    traceback="".join(traceback.format_exception(error)).rstrip(),
                )


class Callbacks:
    def __init__(self) -> None:
        self._callbacks: list[Callback] = []
        self.start_over()

    def start_over(self) -> None:
        """For a forked child, which has the callbacks and none of their threads."""
        self._couriers: list[_Courier] = []
        self._sent: set[tuple[object, ...]] = set()
        self._lock = threading.RLock()

    def add(self, callback: Callback) -> None:
        if not callable(callback) or inspect.iscoroutinefunction(callback):
            raise TypeError(f"on_finding takes a plain function of one finding, not {callback!r}")
        with self._lock:
            if callback not in self._callbacks:
                self._callbacks.append(callback)

    def start(self) -> None:
        with self._lock:
            self._couriers += map(_Courier, self._callbacks[len(self._couriers) :])

    @property
    def is_calling(self) -> bool:
        """Whether the current thread is a callback's."""
        return any(courier.thread == threading.get_ident() for courier in self._couriers)

    def send(self, finding: Finding) -> None:
        """A hopeless wait is sent before it is a finding, and not again then."""
        with self._lock:
            if (identity := identity_of(vars(finding))) in self._sent:
                return
            self._sent.add(identity)
            self.start()
            for courier in self._couriers:
                courier.send(finding)

    def wait(self, seconds: float = BRIEFLY) -> None:
        if not self.is_calling:
            for courier in self._couriers:
                courier.wait(seconds)

    def finish(self) -> None:
        """The process is about to end."""
        self.wait(AT_EXIT)
        couriers, self._couriers, self._callbacks = self._couriers, [], []
        for courier in couriers:
            courier.stop()
