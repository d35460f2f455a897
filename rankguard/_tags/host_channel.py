"""Tags for gloo. They travel on a private backend, so that they never hold up the program's."""

from __future__ import annotations

import ctypes
from collections import defaultdict
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch

from rankguard._call import GATHER, SCATTER, Parts, Route
from rankguard._intercept.backends import Wire
from rankguard._intercept.work import raw_is_completed, raw_wait
from rankguard._reporting.internal_errors import log_internal_error
from rankguard._tags.channel import TagsLost, empty_samples
from rankguard._tags.host_digest import host_digests, memory_of
from rankguard._tags.layout import Layout, Letter, Tags
from rankguard._tags.readings import Known

# A tag leaves straight after its payload. Only a rank that has gone or broken takes this long.
_PATIENCE = timedelta(seconds=60)
_SPARE_BUFFERS = 4


def keep_forever(value: object) -> None:
    """Spare `value` from its destructor, even when the interpreter shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


class _Buffers:
    def __init__(self, sent_bytes: int, received_bytes: int) -> None:
        with torch.inference_mode(False):  # They are written again after the caller has left it.
            self.sent = torch.zeros(sent_bytes, dtype=torch.uint8, device="cpu")
            self.received = torch.zeros(received_bytes, dtype=torch.uint8, device="cpu")
        self.sent_memory = memory_of(self.sent).cast("B")
        self.received_memory = memory_of(self.received)
        # Kept until the next use. If gloo's worker dropped the last reference to a Work, it would
        # take the GIL to free the tensors, which aborts a process that is exiting.
        self.works: list[Any] = []


class HostChannel:
    def __init__(self, rank: int, size: int, capacity: int) -> None:
        self.broken = False
        self._wire: Wire | None = None
        self._rank, self._size = rank, size
        # One width for all routes. When a faulty program pairs a gather with an all-to-all,
        # messages of unequal size would make gloo abort before torch could report anything.
        self.layout = Layout(size, capacity, windowed=True)
        self._spare: dict[tuple[int, int], list[_Buffers]] = defaultdict(list)
        self._busy: set[_Buffers] = set()

    def connect(self, private_backend: Any) -> None:
        self._wire = Wire(private_backend, private=True)

    def digest(self, parts: Parts) -> Known[list[int]]:
        return Known(host_digests(parts))

    def read(self, samples: torch.Tensor) -> Known[Any]:
        return Known(samples.tolist())

    def stage(self, samples: torch.Tensor) -> torch.Tensor:
        return samples.cpu()

    def send(
        self, route: Route, letters: Sequence[Letter], device: torch.device, asynchronous: bool
    ) -> HostTransfer:
        wire, size, row = self._wire, self._size, self.layout.row_bytes
        if wire is None:
            raise TagsLost
        rows_out = 1 if route.pattern is GATHER else size * route.sends(self._rank)
        shape = rows_out * row, len(route.senders(self._rank, size)) * row
        buffers = self._spare[shape].pop() if self._spare[shape] else _Buffers(*shape)
        samples = (
            empty_samples(self.layout.capacity, size, "cpu") if route.pattern.reduces else None
        )
        try:
            if rows_out:
                digests = [letter.digests.get() if letter.digests else () for letter in letters]
                rows = self.layout.pack(letters, digests, route.pattern.dealt)
                buffers.sent_memory[:] = rows if route.pattern.dealt else rows * rows_out
            for index, letter in enumerate(letters):
                if samples is not None and letter.samples is not None:
                    samples[index] = letter.samples
        except Exception as error:
            log_internal_error(error)
            buffers.sent.zero_()

        self._busy.add(buffers)
        if route.pattern is GATHER:
            buffers.works = [wire.gather(buffers.received, buffers.sent, route.root, True)]
        elif route.pattern is SCATTER:
            buffers.works = [wire.scatter(buffers.received, buffers.sent, route.root, True)]
        else:  # Gloo's all-gather is a ring, and slower for messages this small.
            buffers.works = [wire.all_to_all(buffers.received, buffers.sent, True)]
        if samples is not None:
            buffers.works.append(wire.all_reduce(samples, route.takes_maximum, True))
        return HostTransfer(self, buffers, samples)

    def recycle(self, buffers: _Buffers) -> None:
        self._busy.discard(buffers)
        spare = self._spare[len(buffers.sent_memory), len(buffers.received_memory)]
        if len(spare) < _SPARE_BUFFERS:
            spare.append(buffers)

    def close(self) -> None:
        works = [work for buffers in self._busy for work in buffers.works]
        if not all(map(raw_is_completed, works)):
            # The backend's destructor would wait for a rank that may never come.
            keep_forever((self._wire, list(self._busy)))
        self.broken, self._wire = True, None  # This joins the workers, so the Works may now go.
        self._busy.clear()
        self._spare.clear()


class HostTransfer:
    __slots__ = ("_buffers", "_channel", "_message", "_samples")

    def __init__(self, channel: HostChannel, buffers: _Buffers, samples: Any) -> None:
        self._channel, self._buffers, self._samples = channel, buffers, samples
        self._message: bytes | None = None

    def arrived(self) -> bool:
        if self._message is None and all(map(raw_is_completed, self._buffers.works)):
            self.follow_payload(block=True)
        return self._message is not None

    def follow_payload(self, block: bool) -> None:
        if self._message is not None:
            return
        try:
            for work in self._buffers.works:
                raw_wait(work, _PATIENCE)
        except RuntimeError as error:
            self._channel.broken = True
            raise TagsLost from error
        self._message = self._buffers.received_memory.tobytes()
        self._channel.recycle(self._buffers)

    def tags(self, index: int) -> Tags:
        assert self._message is not None
        return self._channel.layout.unpack(self._message, index)

    def reduced(self, index: int) -> Any:
        return self._samples[index].tolist()
