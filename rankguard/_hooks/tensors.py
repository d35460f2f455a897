"""What torch knows of a tensor's memory, and of the writes to it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

# False for a tensor that only wraps another, as those inside `torch.func.grad` do.
has_memory: Callable[[torch.Tensor], bool] = torch._C._has_storage


def version_of(tensor: torch.Tensor) -> int | None:
    """A count of the writes through it and its views. None under inference mode, which has none."""
    return None if tensor.is_inference() else int(tensor._version)


def place_of(tensor: torch.Tensor) -> tuple[object, ...]:
    """Equal for two tensors only if they are the same elements. It keeps no memory alive."""
    return StorageWeakRef(tensor.untyped_storage()), tensor.data_ptr(), tensor.nbytes


def is_used_elsewhere(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether any tensor but these shares memory with one of them."""
    storages = [tensor.untyped_storage() for tensor in tensors]
    ours = Counter(storage._cdata for storage in storages)
    # A storage's Python object counts as one more user.
    return any(torch._C._storage_Use_Count(key) > count + 1 for key, count in ours.items())


def filled_bases(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The tensors that `tensors` are views of, where they leave no part of one out."""
    views: dict[int, list[torch.Tensor]] = {}
    for tensor in tensors:
        if tensor._base is not None:
            views.setdefault(id(tensor._base), []).append(tensor)
    bases = [(same[0]._base, sum(view.nbytes for view in same)) for same in views.values()]
    return [base for base, nbytes in bases if base is not None and base.nbytes == nbytes]


def unwrapped(value: Any) -> Any:
    """The tensor inside a functional collective's result, without waiting for it."""
    return value.elem if type(value).__name__ == "AsyncCollectiveTensor" else value
