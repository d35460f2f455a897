"""Checks a reduce-scatter's output against samples that were reduced separately."""

from __future__ import annotations

from collections.abc import Sequence

from rankguard import _reasons as reasons
from rankguard._checks.evidence import Evidence, Verdict
from rankguard._checks.strides import blame_strides
from rankguard._finding import Problem

SAMPLED_OPS = ("SUM", "AVG", "MIN", "MAX")

Table = Sequence[Sequence[float]]


def check_reduction(
    evidence: Evidence, flags: Sequence[int], held: Sequence[float], reduced: Sequence[Table]
) -> Verdict:
    """Verified only if the output fits this rank's chunk and the samples rule out all others."""
    if evidence.reduce_op not in SAMPLED_OPS:
        return Verdict([], reasons.REDUCE_OP)
    group = evidence.group
    fits = [_fits(evidence, held, *chunk) for chunk in zip(*reduced, strict=True)]
    if fits[group.rank] is not False:
        alone = fits[group.rank] and fits.count(False) == group.size - 1
        return Verdict([], None if alone else reasons.LOOKALIKE_CHUNKS)

    owners = [rank for rank, fit in enumerate(fits) if fit]
    doctor = "Run `rankguard doctor` on these nodes."
    if not owners:
        detail = "the output is not the reduction of the chunks sent to this rank"
        remedy = blame_strides(evidence, evidence.senders, flags) or (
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
    evidence: Evidence, held: Sequence[float], values: Sequence[float], magnitudes: Sequence[float]
) -> bool | None:
    """None when no position can be judged."""
    size, reduce_op = evidence.group.size, evidence.reduce_op
    scale = {"AVG": 1 / size, "MIN": -1}.get(reduce_op, 1)
    fits = None
    for got, value, magnitude, precision in zip(
        held, values, magnitudes, evidence.precisions, strict=True
    ):
        # Rounding in any order of summation stays within this.
        error = size * (precision.eps * magnitude + precision.tiny)
        if not magnitude + error <= precision.largest:
            continue  # It may have overflowed.
        truncation = size * (precision.integral and reduce_op == "AVG")
        if not abs(got - value * scale) <= error * abs(scale) + size * precision.tiny + truncation:
            return False
        fits = True
    return fits
