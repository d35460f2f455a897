"""Output slots that share memory."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import lru_cache

import torch

from rankguard._call import Parts, span_of
from rankguard._checks.evidence import Evidence
from rankguard._finding import Problem

# A view's slot, offset, shape and strides, with offset and strides in elements.
View = tuple[int, int, tuple[int, ...], tuple[int, ...]]


def find_aliased_slots(parts: Parts) -> tuple[int, int] | None:
    for chunks in parts:
        if len(chunks.tensors) > 1 and (pair := _overlap(chunks.tensors)):
            return pair
    return None


def aliased_output(evidence: Evidence, lost_data: bool) -> Problem:
    first, second = evidence.aliased or (0, 0)
    result = "one rank's data overwrote another's" if lost_data else "unequal data would be lost"
    return Problem(
        "aliased_output",
        "error" if lost_data else "warning",
        f"slots {first} and {second} of `{evidence.op.output_name}` share memory, so {result}",
        "The program passed overlapping outputs, as `[t] * n` does. Give each slot its own"
        " tensor: `[torch.empty_like(t) for _ in range(n)]`.",
    )


def _overlap(tensors: Sequence[torch.Tensor]) -> tuple[int, int] | None:
    spans = sorted([(*span_of(tensor), slot) for slot, tensor in enumerate(tensors)])
    if all(left[1] <= right[0] for left, right in itertools.pairwise(spans)):
        return None
    # Views whose spans overlap may still be disjoint, like the columns of a matrix.
    clusters: list[list[View]] = []
    base = reach = 0
    for start, end, slot in spans:
        if start >= reach:
            base = start
            clusters.append([])
        reach = max(reach, end)
        tensor = tensors[slot]
        if end > start:
            offset = (start - base) // tensor.element_size()
            clusters[-1].append((slot, offset, tuple(tensor.shape), tensor.stride()))
    return next(filter(None, (_shared_element(tuple(c)) for c in clusters if c[1:])), None)


@lru_cache(maxsize=64)
def _shared_element(views: tuple[View, ...]) -> tuple[int, int] | None:
    if _is_regular_tiling(views):
        return None
    for (slot, *view), (other, *other_view) in itertools.pairwise(views):
        if view[0] == other_view[0]:  # The same first element: no need for a map.
            return min(slot, other), max(slot, other)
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
