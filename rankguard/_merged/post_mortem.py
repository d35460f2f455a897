"""Finds what ended a job in the last calls that its dead processes have left on this host."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator

from rankguard._hangs.stall import Explanation, find_mismatch
from rankguard._model.description import KILLED, Position
from rankguard._model.finding import Finding
from rankguard._model.settings import is_ignored
from rankguard._report.call_table import source_of
from rankguard._report.last_calls import read_position
from rankguard._report.local_files import job_of
from rankguard._report.report_file import Record


def find_mismatches(headers: Iterable[Record]) -> Iterator[tuple[Record, Record]]:
    """From the headers of reports that have no summary: some, each with a finding's record."""
    jobs: dict[str, dict[int, Record]] = defaultdict(dict)
    for header in headers:
        if header.get("last_calls"):
            jobs[job_of(header["last_calls"])][header["rank"]] = header
    for job in jobs.values():
        found = {rank: read_position(header["last_calls"]) for rank, header in job.items()}
        positions = {rank: position for rank, position in found.items() if position is not None}
        if not any(position.state == KILLED for position in positions.values()):
            continue  # It is still running, and will speak for itself.
        if (explanation := find_mismatch(positions)) is None:
            continue
        for rank, (_, call) in explanation.calls.items():
            header = job[rank]
            finding = finding_of(explanation, rank, positions[rank], header.get("started") or 0.0)
            rules = (header.get("settings") or {}).get("ignore") or ()
            marks = {"count": 1, "ignored": is_ignored(finding.kind, call.site, map(str, rules))}
            yield header, dataclasses.asdict(finding) | marks | {"source": source_of(finding.site)}


def finding_of(mismatch: Explanation, rank: int, position: Position, time: float) -> Finding:
    """As that rank would have made it."""
    problem, (number, call) = mismatch.problem, mismatch.calls[rank]
    return Finding(
        problem.kind,
        problem.severity,
        call.op,
        call.lines[0],
        problem.detail,
        problem.remedy,
        call.via,
        call.group,
        None if call.is_message else number,
        global_rank=rank,
        host=position.host,
        time=time,
        stack=call.lines,
        step=position.step,
        culprits=problem.culprits,
    )
