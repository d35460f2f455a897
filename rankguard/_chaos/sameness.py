"""Whether two results are the same, allowing for sums taken in another order."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

from rankguard._runs.tolerances import PYTHON_FLOAT, scale_of, tolerance_for
from rankguard._runs.values import Array

_DECIMAL = re.compile(r"(?<![\w.])(-?\d+\.\d+(?:[eE][-+]?\d+)?)(?![\w])")


def is_same(old: Any, new: Any, tolerance: float | None) -> bool:
    if type(old) is not type(new):
        return bool(old == new)
    if isinstance(old, float):
        return _close([old], [new], tolerance_for(PYTHON_FLOAT, tolerance))
    if isinstance(old, dict):
        return old.keys() == new.keys() and all(is_same(old[k], new[k], tolerance) for k in old)
    if isinstance(old, list | tuple):
        return len(old) == len(new) and all(map(is_same, old, new, [tolerance] * len(old)))
    if not isinstance(old, Array) or (old.dtype, old.shape) != (new.dtype, new.shape):
        return bool(old == new)
    if all(isinstance(value, float) for value in (*old.values, *new.values)):
        return _close(old.values, new.values, tolerance_for(old.dtype, tolerance))
    return bool(old == new)


def _close(before: Sequence[float], after: Sequence[float], tolerance: float) -> bool:
    allowed = tolerance * scale_of(before)
    return all(
        a == b
        or (math.isnan(a) and math.isnan(b))
        or abs(a - b) <= max(allowed, tolerance * abs(a)) < math.inf
        or (_is_residue(a, tolerance) and _is_residue(b, tolerance))
        for a, b in zip(before, after, strict=True)
    )


def _is_residue(value: float, tolerance: float) -> bool:
    """Whether it looks like what rounding leaves of terms that cancel: tiny, and with few bits."""
    return abs(value) < tolerance and (math.frexp(value)[0] * 16).is_integer()


def is_same_line(old: str, new: str, tolerance: float | None) -> bool:
    """The same words, and the same decimal numbers to within rounding."""
    before, after = _DECIMAL.split(old), _DECIMAL.split(new)
    old_numbers, new_numbers = (list(map(float, parts[1::2])) for parts in (before, after))
    return before[::2] == after[::2] and is_same(old_numbers, new_numbers, tolerance)
