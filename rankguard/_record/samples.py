"""Samples for a reduce-scatter, whose output has no single sender to digest."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from rankguard._model.call import Chunks, Parts

POSITIONS = 16
RECEIVERS = 16
# Samples fit no hash, so each costs traffic. This many chunks are sampled for a call, on average,
# by all of a job's ranks together.
_CHUNKS_IN_A_JOB = 256
# Multiples of these fractions of 2**32 spread evenly, and fall in with no loop of a program.
_GOLDEN_RATIO, _ROOT_OF_TWO = 0x9E3779B9, 0x6A09E667


class Precision(NamedTuple):
    eps: float
    tiny: float
    largest: float
    integral: bool = False


def sampled_receivers(number: int, size: int, world_size: int) -> range:
    """The ranks whose output is checked in the group's call `number`: in a small job, all."""
    count = min(size, RECEIVERS)
    if (number * _ROOT_OF_TWO & 0xFFFFFFFF) * count * world_size >> 32 >= _CHUNKS_IN_A_JOB:
        return range(0)
    block = (number * _GOLDEN_RATIO & 0xFFFFFFFF) * -(-size // count) >> 32
    start = min(block * count, size - count)
    return range(start, start + count)


def take_samples(parts: Parts, rows: range) -> torch.Tensor:
    """For each chunk in `rows`, its float64 values at fixed positions in every part."""
    pairs = zip(parts, _shares(parts), strict=True)
    columns = [_sample(chunks, rows, share) for chunks, share in pairs]
    return torch.cat(columns, dim=1) if columns[1:] else columns[0].contiguous()


def precisions_of(parts: Parts) -> list[Precision]:
    """The precision of the dtype at each position."""
    pairs = zip(parts, _shares(parts), strict=True)
    return [p for chunks, share in pairs for p in [_precision(chunks.tensors[0].dtype)] * share]


def _shares(parts: Parts) -> Sequence[int]:
    return [max(len(range(index, POSITIONS, len(parts))), 2) for index in range(len(parts))]


def _sample(chunks: Chunks, rows: range, count: int) -> torch.Tensor:
    if chunks.packed:
        whole = chunks.tensors[0].detach()
        table = whole.view(len(chunks.shapes), whole.numel() // len(chunks.shapes))
        return _columns(table[rows.start : rows.stop], len(rows), count)
    return torch.cat([_columns(chunks.tensors[row].detach(), 1, count) for row in rows])


def _columns(tensor: torch.Tensor, rows: int, count: int) -> torch.Tensor:
    length = tensor.numel() // rows
    if not length:
        return torch.zeros(rows, count, dtype=torch.float64, device=tensor.device)
    # Evenly spread from the first element to the last, which avoids strides of a power of two.
    positions = torch.arange(count, device=tensor.device) * (length - 1) // max(count - 1, 1)
    if tensor.is_contiguous():
        picked = tensor.view(rows, length)[:, positions]
    else:
        picked = tensor.take(positions[None])
    return (picked.real if picked.is_complex() else picked).double()


def _precision(dtype: torch.dtype) -> Precision:
    if dtype.is_floating_point or dtype.is_complex:
        info = torch.finfo(dtype)
        return Precision(info.eps, info.tiny, info.max)
    largest = 1 if dtype is torch.bool else torch.iinfo(dtype).max
    return Precision(torch.finfo(torch.float64).eps, 0.0, largest, integral=True)
