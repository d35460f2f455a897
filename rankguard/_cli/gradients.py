"""`rankguard compare --gradients`: its lines and its JSON."""

from __future__ import annotations

import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from rankguard._base.text import indented, plural
from rankguard._cli.common import Answer
from rankguard._merged.render import GREEN, RED, Line
from rankguard._model.settings import is_ignored
from rankguard._report.source import quoted
from rankguard._runs.numbered import Runs

if TYPE_CHECKING:
    from rankguard._gradients.verdicts import Outcome, Verdict


def compare_gradients(runs: Runs, tolerance: float | None, ignore: Sequence[str]) -> Answer:
    from rankguard._gradients.comparison import GradientComparison  # It imports torch.
    from rankguard._gradients.trials import Trials

    with tempfile.TemporaryDirectory(prefix="rankguard-") as folder:
        outcome = GradientComparison(Trials(runs, folder), runs.ranks, tolerance).run()
    excused = [_is_ignored(finding, ignore) for finding in outcome.findings]
    fields = {
        "results": [result._asdict() for result in outcome.results],
        "findings": list(map(_as_dict, outcome.findings, excused)),
        "notes": outcome.notes,
        "tolerance": outcome.tolerance,
    }
    lines = [line for each in map(_lines, outcome.findings, excused) for line in each]
    conclusion = RED if not all(excused) else GREEN, _conclusion(outcome, runs.ranks)
    return Answer(fields, [*lines, *outcome.notes, conclusion], has_finding=not all(excused))


def _is_ignored(finding: Verdict, rules: Sequence[str]) -> bool:
    sites = filter(None, (finding.optimizer, finding.cause.site))
    return any(is_ignored(finding.kind, site, rules) for site in sites)


def _as_dict(finding: Verdict, is_excused: bool) -> dict[str, Any]:
    return {
        "kind": finding.kind,
        "site": finding.optimizer.where,
        "summary": finding.summary,
        "detail": "\n".join(finding.details),
        "cause": finding.cause.site and finding.cause.site.where,
        "remedy": finding.cause.remedy,
        "ignored": is_excused,
    }


def _lines(finding: Verdict, is_excused: bool) -> Iterator[Line]:
    if is_excused:
        yield f"ignored {finding.kind}: {finding.summary}"
        return
    yield RED, f"{finding.kind}: {finding.summary}"
    yield from indented(*finding.details)
    if finding.cause.site is not None:
        yield f"  Likely cause: {quoted(finding.cause.site)}"
    yield from indented(finding.cause.remedy)


def _conclusion(outcome: Outcome, ranks: int) -> str:
    counts = Counter(result.verdict for result in outcome.results)
    compared = len(outcome.results) - counts["not_compared"]
    text = f"rankguard: the gradients of {plural(compared, 'parameter')} compared on {ranks} ranks"
    if outcome.findings:
        return f"{text} and on one: {compared - counts['same']:,} wrong, {counts['same']:,} same"
    distance = max(result.distance or 0.0 for result in outcome.results)
    return f"{text} and on one: all the same, to {distance:.0e} (tolerance {outcome.tolerance:.0e})"
