"""The page's pictures of one number for each rank."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from rankguard._base.text import plural, ranges
from rankguard._merged.merge import MergedReport

_MOST_BARS = 64


class Bar(NamedTuple):
    ranks: str
    height: float  # From 0 to 1.
    text: str
    is_marked: bool


class Chart(NamedTuple):
    name: str
    title: str
    caption: str
    top: str  # The value of a bar of full height.
    bars: list[Bar]


def charts_of(report: MergedReport) -> list[Chart]:
    charts = [_steps(report), _drift(report), _lateness(report)]
    return [chart for chart in charts if chart is not None]


def _steps(report: MergedReport) -> Chart | None:
    steps = {rank: each["steps"] for rank, each in report.progress.items()}
    if not any(steps.values()):
        return None
    behind = [rank for rank, count in steps.items() if count < max(steps.values())]
    caption = "As each rank last wrote its report. A marked rank took fewer steps than another."
    return _chart("steps", "Steps", caption, steps, behind, min, lambda n: plural(int(n), "step"))


def _drift(report: MergedReport) -> Chart | None:
    parted = {r: each for r, each in report.progress.items() if each.get("drift_step") is not None}
    if not parted:
        return None
    gaps = {rank: each.get("drift") or 0.0 for rank, each in report.progress.items()}
    first = min(each["drift_step"] for each in parted.values())
    caption = (
        "The largest gap in the weights when the drift was found, relative to their size. The"
        f" marked ranks parted from the others, the first of them at step {first:,}."
    )
    return _chart("drift", "Drift", caption, gaps, parted, max, lambda gap: f"{100 * gap:.2g}%")


def _lateness(report: MergedReport) -> Chart | None:
    timed = {rank: each for rank, each in report.progress.items() if each["seconds"]}
    if len(timed) < 2:
        return None
    shares = {rank: each["seconds_waited"] / each["seconds"] for rank, each in timed.items()}
    usual = sorted(shares.values())[len(shares) // 2]
    late = {rank: max(usual - share, 0.0) for rank, share in shares.items()}
    caption = (
        "How much less each rank waited for calls than most ranks did, as a share of the job's"
        " time. A marked rank is a straggler. The stages of a pipeline differ by design."
    )
    marked = [straggler["rank"] for straggler in report.stragglers]
    return _chart("lateness", "Lateness", caption, late, marked, max, "{:.0%}".format, top=0.1)


def _chart(
    name: str,
    title: str,
    caption: str,
    values: Mapping[int, float],
    marked: Collection[int],
    worst: Callable[[list[float]], float],
    words: Callable[[float], str],
    top: float = 0.0,
) -> Chart:
    """Neighbouring ranks share a bar if there are many, and it shows the `worst` of them."""
    ranks, marked, bars = sorted(values), set(marked), []
    width, top = math.ceil(len(ranks) / _MOST_BARS), max(top, *values.values())
    for start in range(0, len(ranks), width):
        some = ranks[start : start + width]
        value = worst([values[rank] for rank in some])
        bars.append(
            Bar(ranges(some), value / (top or 1), words(value), not marked.isdisjoint(some))
        )
    return Chart(name, title, caption, words(top), bars)
