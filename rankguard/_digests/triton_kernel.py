"""The digest of `torch_ops.py` as one Triton kernel, which loads each byte once.

It is compiled once, since no argument is specialised. Importing this file imports Triton.
"""

from array import array

import torch
import triton
import triton.language as tl

from rankguard._digests.host import write_bytes
from rankguard._digests.pinned import pinned_ring
from rankguard._digests.torch_ops import TILE_BYTES, TILE_WORDS
from rankguard._model.call import Chunks

# Enough to fill a GPU. Each takes every so-many-th tile of one chunk.
_MOST_PROGRAMS_FOR_A_CHUNK = 1024


def digests_by_triton(chunks: Chunks) -> torch.Tensor:
    """One int64 for each chunk. They must be contiguous, and on the current device."""
    first, sizes = chunks.tensors[0], chunks.sizes_in_bytes()
    count, is_listed = len(sizes), not (chunks.packed and chunks.even)
    if is_listed:
        table = pinned_ring(first.device).take(3 * count)
        write_bytes(table, array("q", [0] * count + chunks.addresses() + sizes).tobytes())
        sums = table.to(first.device, non_blocking=True, copy=True)[:count]
    else:
        sums = torch.zeros(count, dtype=torch.int64, device=first.device)
    programs = min(max(triton.cdiv(max(sizes), TILE_BYTES), 1), _MOST_PROGRAMS_FOR_A_CHUNK)
    is_bool = int(first.dtype is torch.bool)
    digest[(count * programs,)](
        sums,
        count if is_listed else 0,
        first.data_ptr(),
        sizes[0],
        programs,
        is_bool,
        WORDS=TILE_WORDS,
    )
    return sums


@triton.jit
def _mix(index: tl.tensor) -> tl.tensor:
    mixed = (index.to(tl.int64) + 1) * 0x2C1B3C6D & 0xFFFFFFFF
    mixed = (mixed ^ mixed >> 15) * 0x297A2D39 & 0xFFFFFFFF
    return mixed ^ mixed >> 15


@triton.jit
def _key(place: tl.tensor) -> tl.tensor:
    return (_mix(place) - 0x80000000).to(tl.int32)


@triton.jit
def _as_bools(words: tl.tensor) -> tl.tensor:
    words = words | words >> 4
    words = words | words >> 2
    return (words | words >> 1) & 0x01010101


@triton.jit
def _dot(words: tl.tensor, keys: tl.tensor) -> tl.tensor:
    return tl.sum(words.to(tl.int64) * keys.to(tl.int64), 0)


@triton.jit(do_not_specialize=["sums", "listed", "first", "step", "programs", "is_bool"])
def digest(
    sums: tl.tensor,
    listed: tl.int64,
    first: tl.int64,
    step: tl.int64,
    programs: tl.int64,
    is_bool: tl.int64,
    WORDS: tl.constexpr,
) -> None:
    """Add each chunk's digest to `sums`.

    Chunks of `step` bytes lie back to back from the address `first`. Or else `listed` is their
    number, and their addresses and then their lengths follow `sums`.
    """
    program = tl.program_id(0).to(tl.int64)
    chunk, tile = program // programs, program % programs
    address, length = first + chunk * step, step.to(tl.int64)
    if listed != 0:
        address = tl.load(sums + listed + chunk)
        length = tl.load(sums + 2 * listed + chunk)
    total = tl.where(tile == 0, length, 0)

    # A tile is loaded as aligned words, with up to three single bytes before them and after.
    head = ((4 - address % 4) % 4).to(tl.int32)
    places, ends = tl.arange(0, WORDS), tl.arange(0, 8)
    keys, next_keys = _key(places), _key(places + 1)
    while tile * (4 * WORDS) < length:
        start = address + tile * (4 * WORDS)
        nbytes = tl.minimum(length - tile * (4 * WORDS), 4 * WORDS).to(tl.int32)
        whole = tl.maximum(nbytes - head, 0) // 4
        aligned = (start + head).to(tl.pointer_type(tl.int32))
        words = tl.load(aligned + places, mask=places < whole, other=0)
        if is_bool != 0:
            words = _as_bools(words)
        tile_sum = _dot(words << 8 * head, keys)
        if head != 0:  # A word's last bytes are the first of the chunk's next word.
            tile_sum += _dot(words >> (32 - 8 * head) & ((1 << 8 * head) - 1), next_keys)
        if 4 * whole != nbytes:
            at = tl.where(ends < 4, ends, head + 4 * whole + ends - 4)
            is_loose = (at < nbytes) & ((ends >= 4) | (ends < head))
            loose = tl.load(start.to(tl.pointer_type(tl.uint8)) + at, mask=is_loose, other=0)
            values = loose.to(tl.int32)
            if is_bool != 0:
                values = _as_bools(values)
            tile_sum += _dot(values << 8 * (at % 4), _key(at // 4))
        total += tile_sum * (2 * _mix(tile % WORDS) + 1) * (2 * _mix(WORDS + tile // WORDS) + 1)
        tile += programs
    tl.atomic_add(sums + chunk, total, sem="relaxed")
