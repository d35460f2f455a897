"""Whether two arrays have the same rows, in an order or with repeats that no layout foresees."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from rankguard._compare.evidence import LEAST_BITS, as_rows
from rankguard._compare.pairs import Pair


def find_order(pair: Pair, axis: int, tolerance: float) -> tuple[Tensor, bool] | None:
    """The source of each row, and whether they only repeat and are otherwise in order.

    Any two columns of class labels have the same rows, so only rows that are unique count.
    """
    limit = 2 * pair.scale  # A mask must not drown the rest of its row.
    old, new = (as_rows(tensor, axis).clamp(-limit, limit) for tensor in pair.tensors)
    if len(new) < len(old):
        return None
    weights = torch.rand(old.shape[1], generator=torch.Generator().manual_seed(0)).double() + 1
    rows, noise = _nearest(new, old, weights)
    if noise > tolerance * pair.scale:
        return None
    noise = max(noise, _nearest(old, new, weights)[1])
    if noise > tolerance * pair.scale:
        return None

    order = (old @ weights).argsort()
    is_apart = old[order].diff(dim=0).abs().amax(1) > 4 * noise
    edge = is_apart.new_ones(1)
    is_unique = (torch.cat([edge, is_apart]) & torch.cat([is_apart, edge]))[order.argsort()]
    telling = is_unique[rows]
    if len(new) == len(old):
        telling &= rows != torch.arange(len(old))
    # As Good and Turing estimate it, the chance that a fresh row is one that has been seen.
    chance = 1 - (int(is_unique.sum()) - 1) / len(old)
    if len(rows[telling].unique()) * -math.log2(chance) < LEAST_BITS:
        return None
    firsts = list(dict.fromkeys(rows[is_unique[rows]].tolist()))
    return rows, len(new) > len(old) and firsts == sorted(firsts)


def _nearest(rows: Tensor, among: Tensor, weights: Tensor) -> tuple[Tensor, float]:
    """For each row the nearest of those with a like weighted sum, and the largest distance."""
    sums, order = (among @ weights).sort()
    places = torch.searchsorted(sums, rows @ weights)
    near = torch.stack([order[(places + step).clamp(0, len(among) - 1)] for step in range(-4, 4)])
    distances, best = torch.stack([(among[at] - rows).abs().amax(1) for at in near]).min(0)
    return near.gather(0, best[None])[0], float(distances.max())
