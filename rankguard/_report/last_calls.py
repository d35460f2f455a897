"""A process's last calls, in a memory-mapped local file that outlives a crash.

Gloo aborts a rank within a millisecond of a call that sends it too many bytes. So each call is
written here before its launch, for the ranks on the same host and for `rankguard report`.
"""

from __future__ import annotations

import contextlib
import fcntl
import glob
import itertools
import mmap
import os
import socket
import struct
import time
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from rankguard._base.signals import is_interruption
from rankguard._model.description import (
    KILLED,
    UNASKED,
    Description,
    Launched,
    Position,
    decode_description,
    position_from,
)

MOST_CALLS = 64

# A serial number from 1, the call's number, its thread and stream, a checksum, and the length of
# the description that follows.
_HEAD = struct.Struct("=QQQqQH")
_SLOT_BYTES = 2048
_FILE_BYTES = MOST_CALLS * _SLOT_BYTES
_NAME = "rankguard-{host}-{job}-{rank}.calls1"  # The last digit is the version of the format.
_KEPT_SECONDS = 24 * 3600


class Entry(NamedTuple):
    """A description, as the ring holds it."""

    text: bytes
    checksum: int


def entry_for(call: Description) -> Entry:
    """A description that is too long loses its words."""
    text = call.encode()
    if len(text) > _SLOT_BYTES - _HEAD.size:
        brief = call._replace(group=call.group[-50:], lines=(call.lines[0][-100:],), via=None)
        text = brief._replace(label=None, module="", dtype="", shape="", splits=None).encode()
    return Entry(text, xxh3_64_intdigest(text))


class LastCalls:
    """A ring of calls, which any thread may write. Until `open`, it is in memory alone."""

    def __init__(self) -> None:
        self.path: str | None = None
        self._memory = mmap.mmap(-1, _FILE_BYTES, flags=mmap.MAP_PRIVATE)
        self._next_serial = itertools.count(1).__next__
        self.written = 0  # The serial number of the latest call.
        self._job = ""

    def open(self, job: str, rank: int) -> None:
        """Move to a file, before the first call. Where none can be made, nothing changes."""
        # Not `tempfile.gettempdir`, which would fix its answer for the program too.
        folder = os.path.abspath(os.environ.get("TMPDIR") or "/tmp")
        path = os.path.join(folder, _NAME.format(host=_host(), job=job, rank=rank))
        with _unless_the_disk_fails(), open(path, "xb+", opener=_privately) as file:
            self.path, self._job = path, job
            # The mapping keeps the lock, which shows that this process is alive.
            fcntl.flock(file, fcntl.LOCK_EX)
            file.write(bytes(_FILE_BYTES))  # On a full disk, a write to a hole would be a SIGBUS.
            file.flush()
            if not has_died(path):  # Some file systems grant every lock, and so prove nothing.
                self._memory = mmap.mmap(file.fileno(), _FILE_BYTES)
                return
        self.remove()

    def write(self, entry: Entry, number: int, thread: int = 0, stream: int = 0) -> int:
        """Returns the call's place, for `erase`."""
        text, checksum = entry
        serial = self.written = self._next_serial()
        at, checksum = serial % MOST_CALLS * _SLOT_BYTES, checksum ^ serial << 16 ^ number
        data = _HEAD.pack(serial, number, thread, stream, checksum, len(text)) + text
        self._memory[at : at + len(data)] = data
        return at

    def erase(self, *places: int) -> None:
        for at in places:
            self._memory[at : at + _HEAD.size] = bytes(_HEAD.size)

    def read(self) -> list[Launched]:
        return _parse(self._memory[:])[0]

    def neighbours(self) -> dict[int, str]:
        """The files of the job's other ranks on this host."""
        found = {} if self.path is None else dict(_files(os.path.dirname(self.path), self._job))
        return {rank: path for rank, path in found.items() if path != self.path}

    def remove(self) -> None:
        path, self.path = self.path, None
        if path is not None:
            with _unless_the_disk_fails():
                os.remove(path)
            self.disown()

    def disown(self) -> None:
        """Let go of the file and its lock, as a forked child must."""
        self.path, self._memory = None, mmap.mmap(-1, _FILE_BYTES, flags=mmap.MAP_PRIVATE)

    def remove_old_files(self) -> None:
        """Delete what this host's processes that died over a day ago have left in the folder."""
        for _, path in _files(os.path.dirname(self.path), "*") if self.path else ():
            with _unless_the_disk_fails():
                if os.stat(path).st_mtime < time.time() - _KEPT_SECONDS and has_died(path):
                    os.remove(path)


def job_of(path: str) -> str:
    return os.path.basename(path).rpartition("-")[0]


def has_died(path: str) -> bool:
    """Whether the file's process has ended without removing it."""
    with _unless_the_disk_fails(), open(path, "rb", opener=_privately) as file:
        return _has_died(file)
    return False


def read_position(path: str, rank: int) -> Position | None:
    """What another process's file shows, if it is there."""
    with _unless_the_disk_fails(), open(path, "rb", opener=_privately) as file:
        state = KILLED if _has_died(file) else UNASKED
        if len(data := file.read(_FILE_BYTES + 1) or b"") == _FILE_BYTES:
            calls, is_whole = _parse(data)
            return position_from(state, calls, rank, is_whole)
    return None


def _has_died(file: BinaryIO) -> bool:
    status = os.fstat(file.fileno())
    if status.st_uid != os.getuid():
        raise PermissionError("anyone can leave a file in a temporary folder")
    if status.st_size != _FILE_BYTES:
        return False  # Its process has yet to lock it.
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return os.fstat(file.fileno()).st_nlink > 0  # A clean exit removes it first.


def _parse(data: bytes) -> tuple[list[Launched], bool]:
    """The calls, oldest first, and whether they are all that the process made."""
    calls = {}
    is_whole = True
    for at in range(0, _FILE_BYTES, _SLOT_BYTES):
        serial, number, thread, stream, checksum, length = _HEAD.unpack_from(data, at)
        text = data[at + _HEAD.size : at + _HEAD.size + length]
        # A slot is torn if its writer is at work, or was killed there.
        if serial and checksum == xxh3_64_intdigest(text) ^ serial << 16 ^ number:
            calls[serial] = Launched(number, decode_description(text), thread, stream)
        is_whole &= not serial or (serial in calls and serial < MOST_CALLS)
    return [calls[serial] for serial in sorted(calls)], is_whole


def _files(folder: str, job: str) -> Iterator[tuple[int, str]]:
    name = _NAME.format(host=_host(), job=job, rank="*")
    for path in glob.glob(os.path.join(glob.escape(folder), name)):
        if (rank := path.rpartition("-")[2].partition(".")[0]).isdecimal():
            yield int(rank), path


def _host() -> str:
    """The folder may be shared with other hosts, on which its locks need not hold.

    Containers on several hosts may have one name, and cloned machines one boot.
    """
    boot = b""
    with _unless_the_disk_fails(), open("/proc/sys/kernel/random/boot_id", "rb") as file:
        boot = file.read()
    return xxh3_64_hexdigest(os.fsencode(socket.gethostname()) + boot)


def _privately(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)


@contextlib.contextmanager
def _unless_the_disk_fails() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if is_interruption(error):  # A deadline's TimeoutError is an OSError.
            raise
