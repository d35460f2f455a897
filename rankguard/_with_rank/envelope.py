"""The bytes that go in front of a payload, and the recovery of rank order from them.

They are raw bytes. As a value in the payload's dtype, a rank goes wrong from 257 in bfloat16.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import NamedTuple

import xxhash

# Rank, number of dimensions and dtype; then the shape; then a checksum of all that.
_FIXED = struct.Struct("<QQ24s")
_ALIGNMENT = 16  # That of complex128, the widest element.


class Envelope(NamedTuple):
    rank: int
    dtype: str
    shape: tuple[int, ...]


def aligned(count: int) -> int:
    return -(-count // _ALIGNMENT) * _ALIGNMENT


def pack(envelope: Envelope) -> bytes:
    rank, dtype, shape = envelope
    body = _FIXED.pack(rank, len(shape), dtype.encode()) + struct.pack(f"<{len(shape)}Q", *shape)
    data = body + xxhash.xxh3_64_digest(body)
    return data.ljust(aligned(len(data)), b"\0")


def unpack(data: bytes) -> Envelope | None:
    """None if `data` does not start with an envelope, as in a slot that was never written."""
    rank, dimensions, dtype = _FIXED.unpack_from(data)
    end = _FIXED.size + 8 * dimensions
    if data[end : end + 8] != xxhash.xxh3_64_digest(data[:end]):
        return None
    shape = struct.unpack_from(f"<{dimensions}Q", data, _FIXED.size)
    return Envelope(rank, dtype.rstrip(b"\0").decode(), shape)


def slots_by_rank(ranks: Sequence[int | None]) -> list[int] | None:
    """For each rank, the slot with its tag. None unless every rank's tag came exactly once."""
    slots = {rank: slot for slot, rank in enumerate(ranks)}
    if slots.keys() != set(range(len(ranks))):
        return None
    return [slots[rank] for rank in range(len(ranks))]
