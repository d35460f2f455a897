"""Runs the checks on one call, and decides which of them explains what went wrong."""

from __future__ import annotations

from dataclasses import replace

from rankguard._checks.aliasing import aliased_output
from rankguard._checks.labels import check_labels
from rankguard._checks.metas import check_metas
from rankguard._checks.reduction import check_reduction
from rankguard._checks.slots import check_own_slot, check_slots
from rankguard._checks.tags import Tags
from rankguard._exchange.check import Skip
from rankguard._model import reasons
from rankguard._model.finding import Verdict
from rankguard._record.plan import Plan


class Passed:
    """The members' summaries pass, which proves every slot on every rank."""


PASSED = Passed()
Answer = Passed | Tags | Skip

_SOUND = {alike: Verdict(indistinguishable=alike) for alike in (False, True)}


def judge(
    plan: Plan, sent: bytes | None, held: bytes, answer: Answer, origin: int | None = 0
) -> Verdict:
    """The verdict on a call, from this rank's digests or samples and its collector's answer.

    `origin` is the group's. If the senders have another, their tags may be of another call, so
    they count only if they account for all of this one's data.
    """
    if isinstance(answer, Passed):
        assert sent is not None
        return _SOUND[_is_one_digest(held + sent)]
    if isinstance(answer, Tags):
        verdict = _judge_by_tags(plan, answer, held)
        if (origin is not None and answer.origin == origin) or _identifies_the_call(verdict):
            return verdict
        answer = Skip(reasons.UNSURE_NUMBERS)
    problem = check_own_slot(plan, sent, held) if sent else None
    return Verdict([problem] if problem else [], answer.reason)


def _judge_by_tags(plan: Plan, tags: Tags, held: bytes) -> Verdict:
    misread = check_metas(plan, tags)
    problems = check_labels(plan, tags) + misread
    if misread and any(problem.severity == "error" for problem in misread):
        return Verdict(problems)  # The contents cannot match, and this is why.

    if plan.route.pattern.reduces:
        verdict = check_reduction(plan, tags, held)
        return replace(verdict, problems=[*problems, *verdict.problems])

    if tags.on_device != plan.on_device:
        return Verdict(problems, reasons.MIXED_DEVICES)

    wrong = check_slots(plan, tags, held)
    if plan.aliased:
        problems.append(aliased_output(plan, lost_data=wrong is not None))
    elif wrong:
        problems.append(wrong)
    alike = _is_one_digest(b"".join(tags.windows) or tags.digests)
    return Verdict(problems, indistinguishable=alike) if problems else _SOUND[alike]


def _identifies_the_call(verdict: Verdict) -> bool:
    kinds = {problem.kind for problem in verdict.problems}
    is_telling = not (verdict.unverified or verdict.indistinguishable)
    return not kinds or (is_telling and kinds == {"order_mismatch"})


def _is_one_digest(digests: bytes) -> bool:
    return digests[8:] == digests[:-8]
