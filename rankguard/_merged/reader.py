"""Reads report files as people bring them: torn, re-encoded, and among other files."""

from __future__ import annotations

import codecs
import filecmp
import io
import json
import os
import re
import stat
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from rankguard._base.text import byte_size, plural, ranges
from rankguard._report.report_file import DRAFT_SUFFIX, FORMAT_NAME, FORMAT_VERSION, Record

_SUFFIX = ".jsonl"
_OUR_NAME = re.compile(r"rank\d+-.*-\d+-[0-9a-f]{8}")
_NONE = type(None)
# A folder may also hold the user's datasets, and a damaged file anything at all.
_LONGEST_LINE = 16 << 20
_MOST_LINES_BEFORE_A_RECORD, _MOST_DAMAGED_LINES = 100, 10_000
_MOST_RECORDS = 200_000  # Of one process.
_LARGEST_JOB = 1 << 20
# The fields that a reader relies on. Any others are carried along, or ignored.
_FIELDS: dict[str, dict[str, tuple[type, ...]]] = {
    "header": {
        "rank": (int,),
        "world_size": (int,),
        "host": (str,),
        "settings": (dict, _NONE),
        "last_calls": (str, _NONE),
        "job": (str, _NONE),
        "saved": (int, float, _NONE),
    },
    "finding": {
        "kind": (str,),
        "severity": (str,),
        "site": (str,),
        "op": (str,),
        "detail": (str,),
        "remedy": (str,),
        "count": (int,),
        "time": (int, float),
        "global_rank": (int, _NONE),
        "via": (str, _NONE),
        "recovered_ranks": (list, _NONE),
        "recovered_global_ranks": (list, _NONE),
        "context": (dict, _NONE),
        "stack": (list, _NONE),
        "last_calls": (list, _NONE),
        "step": (int, _NONE),
        "culprits": (list, _NONE),
    },
    "counters": {
        "site": (str,),
        "op": (str,),
        "via": (str, _NONE),
        "verified": (int,),
        "indistinguishable": (int, _NONE),
        "unverified": (dict,),
        "chaos": (dict, _NONE),
    },
    "pairing": {"site": (str,), "op": (str,), "paired": (int,), "unpaired": (dict,)},
    "check": {"name": (str,), "compared": (int,), "not_compared": (dict,)},
    "notice": {
        "kind": (str,),
        "headline": (str,),
        "detail": (str,),
        "facts": (dict,),
        "site": (str,),
        "time": (int, float),
        "withdrawal": (str,),
    },
    "progress": {
        "steps": (int,),
        "seconds": (int, float),
        "seconds_waited": (int, float),
        "drift_step": (int, _NONE),
        "drift": (int, float, _NONE),
    },
    "summary": {},
}
_FIELDS["stall"] = _FIELDS["finding"]
_STRAGGLER = {"rank": (int,), "host": (str,), "seconds_lost": (int, float)}
_ROW = {"ranks": (str,), "state": (str,), "site": (str,), "calls": (list,)}
_CELL = {"on": (str,), "number": (int,), "status": (str,), "call": (str,), "site": (str,)}


class ReportError(Exception):
    """The reports cannot be read, so there is no verdict."""


@dataclass
class ProcessReport:
    path: str
    header: Record | None = None
    findings: list[Record] = field(default_factory=list)
    counters: list[Record] = field(default_factory=list)
    pairings: list[Record] = field(default_factory=list)
    checks: list[Record] = field(default_factory=list)
    ended: bool = False
    crashed: bool = False
    records: int = 0
    damage: str | None = None
    is_copy: bool = False
    notices: list[Record] = field(default_factory=list)
    progress: Record | None = None

    @property
    def is_ours(self) -> bool:
        return bool(self.header or self.findings or self.counters or self.pairings)

    @property
    def is_spoilt(self) -> bool:
        """Whether some of a report is lost. A copy, or a file of the user's, loses nothing."""
        is_report = self.is_ours or _OUR_NAME.match(os.path.basename(self.path))
        return bool(self.damage and is_report and not self.is_copy)


def report_paths(path: str) -> Iterator[str]:
    """The file itself, or every `*.jsonl*` beneath the folder but drafts, each once."""
    if not os.path.exists(path):
        raise ReportError(f"{path} does not exist")
    if not os.path.isdir(path):
        yield path
        return

    def refuse(error: OSError) -> None:
        raise ReportError(f"cannot list {error.filename}: {error.strerror}")

    seen = {os.path.realpath(path)}

    def is_new(child: str) -> bool:
        real = os.path.realpath(child)
        return real not in seen and not seen.add(real)  # type: ignore[func-returns-value]

    for folder, subfolders, names in os.walk(path, onerror=refuse, followlinks=True):
        subfolders[:] = [name for name in sorted(subfolders) if is_new(os.path.join(folder, name))]
        names = [n for n in names if _SUFFIX in n.lower() and not n.endswith(DRAFT_SUFFIX)]
        yield from filter(is_new, (os.path.join(folder, name) for name in sorted(names)))


def read_reports(paths: Iterable[str], may_be_pipes: bool = False) -> Iterator[ProcessReport]:
    """A shared folder may have been copied from every node, so a file's copies are skipped.

    A pipe is read only if it `may_be_pipes`, since one with no writer would block for good.
    """
    namesakes: dict[str, list[str]] = defaultdict(list)
    for path in paths:
        try:
            if not (may_be_pipes or stat.S_ISREG(os.stat(path).st_mode)):
                yield ProcessReport(path, damage="is not a regular file")
                continue
            earlier = namesakes[os.path.basename(path).partition(_SUFFIX)[0]]
            if original := next((o for o in earlier if filecmp.cmp(o, path, shallow=False)), None):
                yield ProcessReport(path, damage=f"is a copy of {original}", is_copy=True)
                continue
            with open(path, "rb") as file:
                is_utf16 = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
                text = io.TextIOWrapper(file, "utf-16" if is_utf16 else "utf-8", "replace")
                for report in _parse(path, text):
                    if report.is_ours and path not in earlier[-1:]:
                        earlier.append(path)
                    yield report
        except OSError as error:
            yield ProcessReport(path, damage=f"cannot be read ({error.strerror})")


def _parse(path: str, text: io.TextIOBase) -> Iterator[ProcessReport]:
    """One report, unless several were joined with `cat`. The last says what the file lacks."""
    reports, bad, lines, limit = [first := ProcessReport(path)], [], 0, None
    for number, line in enumerate(iter(lambda: text.readline(_LONGEST_LINE + 1), ""), 1):
        lines += not line.isspace()
        if len(line) > _LONGEST_LINE:
            limit = f"has a line of over {byte_size(_LONGEST_LINE)} ({number})"
        elif not (line.isspace() or _take(reports, line)):
            bad.append(number)
        if len(bad) > _MOST_DAMAGED_LINES:
            limit = f"has over {_MOST_DAMAGED_LINES:,} damaged lines"
        if reports[-1].records > _MOST_RECORDS:
            limit = f"has over {_MOST_RECORDS:,} records from one process"
        if limit or (lines >= _MOST_LINES_BEFORE_A_RECORD and not first.is_ours):
            break
        if len(reports) > 1:
            yield reports.pop(0)
    last = reports[-1]
    if not first.is_ours:
        last.damage = "is not a rankguard report" if lines else "is empty"
    elif limit:
        last.damage = f"{limit}, and was read no further"
    elif bad:
        last.damage = f"has {plural(len(bad), 'damaged line')} ({ranges(bad[:20])})"
    elif first.header is None:
        last.damage = "has no header"
    yield from reports


def _take(reports: list[ProcessReport], line: str) -> bool:
    report = reports[-1]
    try:
        record = json.loads(line.removeprefix("\ufeff"))
    except (ValueError, RecursionError):
        return False
    kind = record.get("type") if isinstance(record, dict) else None
    if not isinstance(kind, str):
        return False
    if kind == "header":
        if record.get("format") != FORMAT_NAME or record.get("version") is None:
            return False
        if record.get("version") != FORMAT_VERSION:
            raise ReportError(
                f"{report.path} has format version {record.get('version')!r}, and this rankguard"
                f" reads version {FORMAT_VERSION}: upgrade rankguard to read it"
            )
    report.records += 1
    if kind not in _FIELDS:
        return True  # A later release may add kinds of record.
    if not _fits(record, _FIELDS[kind]):
        return False
    if kind == "header":
        if record["world_size"] > _LARGEST_JOB:
            return False
        if report.is_ours:
            reports.append(ProcessReport(report.path))
        reports[-1].header = record
    elif kind in ("finding", "stall"):  # A stall that was never withdrawn is a `hang`.
        record["context"] = record.get("context") or {}  # 0.1.0 had none of these.
        for name in ("stack", "last_calls", "culprits"):
            record[name] = record.get(name) or []
        if not _has_sound_lists(record):
            return False
        record["host"] = str(record.get("host") or (report.header or {}).get("host", "?"))
        report.findings.append(record)
    elif kind == "counters":
        if not (_is_counts(record["unverified"]) and _is_counts(record.get("chaos") or {})):
            return False
        report.counters.append(record)
    elif kind == "pairing":
        if not _is_counts(record["unpaired"]):
            return False
        report.pairings.append(record)
    elif kind == "check":
        if not _is_counts(record["not_compared"]):
            return False
        report.checks.append(record)
    elif kind == "notice":
        stragglers = record["facts"].get("stragglers", [])
        if not (isinstance(stragglers, list) and all(_fits(s, _STRAGGLER) for s in stragglers)):
            return False
        report.notices.append(record)
    elif kind == "progress":
        numbers = [record.get(name) or 0 for name in _FIELDS[kind]]
        if not all(0 <= number < 1e300 for number in numbers):
            return False
        report.progress = record
    else:
        report.ended, report.crashed = True, bool(record.get("crashed"))
    return True


def _fits(record: object, fields: Mapping[str, tuple[type, ...]]) -> bool:
    return isinstance(record, dict) and all(
        isinstance(record.get(name), types) for name, types in fields.items()
    )


def _has_sound_lists(finding: Record) -> bool:
    ranks = (finding.get("recovered_ranks") or []) + (finding.get("recovered_global_ranks") or [])
    return (
        {int, _NONE}.issuperset(map(type, ranks))
        and all(isinstance(rank, int) for rank in finding["culprits"])
        and all(isinstance(frame, str) for frame in finding["stack"])
        and all(
            _fits(row, _ROW) and all(_fits(cell, _CELL) for cell in row["calls"])
            for row in finding["last_calls"]
        )
    )


def _is_counts(counts: dict[str, Any]) -> bool:
    return all(isinstance(count, int) for count in counts.values())
