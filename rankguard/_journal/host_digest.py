"""Digests on the host: xxh3 over a chunk's logical bytes, read where they lie."""

from __future__ import annotations

import ctypes
import itertools
import math
from collections.abc import Iterator

import torch
from xxhash import xxh3_64, xxh3_64_intdigest

from rankguard._call import Chunks, MemoryGone, Parts

_BLOCK_BYTES = 1 << 20
_PART_MULTIPLIER = 0x9E3779B97F4A7C15
# Slicing one view of the address space is far quicker than making a view for each tensor. It starts
# at address 1, because a view may not be null.
_ADDRESS_SPACE = memoryview((ctypes.c_char * (1 << 62)).from_address(1))


def memory_of(tensor: torch.Tensor) -> memoryview:
    """A contiguous CPU tensor's bytes, without NumPy. The caller keeps the tensor alive."""
    address, count = tensor.data_ptr(), tensor.nbytes
    if count and not address:
        raise MemoryGone
    return _ADDRESS_SPACE[address - 1 : address - 1 + count]


def as_bytes(tensor: torch.Tensor) -> bytes:
    return memory_of(tensor).tobytes()


def host_digests(parts: Parts) -> list[int]:
    """One digest for each peer, over its chunk in every part."""
    digests = _digests(parts[0])
    for chunks in parts[1:]:
        pairs = zip(digests, _digests(chunks), strict=True)
        digests = [(old * _PART_MULTIPLIER + new) % (1 << 64) for old, new in pairs]
    return digests


def _digests(chunks: Chunks) -> list[int]:
    if not chunks.packed:
        return list(map(_digest, chunks.tensors))
    if not _is_plain(whole := chunks.tensors[0]):
        return list(map(_digest, chunks.views()))
    memory = memory_of(whole)
    if chunks.even and memory:
        step = len(memory) // len(chunks.shapes)
        return [xxh3_64_intdigest(memory[at : at + step]) for at in range(0, len(memory), step)]
    item = whole.element_size()
    ends = itertools.accumulate((math.prod(shape) * item for shape in chunks.shapes), initial=0)
    return [xxh3_64_intdigest(memory[start:end]) for start, end in itertools.pairwise(ends)]


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.is_contiguous() and tensor.dtype is not torch.bool


def _digest(tensor: torch.Tensor) -> int:
    if _is_plain(tensor):
        return xxh3_64_intdigest(memory_of(tensor))
    state = xxh3_64()
    for block in _blocks(tensor.detach()):
        # A copy may turn any true byte into 1, as in a gather of an uninitialised mask.
        values = block.view(torch.uint8) != 0 if block.dtype is torch.bool else block
        plain = values.cpu().contiguous()
        state.update(memory_of(plain))
    return state.intdigest()


def _blocks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """The tensor in logical order, in pieces small enough to copy."""
    if tensor.nbytes <= _BLOCK_BYTES:
        yield tensor
    elif len(tensor) == 1:
        yield from _blocks(tensor[0])
    else:
        for piece in tensor.split(max(len(tensor) * _BLOCK_BYTES // tensor.nbytes, 1)):
            yield from _blocks(piece)
