"""Runs the checks on one call, and decides which of them explains what went wrong."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rankguard import _reasons as reasons
from rankguard._checks.aliasing import aliased_output
from rankguard._checks.evidence import Evidence, Verdict
from rankguard._checks.forms import check_forms
from rankguard._checks.labels import check_labels
from rankguard._checks.reduction import check_reduction
from rankguard._checks.slots import check_slots
from rankguard._tags.layout import PRESENT, SEQUENCE_MASK, UNREADABLE, Tags


def judge(evidence: Evidence, tags: Tags, held: Sequence[Any], reduced: Any = None) -> Verdict:
    """`held` has each slot's digest or, for a reduce-scatter, the output's samples."""
    flags = set(tags.flags)
    if (
        tags.senders != tuple(evidence.senders)
        or tags.sequences.count(evidence.sequence & SEQUENCE_MASK) != len(tags.senders)
        or not all(flag & PRESENT for flag in flags)
    ):
        return Verdict([], reasons.DAMAGED_TAGS)

    problems = check_labels(evidence, tags)
    if any(flag & UNREADABLE for flag in flags):
        return Verdict(problems, reasons.PEER_UNREADABLE)

    misread = check_forms(evidence, tags)
    problems += misread
    if any(problem.severity == "error" for problem in misread):
        return Verdict(problems)  # The contents cannot match, and this is why.

    if evidence.route.pattern.reduces:
        verdict = check_reduction(evidence, tags.flags, held[0], reduced)
        verdict.problems[:0] = problems
        return verdict

    wrong = check_slots(evidence, tags, held)
    if evidence.aliased:
        problems.append(aliased_output(evidence, lost_data=wrong is not None))
    elif wrong:
        problems.append(wrong)
    return Verdict(problems, indistinguishable=_all_equal(evidence, tags))


def _all_equal(evidence: Evidence, tags: Tags) -> bool:
    first = tags.digests[0]
    if tags.digests.count(first) != len(tags.digests):
        return False
    if not evidence.route.pattern.dealt:
        return True
    return all(window == window[:8] * (len(window) // 8) for window in tags.windows)
