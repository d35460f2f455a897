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


def difference(baseline: Run, run: Run, tolerance: float | None) -> str | None:
    """The first thing that differs, in words, or None."""
    if baseline.observed or run.observed:
        for rank, name in sorted(baseline.observed.keys() | run.observed.keys()):
            before, after = (r.observed.get((rank, name), []) for r in (baseline, run))
            if not _same({"items": before}, {"items": after}, tolerance):
                return f"the observed value {name!r} changed on rank {rank}"
        return None
    for rank in sorted(baseline.printed.keys() | run.printed.keys()):
        if not _same_text(baseline.printed.get(rank, ""), run.printed.get(rank, ""), tolerance):
            return f"what rank {rank} printed changed"
    return None if _same_text(baseline.stdout, run.stdout, tolerance) else "stdout changed"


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
    # An element near zero may be a sum of large ones, so the largest sets the scale.
    allowed = tolerance * max((abs(x) for x in before if math.isfinite(x)), default=0.0)
    return all(
        a == b or abs(a - b) <= allowed or (math.isnan(a) and math.isnan(b))
        for a, b in zip(before, after, strict=True)
    )


def _same_text(before: str, after: str, tolerance: float | None) -> bool:
    """The same lines in any order, with the same decimal numbers to within rounding."""
    old, new = _lines(before), _lines(after)
    return len(old) == len(new) and all(
        words == new_words and _same({"items": numbers}, {"items": new_numbers}, tolerance)
        for (words, numbers), (new_words, new_numbers) in zip(old, new, strict=True)
    )


def _lines(text: str) -> list[tuple[list[str], list[float]]]:
    # Some versions of gloo write a greeting in pieces, which interleave.
    lines = (line for line in text.splitlines() if line.strip() and not _GLOO_GREETING.search(line))
    pieces = (_DECIMAL.split(line) for line in lines)
    return sorted((parts[::2], list(map(float, parts[1::2]))) for parts in pieces)
