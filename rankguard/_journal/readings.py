"""Reads a call's tensors into digests or samples: at once on the host, later from a device."""

from __future__ import annotations

import itertools
import struct
import threading
from typing import Any, NamedTuple

import torch

from rankguard._call import Chunks, Parts
from rankguard._digests.device import device_digests, digester_for
from rankguard._digests.host import as_bytes, host_digests, memory_of
from rankguard._journal.record import Reading
from rankguard._journal.samples import take_samples

# No digest is likely to be this, and as a float it is a NaN that no arithmetic gives.
_NOT_YET = 0x7FF5_A5C3_96E1_D2B7
_NOT_YET_BYTES = struct.pack("=q", _NOT_YET)


def read_digests(parts: Parts, on_device: bool) -> Reading:
    return PinnedDownload(device_digests(parts)) if on_device else host_digests(parts)


def read_samples(parts: Parts, chunks: range, on_device: bool) -> Reading:
    samples = take_samples(parts, chunks)
    return PinnedDownload(samples) if on_device else as_bytes(samples.cpu())


def load_kernels(device: torch.device) -> None:
    """Run once what a reading takes, since to load a kernel may wait for all that the device runs.

    That could be a receive, whose sender in turn waits for this host's next call.
    """
    digester_for(device)
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        parts = [Chunks([torch.zeros(64, dtype=dtype, device=device)], ((32,),) * 2, True, True)]
        device_digests(parts)
        take_samples(parts, range(2))


def current_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).current_stream(device)


class PinnedDownload:
    """Copies 8-byte words to pinned memory, on the current stream, without blocking the host.

    The audit watches the memory and not an event, since a query from another thread would
    invalidate a graph capture.
    """

    def __init__(self, words: torch.Tensor) -> None:
        release_downloads()
        pinned = words.device.type != "cpu"
        host = torch.full(words.shape, _NOT_YET, dtype=torch.int64, device="cpu", pin_memory=pinned)
        self._memory = memory_of(host)
        self._bytes: bytes | None = None
        self._lock = threading.RLock()  # The memory is freed once `_bytes` is set.
        event = start_copy(host, words.view(torch.int64))
        _running[self] = _Resources(host, event)

    def peek(self) -> bytes | None:
        with self._lock:
            if self._bytes is None and _NOT_YET_BYTES not in (data := self._memory.tobytes()):
                self._bytes = data
            return self._bytes

    def wait(self) -> bytes | None:
        if (resources := _running.get(self)) is not None:
            resources.event.synchronize()
        return self.peek()


def start_copy(host: torch.Tensor, words: torch.Tensor) -> Any:
    """Returns an event that follows the copy."""
    host.copy_(words, non_blocking=True)
    event = torch.get_device_module(words.device).Event()
    event.record(current_stream(words.device))
    return event


class _Resources(NamedTuple):
    host: torch.Tensor
    event: Any


# Freeing these is a device call, so they are kept apart from the records, which the audit frees.
_running: dict[PinnedDownload, _Resources] = {}


def release_downloads() -> None:
    """Free the memory and events of the downloads that have arrived, oldest first."""
    for download in list(itertools.islice(_running, 8)):
        if download.peek() is not None:
            _running.pop(download, None)


def finish_downloads() -> None:
    """Block the host until the device has delivered all that was asked of it."""
    for download in list(_running):
        download.wait()
