"""`rankguard doctor`: test this installation's backends."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import re
import sys
from typing import Any

from rankguard._base.text import first_line
from rankguard._cli.common import UsageError, unwind_on_signals
from rankguard._doctor import DEFAULT_MAX_BYTES
from rankguard._doctor.launch import examine_locally, is_part_of_a_job
from rankguard._doctor.results import DoctorReport
from rankguard._merged.gate import CLEAN, FOUND, NO_VERDICT
from rankguard._switch import disable

_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}
_EPILOG = """\
Alone, it starts local processes on loopback. Under torchrun or srun it joins that job, and rank 0
prints the report.

examples:
  rankguard doctor
  rankguard doctor --max-bytes 1GiB --json
  torchrun --nnodes 2 --nproc-per-node 8 --rdzv-backend c10d --rdzv-endpoint HOST:29500 \\
    -m rankguard doctor
  srun --nodes 2 --ntasks-per-node 8 rankguard doctor
"""


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "doctor",
        help="test this installation's backends",
        description="Send known data through each collective, at many sizes, and check every byte.",
        epilog=_EPILOG,
    )
    parser.add_argument(
        "--max-bytes",
        type=_byte_count,
        default=DEFAULT_MAX_BYTES,
        metavar="N",
        help="the largest gather, over all ranks, as 4096, 512KiB or 1GiB (default: 64MiB)",
    )
    parser.add_argument(
        "--processes",
        type=int,
        metavar="N",
        help="how many to start when alone (default: one for each of several GPUs, else 4)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, for machines")
    parser.set_defaults(handler=handle)


def handle(arguments: argparse.Namespace) -> int:
    if arguments.processes is not None and arguments.processes < 2:
        raise UsageError("--processes takes 2 or more")
    disable()  # The doctor's verdict must not rest on the guard.
    try:
        with _stdout_to_stderr():
            rank, report = _examine(arguments.max_bytes, arguments.processes)
    except (RuntimeError, ValueError) as error:
        print(
            f"rankguard: error: the doctor could not finish: {first_line(error)}", file=sys.stderr
        )
        return NO_VERDICT if isinstance(error, ValueError) else FOUND  # The first is bad usage.
    if rank == 0:
        print(json.dumps(report.as_dict(), indent=2) if arguments.json else report, flush=True)
    return FOUND if report.failed else CLEAN if report.ok and report.tested_order else NO_VERDICT


def _examine(max_bytes: int, processes: int | None) -> tuple[int, DoctorReport]:
    """Returns this process's rank, and the report."""
    from rankguard._doctor.cluster import examine_job

    if is_part_of_a_job():
        return examine_job(max_bytes)
    unwind_on_signals()
    return 0, examine_locally(max_bytes, processes)


@contextlib.contextmanager
def _stdout_to_stderr() -> Any:
    """Gloo and NCCL write to stdout, which must hold only the report."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def _byte_count(text: str) -> int:
    match = re.fullmatch(r"(\d+) *([kmg]?)(?:i?b)?", text.strip().lower())
    if not match or not int(match[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 4096, 512KiB or 1GiB")
    return int(match[1]) * _UNITS[match[2]]
