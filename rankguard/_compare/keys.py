"""Whether a result says for itself which row is which, so that its order does not matter."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from rankguard._compare.evidence import Evidence, as_rows, tolerances_to_try
from rankguard._compare.layouts import UNNAMED
from rankguard._compare.matching import Match
from rankguard._compare.pairs import Pair
from rankguard._compare.results import Result

_NAME_OF_A_KEY = re.compile(r"(?:^|[\W_])(?:u*ids?|idx|index|keys?|names?|paths?|file\w*)$", re.I)


def reason_order_is_free(
    result: Result,
    results: Sequence[Result],
    matches: Mapping[Result, Match],
    chosen: float | None,
) -> str | None:
    match = matches[result]
    if match.rows is None:
        return None
    if _has_column_of_ids(match):
        return "each row has its own index"
    alike, in_order = [], []
    for other in results:
        pair = matches[other].pair if other in matches else other.pair
        if not _may_belong_together(result, other) or (axis := _axis_like(pair, match)) is None:
            continue
        # Where a result has equal rows, the other's order may be the one that fits both.
        theirs = matches[other].rows if other in matches else None
        if _follows(pair, axis, match.rows, chosen) or (
            theirs is not None
            and matches[other].axis == axis
            and _follows(match.pair, match.axis, theirs, chosen)
        ):
            alike.append(other)
        elif _is_in_order(pair, axis, match.rows, chosen):
            in_order.append(other)

    keys = [each for each in (*alike, result) if _is_key(each, strictly=bool(in_order))]
    if alike and keys:
        return f"they are keyed by {keys[0].name}"
    if alike and not in_order and match.layout.is_of_samples:
        return f"they are in the same order as {alike[0].name}"
    if match.layout is UNNAMED and _is_key(result, strictly=True):
        return "they are ids"
    return None


def _may_belong_together(result: Result, other: Result) -> bool:
    """A result is no key to itself, put out again in another way or in the next epoch."""
    is_another_call = other.id.series == result.id.series and other.id.call != result.id.call
    return other is not result and other.series.verb == result.series.verb and not is_another_call


def _axis_like(pair: Pair, match: Match) -> int | None:
    lengths = match.count, match.pair.new.shape[match.axis]
    axes = list(zip(pair.old.shape, pair.new.shape, strict=False))
    fitting = (axis for axis in (match.axis, 0) if axis < len(axes) and axes[axis] == lengths)
    axis = next(fitting, None)
    has_like_rows = len(pair.old.values) * lengths[1] == len(pair.new.values) * lengths[0]
    return axis if has_like_rows else None


def _follows(pair: Pair, axis: int, rows: Tensor, chosen: float | None) -> bool:
    """Whether it is in that order, and that shows."""
    old, new = (as_rows(tensor, axis) for tensor in pair.tensors)
    in_order = old[torch.arange(len(new)) % len(old)]
    evidence = (Evidence(pair, tolerance) for tolerance in tolerances_to_try(pair, chosen))
    return any(each.weigh(old[rows], new, in_order) for each in evidence)


def _is_in_order(pair: Pair, axis: int, rows: Tensor, chosen: float | None) -> bool:
    """Whether it is as on one rank, where the order `rows` would have shown."""
    old, same = as_rows(pair.tensors[0], axis), pair.agreement(chosen)
    return same is not None and bool(same.all()) and not torch.equal(old[rows], old)


def _is_key(result: Result, strictly: bool) -> bool:
    """Generated texts are all distinct too, so `strictly` a string needs a key's name."""
    array = result.pair.old
    kinds = set(map(type, array.values))
    is_of_keys = kinds == {int} or (
        kinds == {str} and (not strictly or _NAME_OF_A_KEY.search(result.name) is not None)
    )
    return len(array.shape) == 1 and is_of_keys and len(set(array.values)) == len(array.values)


def _has_column_of_ids(match: Match) -> bool:
    rows = as_rows(match.pair.tensors[0], match.axis)
    is_table = match.pair.is_numeric and len(match.pair.old.shape) == 2 and rows.shape[1] > 1
    return is_table and int((rows.diff(dim=0) == 1).all(0).sum()) == 1
