"""Has the kernel end this process at any system call that could reach outside it.

Python's audit events would not do: `torch.save` and safetensors open their files in C++ and Rust.
"""

from __future__ import annotations

import ctypes
import errno
import functools
import os
import sys

_KILL, _ALLOW, _FAIL_WITH = 0x80000000, 0x7FFF0000, 0x00050000
_MASKED_EQUAL, _CLONE_THREAD, _SET_DUMPABLE = 7, 0x10000, 4
_HARMLESS = """
    access brk clock_getres clock_gettime clock_nanosleep close dup dup2 dup3 exit exit_group
    faccessat faccessat2 fadvise64 fcntl fstat fstatfs futex get_mempolicy getcpu getcwd
    getdents64 getegid geteuid getgid getpid getppid getrandom getrlimit getrusage gettid
    gettimeofday getuid lseek lstat madvise membarrier mmap mprotect mremap munmap nanosleep
    newfstatat pread64 preadv preadv2 prlimit64 read readlink readlinkat readv rseq rt_sigaction
    rt_sigprocmask rt_sigreturn sched_getaffinity sched_yield set_robust_list sigaltstack stat
    statfs statx sysinfo time uname write writev
"""
# Their callers do without them. After `clone3` comes `clone`, whose flags a filter can see.
_ANSWERS = {"clone3": errno.ENOSYS, "ioctl": errno.ENOTTY, "flock": 0, "prctl": errno.EINVAL}
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


class _Condition(ctypes.Structure):
    _fields_ = (
        ("argument", ctypes.c_uint),
        ("test", ctypes.c_int),
        ("mask", ctypes.c_uint64),
        ("value", ctypes.c_uint64),
    )


@functools.cache
def libseccomp() -> ctypes.CDLL | None:
    """None on a system that lacks it."""
    try:
        return ctypes.CDLL("libseccomp.so.2") if sys.platform == "linux" else None
    except OSError:
        return None


def allow_only_reading(library: ctypes.CDLL) -> None:
    """Descriptors that are open can still be written. Raises `PermissionError` if it fails."""
    library.seccomp_init.restype = ctypes.c_void_p
    context = ctypes.c_void_p(library.seccomp_init(ctypes.c_uint32(_KILL)))

    def add(name: str, action: int, condition: _Condition | None = None) -> None:
        number = library.seccomp_syscall_resolve_name(name.encode())
        conditions = (0, None) if condition is None else (1, ctypes.byref(condition))
        library.seccomp_rule_add_array(context, ctypes.c_uint32(action), number, *conditions)

    for name in _HARMLESS.split():  # A rule that this machine has no call for is refused.
        add(name, _ALLOW)
    for name, code in _ANSWERS.items():
        add(name, _FAIL_WITH | code)
    add("open", _ALLOW, _Condition(1, _MASKED_EQUAL, _WRITING, 0))
    add("openat", _ALLOW, _Condition(2, _MASKED_EQUAL, _WRITING, 0))
    add("clone", _ALLOW, _Condition(0, _MASKED_EQUAL, _CLONE_THREAD, _CLONE_THREAD))
    ctypes.CDLL(None).prctl(_SET_DUMPABLE, 0, 0, 0, 0)  # So that its end leaves no core.
    if library.seccomp_load(context):
        raise PermissionError
