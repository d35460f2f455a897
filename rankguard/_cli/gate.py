"""What `report` and `run` share: the gate's options, and the forms of a merged report."""

from __future__ import annotations

import argparse
import json
import os
import sys
from contextlib import AbstractContextManager
from typing import TextIO

from rankguard._cli.common import open_if_named
from rankguard._merged.gate import Outcome
from rankguard._merged.github import workflow_commands
from rankguard._merged.junit import junit_of
from rankguard._merged.merge import MergedReport
from rankguard._merged.page import page_of
from rankguard._merged.render import report_lines, write_lines
from rankguard._model.settings import GATE_SYNTAX, Gate, load_gate, option_for


def add_gate_options(parser: argparse.ArgumentParser) -> None:
    options = parser.add_argument_group("the verdict, and its form")
    for name, (_, metavar, text) in GATE_SYNTAX.items():
        if metavar == "BOOL":
            options.add_argument(option_for(name), action=argparse.BooleanOptionalAction, help=text)
        else:
            options.add_argument(option_for(name), metavar=metavar, help=text)
    options.add_argument(
        "--json", dest="format", action="store_const", const="json", help="as --format json"
    )


def gate_of(arguments: argparse.Namespace) -> Gate:
    return load_gate({name: getattr(arguments, name) for name in GATE_SYNTAX})


def open_page(gate: Gate) -> AbstractContextManager[TextIO | None]:
    if gate.html:  # It may lie in the folder of reports, which is yet to be made.
        os.makedirs(os.path.dirname(gate.html), exist_ok=True)
    return open_if_named(gate.html)


def write_page(report: MergedReport, outcome: Outcome, file: TextIO | None) -> None:
    if file is not None:
        file.write(page_of(report, outcome))


def show(report: MergedReport, outcome: Outcome, gate: Gate, text: TextIO) -> None:
    """Text goes to `text`, and what machines read to stdout."""
    if gate.format == "json":
        print(json.dumps(report.as_dict() | vars(outcome), indent=2))
    elif gate.format == "github":
        write_lines(workflow_commands(report, outcome), sys.stdout)
    elif gate.format == "junit":
        print(junit_of(report, outcome, gate.strict))
    else:
        write_lines(report_lines(report, outcome), text)
