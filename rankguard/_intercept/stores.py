"""The audit's connection to the job's store, whatever kind that is."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol, cast

import torch.distributed as dist

from rankguard._bell import Bell
from rankguard._intercept.store_socket import StoreSocket
from rankguard._signals import is_interruption


class Connection(Protocol):
    """Keys and inboxes in the store, for one thread. An `OSError` means that the store has gone."""

    name: str  # Two connections can exchange messages only if their names are equal.

    def read(self, key: str) -> bytes | None: ...

    def write(self, key: str, value: bytes) -> None: ...

    def add(self, key: str, amount: int) -> int: ...

    def push(self, messages: Iterable[tuple[str, bytes]]) -> None:
        """Append each message to its inbox."""

    def pop(self, seconds: float) -> list[bytes]:
        """Take the messages in our own inbox. Wait for one, or for `wake`, this long at most."""

    def wake(self) -> None:
        """Any thread may call this."""

    def interrupt(self) -> None:
        """Make an operation that is stuck raise, if possible. Any thread may call this."""

    def close(self) -> None: ...


def connect(store: Any, inbox: str, world_size: int) -> Connection:
    """A connection beneath all of `store`'s prefixes. It never holds up the program's."""
    store = _innermost(store)
    if isinstance(store, dist.TCPStore):
        if hasattr(store, "queue_pop"):
            try:
                return StoreSocket(store.host, store.port, inbox)
            except ConnectionResetError:
                pass  # The server runs without libuv, and so has no queues.
        store = dist.TCPStore(store.host, store.port)
    return _PolledStore(store, inbox, world_size)


def store_in(folder: str) -> Any:
    """A store of our own, in a file that a later job may use again."""
    os.makedirs(folder, exist_ok=True)
    path = os.path.join(folder, "rankguard.store")
    open(path, "a").close()  # Torch would wait for minutes for a file that it cannot make.
    return dist.FileStore(path, -1)


def may_host_store(store: Any, rank: int) -> bool:
    """Whether the store's server may end with this process. Under torchrun it does not."""
    under_agent = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return rank == 0 and not under_agent and isinstance(_innermost(store), dist.TCPStore)


def _innermost(store: Any) -> Any:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


class _PolledStore:
    """A `Connection` for a store without queues. An inbox is a counter and a key for each message.

    It never waits in the store: nothing could interrupt that, and the program may share the lock.
    """

    name = "keys"

    def __init__(self, store: Any, inbox: str, world_size: int) -> None:
        self._store: Any = dist.PrefixStore("", store)  # It converts types for a store in Python.
        self._bare = store  # Torch neither keeps that one alive, nor finds its `delete_key`.
        self._path = cast(Any, store).path if isinstance(store, dist.FileStore) else None
        self._inbox, self._taken = inbox, 0
        self._longest_pause = max(0.01, 0.004 * world_size)  # A check takes a server 15 us.
        self._last_use = 0.0
        self._bell = Bell()
        self.write(inbox + "/probe", b"!")  # A store in Python may lack any operation.
        self._delete(inbox + "/probe")

    def read(self, key: str) -> bytes | None:
        with self._using_store():
            return self._store.get(key) if self._store.check([key]) else None

    def write(self, key: str, value: bytes) -> None:
        with self._using_store():
            self._store.set(key, value)

    def add(self, key: str, amount: int) -> int:
        with self._using_store():
            return int(self._store.add(key, amount))

    def push(self, messages: Iterable[tuple[str, bytes]]) -> None:
        for inbox, message in messages:
            self.write(f"{inbox}/{self.add(inbox, 1)}", message)
            self._last_use = time.monotonic()

    def pop(self, seconds: float) -> list[bytes]:
        # Mail often follows other mail, so the pauses start short.
        pause = min(max((time.monotonic() - self._last_use) / 8, 2e-4), self._longest_pause)
        if self._bell.wait(min(pause, seconds)):
            self._last_use = time.monotonic()
        messages = []
        while (message := self.read(key := f"{self._inbox}/{self._taken + 1}")) is not None:
            messages.append(message)
            self._taken += 1
            self._last_use = time.monotonic()
            self._delete(key)
        return messages

    def wake(self) -> None:
        self._bell.ring()

    def interrupt(self) -> None:
        """Do nothing: torch's stores cannot be interrupted."""

    def close(self) -> None:
        self._store = self._bare = None

    def _delete(self, key: str) -> None:
        with self._using_store():
            self._bare.delete_key(f"/{key}")  # The empty prefix adds that slash.

    @contextmanager
    def _using_store(self) -> Iterator[None]:
        if self._path is not None and not os.path.exists(self._path):
            raise FileNotFoundError(self._path)  # Torch would wait for it, or leave a new one.
        try:
            yield
        except Exception as error:  # A store in Python may raise anything.
            if is_interruption(error):
                raise
            raise ConnectionError(str(error).partition("\n")[0]) from None
