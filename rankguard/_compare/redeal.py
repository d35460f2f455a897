"""Moves rows between a gather's slots, as if they had been split another way."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from rankguard._compare.orders import BLOCKS, RESHAPED, SHUFFLED, order_of
from rankguard._compare.trial import Redeal


def deal_anew(slots: list[Any], redeal: Redeal, seed: int = 0) -> None:
    """In place. A call whose shapes do not allow it is left alone."""
    are_lists, axis = isinstance(slots[0], list), redeal.axis
    shapes = [(len(slot),) if are_lists else tuple(slot.shape) for slot in slots]
    if len({shape[:axis] + shape[axis + 1 :] for shape in shapes}) > 1:
        return
    lengths = [shape[axis] for shape in shapes]
    if (moves := _moves(redeal, sum(lengths), len(slots), seed)) is None:
        return
    if are_lists:
        rows = [row for slot in slots for row in slot]
        for slot, share in zip(slots, moves.split(lengths), strict=True):
            slot[:] = [rows[at] for at in share.tolist()]
        return
    whole = torch.cat([slot.detach() for slot in slots], axis)
    whole = whole.index_select(axis, moves.to(whole.device))
    if redeal.join == RESHAPED:
        shares = whole.reshape(-1).split([slot.numel() for slot in slots])
    else:
        shares = whole.split(lengths, axis)
    for slot, share in zip(slots, shares, strict=True):
        slot.copy_(share.reshape(slot.shape))


def _moves(redeal: Redeal, count: int, ranks: int, seed: int) -> Tensor | None:
    """For each row of the slots, back to back, the row to put there."""
    with torch.device("cpu"):
        if redeal.join == SHUFFLED:
            return torch.randperm(count, generator=torch.Generator().manual_seed(seed))
        split = order_of(redeal.split, count, ranks)
        join = order_of(BLOCKS if redeal.join == RESHAPED else redeal.join, count, ranks)
        return None if split is None or join is None else split.argsort()[join]
