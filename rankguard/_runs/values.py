"""A program's value as plain data: scalars, lists, tuples, dicts and `Array`s."""

from __future__ import annotations

import dataclasses
import math
from array import array
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from rankguard._base.text import dtype_name

_CHARACTERS_IN_A_VALUE = 8


@dataclass(frozen=True)
class Array:
    dtype: str
    shape: tuple[int, ...]
    values: Sequence[Any]  # Flat. Complex numbers have a last axis of two.


@dataclass(frozen=True)
class Omitted:
    """Stands for a part of a value that was not kept."""

    reason: str


TOO_LARGE = Omitted("it is past the limit on what is recorded")


class Budget:
    """How many more numbers a process may record."""

    def __init__(self, values: float = math.inf) -> None:
        self._left = values

    def take(self, count: int) -> bool:
        """Nothing gets more than half of the rest, so a checkpoint leaves room for a metric."""
        fits = count <= self._left / 2
        if fits:
            self._left -= count
        return fits


def encode(value: Any, budget: Budget, strict: bool = False) -> Any:
    """An object whose contents cannot be read is `Omitted`, or if `strict` a `TypeError`."""

    def inner(item: Any) -> Any:
        return encode(item, budget, strict)

    if isinstance(value, str):
        return "".join(value) if budget.take(len(value) // _CHARACTERS_IN_A_VALUE) else TOO_LARGE
    if value is None or isinstance(value, bool | Omitted):
        return value
    if isinstance(value, int | float):  # A subclass could not be unpickled outside the program.
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, complex):
        return [float(value.real), float(value.imag)]
    if hasattr(value, "dtype") and hasattr(value, "tolist") and not isinstance(value, type):
        return _encode_array(value, budget, strict)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, SimpleNamespace):
        value = vars(value)
    elif isinstance(value, set | frozenset):
        value = sorted(value, key=repr)
    if isinstance(value, Mapping | list | tuple | deque) and not budget.take(len(value)):
        return TOO_LARGE
    if isinstance(value, Mapping):
        return {k if type(k) in (str, int) else repr(k): inner(v) for k, v in value.items()}
    if isinstance(value, list | tuple | deque):
        return (tuple if isinstance(value, tuple) else list)(map(inner, value))
    if not strict:
        return Omitted(f"a {type(value).__name__} cannot be compared")
    text = repr(value)
    if not isinstance(value, bytes) and ("..." in text or " at 0x" in text):
        raise TypeError(
            f"rankguard.observe cannot compare a {type(value).__name__}, whose repr does not show"
            " its contents: pass its tensors, numbers and strings"
        )
    return inner(text)


def _encode_array(value: Any, budget: Budget, strict: bool) -> Any:
    local = value.to_local() if hasattr(value, "to_local") else value
    shape = tuple(map(int, local.shape))
    if getattr(local, "is_meta", False):
        return Omitted("a tensor on the meta device has no values")
    if not budget.take(math.prod(shape)):
        return TOO_LARGE
    if hasattr(local, "to_dense"):
        local = local.to_dense()
    values = local.reshape(-1).tolist()
    dtype = dtype_name(value.dtype)
    kinds = set(map(type, values))
    if kinds == {complex}:
        parts = [part for number in values for part in (number.real, number.imag)]
        return Array(dtype, (*shape, 2), array("d", parts))
    if kinds == {float} or (kinds == {int} and dtype not in ("uint64", "object")):
        return Array(dtype, shape, array("d" if float in kinds else "q", values))
    if kinds <= {bool, int, float, str, type(None)}:
        return Array(dtype, shape, values)
    return encode(local.tolist(), budget, strict)  # Its items are objects, records or rows.
