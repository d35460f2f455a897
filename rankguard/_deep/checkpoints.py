"""A distributed checkpoint keeps a plain value from one rank only, though the ranks' differ.

It misses a planner of the program's own, objects other than tensors, numbers and text, and values
after the first 4,096. A batch norm's statistics are left out on purpose.
"""

from __future__ import annotations

import io
import math
from collections.abc import Mapping
from functools import partial
from typing import Any

from xxhash import xxh3_64_digest

from rankguard._base.text import first_few, printable
from rankguard._checks.evidence import Comparison, Evidence
from rankguard._digests.host import host_digests
from rankguard._hooks.frameworks.dtensor import is_dtensor
from rankguard._hooks.runtime import no_torch_modes
from rankguard._hooks.sites import find_site
from rankguard._model.call import Chunks
from rankguard._model.finding import Problem
from rankguard._record.values import as_flat
from rankguard._training.job import Job
from rankguard._training.readings import readable

_MOST_VALUES = 4096
_NUMBERS, _ROUNDING = 4, 1e-5
# Each rank has its own statistics for a batch norm, and DDP too keeps only those of one.
_ANY_RANKS_WILL_DO = "running_mean", "running_var", "num_batches_tracked"
_PLAIN = str, bytes, int, float, bool, type(None)
_REMEDY = (
    "After a load, every rank has the one value that was kept. Put the rank into the key, as in"
    ' `f"loader_{rank}"`, or save a DTensor.'
)


def check_checkpoint(flat: Mapping[str, Any], process_group: Any, job: Job) -> None:
    """`flat` has been saved by all ranks of the group, so its tensors can be read with no wait."""
    if (state := job.checked_state(process_group, "cpu")) is None:
        return
    names: dict[bytes, str] = {}
    value: dict[bytes, Any] = {}
    with no_torch_modes():
        for name, each in flat.items():
            if len(value) < _MOST_VALUES and not name.endswith(_ANY_RANKS_WILL_DO):
                key = xxh3_64_digest(ascii(name).encode())
                if (described := _describe(each)) is not None:
                    names[key], value[key] = name, described
    channel = state.channels.get(COMPARISON.name)
    explain = partial(_problem, names)
    evidence = Evidence(COMPARISON, lambda: value, explain, "checkpoint.save", find_site())
    evidence.submit(channel, number := channel.reached + 1)
    channel.reached = number


def _describe(value: Any) -> tuple[bytes, tuple[float, ...]] | None:
    """A digest and a few floats. None for what is sharded, or cannot be read without its code."""
    if isinstance(value, io.BytesIO):
        value = value.getvalue()
    if _is_plain(value):
        return xxh3_64_digest(ascii(value).encode()), (value,) if type(value) is float else ()
    if is_dtensor(value) or (tensor := readable(value, is_dense=False)) is None:
        return None
    numbers = as_flat(tensor)[:_NUMBERS].tolist() if tensor.is_floating_point() else []
    return host_digests([Chunks([tensor], ())]), tuple(numbers)


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if type(value) in (list, tuple) else type(value) in _PLAIN


def _compare(values: Mapping[int, Any]) -> dict[int, Any]:
    first: dict[bytes, Any] = {}
    differing: dict[bytes, None] = {}
    for table in values.values():
        for key, described in table.items():
            if _differs(first.setdefault(key, described), described):
                differing[key] = None
    concerned = {rank: [key for key in differing if key in table] for rank, table in values.items()}
    return {rank: (keys[:4], len(keys)) for rank, keys in concerned.items() if keys}


def _differs(one: tuple[bytes, tuple[float, ...]], other: tuple[bytes, tuple[float, ...]]) -> bool:
    if one[0] == other[0]:
        return False
    is_near = len(one[1]) == len(other[1]) and one[1] != other[1]
    return not (is_near and math.dist(one[1], other[1]) <= _ROUNDING * math.hypot(*one[1]))


def _problem(names: Mapping[bytes, str], result: tuple[list[bytes], int]) -> Problem:
    keys, count = result
    shown = first_few([names[key] for key in keys] + [""] * (count - len(keys)), separator=", ")
    detail = f"the checkpoint keeps only one rank's value of these, but the ranks' differ: {shown}"
    return Problem("replica_mismatch", "warning", printable(detail), _REMEDY)


COMPARISON = Comparison("checkpoints", _compare)
