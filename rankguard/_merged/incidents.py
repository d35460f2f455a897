"""Which records of findings are one finding, although their ranks, lines or words differ."""

from __future__ import annotations

import os

from rankguard._model.finding import identity_of
from rankguard._report.local_files import job_of
from rankguard._report.report_file import Record

# Each rank that is concerned in one of these makes the finding at a line of its own.
_OF_ONE_CALL = "call_mismatch", "dtype_mismatch", "shape_mismatch", "label_mismatch"


def job_in(header: Record | None) -> str | None:
    """The name that the job's ranks share. The files of 0.1.0 have none."""
    header = header or {}
    return header.get("job") or (job_of(header["last_calls"]) if header.get("last_calls") else None)


def keys_of(record: Record, job: str | None) -> list[tuple[object, ...]]:
    """Two records that have any key in common are one finding."""
    kind, is_ignored = record["kind"], bool(record.get("ignored"))
    if kind == "rank_failed" and job:  # A job has only one rank that failed first.
        return [(job, kind, is_ignored)]
    # Nodes may keep the same program and libraries in different folders.
    source, via = str(record.get("source") or ""), record.get("via")
    site = os.path.basename(record["site"]) if source else record["site"]
    keys = [(source, *identity_of(record | {"site": site, "via": via and os.path.basename(via)}))]
    head = job, kind, record["severity"], is_ignored
    if job and kind in (*_OF_ONE_CALL, "hang"):
        keys.append((*head, record["detail"]))
    if job and kind in _OF_ONE_CALL and record.get("sequence"):
        keys.append((*head, str(record.get("group")), str(record["sequence"])))
    if job and kind == "hang" and record["culprits"]:
        keys.append((*head, tuple(record["culprits"])))
    return keys
