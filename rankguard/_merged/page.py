"""A merged report as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from rankguard._base.text import context_text, printable, ranks_text, short_frame, short_site
from rankguard._merged import render
from rankguard._merged.charts import charts_of
from rankguard._merged.gate import CLEAN, Outcome
from rankguard._merged.merge import MergedReport, site_order
from rankguard._report.report_file import Record
from rankguard._report.summary import check_lines
from rankguard._version import VERSION

_MOST_SLOTS = 32


class Permutation(NamedTuple):
    columns: list[int]  # The ranks that are drawn, each above its own slot.
    holds: dict[int, int | None]  # By slot.
    global_ranks: dict[int, int]  # Where they differ from the group's.
    left_out: int  # Wrong slots that are not drawn.


class Grid(NamedTuple):
    columns: list[tuple[str, int]]
    rows: list[tuple[Record, dict[tuple[str, int], Record]]]


class CoveredLine(NamedTuple):
    site: str
    op: str
    source: str
    how: str
    checked: int
    unchecked: Mapping[str, int]


def page_of(report: MergedReport, outcome: Outcome) -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        site=short_site,
        frame=short_frame,
        file=os.path.basename,
        pairs=context_text,
        ranks=ranks_text,
        clock=render.clock,
        heading=render.title_of,
        number="{:,}".format,
        permutation=_permutation,
        grid=_grid,
    )
    has_errors = any(finding.is_error for finding in report.findings)
    return environment.get_template("page.html.jinja").render(
        report=report,
        outcome=outcome,
        mood="pass" if outcome.status == CLEAN else "error" if has_errors else "warning",
        verdict=render.text_of(render.verdict_line(report, outcome)).removeprefix("rankguard: "),
        caveats=list(render.caveats(report)),
        notices=render.notices_to_show(report),
        charts=charts_of(report),
        lines=_covered_lines(report),
        checks=check_lines(report.checks),
        version=VERSION,
    )


def _as_text(value: Any) -> Any:
    """Control characters and lone surrogates are shown, as they are in the log."""
    return "\n".join(map(printable, value.split("\n"))) if type(value) is str else value


def _permutation(finding: Record) -> Permutation | None:
    ranks = finding.get("recovered_ranks") or []
    if finding["kind"] != "order_mismatch" or len(ranks) < 2:
        return None
    wrong = [slot for slot, rank in enumerate(ranks) if rank not in (slot, None)]
    slots = range(len(ranks)) if len(ranks) <= _MOST_SLOTS else wrong[: _MOST_SLOTS // 2]
    holds = {slot: ranks[slot] for slot in slots}
    columns = sorted({*holds, *(rank for rank in holds.values() if rank is not None)})
    pairs = zip(ranks, finding.get("recovered_global_ranks") or [], strict=False)
    global_ranks = {rank: other for rank, other in pairs if rank != other}
    return Permutation(columns, holds, global_ranks, len(set(wrong) - holds.keys()))


def _grid(rows: list[Record]) -> Grid:
    cells = [{(call["on"], call["number"]): call for call in row["calls"]} for row in rows]
    awaited = {column for row in cells for column, call in row.items() if call["status"] != "made"}
    # The calls that matter come first, so that they are in sight, and then the latest.
    others = {column for row in cells for column in row} - awaited
    columns = sorted(awaited) + sorted(others, key=lambda column: (column[0], -column[1]))
    return Grid(columns, list(zip(rows, cells, strict=True)))


def _covered_lines(report: MergedReport) -> list[CoveredLine]:
    lines = [
        CoveredLine(
            place.site, place.op, place.source, "verified", place.verified, place.unverified
        )
        for place in report.coverage
    ]
    lines += [
        CoveredLine(place.site, place.op, place.source, "paired", place.paired, place.unpaired)
        for place in report.pairing
    ]
    return sorted(lines, key=lambda line: site_order(line.site))
