"""A sum's result, which every rank has, is summed again as if each rank had a part.

It misses sums in `backward()`, a first sum that was waited for in C++ or through a future, and a
result that is stacked with other values. It misses a copy of the result on a GPU. On a CPU it does
so if that is a small count or a round number, unless the source shows the copying.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from rankguard._checks.evidence import Comparison
from rankguard._deep.averaging import result_is_averaged
from rankguard._deep.lineage import tensors_behind_the_call
from rankguard._deep.watched import Check, Ending, Watched
from rankguard._exchange.check import LATER
from rankguard._hooks.backward import is_running_backward
from rankguard._hooks.tensors import filled_bases, place_of, version_of
from rankguard._model.call import ALL_REDUCE, REDUCE, REDUCE_SCATTER
from rankguard._model.finding import Problem
from rankguard._model.site import Site
from rankguard._record.group import GroupState
from rankguard._record.readings import download, layouts_of
from rankguard._record.record import Reading, peek
from rankguard._report.source import quoted

_MOST_SUMS = 4096
_FIRST_VALUES = 32
# A count or a flag can equal an earlier total by chance. Values with this many bits hardly do.
_TELLING_BITS = 10
_REMEDY = (
    "Reduce each value once. Look for one tensor under two names, for a helper or a library that"
    " has reduced it already, and for a running total that is reduced in place at each step."
)


class _Sum(NamedTuple):
    digest: Reading
    place: Hashable
    version: int | None
    site: Site
    number: int
    had_parts: bool  # It is not this rank's own input times the number of ranks.

    def is_unchanged_in(self, tensor: torch.Tensor) -> bool:
        return (place_of(tensor), version_of(tensor)) == (self.place, self.version)


@dataclass
class _History:
    """A group's latest sums. Only the host's digests are at hand to look one up by."""

    by_place: dict[Any, _Sum] = field(default_factory=dict)
    by_digest: dict[Any, _Sum] = field(default_factory=dict)

    def add(self, total: _Sum, dtype: torch.dtype) -> None:
        for sums, key in ((self.by_place, total.place), (self.by_digest, (total.digest, dtype))):
            sums.pop(key, None)
            sums[key] = total
            if len(sums) > _MOST_SUMS:
                del sums[next(iter(sums))]


class Sums:
    def __init__(self) -> None:
        self._groups: WeakKeyDictionary[GroupState, _History] = WeakKeyDictionary()

    def check(self, watched: Watched) -> Check:
        call, site = watched.call, watched.call.site
        if call.route.pattern not in (ALL_REDUCE, REDUCE, REDUCE_SCATTER):
            return
        # The chain rule may sum a gradient again, and these libraries scale their own.
        is_gradient = site.by_ddp or site.owner in ("DDP", "FSDP") or is_running_backward()
        if call.reduce_op != "SUM" or is_gradient or not watched.is_settled:
            return
        history = self._groups.setdefault(watched.state, _History())
        repeats = _repeats(watched, history)
        if repeats and result_is_averaged(
            watched.state.group.size
        ):  # As a logger does to any value.
            repeats = []
        parts = [_first_values(tensor, watched) for tensor in watched.outputs]
        yield
        if repeats:
            explain = partial(_problem, [total for total, _ in repeats], watched.state.group.size)
            watched.submit(COMPARISON, partial(_read, repeats), explain)
        if call.route.pattern is ALL_REDUCE and (yield) is Ending.AWAITED:
            for tensor, part in () if watched.is_disturbed else zip(watched.outputs, parts):  # noqa: B905
                history.add(_sum_in(tensor, part, watched), tensor.dtype)


def _sum_in(tensor: torch.Tensor, part: Sequence[float], watched: Watched) -> _Sum:
    digest, size = watched.digest(tensor), watched.state.group.size
    pairs = zip(_first_values(tensor, watched), part, strict=False)
    had_parts = not all(math.isclose(total, own * size, rel_tol=1e-2) for total, own in pairs)
    site = watched.call.site
    return _Sum(digest, place_of(tensor), version_of(tensor), site, watched.number, had_parts)


class _Input(NamedTuple):
    digest: Reading
    is_telling: Reading  # It is not all zeros, which any number of sums leave as they are.
    is_traced: bool  # It is known to come from that sum, and not only to equal it.


def _repeats(watched: Watched, history: _History) -> list[tuple[_Sum, _Input]]:
    """The earlier sums that the call's inputs may be."""
    inputs = watched.inputs
    if watched.call.route.pattern is REDUCE_SCATTER and len(inputs) > 1:
        inputs = [*inputs, *filled_bases(inputs)]
    find = _on_device if watched.call.on_device else _on_host
    found = (find(t, watched, history) for t in inputs if t.dtype is not torch.bool)
    return list(filter(None, found)) if history.by_place else []


def _on_device(
    tensor: torch.Tensor, watched: Watched, past: _History
) -> tuple[_Sum, _Input] | None:
    total = past.by_place.get(place_of(tensor))
    if total is None or not total.is_unchanged_in(tensor):
        return None
    has_version = total.version is not None

    def is_telling() -> torch.Tensor:
        values = tensor
        if not has_version:  # Then a flag may have been filled again with the same value.
            values = tensor[(0,) * (tensor.dim() - 1)].reshape(-1)[:_FIRST_VALUES]
            values = (values != 0) & (values != 1)
        return values.any().long().view(1)

    telling = download(tensor.device, lambda: (has_version, layouts_of([tensor])), is_telling)
    return total, _Input(watched.digest(tensor), telling, True)


def _on_host(tensor: torch.Tensor, watched: Watched, past: _History) -> tuple[_Sum, _Input] | None:
    digest, total = watched.digest(tensor), past.by_place.get(place_of(tensor))
    is_itself = total is not None and total.digest == digest and total.is_unchanged_in(tensor)
    total = total if is_itself else past.by_digest.get((digest, tensor.dtype))
    if total is None or not tensor.any():
        return None
    values = set(_first_values(tensor, watched))
    is_flag = values == {1} or values == {0, 1}
    if is_itself:  # Without a version, a buffer may have been filled again with the same value.
        is_traced = total.version is not None or not is_flag
    else:
        is_traced = not is_flag and any(map(total.is_unchanged_in, tensors_behind_the_call()))
    if is_traced or sum(map(_significant_bits, values)) >= _TELLING_BITS:
        return total, _Input(digest, b"\1", is_traced)
    return None


def _first_values(tensor: torch.Tensor, watched: Watched) -> list[float]:
    if watched.call.on_device or tensor.is_complex() or not tensor.is_contiguous():
        return []
    return tensor.detach().view(-1)[:_FIRST_VALUES].tolist()


def _significant_bits(value: float) -> int:
    whole = abs(value.as_integer_ratio()[0]) if math.isfinite(value) else 0
    return (whole // (whole & -whole)).bit_length() if whole else 0


def _read(repeats: Sequence[tuple[_Sum, _Input]]) -> object:
    found = []
    for index, (total, given) in enumerate(repeats):
        before, now, is_telling = map(peek, (total.digest, given.digest, given.is_telling))
        if before is None or now is None or is_telling is None:
            return LATER
        if before == now and any(is_telling):
            found.append((now, (index, given.is_traced, total.had_parts)))
    return dict(found) or None


def _compare(values: Mapping[int, Any]) -> dict[int, Any]:
    """Equal inputs can add up to a later input by arithmetic alone, as 1 + 1 does to 2."""
    for digest in next(iter(values.values())):
        if all(digest in found for found in values.values()):
            _, traced, had_parts = zip(*(found[digest] for found in values.values()), strict=True)
            if all(traced) or any(had_parts):
                return {rank: found[digest][0] for rank, found in values.items()}
    return {}


def _problem(totals: Sequence[_Sum], size: int, index: int) -> Problem:
    total = totals[index]
    detail = (
        f"on every rank the input is the result of call {total.number}, so this sum is {size}"
        f" times too large. That call was:\n  {quoted(total.site)}"
    )
    return Problem("reduced_twice", "warning", detail, _REMEDY)


COMPARISON = Comparison("sums", _compare)
