"""Samples for a reduce-scatter, whose output has no single sender to digest."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from rankguard._call import Chunks, Parts

POSITIONS = 16


class Precision(NamedTuple):
    eps: float
    tiny: float
    largest: float
    integral: bool = False


def take_samples(parts: Parts) -> torch.Tensor:
    """For each chunk, its float64 values at fixed positions. The parts share the positions."""
    shares = _shares(parts)
    columns = [
        _sample(chunks.detached(), share)
        for chunks, share in zip(parts, shares, strict=True)
        if share
    ]
    return torch.cat(columns, dim=1)


def to_be_reduced(samples: torch.Tensor, reduce_op: str) -> torch.Tensor:
    """Values beside their magnitudes, with an infinite magnitude for any that cannot be judged."""
    infinity = float("inf")
    magnitudes = samples.abs().nan_to_num_(infinity, infinity)
    values = samples.nan_to_num(0.0, 0.0, 0.0)
    return torch.stack([-values if reduce_op == "MIN" else values, magnitudes])


def precisions_of(parts: Parts) -> list[Precision]:
    """The precision of the dtype at each position."""
    pairs = zip(parts, _shares(parts), strict=True)
    return [p for chunks, share in pairs for p in [_precision(chunks.tensors[0].dtype)] * share]


def _shares(parts: Parts) -> Sequence[int]:
    return [len(range(index, POSITIONS, len(parts))) for index in range(len(parts))]


def _sample(chunks: Chunks, count: int) -> torch.Tensor:
    if chunks.packed:
        rows = len(chunks.shapes)
        return _columns(chunks.tensors[0], rows, count)
    return torch.cat([_columns(tensor, 1, count) for tensor in chunks.tensors])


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
