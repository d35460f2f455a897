"""Checks a reduce-scatter's output against samples that were reduced separately.

Its output has no single sender. So each rank takes the values at 16 fixed positions of a chunk, and
at two or more in each tensor of a coalesced call, and the collector reduces them in float64. The
output must match within `size * (eps * sum(|x|) + tiny)`, at every position that cannot have
overflowed. Samples fit no hash, so they are rationed: a call samples at most 16 receivers, in
rotating blocks, and a job at most 256 chunks a call on average.
"""

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rankguard._checks.strides import blame_strides
from rankguard._model import reasons
from rankguard._model.finding import Problem, Verdict

if TYPE_CHECKING:
    from rankguard._checks.tags import Tags
    from rankguard._record.plan import Plan

SAMPLED_OPS = ("SUM", "AVG", "MIN", "MAX")


def reduce_samples(samples: Sequence[bytes], reduce_op: str) -> tuple[bytes, bytes]:
    """From each sender's samples: their reduction, and the magnitude that bounds its rounding."""
    columns = list(zip(*(array("d", row) for row in samples), strict=True))
    values = map({"MIN": min, "MAX": max}.get(reduce_op, sum), columns)
    magnitudes = [sum(map(abs, column)) for column in columns]
    if reduce_op in ("MIN", "MAX"):
        # Nothing is added up. A NaN must still show, and `max` hides it.
        pairs = zip(magnitudes, columns, strict=True)
        magnitudes = [total if math.isnan(total) else max(map(abs, c)) for total, c in pairs]
    return array("d", values).tobytes(), array("d", magnitudes).tobytes()


def check_reduction(plan: Plan, tags: Tags, held: bytes) -> Verdict:
    """Verified only if the output fits this rank's chunk, and none of the other sampled ones."""
    if plan.reduce_op not in SAMPLED_OPS:
        return Verdict([], reasons.REDUCE_OP)
    group, output = plan.group, array("d", held)
    values, magnitudes = (array("d", table) for table in tags.reduced)
    rows = (slice(at, at + len(output)) for at in range(0, len(values), len(output)))
    fits = {
        rank: _fits(plan, output, values[row], magnitudes[row])
        for rank, row in enumerate(rows, tags.first_receiver)
    }
    if fits[group.rank] is not False:
        alone = fits[group.rank] and list(fits.values()).count(False) == len(fits) - 1
        return Verdict([], None if alone else reasons.LOOKALIKE_CHUNKS)

    owners = [rank for rank, fit in fits.items() if fit]
    doctor = "Run `rankguard doctor` on these nodes."
    if not owners:
        detail = "the output is not the reduction of the chunks sent to this rank"
        remedy = blame_strides(plan, plan.senders, tags.strided) or (
            "Either the ranks gave different reduce ops, or the program wrote to this call's input"
            f" or output while it was in flight, or the backend damaged the data. {doctor}"
        )
        return Verdict([Problem("content_mismatch", "error", detail, remedy, (None,))])
    owner = None if owners[1:] else owners[0]
    whose = "another rank" if owner is None else group.describe(owner)
    detail = f"the output holds the reduced chunk that was meant for {whose}"
    remedy = f"The backend delivered the chunks to the wrong ranks. {doctor}"
    return Verdict([Problem("order_mismatch", "error", detail, remedy, (owner,))])


def _fits(
    plan: Plan, held: Sequence[float], values: Sequence[float], magnitudes: Sequence[float]
) -> bool | None:
    """None when no position can be judged."""
    size, reduce_op = plan.group.size, plan.reduce_op
    scale = 1 / size if reduce_op == "AVG" else 1
    fits = None
    for got, value, magnitude, precision in zip(
        held, values, magnitudes, plan.precisions, strict=True
    ):
        # Rounding in any order of summation stays within this.
        error = size * (precision.eps * magnitude + precision.tiny)
        if not magnitude + error <= precision.largest:
            continue  # It may have overflowed.
        truncation = size if precision.integral and reduce_op == "AVG" else 0
        if not abs(got - value * scale) <= error * scale + size * precision.tiny + truncation:
            return False
        fits = True
    return fits
