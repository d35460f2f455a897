"""A tensor of any size as a few numbers, which keep its length and its distance from another.

This is a count sketch: each element is added to one of some buckets, with a sign that its position
decides. It is linear, so the sketches of a tensor's shards add up to that of the whole, and no rank
needs to gather anything. A tensor that is no longer than its sketch loses nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from rankguard._digests.host import blocks_of
from rankguard._hooks.shards import Shard

# Both are primes, so that no row or column of a matrix falls into one bucket.
GRADIENT_BUCKETS, FEW_BUCKETS = 1021, 31
_BLOCK_BYTES = 1 << 22
_LOW_BITS = (1 << 31) - 1


def sketch_of(shard: Shard, shape: tuple[int, ...], buckets: int) -> Tensor:
    """`shape` is the whole tensor's."""
    sums = empty_sketch(shape, buckets).to(shard.values.device)
    for block, positions in _blocks(shard):
        values = block.real + block.imag if block.is_complex() else block
        signed = values.double() * _noise_at(positions, 0).sign()
        sums.index_add_(0, positions.flatten() % buckets, signed.flatten())
    return sums.cpu() * shard.share


def empty_sketch(shape: tuple[int, ...], buckets: int) -> Tensor:
    return torch.zeros(min(math.prod(shape), buckets), dtype=torch.float64, device="cpu")


def rewrite(shard: Shard, seed: int, change: Callable[[Tensor, Tensor], Tensor]) -> None:
    """Replace the values by `change(values, noise)`.

    The noise lies between -1 and 1. It depends on the seed and on an element's position in the
    whole tensor, so it is the same however the tensor is sharded.
    """
    for block, positions in _blocks(shard):
        block.copy_(change(block.double(), _noise_at(positions, seed)))


def _blocks(shard: Shard) -> Iterator[tuple[Tensor, Tensor]]:
    """Views of the values, each with its elements' positions in the whole tensor."""
    start = 0
    for block in blocks_of(shard.values, _BLOCK_BYTES) if shard.values.numel() else ():
        local = torch.arange(start, start := start + block.numel(), device=block.device)
        yield block, shard.positions(local).view(block.shape)


def _noise_at(positions: Tensor, seed: int) -> Tensor:
    """It is never 0. The arithmetic stays within 63 bits, so every device gives the same."""
    mixed = positions + (seed & _LOW_BITS)
    for factor in (0x45D9F3B, 0x2C1B3C6D, 0x297A2D39):
        mixed = ((mixed ^ (mixed >> 15)) & _LOW_BITS) * factor
    return (((mixed >> 16) & _LOW_BITS).double() + 0.5) / (1 << 30) - 1
