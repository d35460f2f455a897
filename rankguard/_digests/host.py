"""Digests on the host: xxh3 over a chunk's logical bytes, read where they lie."""

from __future__ import annotations

import ctypes
from array import array
from itertools import accumulate, pairwise

import torch
from xxhash import xxh3_64, xxh3_64_digest

from rankguard._model import reasons
from rankguard._model.call import Parts, Unreadable

_BLOCK_BYTES = 1 << 20
# Slicing one view of the address space is far quicker than making a view for each tensor. It starts
# at address 1, because a view may not be null.
_ADDRESS_SPACE = memoryview((ctypes.c_char * (1 << 62)).from_address(1))


def memory_of(tensor: torch.Tensor) -> memoryview:
    """A contiguous CPU tensor's bytes, without NumPy. The caller keeps the tensor alive."""
    address, count = tensor.data_ptr(), tensor.nbytes
    if count and not address:
        raise Unreadable(reasons.OUTPUT_GONE)
    return _ADDRESS_SPACE[address - 1 : address - 1 + count]


def as_bytes(tensor: torch.Tensor) -> bytes:
    return memory_of(tensor).tobytes()


def write_bytes(tensor: torch.Tensor, data: bytes) -> None:
    memory_of(tensor).cast("B")[:] = data


def host_digests(parts: Parts) -> bytes:
    """Eight bytes for each peer, over its chunk in every part."""
    if len(parts) > 1:
        columns = zip(*(array("Q", host_digests([chunks])) for chunks in parts), strict=True)
        return b"".join([xxh3_64_digest(array("Q", column)) for column in columns])
    (chunks,) = parts
    if not chunks.packed or not (whole := chunks.tensors[0]).is_cpu or whole.dtype is torch.bool:
        return b"".join(map(_digest, chunks.views()))
    memory, count = memory_of(whole), len(chunks.shapes)
    if count == 1:
        return xxh3_64_digest(memory)
    if chunks.even and (step := len(memory) // count):
        return b"".join([xxh3_64_digest(memory[i : i + step]) for i in range(0, len(memory), step)])
    ends = accumulate(chunks.sizes_in_bytes(), initial=0)
    return b"".join([xxh3_64_digest(memory[start:end]) for start, end in pairwise(ends)])


def _digest(tensor: torch.Tensor) -> bytes:
    if tensor.is_cpu and tensor.is_contiguous() and tensor.dtype is not torch.bool:
        return xxh3_64_digest(memory_of(tensor))
    state = xxh3_64()
    for block in blocks_of(tensor.detach(), _BLOCK_BYTES):
        # A copy may turn any true byte into 1, as in a gather of an uninitialised mask.
        values = block.view(torch.uint8) != 0 if block.dtype is torch.bool else block
        plain = values.cpu().contiguous()
        state.update(memory_of(plain))
    return state.digest()


def blocks_of(tensor: torch.Tensor, most_bytes: int) -> list[torch.Tensor]:
    """The tensor in logical order, in pieces small enough to copy."""
    if tensor.nbytes <= most_bytes:
        return [tensor]
    if len(tensor) == 1:
        return blocks_of(tensor[0], most_bytes)
    pieces = tensor.split(max(len(tensor) * most_bytes // tensor.nbytes, 1))
    return [block for piece in pieces for block in blocks_of(piece, most_bytes)]
