"""A process's last calls, in a memory-mapped local file that outlives a crash.

Gloo aborts a rank within a millisecond of a call that sends it too many bytes. So each call is
written here before its launch, for the ranks on the same host and for `rankguard report`.
"""

from __future__ import annotations

import fcntl
import itertools
import mmap
import os
import struct
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from rankguard._base.exit import status_of_dying
from rankguard._model.description import (
    KILLED,
    LEFT,
    UNASKED,
    Description,
    Launched,
    Position,
    decode_description,
    position_from,
)
from rankguard._model.ending import CLEAN, Ending, ending_with_status
from rankguard._report import local_files
from rankguard._report.local_files import FILE_BYTES, RING_BYTES, Label, LocalFile

MOST_CALLS = 64

# A serial number from 1, the call's number, its thread and stream, a checksum, and the length of
# the description that follows.
_HEAD = struct.Struct("=QQQqQH")
_SLOT_BYTES = RING_BYTES // MOST_CALLS


class Entry(NamedTuple):
    """A description, as the ring holds it."""

    text: bytes
    checksum: int


def entry_for(call: Description) -> Entry:
    """A description that is too long loses its words."""
    text = call.encode()
    if len(text) > _SLOT_BYTES - _HEAD.size:
        text = (call := call._replace(library_lines=(), handling=call.handling[:100])).encode()
    if len(text) > _SLOT_BYTES - _HEAD.size:
        brief = call._replace(group=call.group[-50:], lines=(call.lines[0][-100:],), via=None)
        text = brief._replace(
            label=None, module="", dtype="", shape="", splits=None, handling=""
        ).encode()
    return Entry(text, xxh3_64_intdigest(text))


class LastCalls:
    """A ring of calls, which any thread may write. Until `open`, it is in memory alone."""

    def __init__(self) -> None:
        self.path: str | None = None
        self._memory = _private_memory()
        self._next_serial = itertools.count(1).__next__
        self.written = 0  # The serial number of the latest call.
        self._label: Label | None = None

    def open(self, label: Label) -> None:
        """Move to a file, before the first call. Where none can be made, nothing changes."""
        path = local_files.path_for(label.job.name, label.rank)
        with (
            local_files.unless_the_disk_fails(),
            open(path, "xb+", opener=local_files.privately) as file,
        ):
            self.path, self._label = path, label
            # The mapping keeps the lock, which shows that this process is alive.
            fcntl.flock(file, fcntl.LOCK_EX)
            # All of it is written: on a full disk, a write to a hole would be a SIGBUS.
            file.write(self._memory[: local_files.LABEL_AT] + label.encode())
            file.flush()
            if not local_files.has_died(path):  # Some file systems grant every lock.
                self._memory = mmap.mmap(file.fileno(), FILE_BYTES)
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
        return _parse(self._memory[:RING_BYTES])[0]

    def note_step(self, step: int) -> None:
        local_files.STEP.pack_into(self._memory, local_files.STEP_AT, step)

    def note_ending(self, ending: Ending) -> None:
        """For the case that the process is gone before it can say so."""
        if self._label is not None:
            self._memory[local_files.LABEL_AT :] = self._label._replace(ending=ending).encode()

    def note_excuse(self, is_excused: bool) -> None:
        """Whether a finding that has been made would explain this process's end."""
        self._memory[local_files.EXCUSED_AT] = is_excused

    @property
    def was_stopped(self) -> bool:
        """Whether the launcher has begun to stop its workers."""
        return bool(self._memory[local_files.STOPPED_AT])

    def neighbours(self) -> dict[int, str]:
        """The files of the job's other ranks on this host."""
        found = {} if self.path is None else local_files.files_beside(self.path)
        return {rank: path for rank, path in found.items() if path != self.path}

    def remove(self) -> None:
        path, self.path = self.path, None
        if path is not None:
            with local_files.unless_the_disk_fails():
                os.remove(path)
            self.disown()

    def disown(self) -> None:
        """Let go of the file and its lock, as a forked child must."""
        self.path, self._memory = None, _private_memory()


def read_position(path: str) -> Position | None:
    """What another process's file shows, if it is there."""
    file = local_files.read_file(path)
    return None if file is None else position_in(file)


def position_in(file: LocalFile) -> Position:
    label = file.label
    # A dying process's sockets may close before its lock is released.
    status = status_of_dying(label.pid, label.session)
    state = KILLED if file.has_died or status else UNASKED
    ending = label.ending or (ending_with_status(status) if status else None)
    if ending == CLEAN:
        state, ending = LEFT, None
    calls, is_whole = _parse(file.ring)
    position = position_from(state, calls, label.rank, is_whole)
    position.host, position.pid, position.step = label.host, label.pid, file.step
    position.ending, position.is_excused = ending, file.is_excused or file.was_stopped
    return position


def _private_memory() -> mmap.mmap:
    memory = mmap.mmap(-1, FILE_BYTES, flags=mmap.MAP_PRIVATE)
    local_files.STEP.pack_into(memory, local_files.STEP_AT, local_files.NO_STEP)
    return memory


def _parse(data: bytes) -> tuple[list[Launched], bool]:
    """The calls, oldest first, and whether they are all that the process made."""
    calls = {}
    is_whole = True
    for at in range(0, RING_BYTES, _SLOT_BYTES):
        serial, number, thread, stream, checksum, length = _HEAD.unpack_from(data, at)
        text = data[at + _HEAD.size : at + _HEAD.size + length]
        # A slot is torn if its writer is at work, or was killed there.
        if serial and checksum == xxh3_64_intdigest(text) ^ serial << 16 ^ number:
            calls[serial] = Launched(number, decode_description(text), thread, stream)
        is_whole &= not serial or (serial in calls and serial < MOST_CALLS)
    return [calls[serial] for serial in sorted(calls)], is_whole
