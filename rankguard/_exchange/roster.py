"""Who in this job runs the same guard, and how to write to them, as kept in torch's store.

No timer is involved in finding that a rank runs no guard, so one that is minutes late switches
nothing off. Without torchrun, rank 0 is the store's server. It lingers at its end until the other
audits have finished with the store.
"""

from __future__ import annotations

import os
import socket
from collections.abc import Iterable, Iterator
from typing import Any

import torch.distributed as dist
import xxhash

from rankguard._exchange.messages import ADDRESS_BYTES, ENVELOPE, OUTSIDER, WIRE_VERSION
from rankguard._hooks.stores import address_of, borrow, connect, inbox_kind
from rankguard._model.address import JOBS_KEY, JobAddress
from rankguard._model.status import RankStatus, decode_status
from rankguard._version import VERSION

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
        self._rank, self._address = rank, os.urandom(ADDRESS_BYTES)
        # The first rank's answer holds for all, and an empty proposal only reads it.
        known = self._shared.compare_set("inboxes", "", "")
        kind = (known or self._shared.compare_set("inboxes", "", inbox_kind(store))).decode()
        fingerprint = xxhash.xxh3_64_hexdigest(
            repr((VERSION, WIRE_VERSION, size, manner, kind)).encode()
        )
        job = JobAddress(address_of(store), identity, 0, fingerprint, size, kind, WIRE_VERSION)
        self._own_inbox = job.inbox(self._address)
        self.connection = borrow(store, kind, self._own_inbox, size)
        self._envelope = ENVELOPE.pack(rank, self._address)
        self._inboxes: dict[int, str | None] = {}  # None for a rank that has left.
        # Until all have started, what is found may be a dead process's, from an earlier start.
        self._doubted: set[int] | None = set()
        self.is_incomplete = False  # Some rank is known to have started without a guard like ours.
        stored = int(self.connection.read(f"{identity}/epoch") or 0)
        epoch = max(stored, _last_epochs.get(identity, -1) + 1)
        _last_epochs.clear()
        _last_epochs[identity] = epoch
        self.job = job = job._replace(epoch=epoch)
        self.publish(RankStatus(rank, socket.gethostname(), os.getpid()))
        self.connection.write(job.entry_key(rank), self._address)
        if self.connection.add(job.key("count"), 1) == 1:  # The reply shows that all is written.
            self.connection.write(f"{JOBS_KEY}/{self.connection.add(JOBS_KEY, 1)}", job.encode())

    def connect(self) -> None:
        """Stop using the program's client, if the store has room for one of our own.

        It is for after the job has started, so that ours cannot take the place of another rank's.
        """
        job, own_key = self.job, self.job.entry_key(self._rank)
        if own := connect(self._store, job.inbox_kind, self._own_inbox, own_key, job.size):
            self.connection = own

    def share(self, name: str, proposal: str) -> str:
        """The first rank's proposal. This is for the program's thread, outside any collective."""
        return self._shared.compare_set(f"{self.job.epoch}/shared/{name}", "", proposal).decode()

    def forget_store(self) -> None:
        del self._store, self._shared

    def is_first_to(self, act: str) -> bool:
        return self.connection.add(self.job.election_key(act), 1) == 1

    def publish(self, status: RankStatus) -> None:
        self.connection.write(self.job.status_key(self._rank), status.encode())

    def status_of(self, rank: int) -> RankStatus | None:
        data = self.connection.read(self.job.status_key(rank))
        return None if data is None else decode_status(data)

    def note_all_started(self) -> None:
        for rank in self._doubted or ():
            del self._inboxes[rank]
        self._doubted = None
        self.connection.write(f"{self.job.root}/epoch", b"%d" % (self.job.epoch + 1))
        self.is_incomplete = self.connection.add(self.job.key("count"), 0) < self.job.size

    def find(self, rank: int) -> bool:
        if rank not in self._inboxes or rank in (self._doubted or ()):
            entry = self.connection.read(self.job.entry_key(rank))
            if entry is None:
                return False
            if len(entry) == ADDRESS_BYTES:
                self._inboxes[rank] = self.job.inbox(entry)
                if self._doubted is not None:
                    self._doubted.add(rank)
            else:  # By way of our inbox, its last message comes after all that it sent us.
                self._confirm(rank, None)
                self.connection.push([(self._own_inbox, entry)])
        return True

    def send(self, messages: Iterable[tuple[int, bytes]]) -> None:
        self.connection.push(self._addressed(messages))

    def receive(self, seconds: float) -> list[tuple[int, bytes]]:
        """The messages that have come, with their senders. See `Connection.pop`."""
        mail = []
        for message in self.connection.pop(seconds):
            sender, address = ENVELOPE.unpack_from(message)
            if sender != OUTSIDER:
                self._confirm(sender, self.job.inbox(address))
            mail.append((sender, message[ENVELOPE.size :]))
        return mail

    def leave(self, last_message: bytes) -> None:
        self.connection.write(self.job.entry_key(self._rank), self._envelope + last_message)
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
