"""Takes two values apart in step, down to pairs of arrays that can be compared."""

from __future__ import annotations

import itertools
import math
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from rankguard._runs.tolerances import PYTHON_FLOAT, scale_of, tolerance_for
from rankguard._runs.values import Array, Omitted

Path = tuple[object, ...]

ALONE = Omitted("the other run has nothing like it")
FEW = 8  # Up to this many items are each a thing of their own. More are the rows of one.
_ENTRIES_OF_A_TABLE = 16
_NUMBERS = {bool, int, float, type(None)}
_SCALARS = _NUMBERS | {str}
_EXACT_IN_A_FLOAT = 2**53
_NOT_FINITE = {"nan": -7e299, "posinf": 8e299, "neginf": -8e299}


@dataclass(frozen=True, eq=False)
class Pair:
    old: Array
    new: Array
    joined: Pair | None = None  # The same lists, if their items are batches and not rows.

    @cached_property
    def is_numeric(self) -> bool:
        sides = [side.values for side in (self.old, self.new) if not _is_of_floats(side)]
        values = list(itertools.chain(*sides))
        integers = (value for value in values if type(value) is int)
        is_exact = max(map(abs, integers), default=0) < _EXACT_IN_A_FLOAT
        return is_exact and set(map(type, values)) <= _NUMBERS

    @cached_property
    def tensors(self) -> tuple[Tensor, Tensor]:
        """Both as finite float64. Anything but numbers is numbered, in order of appearance."""
        codes: dict[Any, int] = {}

        def tensor(side: Array) -> Tensor:
            values = side.values
            if not self.is_numeric:
                values = [codes.setdefault(value, len(codes)) for value in values]
            elif not _is_of_floats(side):
                values = [math.nan if value is None else value for value in values]
            return float_tensor(values).nan_to_num(**_NOT_FINITE).view(side.shape)

        return tensor(self.old), tensor(self.new)

    @cached_property
    def scale(self) -> float:
        sizes = self.tensors[0].abs().flatten()
        sizes = sizes[(sizes > 0) & (sizes < -_NOT_FINITE["nan"])]
        largest = sizes.topk(min(1, len(sizes))).values
        return scale_of([*largest.tolist(), *sizes[:: len(sizes) // 4096 + 1].tolist()])

    def tolerance(self, chosen: float | None) -> float:
        """It is 0 for integers and strings."""
        own = max(tolerance_for(side.dtype, None) for side in (self.old, self.new))
        return (chosen or own) if own and self.is_numeric else 0.0

    def near(self, first: Tensor, second: Tensor, tolerance: float) -> Tensor:
        return (first - second).abs() <= tolerance * first.abs().clamp(min=self.scale)

    def agreement(self, chosen: float | None) -> Tensor | None:
        """Which elements are the same in both, or None if the shapes differ."""
        if self.old.shape != self.new.shape:
            return None
        return self.near(*self.tensors, self.tolerance(chosen))


def align(old: Any, new: Any, path: Path = ()) -> Iterator[tuple[Path, Pair | Omitted]]:
    omitted = (item for side in (old, new) for item in _items(side) if isinstance(item, Omitted))
    if (reason := next(omitted, None)) is not None:
        yield path, reason
    elif isinstance(old, dict) and isinstance(new, dict):
        yield from _align_dicts(old, new, path)
    elif isinstance(old, list | tuple) and isinstance(new, list | tuple) and old and new:
        yield from _align_lists(old, new, path)
    elif (old_array := as_array(old)) and (new_array := as_array(new)):
        if old_array.values or new_array.values:
            yield path, Pair(old_array, new_array)
    else:
        yield path, _unlike(old, new)


def as_array(value: Any) -> Array | None:
    """None unless it is a scalar, an array, or a list of those that have one shape."""
    if isinstance(value, Array):
        return value
    if type(value) in _SCALARS:
        return Array(PYTHON_FLOAT if type(value) is float else "object", (), [value])
    if not isinstance(value, list | tuple):
        return None
    if (kinds := set(map(type, value))) <= _SCALARS:
        return Array(PYTHON_FLOAT if float in kinds else "object", (len(value),), list(value))
    rows = _arrays(value)
    if not rows or len({row.shape for row in rows}) > 1:
        return None
    return _end_to_end(rows, (len(rows), *rows[0].shape))


def float_tensor(values: Sequence[float]) -> Tensor:
    packed = array("d", values)
    return torch.frombuffer(packed, dtype=torch.float64) if packed else torch.empty(0).double()


def _is_of_floats(side: Array) -> bool:
    return isinstance(side.values, array) and side.values.typecode == "d"


def _items(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list) and len(value) > FEW else [value]


def _align_dicts(
    old: dict[Any, Any], new: dict[Any, Any], path: Path
) -> Iterator[tuple[Path, Pair | Omitted]]:
    if old.keys() == new.keys() and _is_table(old):
        yield (*path, "keys"), Pair(keys := Array("object", (len(old),), list(map(str, old))), keys)
        yield from align(list(old.values()), [new[key] for key in old], path)
        return
    for key in old | new:
        if key in old and key in new:
            yield from align(old[key], new[key], (*path, key))
        else:
            yield (*path, key), ALONE


def _is_table(entries: dict[Any, Any]) -> bool:
    """Whether it has one like value for each sample, as a state dict has not."""
    values = entries.values()
    forms = {value.shape if isinstance(value, Array) else type(value) for value in values}
    has_matrices = any(isinstance(value, Array) and len(value.shape) > 1 for value in values)
    return len(entries) >= _ENTRIES_OF_A_TABLE and len(forms) == 1 and not has_matrices


def _align_lists(
    old: Sequence[Any], new: Sequence[Any], path: Path
) -> Iterator[tuple[Path, Pair | Omitted]]:
    items, is_as_long = [*old, *new], len(old) == len(new)
    is_flat = set(map(type, items)) <= _SCALARS and not isinstance(old, tuple)
    if is_as_long and len(old) <= FEW and not is_flat:
        pass
    elif (names := _shared_fields(items)) is not None:
        for name in names:
            yield from align([r[name] for r in old], [r[name] for r in new], (*path, name))
        return
    elif pair := _as_rows(old, new):
        yield path, pair
        return
    if not is_as_long:
        yield path, _unlike(old, new)
    for at in range(len(old) if is_as_long else 0):
        yield from align(old[at], new[at], (*path, at))


def _shared_fields(items: Sequence[Any]) -> Sequence[Any] | None:
    """If the items are records, the keys or positions that they all have."""
    if all(isinstance(item, dict) for item in items):
        return [key for key in items[0] if all(key in item for item in items)] or None
    if not all(isinstance(item, list | tuple) for item in items):
        return None
    kinds = set(map(type, first := items[0]))
    is_record = isinstance(first, tuple) or len(kinds) > 1 or kinds == {str}
    is_narrow = len(first) <= FEW and all(len(item) == len(first) for item in items)
    return range(len(first)) if is_record and is_narrow else None


def _as_rows(old: Sequence[Any], new: Sequence[Any]) -> Pair | None:
    if set(map(type, (*old, *new))) <= _SCALARS:
        return Pair(*_arrays([old, new]))
    olds, news = _arrays(old), _arrays(new)
    shapes = {row.shape for row in (*olds, *news)}
    if not (olds and news):
        return None
    joined = None
    if len(olds) > 1 and () not in shapes and len({shape[1:] for shape in shapes}) == 1:
        joined = Pair(_joined(olds), _joined(news))
    if len(shapes) == 1:
        stacked = (_end_to_end(rows, (len(rows), *rows[0].shape)) for rows in (olds, news))
        return Pair(next(stacked), next(stacked), joined)
    if len(olds) > FEW and {len(shape) for shape in shapes} == {1}:
        return Pair(_summed_up(olds), _summed_up(news), joined)
    return joined


def _arrays(values: Sequence[Any]) -> list[Any]:
    """Each as an array, or none at all."""
    arrays = list(map(as_array, values))
    return arrays if all(arrays) else []


def _joined(batches: Sequence[Array]) -> Array:
    return _end_to_end(batches, (sum(b.shape[0] for b in batches), *batches[0].shape[1:]))


def _summed_up(rows: Sequence[Array]) -> Array:
    """Rows of unequal lengths, such as token ids: each as its text, or by sums of its floats."""
    if not any(tolerance_for(row.dtype, None) for row in rows):
        return Array("object", (len(rows),), [repr(list(row.values)) for row in rows])
    sums = [
        Array(row.dtype, (FEW,), [sum(filter(_is_float, row.values[at::FEW])) for at in range(FEW)])
        for row in rows
    ]
    return _end_to_end(sums, (len(rows), FEW))


def _is_float(value: Any) -> bool:
    return isinstance(value, float)


def _end_to_end(parts: Sequence[Array], shape: tuple[int, ...]) -> Array:
    dtype = max({part.dtype for part in parts}, key=lambda name: (tolerance_for(name, None), name))
    return Array(dtype, shape, [value for part in parts for value in part.values])


def _unlike(old: Any, new: Any) -> Pair:
    def form(value: Any) -> Array:
        size = f" of {len(value):,}" if isinstance(value, list | tuple | dict) else ""
        return Array("object", (), [f"a {type(value).__name__.lower()}{size}"])

    return Pair(form(old), form(new))
