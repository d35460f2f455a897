"""Turns a check into counts and findings, and carries out the action."""

from __future__ import annotations

from typing import Any, cast

from rankguard._call import Parts
from rankguard._chaos import selection
from rankguard._checks.crossing import CrossingWatch
from rankguard._checks.slots import check_own_slot, check_slots
from rankguard._checks.verdict import judge
from rankguard._finding import Problem, RankGuardError, error_for
from rankguard._guard.check import Check
from rankguard._intercept.runtime import below_autograd
from rankguard._reasons import DAMAGED_TAGS
from rankguard._reorder import can_reorder, inverse, reorder
from rankguard._reporting.ledger import PERMUTED
from rankguard._reporting.reporter import reporter


class Responder:
    """One for each lane. An error waits here until the program can be stopped."""

    def __init__(self) -> None:
        self._crossings = CrossingWatch()
        self._due: RankGuardError | None = None

    def raise_if_due(self) -> None:
        if self._due is not None:
            error, self._due = self._due, None
            try:
                raise error
            finally:
                del error  # A cycle through the traceback would keep the payload alive.

    def judge_own_slot(self, check: Check) -> None:
        assert check.held is not None
        if problem := check_own_slot(check.evidence, check.letter, check.held.get()):
            self._respond(check, problem, provisional=True)

    def conclude(self, check: Check, outputs: Parts) -> None:
        """`outputs` are given only while the program has not yet seen them."""
        assert check.transfer is not None
        assert check.held is not None
        evidence, held = check.evidence, check.held.get()
        tags = check.transfer.tags(check.index)
        reduced = check.transfer.reduced(check.index) if evidence.route.pattern.reduces else None
        verdict = judge(evidence, tags, held, reduced)
        problems = verdict.problems
        if verdict.unverified != DAMAGED_TAGS and (
            crossed := self._crossings.see(evidence, check.site, tags)
        ):
            problems.append(crossed)
        for problem in problems:
            self._respond(check, problem, outputs)

        if verdict.unverified:
            check.give_up(verdict.unverified)
        else:
            check.closed = True
            check.tally.verified += 1
            check.tally.indistinguishable += verdict.indistinguishable
            if check.drill:
                sound = all(problem.severity != "error" for problem in problems)
                outcome = self._drill(check, tags, held) if sound else selection.UNSEEN
                check.tally.chaos[outcome] += 1
        reporter.tick()

    def _drill(self, check: Check, tags: Any, held: list[int]) -> str:
        # The detector sees only digests, so permuting those trips it and leaves the data alone.
        problem = check_slots(check.evidence, tags, [held[rank] for rank in check.drill or ()])
        if problem is None:
            return selection.EQUAL_PAYLOADS
        self._respond(check, problem, injected=True)
        return PERMUTED

    def _respond(
        self,
        check: Check,
        problem: Problem,
        outputs: Parts = (),
        injected: bool = False,
        provisional: bool = False,
    ) -> None:
        action, evidence = reporter.settings.action, check.evidence
        repaired = action == "repair" and (injected or _repair(problem, outputs))
        finding = reporter.finding_for(
            problem,
            evidence.op.name,
            check.site,
            evidence.group,
            sequence=evidence.sequence,
            injected=injected,
            repaired=repaired,
        )
        if check.early is not None and check.early.kind == finding.kind:
            reporter.refine(check.early, finding)
            return
        if provisional:
            check.early = finding
        stands = reporter.report(finding, check.site)
        if stands and problem.severity == "error" and action != "log" and not repaired:
            self._due = self._due or error_for(finding)


def _repair(problem: Problem, outputs: Parts) -> bool:
    if not (problem.repairable and outputs and can_reorder(outputs)):
        return False
    with below_autograd():
        reorder(outputs, inverse(cast("tuple[int, ...]", problem.recovered_ranks)))
    return True
