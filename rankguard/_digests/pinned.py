"""One block of pinned memory for all readings. To allocate more could wait for the whole device."""

from __future__ import annotations

import os
import threading
from collections import deque
from functools import cache
from typing import Protocol

import torch

from rankguard._model import reasons
from rankguard._model.call import Unreadable

_WORDS = 1 << 19

_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


class User(Protocol):
    @property
    def is_done(self) -> bool:
        """Whether the device has finished with all that was taken for it."""


class PinnedRing:
    def __init__(self, is_pinned: bool) -> None:
        with torch.inference_mode(False):
            self._words = torch.empty(_WORDS, dtype=torch.int64, device="cpu", pin_memory=is_pinned)
        self._taken = 0  # Since the start, and so over many laps.
        self._users: deque[tuple[int, User]] = deque()  # Each with `_taken` as it was before it.

    def add_user(self, user: User) -> None:
        """Nothing that is taken from now on is given out again before `user` is done."""
        with _lock:
            self._users.append((self._taken, user))

    def take(self, count: int) -> torch.Tensor:
        """So many int64s. Raises `Unreadable` if the device is a whole lap behind."""
        with _lock:
            while self._users and self._users[0][1].is_done:
                self._users.popleft()
            start = self._taken
            if start % _WORDS + count > _WORDS:
                start += -start % _WORDS
            oldest = self._users[0][0] if self._users else start
            if start + count - oldest > _WORDS:
                raise Unreadable(reasons.OVER_BUDGET)
            self._taken = start + count
        return self._words[start % _WORDS : start % _WORDS + count]


def pinned_ring(device: torch.device) -> PinnedRing:
    """The first call allocates it."""
    return _ring(device.type != "cpu")


_ring = cache(PinnedRing)
