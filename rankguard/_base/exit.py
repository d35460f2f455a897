"""The end of a process."""

from __future__ import annotations

import contextlib
import ctypes
import multiprocessing
import os
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType

_bootstrap: list[FrameType] = []


def after_other_threads(action: Callable[[], None]) -> None:
    """Call `action` once the threads that keep the process alive have ended.

    A worker runs its finalizers first, while those threads may still be making collectives.
    """
    ours = threading.main_thread(), threading.current_thread()

    def others() -> list[threading.Thread]:
        spared = (*ours, threading.current_thread())
        return [t for t in threading.enumerate() if not t.daemon and t not in spared]

    def join_and_act() -> None:
        while threads := others():
            threads[0].join()
        action()

    if others():  # A pool's threads end only after this finalizer has returned.
        threading.Thread(target=join_and_act, name="rankguard-exit", daemon=False).start()
    else:
        action()


def exit_with_failure() -> None:
    """From an exit handler, make the exit status 1. The program's own handlers still run."""
    if multiprocessing.parent_process() is None:
        # Python has fixed its status by now, but the C library's handlers come later still.
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc._exit, ctypes.c_void_p(1), None)
        return
    for stream in (sys.stdout, sys.stderr):  # A forked worker runs no further handler.
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    os._exit(1)


def note_worker() -> None:
    """In a worker, keep the frame that will hold its exit status, which nothing else shows."""
    frames = traceback.walk_stack(sys._current_frames().get(threading.main_thread().ident or 0))
    bootstrap = multiprocessing.process.BaseProcess._bootstrap.__code__  # type: ignore[attr-defined]
    _bootstrap[:] = [frame for frame, _ in frames if frame.f_code is bootstrap][:1]


def is_ending_in_failure() -> bool:
    """From an exit handler, whether an exception ends the process. `sys.exit(1)` may not show."""
    if multiprocessing.parent_process() is None:
        trace = getattr(sys, "last_traceback", None)  # pytest and shells leave theirs here too.
        return trace is not None and trace.tb_frame.f_back is None and not hasattr(sys, "ps1")
    if _bootstrap and "exitcode" in _bootstrap[0].f_locals:
        return bool(_bootstrap[0].f_locals["exitcode"])
    error = sys.exc_info()[1]  # An older Python runs the finalizers before it sets the status.
    return bool(error.code) if isinstance(error, SystemExit) else error is not None
