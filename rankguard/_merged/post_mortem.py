"""Finds what ended a job in the last calls that its dead processes have left on this host."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator

from rankguard._hangs.stall import find_mismatch
from rankguard._model.description import KILLED
from rankguard._model.finding import Finding
from rankguard._model.settings import is_ignored
from rankguard._report.call_table import source_of
from rankguard._report.last_calls import job_of, read_position
from rankguard._report.report_file import Record


def find_mismatches(headers: Iterable[Record]) -> Iterator[Record]:
    """Finding records, from the headers of reports that have no summary."""
    jobs: dict[str, dict[int, Record]] = defaultdict(dict)
    for header in headers:
        if header.get("last_calls"):
            jobs[job_of(header["last_calls"])][header["rank"]] = header
    for job in jobs.values():
        found = {rank: read_position(header["last_calls"], rank) for rank, header in job.items()}
        positions = {rank: position for rank, position in found.items() if position is not None}
        if not any(position.state == KILLED for position in positions.values()):
            continue  # It is still running, and will speak for itself.
        if (explanation := find_mismatch(positions)) is None:
            continue
        kind, severity, detail, remedy, *_ = dataclasses.astuple(explanation.problem)
        for rank, (number, call) in explanation.calls.items():
            header, where = job[rank], call.lines[0]
            finding = Finding(
                kind,
                severity,
                call.op,
                where,
                detail,
                remedy,
                call.via,
                call.group,
                None if call.is_message else number,
                global_rank=rank,
                host=header["host"],
                time=header.get("started") or 0.0,
                stack=call.lines,
            )
            rules = (header.get("settings") or {}).get("ignore") or ()
            marks = {"count": 1, "ignored": is_ignored(kind, call.site, map(str, rules))}
            yield dataclasses.asdict(finding) | marks | {"source": source_of(where)}
