"""The `rankguard` command."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from rankguard._base.text import printable
from rankguard._cli import chaos, compare, doctor, report, run, status
from rankguard._cli.common import Parser, UsageError
from rankguard._merged.gate import NO_VERDICT
from rankguard._merged.reader import ReportError
from rankguard._model.project import project_defaults
from rankguard._model.syntax import SettingsError
from rankguard._version import VERSION

_DESCRIPTION = "Tell whether the ranks of a torch.distributed job agree, and where they parted."
_EPILOG = """\
examples:
  rankguard run -- torchrun --nproc-per-node 8 train.py
  rankguard report reports/
  rankguard status
  rankguard compare --ranks 3 -- torchrun --nproc-per-node {ranks} evaluate.py
  rankguard chaos -- torchrun --nproc-per-node 2 evaluate.py
  rankguard doctor

exit status:
  0  clean
  1  an error finding, a misordered or padded result, an order-dependent site, or a failed doctor
  2  no verdict: bad usage, too little checked, or an unusable baseline

Defaults come from [tool.rankguard] in the nearest pyproject.toml.
"""


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="rankguard", description=_DESCRIPTION, epilog=_EPILOG)
    parser.add_argument("--version", action="version", version=f"rankguard {VERSION}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (run, report, status, compare, chaos, doctor):
        command.add_parser(commands)
    try:
        arguments = parser.parse_args(argv)
        return _handle(arguments)
    except BrokenPipeError:  # As under `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return NO_VERDICT
    except (UsageError, ReportError, SettingsError) as error:
        return _fail(str(error))
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except KeyboardInterrupt:
        return 130


def _handle(arguments: argparse.Namespace) -> int:
    """The file's settings become variables, so that they reach the command's processes too."""
    defaults = project_defaults(Path.cwd())
    for name, value in defaults.options.items():
        if getattr(arguments, name, value) is None:
            setattr(arguments, name, value)
    os.environ.update(defaults.variables)
    try:
        return int(arguments.handler(arguments))
    finally:
        for variable in defaults.variables:
            del os.environ[variable]


def _fail(message: str) -> int:
    print(f"rankguard: error: {printable(message)}", file=sys.stderr)
    return NO_VERDICT
