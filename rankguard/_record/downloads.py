"""Brings a reading from a device to the host, without blocking the host."""

from __future__ import annotations

import struct
import threading
import time
from collections.abc import Callable

import torch

from rankguard._digests.host import memory_of, write_bytes
from rankguard._digests.pinned import pinned_ring

# No digest is likely to be this, and as a float it is a NaN that no arithmetic gives.
_NOT_YET = struct.pack("=q", 0x7FF5_A5C3_96E1_D2B7)
_SPIN_SECONDS, _LONGEST_PAUSE = 1e-3, 2e-3

_running: dict[PinnedDownload, None] = {}


class PinnedDownload:
    """Copies 8-byte words to pinned memory, on the current stream.

    We watch the memory and not an event. A query from another thread would invalidate a graph
    capture, and a wait for an event can have no limit.
    """

    def __init__(self, device: torch.device, compute: Callable[[], torch.Tensor]) -> None:
        self._memory = memoryview(_NOT_YET)
        self._bytes: bytes | None = None
        self._lock = threading.RLock()  # The memory is given out again once `_bytes` is set.
        ring = pinned_ring(device)
        try:
            ring.add_user(self)
            words = compute().view(torch.int64)
            host = ring.take(words.numel())
            write_bytes(host, _NOT_YET * words.numel())
            self._memory = memory_of(host)
            start_copy(host.view(words.shape), words)
            _running[self] = None
        except BaseException:
            self._bytes = b""
            raise

    @property
    def is_done(self) -> bool:
        return self.peek() is not None

    def peek(self) -> bytes | None:
        with self._lock:
            if self._bytes is None and _NOT_YET not in (data := self._memory.tobytes()):
                self._bytes = data
            if self._bytes is not None:
                _running.pop(self, None)
            return self._bytes

    def wait(self, seconds: float) -> bytes | None:
        started = time.monotonic()
        while (data := self.peek()) is None and (waited := time.monotonic() - started) < seconds:
            time.sleep(0 if waited < _SPIN_SECONDS else min(waited / 16, _LONGEST_PAUSE))
        return data


def start_copy(host: torch.Tensor, words: torch.Tensor) -> None:
    host.copy_(words, non_blocking=True)


def finish_downloads(seconds: float) -> None:
    """Block the host until the device has delivered all that was asked of it, or for `seconds`."""
    deadline = time.monotonic() + seconds
    for download in list(_running):
        download.wait(deadline - time.monotonic())
