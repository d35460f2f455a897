"""What the commands share."""

from __future__ import annotations

import argparse
import math
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, NoReturn, TextIO

from rankguard._merged.render import Line, write_lines
from rankguard._model.syntax import seconds
from rankguard._report.report_file import owner_only


class UsageError(Exception):
    """Shown as one line, with exit status 2."""


class Answer(NamedTuple):
    """What a comparison has come to."""

    fields: Mapping[str, Any]  # For its JSON.
    lines: Sequence[Line]
    has_finding: bool = False
    no_verdict: str | None = None  # The reason, if there is none.


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(formatter_class=argparse.RawDescriptionHelpFormatter, **options)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")


def add_command_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="-- CMD", help="the command, and its arguments"
    )


def add_tolerance_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tolerance",
        type=positive_number,
        metavar="X",
        help="the relative difference that floats may have (default: by dtype)",
    )


def open_if_named(path: str | None) -> AbstractContextManager[TextIO | None]:
    """Open a command's output before any run, so that a bad path costs none."""
    return open(path, "w", encoding="utf-8", opener=owner_only) if path else nullcontext()


def show_progress(text: str) -> None:
    write_lines(iter([text]), sys.stderr)


def show_failure(output: str) -> None:
    """Show the end of a failed command's stderr."""
    write_lines(iter(output.splitlines()[-20:]), sys.stderr)


def command_of(arguments: argparse.Namespace) -> list[str]:
    command: list[str] = arguments.command[arguments.command[:1] == ["--"] :]
    if not command:
        raise UsageError("give the command to run, after `--`")
    return command


def unwind_on_signals() -> None:
    """So that the processes we started are ended too. What `nohup` ignores stays ignored."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda number, frame: sys.exit(128 + number))


def positive_seconds(text: str) -> float:
    try:
        return positive_number(str(seconds(text)))
    except (ValueError, argparse.ArgumentTypeError):
        message = f"{text!r} is not a positive number of seconds, or a time such as 5m"
        raise argparse.ArgumentTypeError(message) from None


def positive_number(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = 0.0
    if not 0 < number < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
    return number
