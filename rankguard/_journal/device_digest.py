"""Digests on the tensor's own device, in integer arithmetic so that every device agrees.

A chunk is read as words. Each word has a pseudo-random key for its position added, and is then
multiplied by its own upper half; the products are summed modulo 2**64. This is a relative of the
NH hash: two different chunks collide for about one choice of keys in 2**31. A plain weighted sum
would not do, because two sign flips cancel in it.
"""

from __future__ import annotations

import random
from functools import cache

import torch

from rankguard._call import Chunks, Parts

_KEY_COUNT = 1 << 20
_WORDS_AT_ONCE = 1 << 22  # Bounds the two temporaries to 32 MiB each.
_MULTIPLIER = 0x2545F4914F6CDD1D
_WORD_TYPES = (torch.int64, torch.int32, torch.int16, torch.uint8)


def device_digests(parts: Parts) -> torch.Tensor:
    """One int64 digest for each peer, over its chunk in every part. Never syncs with the host."""
    digests = _digests(parts[0])
    for chunks in parts[1:]:
        digests = torch.add(_digests(chunks), digests, alpha=_MULTIPLIER)
    return digests


@cache
def _keys(device: torch.device) -> torch.Tensor:
    data = bytearray(random.Random(0).randbytes(8 * _KEY_COUNT))
    # This one copy blocks, which makes the keys safe to read on any stream.
    return torch.frombuffer(data, dtype=torch.int64).to(device)


def _digests(chunks: Chunks) -> torch.Tensor:
    count = len(chunks.shapes)
    if chunks.packed and chunks.even:
        return _digest_rows(_bytes(chunks.tensors[0], count))
    views = chunks.detached().views()
    together = 1
    if len({(view.shape, view.dtype) for view in views}) == 1:
        together = max(8 * _WORDS_AT_ONCE // max(views[0].nbytes, 1), 1)
    batches = (views[at : at + together] for at in range(0, count, together))
    digests = [
        _digest_rows(_bytes(torch.stack(list(batch)) if batch[1:] else batch[0], len(batch)))
        for batch in batches
    ]
    return torch.cat(digests) if digests[1:] else digests[0]


def _bytes(tensor: torch.Tensor, rows: int) -> torch.Tensor:
    flat = tensor.detach().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    if tensor.dtype is torch.bool:
        flat = flat.clamp(max=1)
    return flat.view(rows, len(flat) // rows)


def _digest_rows(rows: torch.Tensor) -> torch.Tensor:
    count, length = rows.shape
    if not length:
        return torch.zeros(count, dtype=torch.int64, device=rows.device)
    # The word size follows from the length alone, so sender and receiver choose alike.
    # No generator is left half used: closing it would swallow a signal handler's exception.
    word, *_ = (dtype for dtype in _WORD_TYPES if not length % dtype.itemsize)
    step = _KEY_COUNT * word.itemsize
    height = max(_WORDS_AT_ONCE * word.itemsize // min(length, step), 1)
    results = []
    for band in rows.split(height):
        digest, *later = (_digest_block(block, word) for block in band.split(step, dim=1))
        for block_digest in later:
            digest = torch.add(block_digest, digest, alpha=_MULTIPLIER)
        results.append(digest)
    return torch.cat(results) if results[1:] else results[0]


def _digest_block(block: torch.Tensor, word: torch.dtype) -> torch.Tensor:
    if block.storage_offset() % word.itemsize:
        block = block.clone()
    words = block.view(word)
    keyed = words + _keys(block.device)[: words.shape[1]]
    return keyed.mul_(keyed >> 32).sum(dim=1)
