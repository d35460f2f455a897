"""Runs the program's code in a forked copy of the process, from which it can change nothing."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import gc
import marshal
import mmap
import os
import select
import signal
import stat
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from rankguard._base.muting import muted
from rankguard._training.data.system_calls import allow_only_reading, libseccomp


def run_isolated(function: Callable[[], Any], seconds: float) -> Any:
    """Its result, which is plain data that fits a pipe.

    None if it raises, takes too long or tries to reach outside, and where that cannot be stopped.
    """
    if (library := libseccomp()) is None:
        return None
    reader, writer = os.pipe()
    with open(reader, "rb", buffering=0) as pipe:
        try:
            with muted(DeprecationWarning):  # A lock that it inherits costs only the result.
                if (child := os.fork()) == 0:
                    _run(function, writer, seconds, library)
        except (BlockingIOError, MemoryError):  # There is no room for another process.
            return None
        finally:
            os.close(writer)
        try:
            poll = select.poll()
            poll.register(pipe, select.POLLIN)
            data = pipe.read(select.PIPE_BUF) if poll.poll(seconds * 1000) else None
        finally:
            with contextlib.suppress(ChildProcessError):  # The program may reap all children.
                if not os.waitpid(child, os.WNOHANG)[0]:
                    os.kill(child, signal.SIGKILL)
                    os.waitpid(child, 0)
    return marshal.loads(data) if data else None


def _run(
    function: Callable[[], Any], writer: int, seconds: float, library: ctypes.CDLL
) -> NoReturn:
    try:
        gc.disable()  # The parent's garbage may have finalizers that delete files.
        for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
            signal.signal(number, signal.SIG_DFL)
        signal.alarm(int(seconds) + 1)  # In case the parent is killed meanwhile.
        _replace_descriptors(but=writer)
        _protect_shared_memory()
        sys.dont_write_bytecode = True
        allow_only_reading(library)
        if len(data := marshal.dumps(function())) <= select.PIPE_BUF:
            os.write(writer, data)
    finally:
        os._exit(0)


def _replace_descriptors(but: int) -> None:
    """A fork shares each file's position. So files are opened anew, to read, and the rest muted."""
    descriptors = set(map(int, os.listdir("/proc/self/fd"))) - {but}
    for descriptor in sorted(descriptors):
        try:
            mode, flags = os.fstat(descriptor).st_mode, fcntl.fcntl(descriptor, fcntl.F_GETFL)
        except OSError:  # It was that of the listing.
            continue
        if stat.S_ISREG(mode) and flags & os.O_ACCMODE != os.O_WRONLY and descriptor > 2:
            fresh = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
            os.lseek(fresh, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
        else:
            fresh = os.open(os.devnull, os.O_RDWR)
        os.dup2(fresh, descriptor)
        os.close(fresh)


def _protect_shared_memory() -> None:
    """To write a shared counter, or to take a lock of `multiprocessing`, then ends this process."""
    protect = ctypes.CDLL(None).mprotect
    with open("/proc/self/maps", "rb") as maps:
        regions = [line.split()[0] for line in maps if line.split()[1] == b"rw-s"]
    for region in regions:
        start, end = (int(address, 16) for address in region.split(b"-"))
        if protect(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.PROT_READ):
            raise PermissionError
