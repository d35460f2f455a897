"""`rankguard report`: merge report files."""

from __future__ import annotations

import argparse
import json
import sys
from typing import Any

from rankguard._cli.common import UsageError, add_strict_option
from rankguard._reporting.merge import merge_path
from rankguard._reporting.render import report_lines, write_lines
from rankguard._text import first_few

_EPILOG = """\
examples:
  RANKGUARD=1 RANKGUARD_REPORT=reports torchrun --nproc-per-node 8 train.py
  rankguard report reports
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
    parser.add_argument("--json", action="store_true", help="print JSON, for machines")
    add_strict_option(parser)
    parser.set_defaults(handler=handle)


def handle(arguments: argparse.Namespace) -> int:
    report = merge_path(arguments.path)
    if not report.processes:
        skipped = first_few([f"{path} {damage}" for path, damage in report.damaged.items()])
        raise UsageError(f"no reports in {arguments.path}" + (f": {skipped}" if skipped else ""))
    if arguments.json:
        print(json.dumps(report.as_dict(), indent=2))
    else:
        write_lines(report_lines(report), sys.stdout)
    return report.exit_status(arguments.strict)
