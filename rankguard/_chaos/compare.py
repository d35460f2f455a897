"""Whether two runs gave the same results, allowing for sums taken in another order."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

from rankguard._chaos.runs import Run

# Relative to the largest magnitude in a value. A Python float has usually been a float32.
_TOLERANCES = {
    "float64": 2.0**-40,
    "complex128": 2.0**-40,
    "float32": 2.0**-16,
    "complex64": 2.0**-16,
    "float16": 2.0**-7,
    "bfloat16": 2.0**-5,
}
_GLOO_GREETING = re.compile(r"\[Gloo\] Rank|connected peer ranks")
_DECIMAL = re.compile(r"(?<![\w.])(-?\d+\.\d+(?:[eE][-+]?\d+)?)(?![\w])")

Line = tuple[list[str], list[float]]  # Its decimal numbers, and the text around them.


def difference(baseline: Run, run: Run, tolerance: float | None) -> str | None:
    """The first thing that differs, in words, or None."""
    if baseline.observed or run.observed:
        for rank, name in sorted(baseline.observed.keys() | run.observed.keys()):
            before, after = (r.observed.get((rank, name), []) for r in (baseline, run))
            if not _same({"items": before}, {"items": after}, tolerance):
                return f"the observed value {name!r} changed on rank {rank}"
        return None
    for rank in sorted(baseline.printed.keys() | run.printed.keys()):
        old, new = (_lines(r.printed.get(rank, "")) for r in (baseline, run))
        if not _same_lines(old, new, tolerance):
            return f"what rank {rank} printed changed"
    old, new = (sorted(_lines(r.stdout)) for r in (baseline, run))  # Many processes share it.
    return None if _same_lines(old, new, tolerance) else "stdout changed"


def _same(before: Any, after: Any, tolerance: float | None) -> bool:
    if isinstance(before, float) and isinstance(after, float):
        return _close([before], [after], _TOLERANCES["float32"] if tolerance is None else tolerance)
    if not (isinstance(before, dict) and isinstance(after, dict) and before.keys() == after.keys()):
        return bool(before == after)
    if "items" in before:
        old, new = before["items"], after["items"]
        return len(old) == len(new) and all(map(_same, old, new, [tolerance] * len(old)))
    old, new = before["array"], after["array"]
    if (old["dtype"], old["shape"]) != (new["dtype"], new["shape"]):
        return False
    if not all(isinstance(value, float) for value in old["values"] + new["values"]):
        return bool(old["values"] == new["values"])
    allowed = _TOLERANCES.get(old["dtype"], 0.0) if tolerance is None else tolerance
    return _close(old["values"], new["values"], allowed)


def _close(before: Sequence[float], after: Sequence[float], tolerance: float) -> bool:
    allowed = tolerance * _scale(before)
    return all(
        a == b
        or (math.isnan(a) and math.isnan(b))
        or abs(a - b) <= max(allowed, tolerance * abs(a)) < math.inf
        or (_is_residue(a, tolerance) and _is_residue(b, tolerance))
        for a, b in zip(before, after, strict=True)
    )


def _scale(values: Sequence[float]) -> float:
    """An element near zero may be a sum of large ones, so the largest counts. A mask does not."""
    sizes = sorted(abs(x) for x in values if x and math.isfinite(x))
    return max((size for size in sizes if size <= sizes[len(sizes) // 4] * 2**20), default=0.0)


def _is_residue(value: float, tolerance: float) -> bool:
    """Whether it looks like what rounding leaves of terms that cancel: tiny, and with few bits."""
    return abs(value) < tolerance and (math.frexp(value)[0] * 16).is_integer()


def _same_lines(old: list[Line], new: list[Line], tolerance: float | None) -> bool:
    """The same words, and the same decimal numbers to within rounding."""
    return len(old) == len(new) and all(
        words == new_words and _same({"items": numbers}, {"items": new_numbers}, tolerance)
        for (words, numbers), (new_words, new_numbers) in zip(old, new, strict=True)
    )


def _lines(text: str) -> list[Line]:
    # Some versions of gloo write a greeting in pieces, which interleave.
    lines = (line for line in text.splitlines() if line.strip() and not _GLOO_GREETING.search(line))
    pieces = (_DECIMAL.split(line) for line in lines)
    return [(parts[::2], list(map(float, parts[1::2]))) for parts in pieces]
