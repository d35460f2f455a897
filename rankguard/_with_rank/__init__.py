"""Gathers whose messages carry their sender's rank, and so come out right on any backend."""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypeVar

from rankguard._model.taps import gather_taps

if TYPE_CHECKING:
    import torch
    from torch.distributed import ProcessGroup

T = TypeVar("T")


class Gathered(tuple[T, ...]):
    """One value from each member of a group, in group-rank order."""

    global_ranks: tuple[int, ...]

    def __new__(cls, values: Iterable[T], global_ranks: Iterable[int]) -> Gathered[T]:
        gathered = super().__new__(cls, values)
        gathered.global_ranks = tuple(global_ranks)
        return gathered

    def __getnewargs__(self) -> tuple[Any, ...]:
        return tuple(self), self.global_ranks

    @property
    def by_global_rank(self) -> Mapping[int, T]:
        return MappingProxyType(dict(zip(self.global_ranks, self, strict=True)))


def gather_with_rank(
    tensor: torch.Tensor, group: ProcessGroup | None = None, dst: int | None = None
) -> Gathered[torch.Tensor] | None:
    """Gather a tensor from every member of `group`, in group-rank order whatever the backend does.

    Shapes and dtypes may differ between ranks. With `dst`, a global rank, only that rank gets the
    result. Other ranks, and ranks outside the group, get None. A missing or duplicated tag raises
    `RankGuardError`. It works with the guard on or off.
    """
    from rankguard._with_rank.transport import gather_tagged

    result = gather_tagged("gather_with_rank", tensor, group, dst)
    return None if result is None else _tapped(Gathered(*result))


def gather_objects_with_rank(
    obj: Any, group: ProcessGroup | None = None, dst: int | None = None
) -> Gathered[Any] | None:
    """`gather_with_rank` for anything that pickles. Use it only among ranks that you trust."""
    from rankguard._with_rank.transport import bytes_of, gather_tagged, tensor_for

    pickled = tensor_for(pickle.dumps(obj), group)
    result = gather_tagged("gather_objects_with_rank", pickled, group, dst)
    if result is None:
        return None
    return _tapped(Gathered((pickle.loads(bytes_of(tensor)) for tensor in result[0]), result[1]))


def gather_by_index(
    tensor: torch.Tensor,
    indices: torch.Tensor | Iterable[int],
    total: int,
    group: ProcessGroup | None = None,
) -> torch.Tensor | None:
    """Gather every rank's rows into dataset order: row i of the result is sample i's.

    `indices` names the sample of each row of `tensor`, and `total` is the dataset's length. Ranks
    may have different numbers of rows, or none. A sample that comes twice, as a sampler's padding
    does, is kept once. An index that is missing or out of range raises `ValueError` on every rank.
    A rank outside `group` gets None. It works with the guard on or off, and with no job at all.
    """
    from rankguard._with_rank.by_index import gather_rows

    return gather_rows(tensor, indices, total, group)


def _tapped(gathered: Gathered[T]) -> Gathered[T]:
    from rankguard._hooks.sites import find_site

    for tap in gather_taps:
        tap(find_site(), gathered)
    return gathered
