"""Turns a record and its answer into counts and findings, and carries out the action."""

from __future__ import annotations

from typing import cast

from rankguard._checks.slots import check_drill
from rankguard._checks.verdict import judge
from rankguard._exchange.check import Skip
from rankguard._hooks.runtime import below_autograd
from rankguard._logging.internal_errors import log_internal_error
from rankguard._memory.reorder import can_reorder, inverse, reorder
from rankguard._model import chaos_selection as selection
from rankguard._model import reasons
from rankguard._model.call import Parts, tensors_of
from rankguard._model.finding import Problem, Verdict, error_for
from rankguard._record.group import GroupState
from rankguard._record.readings import may_load_kernels
from rankguard._record.record import Record, State, peek
from rankguard._report.ledger import PERMUTED
from rankguard._report.reporter import reporter


def conclude(record: Record, state: GroupState, outputs: Parts = ()) -> None:
    """Close a measured record that has its answer. An error that is due is raised later.

    `outputs` are given only on the program's thread, before the program has seen them.
    """
    try:
        _conclude(record, state, outputs)
    except Exception as error:
        log_internal_error(error)
        record.give_up(reasons.INTERNAL_ERROR)


def report_early(record: Record, state: GroupState, problem: Problem) -> None:
    """Report what the rank's own slot shows. The answer may add to it later."""
    _respond(record, state, problem, is_early=True)


def _conclude(record: Record, state: GroupState, outputs: Parts) -> None:
    plan, held, answer = record.plan, peek(record.held), record.answer
    assert held is not None
    assert answer is not None
    origin = state.origin_for(record.number)
    verdict = judge(plan, peek(record.sent), held, answer, origin)
    if record.is_read_late and any(map(_may_be_a_later_write, verdict.problems)):
        others = [problem for problem in verdict.problems if not _may_be_a_later_write(problem)]
        verdict = Verdict(others, reasons.READ_LATE)
    if state.origin and not isinstance(answer, Skip):
        state.confirm_numbering(held, not verdict.unverified)
    for problem in verdict.problems:
        _respond(record, state, problem, outputs)

    if verdict.unverified:
        record.give_up(verdict.unverified)
        return
    if record.drill:
        sound = all(problem.severity != "error" for problem in verdict.problems)
        plan.tally.chaos[_drill(record, state, held) if sound else selection.UNSEEN] += 1
    record.state, plan.tally.verified = State.CLOSED, plan.tally.verified + 1
    plan.tally.indistinguishable += verdict.indistinguishable


def _may_be_a_later_write(problem: Problem) -> bool:
    """A misorder in which every slot is accounted for is not."""
    return problem.kind == "content_mismatch" or None in (problem.recovered_ranks or ())


def _drill(record: Record, state: GroupState, held: bytes) -> str:
    # The detector sees only digests, so permuting those trips it and leaves the data alone.
    problem = check_drill(record.plan, held, record.drill or ())
    if problem is None:
        return selection.EQUAL_PAYLOADS
    _respond(record, state, problem, injected=True)
    return PERMUTED


def _respond(
    record: Record,
    state: GroupState,
    problem: Problem,
    outputs: Parts = (),
    injected: bool = False,
    is_early: bool = False,
) -> None:
    action, plan = reporter.settings.action, record.plan
    repaired = action == "repair" and (injected or _repair(problem, outputs))
    finding = reporter.finding_for(
        problem,
        plan.op.name,
        plan.site,
        plan.group,
        record.context,
        sequence=record.number,
        injected=injected,
        repaired=repaired,
    )
    if record.early is not None and record.early.kind == finding.kind:
        reporter.refine(record.early, finding, plan.site)
        return
    if is_early:
        record.early = finding
    stands = reporter.report(finding, plan.site, serial=record.serial)
    if stands and problem.severity == "error" and action != "log" and not repaired:
        state.raise_later(error_for(finding))


def _repair(problem: Problem, outputs: Parts) -> bool:
    if not (problem.repairable and outputs and can_reorder(outputs)):
        return False
    strided = [tensor for tensor in tensors_of(outputs) if not tensor.is_contiguous()]
    if strided and not may_load_kernels(strided[0].device):  # To copy those takes a kernel.
        return False
    with below_autograd():
        reorder(outputs, inverse(cast("tuple[int, ...]", problem.recovered_ranks)))
    return True
