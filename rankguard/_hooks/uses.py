"""Whether one of torch's functions has read or written a tensor's elements.

It is told from the function's name and its result. Where those leave doubt, it has done neither.
"""

from __future__ import annotations

import enum
import sys
from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from rankguard._hooks.sites import frames_from, is_within, module_of


class Use(enum.Enum):
    NONE = enum.auto()
    READ = enum.auto()
    READ_SOME = enum.auto()
    WRITE = enum.auto()
    WRITE_SOME = enum.auto()

    @property
    def is_partial(self) -> bool:
        return self in (Use.READ_SOME, Use.WRITE_SOME)

    @property
    def writes(self) -> bool:
        return self in (Use.WRITE, Use.WRITE_SOME)


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These change or return only a tensor's description.
_NO_ELEMENTS = _names(
    "__get__ __set__ __delete__ as_strided_ detach_ rename_ requires_grad_ resize_ resize_as_ set_"
    " share_memory_ squeeze_ swapaxes_ swapdims_ t_ transpose_ unsqueeze_ new grad _shape_as_tensor"
)
# These take no more than a shape, a dtype or a device from the arguments after their first.
_LIKE_ANOTHER = _names("expand_as reshape_as to type_as view_as")
_READS_TO_PYTHON = _names(
    "__bool__ __complex__ __contains__ __float__ __format__ __index__ __int__ __reduce_ex__"
    " __repr__ _local_scalar_dense allclose equal is_nonzero item tolist"
)
_IN_PLACE_OPERATORS = _names(
    "__iadd__ __iand__ __idiv__ __ifloordiv__ __ilshift__ __imod__ __imul__ __ior__ __ipow__"
    " __irshift__ __isub__ __itruediv__ __ixor__ __setitem__"
)
_BY_INDEX = _names(
    "__getitem__ __setitem__ embedding gather index_select masked_select narrow_copy take"
)


def name_of(function: Any) -> str:
    return str(getattr(function, "__name__", "")).partition(".")[0]  # An op's has its overload.


def use_of(
    tensor: torch.Tensor,
    function: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    results: Sequence[Any],
    is_viewed: bool,
) -> Use:
    """`is_viewed` says that some result shares the tensor's memory."""
    name = name_of(function)
    if name in _NO_ELEMENTS or _is_collective(function) or _is_shallow_copy(name):
        return Use.NONE
    is_first = _is_among(tensor, args[:1] or list(kwargs.values())[:1])
    is_in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
    is_in_place |= kwargs.get("inplace") is True
    if (is_in_place and is_first) or _is_among(tensor, kwargs.get("out")):
        return Use.WRITE_SOME if name in _BY_INDEX else Use.WRITE
    is_a_model = name.endswith("_like") or name.startswith("new_")
    if is_viewed or (is_a_model if is_first else name in _LIKE_ANOTHER):
        return Use.NONE
    has_values = any(isinstance(r, torch.Tensor) and r.numel() and not r.is_meta for r in results)
    if has_values or is_in_place or name in _READS_TO_PYTHON:
        return Use.READ_SOME if name in _BY_INDEX else Use.READ
    return Use.NONE


def _is_among(tensor: torch.Tensor, arguments: Any) -> bool:
    return any(leaf is tensor for leaf in tree_leaves(arguments))


def _is_shallow_copy(name: str) -> bool:
    """`copy.copy` goes the way of a pickle, but only makes a view."""
    frames = frames_from(sys._getframe(1)) if name == "__reduce_ex__" else []
    callers = (f for f in frames if not is_within(module_of(f), ("rankguard", "torch")))
    return any((module_of(f), f.f_code.co_name) == ("copy", "copy") for f in islice(callers, 1))


def _is_collective(function: Any) -> bool:
    """Those are judged at the dispatcher, where their backend is known."""
    module = str(getattr(function, "__module__", ""))
    return module.endswith(".distributed_c10d") or getattr(function, "namespace", "") == "c10d"
