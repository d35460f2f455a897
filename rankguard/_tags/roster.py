"""Who in this job runs the same guard, as written in torch's default Store."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
import xxhash

from rankguard._tags.layout import WIRE_VERSION
from rankguard._version import VERSION

# The last epoch that this process used, by the identity of the store.
_last_epochs: dict[bytes, int] = {}


class Roster:
    """Making one announces this rank. That must happen before the default backend is built.

    A store can outlive a re-init or an elastic restart, so keys go under an epoch. The epoch
    moves on only once every rank is known to have read it. A count of starts would not do: a
    rank that died before counting would be one behind for ever, and trust stale keys.
    """

    def __init__(self, store: Any, rank: int, size: int, wire: tuple[object, ...]) -> None:
        self.size = size
        self._root = dist.PrefixStore("rankguard", store)
        identity = self._root.compare_set("identity", "", os.urandom(8).hex())
        self._epoch = int(self._root.compare_set("epoch", "", "0"))
        if identity in _last_epochs:
            self._epoch = max(self._epoch, _last_epochs[identity] + 1)
        _last_epochs.clear()
        _last_epochs[identity] = self._epoch
        self._job = dist.PrefixStore(str(self._epoch), self._root)
        fingerprint = xxhash.xxh3_64_hexdigest(repr((VERSION, WIRE_VERSION, size, wire)).encode())
        self._peers = dist.PrefixStore(fingerprint, self._job)
        self._epoch_retired = False
        self._own_key = f"rank/{rank}"
        if self._peers.add(self._own_key, 1) == 1:
            self._peers.add("count", 1)

    def withdraw(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._peers.add("count", -1)
            self._peers.delete_key(self._own_key)

    def has(self, ranks: Sequence[int]) -> bool:
        """Whether all of `ranks` have announced, with our version and wire settings."""
        full = self._peers.add("count", 0) >= self.size
        if full or len(ranks) == self.size:
            return full
        return bool(self._peers.check([f"rank/{rank}" for rank in ranks]))

    def absent(self, ranks: Sequence[int], limit: int) -> list[int]:
        missing: list[int] = []
        for rank in ranks:
            if len(missing) < limit and not self._peers.check([f"rank/{rank}"]):
                missing.append(rank)
        return missing

    def await_everyone(self, seconds: float) -> None:
        """A courtesy that saves the first calls from going unverified. Nothing depends on it."""
        deadline = time.monotonic() + seconds
        while not self.has(range(self.size)) and time.monotonic() < deadline:
            time.sleep(0.01)

    def everyone_has_started(self) -> None:
        if not self._epoch_retired:
            self._epoch_retired = True
            with contextlib.suppress(RuntimeError):  # A store that has gone needs no new epoch.
                self._root.set("epoch", str(self._epoch + 1))

    def decide(self, question: str, proposal: str) -> str:
        """The first proposal wins, for every rank with our settings."""
        return self._peers.compare_set(f"decision/{question}", "", proposal).decode()

    def share(self, name: str, proposal: str) -> str:
        """Like `decide`, for all guarded ranks whatever their settings."""
        return self._job.compare_set(f"shared/{name}", "", proposal).decode()

    def is_first_to(self, act: str) -> bool:
        return self._job.add(f"first/{act}", 1) == 1

    def store_for(self, name: str) -> Any:
        return dist.PrefixStore(f"tags/{name}", self._peers)
