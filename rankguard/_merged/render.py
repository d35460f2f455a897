"""A merged report as text for a person."""

from __future__ import annotations

import os
from collections.abc import Iterator
from datetime import datetime, timezone
from typing import Any, TextIO

from rankguard._base.text import first_few, indented, plural, printable, ranks_text, short_site
from rankguard._merged.gate import Outcome
from rankguard._merged.merge import MergedFinding, MergedReport
from rankguard._model.finding import origin_lines
from rankguard._model.notice import STALL, WEIGHTS_APART
from rankguard._report.ledger import BATCHES, PERMUTED, WEIGHTS
from rankguard._report.report_file import Record
from rankguard._report.summary import (
    chaos_summary,
    check_lines,
    never_compared,
    pairing_summary,
    with_reasons,
)

RED, YELLOW, GREEN = "31", "33", "32"
_PICTURE_SLOTS = 16

Line = str | tuple[str, str]  # Text, or a colour and text.


def write_lines(lines: Iterator[Line], stream: TextIO) -> None:
    coloured = (
        stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    )
    for line in lines:
        colour, text = line if isinstance(line, tuple) else ("", line)
        text = (
            printable(text)
            .encode(stream.encoding or "utf-8", "backslashreplace")
            .decode(stream.encoding or "utf-8")
        )
        stream.write(f"\x1b[{colour}m{text}\x1b[0m\n" if colour and coloured else text + "\n")
    stream.flush()


def text_of(line: Line) -> str:
    return line[1] if isinstance(line, tuple) else line


def report_lines(report: MergedReport, outcome: Outcome) -> Iterator[Line]:
    for finding in report.findings:
        yield from finding_lines(finding)
        yield ""
    for notice in notices_to_show(report):
        yield from notice_lines(notice)
        yield ""
    if report.coverage:
        yield "Coverage, over all ranks"
        for place in report.coverage:
            counts = f"{place.verified:,} verified"
            if place.indistinguishable:
                counts += f" ({place.indistinguishable:,} with equal payloads)"
            if place.unverified:
                counts += f", {with_reasons(place.unverified, 'not verified')}"
            yield f"  {short_site(place.site)} {place.op}: {counts}"
        yield ""
    if report.pairing:
        yield "Pairing, over all ranks"
        for calls in report.pairing:
            counts = f"{calls.paired:,} paired"
            if calls.unpaired:
                counts = pairing_summary(calls.paired, calls.unpaired)
            yield f"  {short_site(calls.site)} {calls.op}: {counts}"
        yield ""
    if report.checks:
        yield "Weights, data and other values, over all ranks"
        yield from (f"  {line}" for line in check_lines(report.checks))
        yield ""
    for finding in report.ignored:
        first = finding.first
        times = plural(finding.count, "time")
        yield f"Ignored: {first['kind']} at {short_site(first['site'])}, {times}"
    yield from ((YELLOW, caveat) for caveat in caveats(report))
    yield from ((YELLOW, f"Not a pass: {shortfall}.") for shortfall in outcome.shortfalls)
    yield verdict_line(report, outcome)


def notices_to_show(report: MergedReport) -> list[Record]:
    """A stall that has not ended is among the findings, and so is drift that has lasted."""
    kinds = {finding.first["kind"] for finding in report.findings}
    became = {STALL: {"hang", "rank_failed"}, WEIGHTS_APART: {"replica_mismatch"}}
    return [
        n for n in report.notices if n["withdrawal"] or not kinds & became.get(n["kind"], set())
    ]


def notice_lines(notice: Record) -> Iterator[Line]:
    yield YELLOW, f"notice: {notice['headline']}"
    yield from indented(*filter(None, (notice["detail"], notice["withdrawal"])))


def caveats(report: MergedReport) -> Iterator[str]:
    if chaos := report.chaos:
        yield f"Chaos mode was on: {chaos_summary(chaos.pop(PERMUTED, 0), chaos)}."
    if report.missing_ranks:
        yield f"Missing: no report from {ranks_text(report.missing_ranks)}."
    if report.unfinished_ranks:
        yield (
            f"Unfinished: {ranks_text(report.unfinished_ranks)} ended without a summary, as after a"
            " kill, so the counts may be low."
        )
    if running := report.running_ranks:
        how = "Running" if report.is_sure_to_run else "Running, or stopped in the last minute"
        yield f"{how}: {ranks_text(running)}, so the counts are not final."
    if report.crashed_ranks:
        ranks = ranks_text(report.crashed_ranks)
        yield f"Crashed: {ranks} ended with an exception, or with a status other than 0."
    for path, damage in report.damaged.items():
        yield f"Skipped: {short_site(path)} {damage}."


def verdict_line(report: MergedReport, outcome: Outcome) -> Line:
    errors = sum(finding.is_error for finding in report.findings)
    warnings = len(report.findings) - errors
    text = (
        f"rankguard: {plural(errors, 'error')}, {plural(warnings, 'warning')};"
        f" {plural(report.verified, 'call')} verified, {report.unverified.total():,} not verified,"
        f" in {report.processes:,} process{'' if report.processes == 1 else 'es'}"
    )
    if report.pairing:
        text += f"; {report.paired:,} paired, {report.unpaired.total():,} not paired"
    for name in (WEIGHTS, BATCHES):
        if count := report.compared.get(name):
            text += f"; {name} compared {plural(count, 'time')}"
    text = ". ".join([text, *never_compared(report.checks)])
    if report.is_empty and not errors:
        return YELLOW, text + ". Nothing was checked, so this is not a pass."
    return RED if errors else YELLOW if warnings or outcome.shortfalls else GREEN, text


def title_of(finding: MergedFinding) -> str:
    first = finding.first
    marks = "".join(f" [{mark}]" for mark in ("injected", "repaired") if first.get(mark))
    return f"{first['kind']}{marks}" + (f" in {first['op']}" if first["op"] else "")


def finding_lines(finding: MergedFinding) -> Iterator[Line]:
    first = finding.first
    title = f"{first['severity']}: {title_of(finding)} at {short_site(first['site'])}"
    yield RED if finding.is_error else YELLOW, title
    if first.get("source"):
        yield f"    {first['source']}"
    if first.get("via"):
        yield f"  via {short_site(first['via'])}"
    hosts = first_few(sorted(finding.hosts), separator=", ")
    yield f"  {plural(finding.count, 'time')} on {ranks_text(finding.ranks)} ({hosts})"
    place = [f"global rank {first.get('global_rank')}"]
    if first.get("step") is not None:
        place.append(f"step {first['step']}")
    place += [
        f"{n} {first[k]}" for n, k in (("group", "group"), ("call", "sequence")) if first.get(k)
    ]
    yield f"  first at {clock(first['time'])} ({', '.join(place)}):"
    yield from indented(first["detail"])
    if first["kind"] == "order_mismatch":
        yield from _picture(first.get("recovered_ranks") or [], first.get("recovered_global_ranks"))
    yield from indented(first["remedy"])
    yield from origin_lines(first["context"], first["stack"])


def _picture(ranks: list[Any], global_ranks: list[Any] | None) -> Iterator[str]:
    if len(ranks) < 2:
        return
    slots = list(range(len(ranks)))
    if len(slots) > _PICTURE_SLOTS:
        slots = [slot for slot in slots if ranks[slot] not in (slot, None)][:_PICTURE_SLOTS]
    rows: dict[str, list[Any]] = {"slot": slots, "holds rank": [ranks[slot] for slot in slots]}
    if global_ranks and global_ranks != ranks and len(global_ranks) == len(ranks):
        rows["global rank"] = [global_ranks[slot] for slot in slots]
    rows[""] = ["" if ranks[slot] in (slot, None) else "^" for slot in slots]
    width = 1 + max((len(str(cell)) for row in rows.values() for cell in row if cell), default=1)
    for name, row in rows.items():
        cells = "".join(f"{'?' if cell is None else cell!s:>{width}}" for cell in row)
        yield f"    {name:<11}{cells}".rstrip()


def clock(seconds: float) -> str:
    try:
        return f"{datetime.fromtimestamp(seconds, timezone.utc):%Y-%m-%d %H:%M:%S} UTC"
    except (OSError, OverflowError, ValueError):
        return "an unknown time"
