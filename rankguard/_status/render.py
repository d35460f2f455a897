"""A job's status as a table that fits one screen, and as JSON."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import median
from typing import Any

from rankguard._base.text import duration, plural, printable, short_frame, shortened
from rankguard._merged.render import RED, YELLOW, Line
from rankguard._model.notice import STALL
from rankguard._model.status import BUSY, EXITED, NO_ANSWER, WAITING, RankStatus
from rankguard._report.call_table import rank_list
from rankguard._status.asking import JobStatus

_MOST_ROWS, _MOST_FINDINGS = 10, 6
_LONGEST_STATE, _LONGEST_SOURCE = 60, 50
_ORDER = NO_ANSWER, EXITED, BUSY, WAITING  # In a hang, the culprit is among the first.
_INTERNAL = "question", "ending", "findings", "notices"


def as_dict(status: JobStatus) -> dict[str, Any]:
    return {
        "store": status.job.store or None,
        "world_size": status.job.size,
        "trouble": status.trouble or None,
        "ranks": [{k: v for k, v in vars(r).items() if k not in _INTERNAL} for r in status.ranks],
        "findings": findings_of(status),
        "notices": _notices_of(status),
    }


def findings_of(status: JobStatus) -> list[dict[str, Any]]:
    """Errors come first."""
    found = [each for each in _merged_findings(status) if each["kind"] != STALL]
    return sorted(found, key=lambda finding: finding["severity"] != "error")


def job_lines(status: JobStatus) -> Iterator[Line]:
    job, hosts = status.job, {rank.host for rank in status.ranks if rank.host}
    store = f", with its store at {job.store}" if job.store else ""
    yield f"A job of {plural(job.size, 'rank')} on {plural(len(hosts), 'host')}{store}"
    if status.trouble:
        yield YELLOW, f"Its store cannot be asked ({status.trouble}), so this is from local files."
    yield from _table(status.ranks)
    findings, notices = findings_of(status), _notices_of(status)
    for finding in findings[:_MOST_FINDINGS]:
        step = "" if finding["step"] is None else f", step {finding['step']:,}"
        place = f"{finding['kind']} at {short_frame(finding['site'])}{step}"
        colour = RED if finding["severity"] == "error" else YELLOW
        yield colour, f"{finding['severity']}: {place}: {finding['headline']}"
    if len(findings) > _MOST_FINDINGS:
        yield f"and {plural(len(findings) - _MOST_FINDINGS, 'more finding')}"
    yield from ((YELLOW, f"notice: {notice['headline']}") for notice in notices[:_MOST_FINDINGS])
    if not findings and status.is_alive:
        is_whole = all(rank.state != NO_ANSWER for rank in status.ranks)
        yield "No finding so far" + ("." if is_whole else ", on the ranks that answered.")


def _merged_findings(status: JobStatus) -> list[dict[str, Any]]:
    merged: dict[tuple[object, ...], dict[str, Any]] = {}
    for rank in status.ranks:
        for finding in rank.findings:
            keys = [(finding["kind"], os.path.basename(finding["site"]))]
            keys.append((finding["kind"], finding["headline"], *finding["culprits"]))
            known: dict[str, Any] = next(
                (merged[key] for key in keys if key in merged), finding | {"ranks": []}
            )
            known["ranks"].append(rank.rank)
            merged |= dict.fromkeys(keys, known)
    return list({id(finding): finding for finding in merged.values()}.values())


def _notices_of(status: JobStatus) -> list[dict[str, Any]]:
    notices = [notice for rank in status.ranks for notice in rank.notices]
    for stall in (each for each in _merged_findings(status) if each["kind"] == STALL):
        culprits = f" for {rank_list(stall['culprits'])}" if stall["culprits"] else ""
        headline = f"stall: {rank_list(stall['ranks'])} waited too long{culprits}"
        notices.append({"kind": STALL, "headline": headline})
    return notices


def _table(ranks: Sequence[RankStatus]) -> Iterator[str]:
    alike: dict[tuple[str, str, str], list[RankStatus]] = defaultdict(list)
    for rank in ranks:  # Many groups may wait at one line, and they share a row.
        alike[rank.state, os.path.basename(rank.site or ""), _without_numbers(rank)].append(rank)
    teams = sorted(alike.values(), key=lambda team: (_ORDER.index(team[0].state), len(team)))
    # The largest row shows what is normal, and the rest what is not.
    shown = teams[:_MOST_ROWS]
    if (largest := max(teams, key=len)) not in shown:
        shown[-1] = largest
    cells = [("ranks", "host", "pid", "step", "per step", "state", "line"), *map(_row, shown)]
    widths = [max(len(row[column]) for row in cells) for column in range(len(cells[0]))]
    for row in cells:
        yield "  ".join(["", *map(str.ljust, row, widths)]).rstrip()
    if others := len(ranks) - sum(map(len, shown)):
        yield f"  and {plural(others, 'more rank')} at other lines. `--json` lists them all."


def _row(team: list[RankStatus]) -> tuple[str, ...]:
    first = team[0]
    hosts = list(dict.fromkeys(rank.host for rank in team if rank.host))
    pids = [str(rank.pid) for rank in team if rank.pid]
    steps = sorted({rank.step for rank in team if rank.step is not None})
    paces = [rank.seconds_per_step for rank in team if rank.seconds_per_step]
    detail = (
        first.detail
        if all(rank.detail == first.detail for rank in team)
        else _without_numbers(first)
    )
    separator = " " if first.state in (BUSY, WAITING) else ": "
    state = separator.join(filter(None, (first.state, detail)))
    line = f"{short_frame(first.site or '')}  {shortened(first.source, _LONGEST_SOURCE)}"
    row = (
        rank_list(rank.rank for rank in team).partition(" ")[2],
        plural(len(hosts), "host") if len(hosts) > 2 else ",".join(hosts),
        ",".join(pids) if len(pids) <= 2 else "",
        "-".join(f"{step:,}" for step in steps[:1] + steps[1:][-1:]),
        duration(median(paces)) if paces else "",
        shortened(state, _LONGEST_STATE),
        line.strip(),
    )
    return tuple(printable(cell) or "-" for cell in row)


def _without_numbers(rank: RankStatus) -> str:
    return rank.detail.partition(" (group ")[0]
