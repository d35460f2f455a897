"""Tags for NCCL. They stay on the device and use the group's own communicator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from rankguard._call import ALL_TO_ALL, GATHER, SCATTER, Parts, Route
from rankguard._intercept.backends import Wire
from rankguard._intercept.work import raw_is_completed, raw_wait
from rankguard._reporting.internal_errors import log_internal_errors
from rankguard._tags.channel import TagsLost, empty_samples
from rankguard._tags.device_digest import device_digests
from rankguard._tags.host_digest import memory_of
from rankguard._tags.layout import HEADER, Layout, Letter, Tags
from rankguard._tags.readings import Download, as_bytes, as_digests, as_lists, host_buffer

_DIGEST_WORD = HEADER.size // 8 - 1


class DeviceChannel:
    broken = False  # Never: the other ranks go on sending on this communicator.

    def __init__(self, backend: Any, rank: int, size: int, capacity: int) -> None:
        self._wire = Wire(backend, private=False)
        self._rank, self._size = rank, size
        self._layouts = {dealt: Layout(size, capacity, windowed=dealt) for dealt in (False, True)}

    def digest(self, parts: Parts) -> Download[list[int]]:
        return Download(device_digests(parts), as_digests)

    def read(self, samples: torch.Tensor) -> Download[Any]:
        return Download(samples, as_lists)

    stage = read  # For its event: a batch may be sent from another stream.

    def send(
        self, route: Route, letters: Sequence[Letter], device: torch.device, asynchronous: bool
    ) -> DeviceTransfer:
        pattern, size = route.pattern, self._size
        layout = self._layouts[pattern.dealt]
        row = layout.row_bytes // 8
        rows_out = size * route.sends(self._rank) if pattern.dealt else 1
        rows_in = len(route.senders(self._rank, size))
        sent = torch.zeros(rows_out * row, dtype=torch.int64, device=device)
        received = torch.zeros(rows_in * row, dtype=torch.int64, device=device)
        samples = empty_samples(layout.capacity, size, device) if pattern.reduces else None
        with log_internal_errors:
            if rows_out:
                sent = _fill(layout, letters, pattern.dealt, device, samples)

        if pattern is GATHER:
            works = [self._wire.gather(received, sent, route.root, asynchronous)]
        elif pattern is SCATTER:
            works = [self._wire.scatter(received, sent, route.root, asynchronous)]
        elif pattern is ALL_TO_ALL:
            works = [self._wire.all_to_all(received, sent, asynchronous)]
        else:
            works = [self._wire.all_gather(received, sent, asynchronous)]
        if samples is not None:
            works.append(self._wire.all_reduce(samples, route.takes_maximum, asynchronous))
        return DeviceTransfer(layout, works, sent, received, samples)

    def close(self) -> None:
        """The communicator is the program's."""


def _fill(
    layout: Layout, letters: Sequence[Letter], dealt: bool, device: torch.device, samples: Any
) -> torch.Tensor:
    """Upload the headers, and put the digests into them on the device."""
    headers = layout.pack(letters, [()] * len(letters), dealt)
    staged = host_buffer(len(headers) // 8, torch.int64, device)
    memory_of(staged).cast("B")[:] = headers
    sent = staged.to(device, non_blocking=True)
    tags = sent.view(-1, layout.capacity, layout.width // 8)
    windows = _windows(layout.size, layout.window, device) if dealt else None
    for index, letter in enumerate(letters):
        if letter.digests is not None:
            digests = letter.digests.on_device()
            tags[:, index, _DIGEST_WORD] = digests
            if windows is not None:
                tags[:, index, _DIGEST_WORD + 1 :] = digests[windows]
        if letter.samples is not None:
            samples[index] = letter.samples.on_device()
    return sent


def _windows(size: int, width: int, device: torch.device) -> torch.Tensor:
    """`window_start` and onwards, for each receiver. An upload would block the host."""
    ranks = torch.arange(size, device=device)
    return (ranks - ranks % width).clamp_(max=size - width)[:, None] + ranks[:width]


class DeviceTransfer:
    def __init__(
        self, layout: Layout, works: list[Any], sent: Any, received: Any, samples: Any
    ) -> None:
        self._layout, self._sent, self._received, self._samples = layout, sent, received, samples
        self._works = [work for work in works if work is not None]
        self._downloads: list[Download[Any]] = []
        self._message: bytes | None = None
        if not self._works:  # It was queued on the current stream, so the download must be too.
            self.follow_payload(block=False)

    def arrived(self) -> bool:
        if not self._downloads and all(map(raw_is_completed, self._works)):
            self.follow_payload(block=False)
        if self._downloads and self._downloads[-1].ready():
            self.follow_payload(block=True)
        return self._message is not None

    def follow_payload(self, block: bool) -> None:
        if not self._downloads:
            try:
                for work in self._works:
                    raw_wait(work)  # With a timeout, NCCL would block the host, and may abort.
            except RuntimeError as error:
                raise TagsLost from error
            self._downloads.append(Download(self._received, as_bytes))
            if self._samples is not None:
                self._downloads.append(Download(self._samples, lambda tensor: tensor))
        if block and self._message is None:
            self._message = self._downloads[0].get()

    def tags(self, index: int) -> Tags:
        assert self._message is not None
        return self._layout.unpack(self._message, index)

    def reduced(self, index: int) -> Any:
        return self._downloads[1].get()[index].tolist()
