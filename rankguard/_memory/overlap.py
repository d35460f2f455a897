"""Whether tensors share memory."""

from __future__ import annotations

import itertools
import math
import operator
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

import torch

from rankguard._model.call import Parts, Span, span_of, tensors_of

# A view's place in the list, offset, shape and strides, with offset and strides in elements.
View = tuple[int, int, tuple[int, ...], tuple[int, ...]]
# Its shape and strides.
Layout = tuple[tuple[int, ...], tuple[int, ...]]


def extent_of(tensors: Sequence[torch.Tensor]) -> Span:
    """The least span that holds them all."""
    spans = list(map(span_of, _with_elements(tensors)))
    return (min(spans)[0], max(end for _, end in spans)) if spans else (0, 0)


def spans_meet(span: Span, other: Span) -> bool:
    return span[0] < other[1] and other[0] < span[1]


def is_within(span: Span, outer: Span) -> bool:
    return outer[0] <= span[0] and span[1] <= outer[1]


def share_memory(left: Sequence[torch.Tensor], right: Sequence[torch.Tensor]) -> bool:
    """Whether the two sides' memory meets. Overlap within one side may count, if they are close."""
    ours, theirs = (sorted(map(span_of, _with_elements(side))) for side in (left, right))
    i = j = 0
    while i < len(ours) and j < len(theirs):
        if ours[i][1] <= theirs[j][0]:
            i += 1
        elif theirs[j][1] <= ours[i][0]:
            j += 1
        else:
            return find_overlap([*_with_elements(left), *_with_elements(right)]) is not None
    return False


def _with_elements(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor for tensor in tensors if tensor.layout is torch.strided and tensor.numel()]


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
    for index, view in enumerate(views):
        for other in views[index + 1 :]:
            if _meet(other[1] - view[1], view[2:], other[2:]):
                return min(view[0], other[0]), max(view[0], other[0])
    return None


@lru_cache(maxsize=4096)
def _meet(distance: int, first: Layout, second: Layout) -> bool:
    """Whether two views, the second `distance` elements after the first, share an element."""
    # They do if the first's index times its strides, less the second's, can come to `distance`.
    # Counting the second's indices from their ends makes every term positive.
    steps: Counter[int] = Counter()
    for count, stride in (*zip(*first, strict=True), *zip(*second, strict=True)):
        steps[stride] += count - 1
    terms = sorted(((s, most) for s, most in steps.items() if s and most), reverse=True)
    return _adds_up(distance + sum((n - 1) * s for n, s in zip(*second, strict=True)), terms)


def _adds_up(total: int, terms: list[tuple[int, int]]) -> bool:
    """Whether `total` is a sum of the terms' strides, each taken at most its number of times."""
    if not terms:
        return total == 0
    if total % math.gcd(*(stride for stride, _ in terms)):
        return False
    (stride, most), *rest = terms
    least = max(-((sum(s * n for s, n in rest) - total) // stride), 0)
    counts = range(least, min(most, total // stride) + 1)
    return any(_adds_up(total - count * stride, rest) for count in counts)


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


def find_aliased_slots(parts: Parts) -> str | None:
    """Two outputs that share memory, in words."""
    tensors = tensors_of(parts)
    if len(tensors) < 2 or not (pair := find_overlap(tensors)):
        return None
    return "two tensors" if len(parts) > 1 else f"slots {pair[0]} and {pair[1]}"
