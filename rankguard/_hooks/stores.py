"""The audit's connection to the job's store, whatever kind that is."""

from __future__ import annotations

import os
import resource
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Protocol, cast

import torch.distributed as dist

from rankguard._base.bell import Bell
from rankguard._base.signals import is_interruption
from rankguard._base.text import first_line
from rankguard._hooks.store_socket import KEYS, PREFIX, QUEUES, StoreSocket, bell_of, has_queues

_PROGRAMS_DESCRIPTORS = 512
_CONNECT_TIMEOUT = timedelta(seconds=30)


class Connection(Protocol):
    """Keys and inboxes in the store, for one thread. An `OSError` means that the store has gone."""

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


def inbox_kind(store: Any) -> str:
    """`QUEUES` if the store has them, and else `KEYS`. All ranks must use the same."""
    store = innermost(store)
    if isinstance(store, dist.TCPStore) and hasattr(store, "queue_pop"):
        with _unless_unreachable():
            return QUEUES if has_queues(store.host, store.port) else KEYS
    return KEYS


def borrow(store: Any, kind: str, inbox: str, world_size: int) -> Connection:
    """A connection through the program's own client, beneath all of `store`'s prefixes."""
    return (_PolledQueues if kind == QUEUES else _PolledKeys)(innermost(store), inbox, world_size)


def connect(store: Any, kind: str, inbox: str, own_key: str, world_size: int) -> Connection | None:
    """A connection of our own, which the program's waits cannot hold up.

    None if the store has no server, or the server may have no descriptor to spare.
    """
    store = innermost(store)
    if isinstance(store, dist.TCPStore) and _has_descriptors_to_spare(world_size):
        with _unless_unreachable():
            if kind == QUEUES:
                return StoreSocket(store.host, store.port, inbox, own_key)
            client = dist.TCPStore(store.host, store.port, timeout=_CONNECT_TIMEOUT)
            client.set_timeout(cast(Any, store).timeout)
            return _PolledKeys(client, inbox, world_size)
    return None


def _has_descriptors_to_spare(world_size: int) -> bool:
    """The server runs in rank 0 or its launcher, so its limit is taken to be this process's.

    Each rank costs it one for torch's client and one for ours, and may cost more for gloo's
    connections and for the clients that torch clones.
    """
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return limit == resource.RLIM_INFINITY or 4 * world_size + _PROGRAMS_DESCRIPTORS <= limit


@contextmanager
def _unless_unreachable() -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:
        if is_interruption(error):
            raise


def address_of(store: Any) -> str:
    """As in `JobAddress`. It is equal for a store and its clones, whatever their prefixes."""
    store = innermost(store)
    if isinstance(store, dist.TCPStore):
        return f"{store.host}:{store.port}"
    return os.path.abspath(cast(Any, store).path) if isinstance(store, dist.FileStore) else ""


def store_in(folder: str) -> Any:
    """A store of our own, in a file that a later job may use again."""
    os.makedirs(folder, exist_ok=True)
    path = os.path.join(folder, "rankguard.store")
    open(path, "a").close()  # Torch would wait for minutes for a file that it cannot make.
    return dist.FileStore(path, -1)


def is_placeholder(store: Any) -> bool:
    """Whether it is the empty store that torch makes for MPI."""
    return type(innermost(store)) is dist.Store


def may_host_store(store: Any, rank: int) -> bool:
    """Whether the store's server may end with this process. Under torchrun it does not."""
    return rank == 0 and not is_under_an_agent() and isinstance(innermost(store), dist.TCPStore)


def is_under_an_agent() -> bool:
    """Whether torchrun serves the store."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def innermost(store: Any) -> Any:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


class _PolledKeys:
    """A `Connection` through torch's client. An inbox is a counter and a key for each message.

    It never waits in the store: nothing could interrupt that, and the program may share the lock.
    """

    def __init__(self, store: Any, inbox: str, world_size: int) -> None:
        self._store: Any = dist.PrefixStore(PREFIX, store)  # It converts types for one in Python.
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
            self._push(inbox, message)
            self._last_use = time.monotonic()

    def pop(self, seconds: float) -> list[bytes]:
        # Mail often follows other mail, so the pauses start short.
        pause = min(max((time.monotonic() - self._last_use) / 8, 2e-4), self._longest_pause)
        if self._bell.wait(min(pause, seconds)):
            self._last_use = time.monotonic()
        if messages := list(iter(self._take, None)):
            self._last_use = time.monotonic()
        return messages

    def wake(self) -> None:
        self._bell.ring()

    def interrupt(self) -> None:
        """Do nothing: torch's stores cannot be interrupted."""

    def close(self) -> None:
        self._store = self._bare = None

    def _push(self, inbox: str, message: bytes) -> None:
        self.write(f"{inbox}/{self.add(inbox, 1)}", message)

    def _take(self) -> bytes | None:
        if (message := self.read(key := f"{self._inbox}/{self._taken + 1}")) is not None:
            self._taken += 1
            self._delete(key)
        return message

    def _delete(self, key: str) -> None:
        with self._using_store():
            self._bare.delete_key(f"{PREFIX}/{key}")

    @contextmanager
    def _using_store(self) -> Iterator[None]:
        if self._path is not None and not os.path.exists(self._path):
            raise FileNotFoundError(self._path)  # Torch would wait for it, or leave a new one.
        try:
            yield
        except Exception as error:  # A store in Python may raise anything.
            if is_interruption(error):
                raise
            raise ConnectionError(first_line(error)) from None


class _PolledQueues(_PolledKeys):
    """The same, with the inboxes that a `StoreSocket` on another rank uses."""

    def _push(self, inbox: str, message: bytes) -> None:
        with self._using_store():
            self._store.queue_push(inbox, message)
        self.write(bell_of(inbox), b"!")

    def _take(self) -> bytes | None:
        with self._using_store():
            if not self._store.check([self._inbox]):  # `queue_len` would hold the GIL as it waits.
                return None
            return bytes(self._store.queue_pop(self._inbox, block=False))
