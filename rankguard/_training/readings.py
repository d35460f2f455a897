"""Reads the program's tensors, with no host sync and no copy of a whole tensor."""

from __future__ import annotations

import enum
import math
import struct
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from xxhash import xxh3_64_digest

from rankguard._base.text import dtype_name
from rankguard._digests.device import takes_one_kernel
from rankguard._digests.host import memory_of
from rankguard._hooks.frameworks.dtensor import local_of
from rankguard._hooks.tripwire import is_plain
from rankguard._model import reasons
from rankguard._model.call import Chunks, Unreadable, span_of
from rankguard._record import values
from rankguard._record.readings import VALUES, download, read_digests
from rankguard._record.record import Reading, peek
from rankguard._record.values import RUN_BYTES
from rankguard._report.reporter import reporter

_DEVICE_TYPES = "cpu", "cuda", "xpu"  # On a lazy device such as XLA, to read is to compile.
_SPREAD_RUNS = 8
_FORMATS = {"float64": "d", "float32": "f", "float16": "e", "complex64": "f", "complex128": "d"}


def readable(value: Any, is_dense: bool = True) -> torch.Tensor | None:
    """This rank's tensor, if its memory is there and, with `is_dense`, has no gaps."""
    tensor: torch.Tensor = local_of(value)
    if not is_plain(tensor) or not (tensor.is_cpu or tensor.device.type in _DEVICE_TYPES):
        return None
    (start, end), storage = span_of(tensor), tensor.untyped_storage()
    if is_dense and end - start != tensor.nbytes:
        return None
    return tensor if start > 0 and end <= storage.data_ptr() + storage.nbytes() else None


def is_on_host(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and not reporter.settings.accelerator_path


def read_runs(tensors: Sequence[torch.Tensor | None], like: torch.Tensor) -> Reading:
    """`RUN_BYTES` of each dense tensor on the device of `like`, and zeros for each None."""
    if not is_on_host(like):
        take = partial(values.take_runs, tensors, like.device)
        return download(like.device, lambda: VALUES, take)
    return b"".join([bytes(RUN_BYTES) if each is None else _run_of(each) for each in tensors])


def read_spread_runs(tensor: torch.Tensor) -> Reading:
    """A few runs from all over one dense tensor."""
    return read_runs(values.as_flat(tensor).chunk(_SPREAD_RUNS), tensor)


def _run_of(tensor: torch.Tensor) -> bytes:
    start = values.run_start(tensor.nbytes)
    return memory_of(tensor)[start : start + RUN_BYTES].tobytes().ljust(RUN_BYTES, b"\0")


def read_memory_digests(tensors: Sequence[torch.Tensor]) -> Reading:
    """Eight bytes for each dense tensor. They are all on one device."""
    if is_on_host(tensors[0]):
        return b"".join([xxh3_64_digest(memory_of(each)) for each in tensors])
    flat = [values.as_flat(each).view(torch.uint8) for each in tensors]
    chunks = Chunks(flat, tuple(tuple(each.shape) for each in flat))
    if not (tensors[0].is_cpu or takes_one_kernel(chunks)):
        raise Unreadable(reasons.NO_TRITON)
    return read_digests([chunks], on_device=True)


def numbers_in(data: bytes, dtype: str) -> Sequence[float]:
    """Nothing for a dtype that is not a float of at least 16 bits."""
    if dtype == "bfloat16":  # It is the upper half of a float32.
        halves = [half << 16 for (half,) in struct.iter_unpack("=H", data)]
        data, dtype = struct.pack(f"={len(halves)}I", *halves), "float32"
    if dtype not in _FORMATS:
        return ()
    return [number for (number,) in struct.iter_unpack("=" + _FORMATS[dtype], data)]


class Content(enum.IntEnum):
    FINITE = 0
    INFINITY = 1
    NAN = 2


class Sums:
    """Shows whether some tensors of one device are finite: a sum keeps any NaN or infinity."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._reading: Reading
        if not tensors or is_on_host(tensors[0]):
            sums = [each.detach().sum(dtype=values.sum_dtype(each)).item() for each in tensors]
            self._reading = struct.pack(f"={len(sums)}d", *sums)
            self._dtypes = ["float64"] * len(sums)
        else:
            take = partial(values.take_sums, tensors, tensors[0].device)
            self._reading = download(tensors[0].device, lambda: VALUES, take)
            self._dtypes = [dtype_name(values.sum_dtype(each)) for each in tensors]

    def numbers(self) -> list[float] | None:
        """None until the device has delivered. Any thread may ask."""
        if (data := peek(self._reading)) is None:
            return None
        words = [data[start : start + 8] for start in range(0, len(data), 8)]
        return [numbers_in(word, dtype)[0] for word, dtype in zip(words, self._dtypes, strict=True)]

    def worst(self) -> Content | None:
        if (sums := self.numbers()) is None:
            return None
        if all(map(math.isfinite, sums)):
            return Content.FINITE
        return Content.NAN if any(map(math.isnan, sums)) else Content.INFINITY


def can_sum(tensor: torch.Tensor) -> bool:
    return tensor.dtype in values.SUMMED_DTYPES
