"""Ways to split rows among ranks.

Each gives an order: the rows, by number, of rank 0's share, then of rank 1's, and so on.
"""

from __future__ import annotations

import torch
from torch import Tensor

BLOCKS, INTERLEAVED, ZIGZAG = "blocks", "interleaved", "zigzag"
FUSED = {f"{parts} fused parts": parts for parts in (3, 2, 4)}
SCHEMES = BLOCKS, INTERLEAVED, ZIGZAG, *FUSED
# Only for a join. The first reads the slots, back to back, as if they were the whole tensor.
RESHAPED, SHUFFLED = "reshaped", "shuffled"


def in_turn(count: int, ranks: int, batch: int = 1) -> Tensor:
    """Each rank in turn gets the next batch."""
    return (torch.arange(count) // batch % ranks).argsort(stable=True)


def by_step(count: int, ranks: int, batch: int) -> Tensor:
    """Each rank in turn gets the next row, and their batches are gathered at every step."""
    rows = torch.arange(count)
    return (rows // (batch * ranks) * ranks + rows % ranks).argsort(stable=True)


def order_of(scheme: str, count: int, ranks: int) -> Tensor | None:
    """None if `scheme` cannot split that many rows."""
    if scheme == BLOCKS:
        return torch.arange(count)
    if scheme == INTERLEAVED:
        return in_turn(count, ranks)
    pieces = ranks * FUSED.get(scheme, 2)
    if count % pieces or not count:
        return None
    if scheme in FUSED:
        return in_turn(count, ranks, count // pieces)
    piece = torch.arange(count) // (count // pieces)
    return torch.minimum(piece, pieces - 1 - piece).argsort(stable=True)
