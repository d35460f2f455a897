"""A merged report as JUnit's XML, which most CI servers show."""

from __future__ import annotations

from collections.abc import Iterable
from xml.etree import ElementTree

from rankguard._base.text import printable, short_site
from rankguard._merged.gate import Outcome
from rankguard._merged.merge import MergedReport
from rankguard._merged.render import Line, finding_lines, report_lines, text_of, title_of


def junit_of(report: MergedReport, outcome: Outcome, is_strict: bool) -> str:
    """A test for each finding, and one for the gate. Some test fails if the status is not 0."""
    suite = ElementTree.Element("testsuite", name="rankguard")
    for finding in report.findings:
        name = f"{title_of(finding)} at {short_site(finding.first['site'])}"
        case = _case(suite, "rankguard.findings", name)
        if finding.is_error or is_strict:
            headline = finding.first["detail"].partition("\n")[0]
            _fail(case, finding.first["kind"], headline, finding_lines(finding))
        else:
            ElementTree.SubElement(case, "system-out").text = _text(finding_lines(finding))
    gate = _case(suite, "rankguard", "gate")
    nothing = ["nothing was checked"] if report.is_empty else []
    if outcome.shortfalls or (outcome.status and nothing):
        reasons = [*outcome.shortfalls, *nothing]
        _fail(gate, "gate", "; ".join(reasons), reasons)
    ElementTree.SubElement(gate, "system-out").text = _text(report_lines(report, outcome))
    counts = {"tests": len(suite), "failures": len(suite.findall("*/failure")), "errors": 0}
    suite.attrib |= {name: str(count) for name, count in counts.items()}
    root = ElementTree.Element("testsuites", suite.attrib)
    root.append(suite)
    ElementTree.indent(root)
    return str(ElementTree.tostring(root, "us-ascii", xml_declaration=True).decode())


def _case(suite: ElementTree.Element, group: str, name: str) -> ElementTree.Element:
    return ElementTree.SubElement(suite, "testcase", classname=group, name=printable(name))


def _fail(case: ElementTree.Element, kind: str, message: str, lines: Iterable[Line]) -> None:
    attributes = {"type": printable(kind), "message": printable(message)}
    ElementTree.SubElement(case, "failure", attributes).text = _text(lines)


def _text(lines: Iterable[Line]) -> str:
    """XML cannot hold control characters at all."""
    return "\n".join(printable(text_of(line)) for line in lines)
