"""How far two floats may differ because their sums were taken in another order."""

from __future__ import annotations

import math
from collections.abc import Iterable

# Relative to the largest magnitude in a value.
_TOLERANCES = {
    "float64": 2.0**-40,
    "complex128": 2.0**-40,
    "float32": 2.0**-16,
    "complex64": 2.0**-16,
    "float16": 2.0**-7,
    "bfloat16": 2.0**-5,
}
PYTHON_FLOAT = "float32"  # It has usually been one.


def tolerance_for(dtype: str, chosen: float | None) -> float:
    """`chosen` is the user's, which holds for every dtype."""
    return _TOLERANCES.get(dtype, 0.0) if chosen is None else chosen


def scale_of(values: Iterable[float]) -> float:
    """An element near zero may be a sum of large ones, so the largest counts. A mask does not."""
    sizes = sorted(abs(x) for x in values if x and math.isfinite(x))
    return max((size for size in sizes if size <= sizes[len(sizes) // 4] * 2**20), default=0.0)
