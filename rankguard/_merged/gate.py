"""Whether a merged report is a pass, and if not why."""

from __future__ import annotations

from dataclasses import dataclass

from rankguard._base.text import first_few, plural, ranks_text, short_site
from rankguard._merged.merge import MergedReport
from rankguard._model.settings import Gate

CLEAN, FOUND, NO_VERDICT = 0, 1, 2


@dataclass(frozen=True)
class Outcome:
    status: int
    shortfalls: tuple[str, ...]  # Why it is no pass, even if there were no finding.


def judge(report: MergedReport, gate: Gate, command_status: int = 0) -> Outcome:
    """A finding is a verdict, however little else is known, so it comes before a shortfall."""
    shortfalls = [f"the command ended with exit status {command_status}"] if command_status else []
    shortfalls += shortfalls_of(report, gate)
    if command_status:
        status = command_status
    elif any(gate.strict or finding.is_error for finding in report.findings):
        status = FOUND
    else:
        status = NO_VERDICT if shortfalls or report.is_empty else CLEAN
    return Outcome(status, tuple(shortfalls))


def shortfalls_of(report: MergedReport, gate: Gate) -> list[str]:
    shortfalls = []
    if gate.require_complete:
        lacks = [
            not report.processes and "no process has left a report",
            report.missing_ranks and f"there is no report from {ranks_text(report.missing_ranks)}",
            report.unfinished_ranks and f"{ranks_text(report.unfinished_ranks)} did not finish",
            report.running_ranks and f"{ranks_text(report.running_ranks)} did not finish yet",
            report.crashed_ranks and f"{ranks_text(report.crashed_ranks)} crashed",
            report.spoilt and f"{first_few(report.spoilt, short_site, ', ')} cannot be read whole",
        ]
        shortfalls += [f"{lack} (require-complete)" for lack in lacks if lack]
    if (checked := report.verified + report.paired) < gate.min_verified:
        verified = plural(checked, "call")
        shortfalls.append(
            f"only {verified} verified or paired (min-verified is {gate.min_verified:,})"
        )
    return shortfalls
