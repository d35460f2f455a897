"""Writes one process's report. The format is documented in docs/report-format.md."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

from rankguard._base.signals import is_interruption
from rankguard._logging import log
from rankguard._model.call import PAIRED_OPS
from rankguard._model.finding import Finding
from rankguard._report.call_table import source_of
from rankguard._report.ledger import Entry, Ledger

FORMAT_NAME = "rankguard-report"
FORMAT_VERSION = 1
DRAFT_SUFFIX = ".tmp"
REFRESH_SECONDS = 30.0  # The longest pause between two writes, while a job runs.

Record = dict[str, Any]


class ReportFile:
    """A new finding is appended at once. A refresh replaces the file, so that it does not grow."""

    def __init__(self, folder: str, header: Record) -> None:
        self.folder = folder
        self.header = header
        host = re.sub(r"[^\w.-]", "_", header["host"])
        name = f"rank{header['rank']}-{host}-{header['pid']}-{os.urandom(4).hex()}.jsonl"
        self.path = os.path.join(folder, name)
        self._warned = False

    def append(self, entry: Entry) -> None:
        with self._forgiving():
            append_finding(self.path, entry)

    def refresh(
        self,
        entries: Iterable[Entry],
        ledger: Ledger,
        stall: Finding | None,
        summary: Record | None,
    ) -> None:
        header = {"type": "header", "format": FORMAT_NAME, "version": FORMAT_VERSION, **self.header}
        records = [header, *map(_finding_record, entries)]
        records += [{"type": "notice", **vars(notice)} for notice in list(ledger.notices)]
        records += [*_counter_records(ledger), *_progress_records(ledger)]
        if stall is not None:
            records.append(
                _finding_record(Entry(stall, ignored=False, count=1)) | {"type": "stall"}
            )
        if summary is not None:
            records.append({"type": "summary", **summary})
        draft = self.path + DRAFT_SUFFIX
        with self._forgiving():
            os.makedirs(self.folder, exist_ok=True)
            try:
                with open(draft, "w", opener=owner_only) as file:
                    file.write(_lines(records))
                os.replace(draft, self.path)
            finally:
                with contextlib.suppress(FileNotFoundError):
                    os.remove(draft)

    @contextlib.contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if is_interruption(error):  # A deadline's TimeoutError is an OSError.
                raise
            if not self._warned:
                self._warned = True
                log.warning(
                    "report_unwritable",
                    f"cannot write the report in {self.folder}: {error.strerror}."
                    " The job goes on, and findings are still logged.",
                )


def append_finding(path: str, entry: Entry) -> None:
    with open(path, "a", opener=owner_only) as file:
        file.write(_lines([_finding_record(entry)]))


def owner_only(path: str, flags: int) -> int:
    """An `opener` for files that quote the program's source or its log context."""
    return os.open(path, flags, 0o600)


def _lines(records: Iterable[Record]) -> str:
    return "".join(json.dumps(record, default=str) + "\n" for record in records)


def _finding_record(entry: Entry) -> Record:
    return {
        "type": "finding",
        **dataclasses.asdict(entry.first),
        "source": source_of(entry.first.site),
        "count": entry.count,
        "ignored": entry.ignored,
    }


def _counter_records(ledger: Ledger) -> Iterator[Record]:
    for (group, site, via, op), tally in list(ledger.tallies.items()):
        verified, unverified = tally.counts()
        place = {"group": group, "site": site, "via": via, "op": op, "source": source_of(site)}
        if op in PAIRED_OPS:
            yield {"type": "pairing", **place, "paired": verified, "unpaired": unverified}
            continue
        yield {
            "type": "counters",
            **place,
            "verified": verified,
            "indistinguishable": tally.indistinguishable,
            "unverified": unverified,
            "chaos": dict(tally.chaos),
        }
    for name, tally in list(ledger.checks.items()):
        compared, skipped = tally.counts()
        yield {"type": "check", "name": name, "compared": compared, "not_compared": skipped}


def _progress_records(ledger: Ledger) -> Iterator[Record]:
    if ledger.steps or ledger.seconds:
        drift_step, drift = ledger.drift or (None, None)
        yield {
            "type": "progress",
            "steps": ledger.steps,
            "seconds": ledger.seconds,
            "seconds_waited": ledger.seconds_waited,
            "drift_step": drift_step,
            "drift": drift,
        }
