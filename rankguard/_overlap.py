"""Whether tensors share memory."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from functools import lru_cache

import torch

from rankguard._call import span_of

# A view's place in the list, offset, shape and strides, with offset and strides in elements.
View = tuple[int, int, tuple[int, ...], tuple[int, ...]]


def find_overlap(tensors: Sequence[torch.Tensor]) -> tuple[int, int] | None:
    """The places of two tensors that have an element in common."""
    spans = list(map(span_of, tensors))
    starts, ends = zip(*sorted(spans), strict=True)
    if all(map(operator.le, ends, starts[1:])):
        return None
    # Views whose spans overlap may still be disjoint, like the columns of a matrix.
    unit = min(tensor.element_size() for tensor in tensors)
    clusters: list[list[View]] = []
    base = reach = 0
    for (start, end), slot in sorted(zip(spans, itertools.count())):
        if start >= reach:
            base = start
            clusters.append([])
        reach = max(reach, end)
        tensor = tensors[slot]
        if end > start:
            width = tensor.element_size() // unit
            strides = (*(stride * width for stride in tensor.stride()), 1)
            clusters[-1].append((slot, (start - base) // unit, (*tensor.shape, width), strides))
    return next(filter(None, (_shared_element(tuple(c)) for c in clusters if c[1:])), None)


@lru_cache(maxsize=64)
def _shared_element(views: tuple[View, ...]) -> tuple[int, int] | None:
    if _is_regular_tiling(views):
        return None
    for view, other in itertools.pairwise(views):
        if other[1] < view[1] + _solid_length(view):  # No need for a map.
            return min(view[0], other[0]), max(view[0], other[0])
    length = max(
        o + sum((n - 1) * s for n, s in zip(ns, ss, strict=True)) for _, o, ns, ss in views
    )
    owners = torch.zeros(length + 1, dtype=torch.int32, device="cpu")
    for slot, offset, shape, strides in views:
        mine = owners.as_strided(shape, strides, offset)
        if taken_by := int(mine.max()):
            return min(slot, taken_by - 1), max(slot, taken_by - 1)
        mine.fill_(slot + 1)
    return None


def _solid_length(view: View) -> int:
    """How many elements, from its first, the view covers without a gap."""
    length = 1
    for stride, count in sorted(zip(view[3], view[2], strict=True)):
        if stride == length:
            length *= count
    return length


def _is_regular_tiling(views: tuple[View, ...]) -> bool:
    """Equal views at equal steps, as from `unbind` or `chunk`, that provably do not meet."""
    _, _, shape, strides = views[0]
    step = views[1][1]
    if any(view[1:] != (i * step, shape, strides) for i, view in enumerate(views)):
        return False
    reach = 1
    for stride, count in sorted([*zip(strides, shape, strict=True), (step, len(views))]):
        if count > 1 and stride < reach:
            return False
        reach += (count - 1) * stride
    return True
