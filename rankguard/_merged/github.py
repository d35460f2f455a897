"""A merged report as the workflow commands of GitHub Actions, which become annotations."""

from __future__ import annotations

import os
from collections.abc import Iterator

from rankguard._base.text import plural, printable
from rankguard._merged.gate import Outcome
from rankguard._merged.merge import MergedFinding, MergedReport
from rankguard._merged.render import (
    caveats,
    finding_lines,
    notice_lines,
    notices_to_show,
    text_of,
    title_of,
    verdict_line,
)

_MOST_OF_A_LEVEL = 10  # GitHub shows no more annotations than this for one step.
_IN_A_MESSAGE = {"%": "%25", "\r": "%0D", "\n": "%0A"}
_IN_A_PROPERTY = _IN_A_MESSAGE | {":": "%3A", ",": "%2C"}


def workflow_commands(report: MergedReport, outcome: Outcome) -> Iterator[str]:
    """Users' text is only ever inside a command, where the runner cannot take it for another."""
    nothing = ["nothing was checked"] if report.is_empty and not report.findings else []
    if shortfalls := [*map(printable, outcome.shortfalls), *nothing]:
        yield _command("error", "\n".join(shortfalls), title="rankguard: not a pass")
    errors = [finding for finding in report.findings if finding.is_error]
    warnings = [finding for finding in report.findings if not finding.is_error]
    yield from _annotations(
        "error", errors, _MOST_OF_A_LEVEL - 1 if shortfalls else _MOST_OF_A_LEVEL
    )
    yield from _annotations("warning", warnings, _MOST_OF_A_LEVEL)
    for notice in notices_to_show(report)[: _MOST_OF_A_LEVEL - 1]:
        text = "\n".join(printable(text_of(line)) for line in notice_lines(notice))
        yield _command("notice", text, title=f"rankguard: {printable(notice['kind'])}")
    if notes := list(map(printable, caveats(report))):
        yield _command("notice", "\n".join(notes), title="rankguard: this report has gaps")
    yield text_of(verdict_line(report, outcome))


def _annotations(level: str, findings: list[MergedFinding], room: int) -> Iterator[str]:
    """One for each finding. If there is no room for that, the last holds all the rest."""
    shown = findings if len(findings) <= room else findings[: room - 1]
    for finding in shown:
        title = f"rankguard: {title_of(finding)}"
        yield _command(level, _message(finding), **_place(finding), title=title)
    if rest := findings[len(shown) :]:
        title = f"rankguard: {plural(len(rest), f'more {level}')}"
        yield _command(level, "\n\n".join(map(_message, rest)), title=title)


def _message(finding: MergedFinding) -> str:
    return "\n".join(printable(text_of(line)) for line in finding_lines(finding))


def _place(finding: MergedFinding) -> dict[str, str]:
    """GitHub finds a file by its path within the checkout."""
    path, _, line = finding.first["site"].rpartition(":")
    if not line.isdecimal():
        return {}
    root = os.environ.get("GITHUB_WORKSPACE") or os.getcwd()
    for folder in (root, os.path.realpath(root)):
        path = path.removeprefix(os.path.join(folder, ""))
    return {"file": path, "line": line}


def _command(level: str, message: str, **properties: str) -> str:
    escapes = str.maketrans(_IN_A_PROPERTY)
    pairs = ",".join(f"{name}={value.translate(escapes)}" for name, value in properties.items())
    return f"::{level} {pairs}::{message.translate(str.maketrans(_IN_A_MESSAGE))}"
