"""Whether a result says for itself which row is which, so that its order does not matter."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import cache

import torch
from torch import Tensor

from rankguard._compare.evidence import Evidence, as_rows, tolerances_to_try
from rankguard._compare.layouts import UNNAMED
from rankguard._compare.matching import Match
from rankguard._compare.outputs import DUMPED, SAVED
from rankguard._compare.pairs import Pair
from rankguard._compare.results import Result

_NAME_OF_A_KEY = re.compile(r"(?:^|[\W_])(?:u*ids?|idx|index|keys?|names?|paths?|file\w*)$", re.I)
_FILE_NAME = re.compile(r"\w\.[a-zA-Z]\w{1,3}\b")
_MOST_COLUMNS = 32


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
    if not (match.layout.is_of_samples or any(_is_key(each, strictly=False) for each in results)):
        return None
    alike, in_order = [], []
    others = [other for other in results if _may_belong_together(result, other)]
    for other in sorted(others, key=lambda other: not _is_key(other, strictly=False))[
        :_MOST_COLUMNS
    ]:
        pair = matches[other].pair if other in matches else other.pair
        if (axis := _axis_like(pair, match)) is None or _is_copy(result, other):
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

    keys = [each for each in (*alike, result) if _is_key(each, strictly=True)]
    if not (keys or in_order):
        keys = [each for each in (*alike, result) if _is_key(each, strictly=False)]
    if alike and keys:
        is_own = keys[0] is result
        return (
            f"they are the keys of {alike[0].name}"
            if is_own
            else f"they are keyed by {keys[0].name}"
        )
    if alike and not in_order and match.layout.is_of_samples:
        return f"they are in the same order as {alike[0].name}"
    if match.layout is UNNAMED and _is_key(result, strictly=True):
        return "they are ids"
    return None


def _may_belong_together(result: Result, other: Result) -> bool:
    """A result is no key to itself, put out again in another way or in the next epoch."""
    is_another_call = other.id.series == result.id.series and other.id.call != result.id.call
    verbs = {result.series.verb, other.series.verb}
    is_alike = len(verbs) == 1 or verbs == {SAVED, DUMPED}
    return (
        other is not result and is_alike and not is_another_call and len(other.pair.old.values) > 1
    )


def _is_copy(result: Result, other: Result) -> bool:
    """Equal integers or strings under two names may be a good model's guesses, and the truth."""
    same = Pair(result.pair.old, other.pair.old).agreement(None)
    is_suspect = result.name == other.name or result.pair.tolerance(None) > 0
    return is_suspect and same is not None and bool(same.all())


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


@cache
def _is_key(result: Result, strictly: bool) -> bool:
    """Generated texts are all distinct too, so `strictly` a string must look like a key."""
    values = result.pair.old.values
    kinds = set(map(type, values)) if len(result.pair.old.shape) == 1 else None
    if kinds not in ({int}, {str}):
        return False
    if _NAME_OF_A_KEY.search(result.name):  # It may repeat, as for the boxes in one image.
        return True
    looks_like_one = kinds == {int} or not strictly or all(map(_FILE_NAME.search, values))
    return looks_like_one and len(set(values)) == len(values)


def _has_column_of_ids(match: Match) -> bool:
    """Whether, on one rank, just one column rises, and is of integers."""
    rows = as_rows(match.pair.tensors[0], match.axis)
    if not (match.pair.is_numeric and len(match.pair.old.shape) == 2 and rows.shape[1] > 1):
        return False
    rising = rows[:, (rows.diff(dim=0) > 0).all(0)]
    return rising.shape[1] == 1 and torch.equal(rising, rising.round())
