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

from rankguard._base.frames import innermost_frames

_IS_EXITING = 0x4  # A flag in /proc/PID/stat.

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


def when_main_thread_ends(action: Callable[[], None]) -> None:
    """Before Python waits for the other threads. `concurrent.futures` uses the same hook."""
    with contextlib.suppress(RuntimeError):  # Python is shutting down already.
        threading._register_atexit(action)  # type: ignore[attr-defined]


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
    main = innermost_frames().get(threading.main_thread().ident or 0)
    frames = traceback.walk_stack(main or sys._getframe(1))
    bootstrap = multiprocessing.process.BaseProcess._bootstrap.__code__  # type: ignore[attr-defined]
    _bootstrap[:] = [frame for frame, _ in frames if frame.f_code is bootstrap][:1]


class ExitCall:
    """Lives in the frame of a call of `sys.exit`, and so for as long as that call's traceback.

    Python drops an exit that nothing has caught when no frame of the program is left.
    """

    latest = 0  # The id of the latest.
    uncaught_status = 0

    def __init__(self, status: int) -> None:
        self._status, self._getframe, ExitCall.latest = status, sys._getframe, id(self)

    def __del__(self) -> None:
        cls = type(self)  # The module's names may be gone by now.
        if cls.latest == id(self) and self._getframe().f_back is None:
            cls.uncaught_status = self._status


def status_from(code: object) -> int:
    """For the argument of `sys.exit`."""
    return code & 0xFF if isinstance(code, int) else int(code is not None)


def final_error() -> BaseException | None:
    """From an exit handler: the exception that ends the process, if Python still has it."""
    if multiprocessing.parent_process() is not None:
        return sys.exc_info()[1]  # An older Python runs a worker's finalizers as it unwinds.
    trace = getattr(sys, "last_traceback", None)  # pytest and shells leave theirs here too.
    is_final = trace is not None and trace.tb_frame.f_back is None and not hasattr(sys, "ps1")
    return sys.last_value if is_final else None


def final_status() -> int:
    """From an exit handler: the process's status. A `raise SystemExit(1)` may not show."""
    if (error := final_error()) is not None:
        return status_from(error.code) if isinstance(error, SystemExit) else 1
    if multiprocessing.parent_process() is not None:
        return int(_bootstrap[0].f_locals.get("exitcode", 0)) if _bootstrap else 0
    return ExitCall.uncaught_status


def status_of_dying(pid: int, session: int) -> int | None:
    """Another process's status as `subprocess` gives it, until its parent has collected that.

    None if the process lives or is gone, and for 0, which Linux also shows if it will not say.
    """
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
    except (FileNotFoundError, PermissionError, ProcessLookupError):
        return None
    if len(fields) < 50 or int(fields[3]) != session or not int(fields[6]) & _IS_EXITING:
        return None
    return os.waitstatus_to_exitcode(int(fields[49])) or None
