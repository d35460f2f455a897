"""`rankguard report`: merge report files."""

from __future__ import annotations

import argparse
import sys
from typing import Any

from rankguard._base.text import first_few
from rankguard._cli.common import UsageError
from rankguard._cli.gate import add_gate_options, gate_of, open_page, show, write_page
from rankguard._merged.gate import judge
from rankguard._merged.merge import merge_path
from rankguard._model.settings import SYNTAX, load_setting

_EPILOG = """\
examples:
  RANKGUARD=1 RANKGUARD_REPORT=reports torchrun --nproc-per-node 8 train.py
  rankguard report reports --require-complete --min-verified 100 --html report.html
  rankguard report reports --json | jq '.findings[].site'
"""


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "report",
        help="merge the report files of a job",
        description="Merge the files that RANKGUARD_REPORT wrote: findings first, then coverage.",
        epilog=_EPILOG,
    )
    parser.add_argument("path", metavar="DIR", help="a folder, searched to any depth, or one file")
    parser.add_argument("--ignore", metavar="LIST", help=SYNTAX["ignore"].help)
    add_gate_options(parser)
    parser.set_defaults(handler=handle)


def handle(arguments: argparse.Namespace) -> int:
    gate = gate_of(arguments)
    report = merge_path(arguments.path, load_setting("ignore", vars(arguments)) or ())
    outcome = judge(report, gate)
    with open_page(gate) as page:  # In any case, or an earlier page would still say pass.
        write_page(report, outcome, page)
    if report.processes or gate.format in ("github", "junit"):
        show(report, outcome, gate, sys.stdout)
    if not report.processes:
        skipped = first_few([f"{path} {damage}" for path, damage in report.damaged.items()])
        raise UsageError(f"no reports in {arguments.path}" + (f": {skipped}" if skipped else ""))
    return outcome.status
