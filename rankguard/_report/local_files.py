"""The files in which a host's guarded processes show themselves to each other.

Each rank has one, and holds a lock on it for as long as it lives. It has the rank's last calls,
and then a label that says whose it is. A clean exit removes it.
"""

from __future__ import annotations

import contextlib
import fcntl
import glob
import json
import os
import socket
import struct
import time
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from xxhash import xxh3_64_hexdigest

from rankguard._base.signals import is_interruption
from rankguard._model.address import JobAddress
from rankguard._model.ending import Ending, ending_from

RING_BYTES = 128 << 10
# After the ring come the rank's step, two flags, and its label as JSON.
STEP = struct.Struct("=q")
STEP_AT, EXCUSED_AT, STOPPED_AT, LABEL_AT = (RING_BYTES + offset for offset in (0, 8, 9, 16))
FILE_BYTES = RING_BYTES + (16 << 10)
NO_STEP = -1

_NAME = "rankguard-{host}-{job}-{rank}.calls2"  # The last digit is the version of the format.
_KEPT_SECONDS = 24 * 3600


class Label(NamedTuple):
    job: JobAddress
    rank: int
    host: str
    pid: int
    session: int  # torchrun knows a worker by this, if a shell stands between them.
    report: str | None  # The path of the rank's report file.
    ending: Ending | None = None

    def encode(self) -> bytes:
        """To the end of the file."""
        return json.dumps(self).encode()[: FILE_BYTES - LABEL_AT].ljust(FILE_BYTES - LABEL_AT)


class LocalFile(NamedTuple):
    """What another process can read."""

    path: str
    label: Label
    ring: bytes
    step: int | None
    is_excused: bool  # A finding would explain its end.
    was_stopped: bool  # Its launcher has stopped it, or another process has explained its end.
    has_died: bool


def path_for(job: str, rank: int | str) -> str:
    return os.path.join(_folder(), _NAME.format(host=_host(), job=job, rank=rank))


def job_of(path: str) -> str:
    return os.path.basename(path).rpartition("-")[0]


def is_of_this_host(path: str) -> bool:
    return f"-{_host()}-" in os.path.basename(path)


def files_beside(path: str) -> dict[int, str]:
    """By rank: the files of all of the job's ranks on this host."""
    paths = glob.glob(f"{glob.escape(path.rpartition('-')[0])}-*.calls2")
    ranks = {path: path.rpartition("-")[2].partition(".")[0] for path in paths}
    return {int(rank): path for path, rank in ranks.items() if rank.isdecimal()}


def all_files() -> list[LocalFile]:
    """This user's, of every job on this host."""
    name = _NAME.format(host=_host(), job="*", rank="*")
    paths = sorted(glob.glob(os.path.join(glob.escape(_folder()), name)))
    return list(filter(None, map(read_file, paths)))


def read_file(path: str) -> LocalFile | None:
    """None if it is gone, is another user's, or is just being written."""
    with unless_the_disk_fails(), open(path, "rb", opener=privately) as file:
        is_dead, data = _has_died(file), file.read(FILE_BYTES + 1) or b""
        if len(data) == FILE_BYTES and (label := _label_in(data[LABEL_AT:])):
            [step] = STEP.unpack_from(data, STEP_AT)
            flags = bool(data[EXCUSED_AT]), bool(data[STOPPED_AT]), is_dead
            return LocalFile(
                path, label, data[:RING_BYTES], None if step == NO_STEP else step, *flags
            )
    return None


def has_died(path: str) -> bool:
    """Whether the file's process has ended without removing it. It is cheap."""
    with unless_the_disk_fails(), open(path, "rb", opener=privately) as file:
        return _has_died(file)
    return False


def mark_as_stopped(path: str) -> None:
    """From now on, nobody blames the file's process for its end."""
    _write(path, STOPPED_AT, b"\1")


def relabel(path: str, label: Label) -> None:
    """For a launcher, once the file's process has died."""
    _write(path, LABEL_AT, label.encode())


def is_first_on_host(path: str, act: str) -> bool:
    """True for one of the processes that ask about this file's job, with or without a store."""
    marker = f"{path.rpartition('-')[0]}-{xxh3_64_hexdigest(act.encode())}.first"
    with unless_the_disk_fails():
        try:
            open(marker, "xb", opener=privately).close()
        except FileExistsError:
            return False
    return True


def remove_old_files(folder: str) -> None:
    """Delete what this host's jobs that died over a day ago have left in the folder."""
    for path in glob.glob(os.path.join(glob.escape(folder), f"rankguard-{_host()}-*")):
        with unless_the_disk_fails():
            is_old = os.stat(path).st_mtime < time.time() - _KEPT_SECONDS
            if is_old and (path.endswith(".first") or has_died(path)):
                os.remove(path)


def privately(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)


@contextlib.contextmanager
def unless_the_disk_fails() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if is_interruption(error):  # A deadline's TimeoutError is an OSError.
            raise


def _write(path: str, offset: int, data: bytes) -> None:
    with unless_the_disk_fails(), open(path, "r+b", opener=privately) as file:
        os.pwrite(file.fileno(), data, offset)


def _label_in(text: bytes) -> Label | None:
    try:
        job, *fields, ending = json.loads(text)
        return Label(JobAddress(*job), *fields)._replace(ending=ending_from(ending))
    except (TypeError, ValueError):
        return None


def _has_died(file: BinaryIO) -> bool:
    status = os.fstat(file.fileno())
    if status.st_uid != os.getuid():
        raise PermissionError("anyone can leave a file in a temporary folder")
    if status.st_size < RING_BYTES:
        return False  # Its process has yet to lock it.
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return os.fstat(file.fileno()).st_nlink > 0  # A clean exit removes it first.


def _folder() -> str:
    # Not `tempfile.gettempdir`, which would fix its answer for the program too.
    return os.path.abspath(os.environ.get("TMPDIR") or "/tmp")


def _host() -> str:
    """The folder may be shared with other hosts, on which its locks need not hold.

    Containers on several hosts may have one name, and cloned machines one boot.
    """
    boot = b""
    with unless_the_disk_fails(), open("/proc/sys/kernel/random/boot_id", "rb") as file:
        boot = file.read()
    return xxh3_64_hexdigest(os.fsencode(socket.gethostname()) + boot)
