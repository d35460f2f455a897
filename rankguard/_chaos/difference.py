"""Whether two runs gave the same results, allowing for sums taken in another order."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from rankguard._runs.observations import OBSERVED, PRINTED
from rankguard._runs.runner import Run
from rankguard._runs.tolerances import PYTHON_FLOAT, scale_of, tolerance_for
from rankguard._runs.values import Array

_GLOO_GREETING = re.compile(r"\[Gloo\] Rank|connected peer ranks")
_DECIMAL = re.compile(r"(?<![\w.])(-?\d+\.\d+(?:[eE][-+]?\d+)?)(?![\w])")

Line = tuple[list[str], list[float]]  # Its decimal numbers, and the text around them.


def difference(baseline: Run, run: Run, tolerance: float | None) -> str | None:
    """The first thing that differs, in words, or None."""
    before, after = _values(baseline, OBSERVED), _values(run, OBSERVED)
    if before or after:
        for rank, name in sorted(before.keys() | after.keys()):
            if not _same(before[rank, name], after[rank, name], tolerance):
                return f"the observed value {name!r} changed on rank {rank}"
        return None
    before, after = _values(baseline, PRINTED), _values(run, PRINTED)
    for key in sorted(before.keys() | after.keys()):
        if not _same_lines(_lines("".join(before[key])), _lines("".join(after[key])), tolerance):
            return f"what rank {key[0]} printed changed"
    old, new = (sorted(_lines(r.stdout)) for r in (baseline, run))  # Many processes share it.
    return None if _same_lines(old, new, tolerance) else "stdout changed"


def _values(run: Run, verb: str) -> defaultdict[tuple[str, str], list[Any]]:
    """By rank and name."""
    values = defaultdict(list)
    for observation in run.observations:
        if observation.verb == verb:
            values[observation.rank, observation.name].append(observation.value)
    return values


def _same(old: Any, new: Any, tolerance: float | None) -> bool:
    if type(old) is not type(new):
        return bool(old == new)
    if isinstance(old, float):
        return _close([old], [new], tolerance_for(PYTHON_FLOAT, tolerance))
    if isinstance(old, dict):
        return old.keys() == new.keys() and all(_same(old[k], new[k], tolerance) for k in old)
    if isinstance(old, list | tuple):
        return len(old) == len(new) and all(map(_same, old, new, [tolerance] * len(old)))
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


def _same_lines(old: list[Line], new: list[Line], tolerance: float | None) -> bool:
    """The same words, and the same decimal numbers to within rounding."""
    return len(old) == len(new) and all(
        words == new_words and _same(numbers, new_numbers, tolerance)
        for (words, numbers), (new_words, new_numbers) in zip(old, new, strict=True)
    )


def _lines(text: str) -> list[Line]:
    # Some versions of gloo write a greeting in pieces, which interleave.
    lines = (line for line in text.splitlines() if line.strip() and not _GLOO_GREETING.search(line))
    pieces = (_DECIMAL.split(line) for line in lines)
    return [(parts[::2], list(map(float, parts[1::2]))) for parts in pieces]
