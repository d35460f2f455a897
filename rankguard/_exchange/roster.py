"""Who in this job runs the same guard, and how to write to them, as kept in torch's store."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterable, Iterator
from typing import Any

import torch.distributed as dist
import xxhash

from rankguard._exchange.messages import WIRE_VERSION
from rankguard._hooks.stores import borrow, connect, inbox_kind
from rankguard._version import VERSION

# Each message starts with its sender's rank and address, so that a reply needs no search.
_ENVELOPE = struct.Struct("=I8s")

# The last epoch that this process used, by the identity of the store.
_last_epochs: dict[str, int] = {}


class Roster:
    """The `Mailbox` of a real job. Making one announces this rank, and raises if it cannot.

    That must happen before the rank's first collective. Then a rank whose bytes have arrived,
    and which has not announced itself, never will.

    A store can outlive a re-init or an elastic restart. So each inbox has a random address, and
    announcements go under an epoch. That moves on only once every rank is known to have read it.
    A count of starts would not do: a rank that died before counting would be one behind for ever.
    """

    def __init__(self, store: Any, rank: int, size: int, manner: object) -> None:
        """Only ranks with an equal `manner` of numbering and digesting see each other."""
        self._store, self._shared = store, dist.PrefixStore("rankguard", store)
        identity = self._shared.compare_set("identity", "", os.urandom(8).hex()).decode()
        self._root, self._rank, self._size = identity, rank, size
        self._address = os.urandom(8)
        # The first rank's answer holds for all, and an empty proposal only reads it.
        kind = self._shared.compare_set("inboxes", "", "")
        kind = kind or self._shared.compare_set("inboxes", "", inbox_kind(store))
        self._inbox_kind = kind.decode()
        self.connection = borrow(store, self._inbox_kind, self._inbox(self._address), size)
        self._envelope = _ENVELOPE.pack(rank, self._address)
        self._inboxes: dict[int, str | None] = {}  # None for a rank that has left.
        # Until all have started, what is found may be a dead process's, from an earlier start.
        self._doubted: set[int] | None = set()
        self.is_incomplete = False  # Some rank is known to have started without a guard like ours.
        stored = int(self.connection.read(f"{self._root}/epoch") or 0)
        self._epoch = max(stored, _last_epochs.get(identity, -1) + 1)
        _last_epochs.clear()
        _last_epochs[identity] = self._epoch
        alike = VERSION, WIRE_VERSION, size, manner, self._inbox_kind
        fingerprint = xxhash.xxh3_64_hexdigest(repr(alike).encode())
        self._job = f"{self._root}/{self._epoch}/{fingerprint}"
        self.job_name = xxhash.xxh3_64_hexdigest(self._job.encode())
        self.connection.write(f"{self._job}/rank/{rank}", self._address)
        self.connection.add(f"{self._job}/count", 1)  # Its reply shows that the write is done.

    def connect(self) -> None:
        """Stop using the program's client, if the store has room for one of our own.

        It is for after the job has started, so that ours cannot take the place of another rank's.
        """
        inbox, own_key = self._inbox(self._address), f"{self._job}/rank/{self._rank}"
        if own := connect(self._store, self._inbox_kind, inbox, own_key, self._size):
            self.connection = own

    def share(self, name: str, proposal: str) -> str:
        """The first rank's proposal. This is for the program's thread, outside any collective."""
        return self._shared.compare_set(f"{self._epoch}/shared/{name}", "", proposal).decode()

    def forget_store(self) -> None:
        del self._store, self._shared

    def is_first_to(self, act: str) -> bool:
        return self.connection.add(f"{self._root}/{self._epoch}/first/{act}", 1) == 1

    def note_all_started(self) -> None:
        for rank in self._doubted or ():
            del self._inboxes[rank]
        self._doubted = None
        self.connection.write(f"{self._root}/epoch", b"%d" % (self._epoch + 1))
        self.is_incomplete = self.connection.add(f"{self._job}/count", 0) < self._size

    def find(self, rank: int) -> bool:
        if rank not in self._inboxes or rank in (self._doubted or ()):
            entry = self.connection.read(f"{self._job}/rank/{rank}")
            if entry is None:
                return False
            if len(entry) == len(self._address):
                self._inboxes[rank] = self._inbox(entry)
                if self._doubted is not None:
                    self._doubted.add(rank)
            else:  # By way of our inbox, its last message comes after all that it sent us.
                self._confirm(rank, None)
                self.connection.push([(self._inbox(self._address), entry)])
        return True

    def send(self, messages: Iterable[tuple[int, bytes]]) -> None:
        self.connection.push(self._addressed(messages))

    def receive(self, seconds: float) -> list[tuple[int, bytes]]:
        """The messages that have come, with their senders. See `Connection.pop`."""
        mail = []
        for message in self.connection.pop(seconds):
            sender, address = _ENVELOPE.unpack_from(message)
            self._confirm(sender, self._inbox(address))
            mail.append((sender, message[_ENVELOPE.size :]))
        return mail

    def leave(self, last_message: bytes) -> None:
        self.connection.write(f"{self._job}/rank/{self._rank}", self._envelope + last_message)
        # Rank 0 may host the store, and may be writing to us at this moment.
        self.send((rank, last_message) for rank in {0, *self._inboxes} - {self._rank})

    def _confirm(self, rank: int, inbox: str | None) -> None:
        self._inboxes[rank] = inbox
        if self._doubted:
            self._doubted.discard(rank)

    def _addressed(self, messages: Iterable[tuple[int, bytes]]) -> Iterator[tuple[str, bytes]]:
        for rank, message in messages:
            if self.find(rank) and (inbox := self._inboxes[rank]) is not None:
                yield inbox, self._envelope + message

    def _inbox(self, address: bytes) -> str:
        return f"{self._root}/inbox/{address.hex()}"
