"""`pytest -p rankguard.pytest_plugin`: fail a test whose processes had a finding."""

from __future__ import annotations

import io
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Generator, Iterator
from typing import Any

import pytest

from rankguard._base.text import first_few, plural, printable
from rankguard._logging import log
from rankguard._merged.gate import shortfalls_of
from rankguard._merged.merge import MergedFinding, merge, merge_path
from rankguard._merged.reader import ProcessReport, read_reports, report_paths
from rankguard._merged.render import finding_lines, write_lines
from rankguard._model.finding import KINDS, identity_of
from rankguard._model.project import project_defaults
from rankguard._model.settings import GATE_SYNTAX, Gate, load_gate, load_settings, switched_off
from rankguard._model.syntax import SettingsError
from rankguard._report.reporter import reporter
from rankguard._switch import stats

_MARKER = "rankguard_expect"
_PREFIX = "rankguard-pytest-"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("rankguard")
    for name, text in (
        ("strict", "fail a test for a warning too"),
        ("require-complete", "fail the session if a rank is missing or unfinished"),
    ):
        dest = f"rankguard_{name.replace('-', '_')}"
        switch: dict[str, Any] = {"action": "store_const", "dest": dest}
        group.addoption(f"--rankguard-{name}", const=True, help=text, **switch)
        group.addoption(f"--rankguard-no-{name}", const=False, help="do not", **switch)
    group.addoption(
        "--rankguard-min-verified", metavar="N", help="fail the session if fewer were verified"
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        f"{_MARKER}(*kinds): the test must cause these rankguard findings, which do not fail it",
    )
    options = {name: config.getoption(f"rankguard_{name}", None) for name in GATE_SYNTAX}
    if switched_off():
        if any(options.values()):
            raise pytest.UsageError("RANKGUARD=0 keeps the guard off, so its gate cannot be met")
        return
    environment = pytest.MonkeyPatch()
    config.add_cleanup(environment.undo)
    try:
        for name, value in project_defaults(config.rootpath).variables.items():
            environment.setenv(name, value)
        kept_in, gate = load_settings({}).report, load_gate(options)
    except (SettingsError, OSError) as error:
        raise pytest.UsageError(str(error)) from None
    folder = _make_folder(config, kept_in)
    environment.setenv("RANKGUARD", "1")
    environment.setenv("RANKGUARD_REPORT", folder)
    config.pluginmanager.register(_Plugin(config, folder, gate))


def _make_folder(config: pytest.Config, kept_in: str | None) -> str:
    if kept_in:
        try:
            os.makedirs(kept_in, exist_ok=True)
            return tempfile.mkdtemp(prefix=_PREFIX, dir=kept_in)
        except OSError as error:
            message = f"cannot keep the reports in {kept_in}: {error.strerror}"
            log.warning("report_unwritable", message)
    folder = tempfile.mkdtemp(prefix=_PREFIX)
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    return folder


class _Plugin:
    """All tests share one folder, since a fixture's workers may outlive a test."""

    def __init__(self, config: pytest.Config, folder: str, gate: Gate) -> None:
        self._config, self._folder, self._gate = config, folder, gate
        self._warnings: dict[str, tuple[str, list[str]]] = {}  # By first line: text, and tests.
        self._shortfalls: list[str] = []
        self._read: dict[str, tuple[tuple[int, ...], ProcessReport]] = {}
        self._kinds_in_test: set[str] = set()
        self._totals: Counter[str] = Counter()
        self._running = False  # A report that comes meanwhile is a subtest's.

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        self._running = True
        try:
            return (yield)
        finally:
            self._running = False

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.when == "setup":
            self._kinds_in_test = set()
        news = merge(self._what_is_new())
        expected = {str(kind) for mark in item.iter_markers(_MARKER) for kind in mark.args or [""]}
        self._kinds_in_test.update(finding.first["kind"] for finding in news.findings)
        unexpected = [f for f in news.findings if f.first["kind"] not in expected]
        complaints = [_describe(f) for f in unexpected if f.is_error or self._gate.strict]
        self._hand_to_junit(list(map(_describe, news.findings)), item, report)
        if report.when == "call" and report.passed and not self._running:
            complaints += _unmet(expected, self._kinds_in_test)
        if complaints and report.failed:
            report.sections.append(("rankguard", "\n".join(complaints)))
        elif complaints:
            report.outcome, report.longrepr = "failed", "\n".join(complaints)
            vars(report).pop("wasxfail", None)
        # On the report, so that the counts reach the controller under xdist.
        vars(report)["rankguard"] = {
            "verified": news.verified,
            "unverified": news.unverified.total(),
            "paired": news.paired,
            "unpaired": news.unpaired.total(),
            "errors": sum(finding.is_error for finding in unexpected),
            "warnings": sum(not finding.is_error for finding in news.findings),
        }
        warnings = [
            finding for finding in unexpected if not (finding.is_error or self._gate.strict)
        ]
        vars(report)["rankguard_warnings"] = list(map(_describe, warnings))
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._totals.update(getattr(report, "rankguard", {}))
        for text in getattr(report, "rankguard_suite_properties", ()):
            # Under xdist only the controller has the plugin that writes JUnit's file.
            for plugin in self._config.pluginmanager.get_plugins():
                if hasattr(plugin, "add_global_property"):
                    plugin.add_global_property("rankguard", f"{report.nodeid}: {text}")
        for text in getattr(report, "rankguard_warnings", ()):
            self._warnings.setdefault(text.partition("\n")[0], (text, []))[1].append(report.nodeid)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        """Under xdist each worker's folder lies in the controller's, which judges them all."""
        if not (self._gate.require_complete or self._gate.min_verified):
            return
        stats()
        reporter.job_ended()  # A job in this very process may never be destroyed.
        if hasattr(session.config, "workerinput") or session.config.option.collectonly:
            return
        self._shortfalls = shortfalls_of(merge_path(self._folder), self._gate)
        if self._shortfalls and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._warnings:
            terminalreporter.section("rankguard warnings", yellow=True)
        for text, tests in self._warnings.values():
            terminalreporter.write_line(first_few(list(dict.fromkeys(tests)), separator=", "))
            terminalreporter.write_line(text)
        for shortfall in self._shortfalls:
            terminalreporter.write_line(f"rankguard: not a pass: {printable(shortfall)}", red=True)
        totals = self._totals
        line = (
            f"rankguard: {plural(totals['verified'], 'call')} verified,"
            f" {max(totals['unverified'], 0):,} not verified;"
            f" {plural(totals['errors'], 'unexpected error')},"
            f" {plural(totals['warnings'], 'warning')}"
        )
        has_checked = totals["verified"] or totals["paired"]
        terminalreporter.write_line(line + ("" if has_checked else "; nothing was checked"))
        if totals["paired"] or totals["unpaired"] > 0:
            paired, unpaired = plural(totals["paired"], "call"), max(totals["unpaired"], 0)
            terminalreporter.write_line(f"rankguard: {paired} paired, {unpaired:,} not paired")

    def _hand_to_junit(
        self, findings: list[str], item: pytest.Item, report: pytest.TestReport
    ) -> None:
        if not self._config.pluginmanager.has_plugin("junitxml"):
            return
        if self._config.getini("junit_family") == "xunit2":  # Its test cases have no properties.
            vars(report)["rankguard_suite_properties"] = findings
        else:  # They are taken from the teardown's report, which copies the item's.
            for holder in (item, report):
                holder.user_properties.extend(("rankguard", text) for text in findings)

    def _what_is_new(self) -> Iterator[ProcessReport]:
        stats()  # For a job inside this very process: it waits for the verdicts.
        reporter.save()
        for path in report_paths(self._folder):
            status = os.stat(path)
            stamp = status.st_ino, status.st_mtime_ns, status.st_size
            old_stamp, old = self._read.get(path, ((), ProcessReport(path)))
            if stamp != old_stamp:
                self._read[path] = stamp, (new := next(read_reports([path])))
                yield _since(old, new)


def _since(old: ProcessReport, new: ProcessReport) -> ProcessReport:
    counts = {identity_of(record): record["count"] for record in old.findings}
    findings = [{**r, "count": r["count"] - counts.get(identity_of(r), 0)} for r in new.findings]
    counters = new.counters + _negated(old.counters, "verified", "unverified")
    pairings = new.pairings + _negated(old.pairings, "paired", "unpaired")
    checks = new.checks + _negated(old.checks, "compared", "not_compared")
    fresh = [record for record in findings if record["count"] > 0]
    return ProcessReport(new.path, new.header, fresh, counters, pairings, checks, new.ended)


def _negated(records: list[dict[str, Any]], count: str, by_reason: str) -> list[dict[str, Any]]:
    return [
        {**r, count: -r[count], by_reason: {reason: -n for reason, n in r[by_reason].items()}}
        for r in records
    ]


def _describe(finding: MergedFinding) -> str:
    text = io.StringIO()
    write_lines(finding_lines(finding), text)
    return f"rankguard {text.getvalue()}"


def _unmet(expected: set[str], seen: set[str]) -> list[str]:
    return [
        f"rankguard: {_MARKER} names {kind!r}, "
        + ("but there was no such finding" if kind in KINDS else f"not one of: {', '.join(KINDS)}")
        for kind in sorted(expected - seen)
    ]
