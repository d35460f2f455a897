"""`rankguard run`: run a command guarded, then print the merged report."""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

from rankguard._cli.common import add_command_argument, command_of
from rankguard._cli.gate import add_gate_options, gate_of, open_page, show, write_page
from rankguard._merged.gate import judge
from rankguard._merged.merge import merge
from rankguard._merged.reader import read_reports, report_paths
from rankguard._model.settings import SYNTAX, load_setting, load_settings, option_for, variable_for

_OPTIONS = {name: syntax for name, syntax in SYNTAX.items() if syntax.help}
_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_STDERR = 2
_EPILOG = """\
Each option sets the RANKGUARD_* variable of the same name. A text report goes to stderr, and
any other to stdout. If CMD fails, its exit status is passed on. If nothing was checked, it is 2.
A job whose wait is proved hopeless is ended, unless you give --on-hang log.

examples:
  rankguard run -- torchrun --nproc-per-node 8 train.py
  rankguard run --action raise --report reports -- python train.py --epochs 1
  rankguard run --strict --ignore 'group_order:*/legacy/*' -- pytest tests/distributed
"""


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "run",
        help="run a command guarded, then print the merged report",
        description="Run CMD with every Python process in it guarded, then print the report.",
        usage="rankguard run [options] -- CMD",
        epilog=_EPILOG,
    )
    for name, (_, metavar, text) in _OPTIONS.items():
        bare: dict[str, Any] = {"nargs": "?", "const": "1"} if metavar == "BOOL" else {}
        parser.add_argument(option_for(name), metavar=metavar, help=text, **bare)
    add_gate_options(parser)
    add_command_argument(parser)
    parser.set_defaults(handler=handle)


def handle(arguments: argparse.Namespace) -> int:
    command = command_of(arguments)
    given = {name: value for name in _OPTIONS if (value := getattr(arguments, name)) is not None}
    if load_setting("on_hang", given) is None:  # Nobody is watching the log of a job in CI.
        given["on_hang"] = "exit"
    settings, gate = load_settings(given), gate_of(arguments)
    with (
        tempfile.TemporaryDirectory(prefix="rankguard-") as scratch,
        open_page(gate) as page,
    ):
        folder = settings.report or scratch
        os.makedirs(folder, exist_ok=True)
        earlier = set(report_paths(folder))  # Another run's files say nothing about this one.
        variables = {variable_for(name): value for name, value in given.items()}
        variables |= {"RANKGUARD": "1", "RANKGUARD_REPORT": folder}
        # Nothing may come before an XML document.
        status = _run(command, variables, keeps_stdout=gate.format != "junit")
        report = merge(read_reports(path for path in report_paths(folder) if path not in earlier))
        outcome = judge(report, gate, status)
        write_page(report, outcome, page)
    if gate.format in ("json", "github"):
        print()  # The command may have left a line open.
    show(report, outcome, gate, sys.stderr)
    if not report.processes:
        print(
            "No process started torch.distributed under the guard. If CMD does use it, install"
            " rankguard for the Python that CMD runs.",
            file=sys.stderr,
        )
    return outcome.status


def _run(command: Sequence[str], variables: Mapping[str, str], keeps_stdout: bool) -> int:
    environment, stdout = {**os.environ, **variables}, None if keeps_stdout else _STDERR
    process = subprocess.Popen(command, env=environment, stdout=stdout, close_fds=False)

    def forward(number: int, frame: object) -> None:
        # A terminal has already sent Ctrl-C to the whole foreground group.
        if not (number in (signal.SIGINT, signal.SIGQUIT) and _in_foreground()):
            process.send_signal(number)

    earlier = {
        number: signal.signal(number, forward)
        for number in map(signal.Signals.__getitem__, _SIGNALS)
    }
    try:
        status = process.wait()
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
    return 128 - status if status < 0 else status


def _in_foreground() -> bool:
    with contextlib.suppress(OSError), open("/dev/tty") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
