"""A job's store, for a process outside the job. It needs no torch."""

from __future__ import annotations

import fcntl
import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import BinaryIO

from rankguard._hooks.store_socket import PREFIX, QUEUES, StoreVisit

_REQUEST_SECONDS = 1.0
_LENGTH = struct.Struct("=I")


class FileVisit:
    """A `FileStore`'s file, which is a log of keys and values, each after its length.

    Torch's client counts itself among the file's users, so one from outside could keep the job
    from removing its file.
    """

    def __init__(self, path: str) -> None:
        self._path, self._taken = path, 0
        self._values: dict[bytes, bytes] = {}

    def read_all(self, keys: Sequence[str]) -> list[bytes | None]:
        with self._locked():
            return [self._values.get(_name(key)) for key in keys]

    def write(self, key: str, value: bytes) -> None:
        with self._locked() as file:
            file.write(_entry(key, value))

    def add(self, key: str, amount: int) -> int:
        with self._locked() as file:
            total = int(self._values.get(_name(key), 0)) + amount
            file.write(_entry(key, b"%d" % total))
            return total

    def close(self) -> None:
        """It holds nothing between two requests."""

    @contextmanager
    def _locked(self) -> Iterator[BinaryIO]:
        """The file at its end. The job waits for the lock, so only that end is read under it."""
        with open(self._path, "r+b") as file:
            self._take_entries(file)
            fcntl.flock(file, fcntl.LOCK_EX)
            self._take_entries(file)
            yield file

    def _take_entries(self, file: BinaryIO) -> None:
        file.seek(self._taken)
        while (key := _field(file)) is not None and (value := _field(file)) is not None:
            self._values[key], self._taken = value, file.tell()


Visit = StoreVisit | FileVisit


def visit(store: str) -> Visit:
    """`store` is as in `JobAddress`. An `OSError`, here or later, means that it cannot be used."""
    if os.path.isabs(store):
        return FileVisit(store)
    host, _, port = store.rpartition(":")
    if not port:
        raise OSError("it is neither a TCPStore nor a FileStore")
    return StoreVisit(host.strip("[]"), int(port), _REQUEST_SECONDS)


def deliver(store: Visit, inbox_kind: str, inbox: str, message: bytes) -> None:
    if inbox_kind == QUEUES and isinstance(store, StoreVisit):
        store.enqueue(inbox, message)
    else:
        store.write(f"{inbox}/{store.add(inbox, 1)}", message)


def _name(key: str) -> bytes:
    return f"/{PREFIX}/{key}".encode()


def _entry(key: str, value: bytes) -> bytes:
    return b"".join(_LENGTH.pack(len(field)) + field for field in (_name(key), value))


def _field(file: BinaryIO) -> bytes | None:
    """None if it has not been written whole."""
    if len(head := file.read(_LENGTH.size)) < _LENGTH.size:
        return None
    [length] = _LENGTH.unpack(head)
    return data if len(data := file.read(length)) == length else None
