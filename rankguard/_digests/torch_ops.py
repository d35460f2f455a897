"""The device digest in torch ops. This file defines it, and the Triton kernel gives the same bits.

A chunk's bytes are cut into tiles, and read as signed 32-bit words, the last one padded with zeros.
Each word is multiplied by a 32-bit key for its place in the tile, and each tile's sum by an odd
weight for its place in the chunk. The digest is the sum of those and the length, modulo 2**64.

The products are exact, so one changed word always shows, and two changes cancel for about one
choice of keys in 2**32. The sum is linear, so a word may be read in parts, at any alignment.
"""

from __future__ import annotations

from functools import cache
from typing import TypeVar

import torch

from rankguard._digests.host import blocks_of
from rankguard._model.call import Chunks

TILE_WORDS = 2048
TILE_BYTES = 4 * TILE_WORDS
# Tiles are weighted by their place in a block, which has as many as a tile has words, and by the
# block's place. This also bounds each temporary to twice this size.
BLOCK_BYTES = TILE_WORDS * TILE_BYTES

Integers = TypeVar("Integers", int, torch.Tensor)


def mix(index: Integers) -> Integers:
    """A different pseudo-random number below 2**32 for each index."""
    mixed = (index + 1) * 0x2C1B3C6D & 0xFFFFFFFF
    mixed = (mixed ^ mixed >> 15) * 0x297A2D39 & 0xFFFFFFFF
    return mixed ^ mixed >> 15


@cache
def keys_and_weights(device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    mixed = mix(torch.arange(TILE_WORDS, device="cpu"))
    # This copy blocks, which makes them safe to read on any stream.
    keys, weights = torch.stack([mixed - 2**31, 2 * mixed + 1]).to(device)
    return keys, weights


def digests_by_torch_ops(chunks: Chunks) -> torch.Tensor:
    """One int64 for each chunk, on its device."""
    first, count = chunks.tensors[0], len(chunks.shapes)
    is_bool, sizes = first.dtype is torch.bool, chunks.sizes_in_bytes()
    if chunks.packed and chunks.even:
        return _digest_rows(_bytes_of(first).view(count, sizes[0]), is_bool)
    views = list(map(_bytes_of, chunks.tensors))
    if chunks.packed:
        views = list(views[0].view(-1).split(sizes))
    together = 1
    if len({view.shape for view in views}) == 1:
        together = max(BLOCK_BYTES // max(sizes[0], 1), 1)
    digests = [
        _digest_views(views[at : at + together], is_bool) for at in range(0, count, together)
    ]
    return torch.cat(digests) if digests[1:] else digests[0]


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """A view with one more dimension, for each element's bytes."""
    # Not `view(torch.uint8)`, which crashes on a quantized tensor.
    memory = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    width = tensor.itemsize
    strides = [stride * width for stride in tensor.stride()]
    start = int(tensor.storage_offset()) * width
    return memory.as_strided((*tensor.shape, width), (*strides, 1), start)


def _digest_views(views: list[torch.Tensor], is_bool: bool) -> torch.Tensor:
    view, length = views[0], views[0].numel()
    if views[1:]:
        return _digest_rows(torch.stack(views).view(len(views), length), is_bool)
    if view.is_contiguous() or length <= BLOCK_BYTES:
        return _digest_rows(view.contiguous().view(1, length), is_bool)
    digest, start = view.new_full((1,), length, dtype=torch.int64), 0
    for block in blocks_of(view, BLOCK_BYTES):
        padded = torch.constant_pad_nd(block.reshape(1, -1), (start % TILE_BYTES, 0))
        _add_tiles(digest, padded, start // TILE_BYTES, is_bool)
        start += block.numel()
    return digest


def _digest_rows(rows: torch.Tensor, is_bool: bool) -> torch.Tensor:
    count, length = rows.shape
    digests = rows.new_full((count,), length, dtype=torch.int64)
    height = max(BLOCK_BYTES // max(length, 1), 1)
    for at in range(0, count, height):
        _add_tiles(digests[at : at + height], rows[at : at + height], 0, is_bool)
    return digests


def _add_tiles(digests: torch.Tensor, rows: torch.Tensor, tile: int, is_bool: bool) -> None:
    """Each of `rows` holds its chunk's bytes from the start of `tile`."""
    keys, weights = keys_and_weights(rows.device)
    while length := rows.shape[1]:
        block, place = divmod(tile, TILE_WORDS)
        tiles = max(min(length // TILE_BYTES, TILE_WORDS - place), 1)
        words = _words_of(rows[:, : tiles * TILE_BYTES], is_bool).unflatten(1, (tiles, -1))
        sums = (words * keys[: words.shape[2]]).sum(2).mul_(weights[place : place + tiles])
        digests.add_(sums.sum(1), alpha=2 * mix(TILE_WORDS + block) + 1)
        rows, tile = rows[:, tiles * TILE_BYTES :], tile + tiles


def _words_of(rows: torch.Tensor, is_bool: bool) -> torch.Tensor:
    count, length = rows.shape
    # A device faults on a word whose address is unaligned, whatever its offset in the storage.
    if (rows.data_ptr() | int(rows.storage_offset()) | rows.stride(0) | length) % 4 or is_bool:
        padded = rows.new_zeros(count, length + -length % 4)
        padded[:, :length] = rows
        # A copy may turn any true byte into 1, as in a gather of an uninitialised mask.
        rows = padded.clamp_(max=1) if is_bool else padded
    return rows.view(torch.int32)
