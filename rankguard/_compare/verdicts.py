"""What `rankguard compare` says of each result, in words."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from rankguard._base.text import first_few, plural, short_site
from rankguard._compare.interventions import Cause
from rankguard._compare.layouts import BY_INDEX, IN_ORDER, REPEATED_SHARDS, Layout
from rankguard._compare.matching import Match
from rankguard._compare.results import Result
from rankguard._compare.series import Series
from rankguard._model.finding import MISORDERED, PADDED, REPEATED, SCALED
from rankguard._model.site import Site

SAME, DIFFERS, EXCUSED, NOT_COMPARED = "same", "differs", "excused", "not_compared"


@dataclass(frozen=True)
class Verdict:
    verdict: str
    name: str
    site: str
    summary: str  # A sentence, which starts with the result's name and place.
    detail: str = ""
    remedy: str = ""
    layout: str | None = None
    axis: int | None = None
    origins: tuple[str, ...] = ()  # The lines of the gathers or samplers that it came from.

    def excused(self, reason: str) -> Verdict:
        detail = f"{reason[:1].upper()}{reason[1:]}."
        return replace(self, verdict=EXCUSED, detail=detail, remedy="")


def not_compared(name: str, series: Series, reason: str) -> Verdict:
    return Verdict(NOT_COMPARED, name, series.site.where, f"{_subject(name, series)}: {reason}")


def same(result: Result) -> Verdict:
    return _verdict(SAME, result, f"{_is(result)} as on one rank")


def differs(result: Result, ranks: int) -> Verdict:
    return _verdict(DIFFERS, result, _difference(result, ranks))


def rearranged(result: Result, match: Match, gathers: Sequence[Site], is_keyed: bool) -> Verdict:
    """If it `is_keyed`, only its repeats are at fault."""
    layout, holds = match.layout, "hold" if _is(result) == "are" else "holds"
    if layout.name == REPEATED_SHARDS:
        summary = f"{holds} some of the right rows more than once, and {match.lost:,} not at all"
        detail = f"They are {layout.description}{_from('gather', gathers)}."
        verdict = replace(_verdict(REPEATED, result, summary), detail=detail, remedy=layout.remedy)
        return replace(verdict, layout=layout.name, axis=match.axis, origins=_lines(gathers))
    is_padded = layout is IN_ORDER or (is_keyed and match.repeats > 0)
    rows = (
        f"the right {plural(match.count, 'row')}" if match.rows is not None else "the right values"
    )
    if match.lost:
        rows = f"{match.count - match.lost:,} of {rows}"
    rows += f" on axis {match.axis}" if match.axis and match.rows is not None else ""
    summary = f"{holds} {rows} in another order than on one rank"
    if is_padded:
        summary = f"{holds} {rows} and {plural(match.repeats, 'repeat')} of them"
    detail = f"They are {layout.description}{_from('gather', gathers)}."
    if match.lost and match.repeats:
        detail += (
            f" They were cut too early, so padding took the place of {plural(match.lost, 'row')}."
        )
    elif match.repeats and not is_padded:
        detail += f" The padding is kept: {plural(match.repeats, 'row')}."
    verdict = _verdict(PADDED if is_padded else MISORDERED, result, summary)
    name = "interleaved" if layout.name == "cut_too_early" and not match.lost else layout.name
    return replace(
        verdict,
        detail=detail,
        remedy=_remedy(layout, result.name, is_tensor=match.pair.is_numeric),
        layout=name,
        axis=match.axis,
        origins=_lines(gathers),
    )


def explained(result: Result, cause: Cause, ranks: int) -> Verdict:
    difference, origins = _difference(result, ranks), _lines(cause.sites)
    if cause.layout is None:
        summary = f"{difference}, and depends on which samples pad"
        origin = _from("sampler", cause.sites)
        detail = f"It counts the samples that are repeated to even out the ranks{origin}."
        remedy = f"Leave them out. {BY_INDEX.format(name='values')}"
        verdict = _verdict(PADDED, result, summary)
        return replace(verdict, detail=detail, remedy=remedy, layout=PADDED, origins=origins)
    summary = f"{difference}, because rows reach it in another order"
    detail = (
        f"They are {cause.layout.description}{_from('gather', cause.sites)}."
        " Undoing that restores the value on one rank."
    )
    return replace(
        _verdict(MISORDERED, result, summary),
        detail=detail,
        remedy=_remedy(cause.layout, ""),
        layout=cause.layout.name,
        axis=cause.axis,
        origins=origins,
    )


def scaled(result: Result, factor: float, ranks: int) -> Verdict:
    if factor > 1:
        detail = f"That is about {factor:.0f} times as much, and it is computed from the data."
        remedy = (
            "Look for a sum over the ranks where a mean is meant, or for one that is made twice."
        )
    else:
        detail = f"That is about 1/{1 / factor:.0f} as much, and it is computed from the data."
        remedy = (
            "Look for one shard's sum that is divided by the whole set's size, or for a second"
            " division by the world size."
        )
    verdict = _verdict(SCALED, result, _difference(result, ranks))
    return replace(verdict, detail=detail, remedy=remedy)


def _verdict(verdict: str, result: Result, predicate: str) -> Verdict:
    summary = f"{_subject(result.name, result.series)} {predicate}"
    return Verdict(verdict, result.name, result.series.site.where, summary)


def _subject(name: str, series: Series) -> str:
    return f"{name} {series.verb} at {short_site(series.site.where)}"


def _is(result: Result) -> str:
    is_plural = result.name.endswith("s") and not result.name.endswith(("ss", "bias"))
    return "are" if is_plural and result.pair.new.shape else "is"


def _difference(result: Result, ranks: int) -> str:
    old, new = result.pair.old, result.pair.new
    if old.shape != new.shape:
        has = "have" if _is(result) == "are" else "has"
        return f"{has} shape {list(new.shape)} on {ranks} ranks, and {list(old.shape)} on one"
    if len(old.values) == 1:
        after, before = (_short(array.values[0]) for array in (new, old))
        return f"is {after} on {ranks} ranks, and {before} on one"
    return f"{_is(result)} not the same on {ranks} ranks as on one"


def _short(value: object) -> str:
    text = f"{value:.7g}" if isinstance(value, float) else str(value)
    return text if len(text) <= 60 else text[:57] + "..."


def _lines(sites: Sequence[Site]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(site.where for site in sites))


def _from(noun: str, sites: Sequence[Site]) -> str:
    lines = _lines(sites)
    places = first_few(lines, short_site, ", ")
    return f", from the {noun}{'s' if len(lines) > 1 else ''} at {places}" if lines else ""


def _remedy(layout: Layout, name: str, is_tensor: bool = True) -> str:
    if layout.is_of_samples and not is_tensor:
        return "Gather each row with its index, keep one row for each index, and sort by it."
    return layout.remedy.format(name=name if name.isidentifier() else "rows")
