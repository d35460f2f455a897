"""`rankguard status`: what each rank of a running job is doing."""

from __future__ import annotations

import argparse
import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from rankguard._base.text import first_line
from rankguard._cli.common import UsageError
from rankguard._exchange import budget
from rankguard._merged.gate import CLEAN, FOUND
from rankguard._merged.render import write_lines
from rankguard._model.address import JobAddress
from rankguard._status.asking import Asker, JobStatus
from rankguard._status.finding_jobs import jobs_in, jobs_on_this_host
from rankguard._status.render import as_dict, findings_of, job_lines

_CLEAR_SCREEN = "\x1b[H\x1b[J"
_ENDED = "The job has ended. Whether it ended well is in its own log and report."
_EPILOG = """\
The exit status is 1 if a rank has an error finding, and 2 if there is no job to ask.

examples:
  rankguard status
  rankguard status --watch --store node-0:29500
  rankguard status --json | jq '.jobs[].ranks[] | select(.state != "waiting")'
"""


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "status",
        help="show what each rank of a running job is doing",
        description="Ask the ranks of your guarded jobs on this host, or of the job at --store.",
        epilog=_EPILOG,
    )
    parser.add_argument(
        "--store", type=_store, metavar="HOST:PORT", help="the job's MASTER_ADDR and MASTER_PORT"
    )
    parser.add_argument("--watch", action="store_true", help="ask again until the job ends")
    parser.add_argument("--json", action="store_true", help="print one JSON object each time")
    parser.set_defaults(handler=handle)


def handle(arguments: argparse.Namespace) -> int:
    askers: dict[JobAddress, Asker] = {}
    try:
        jobs = _ask(arguments.store, askers)
        _show(jobs, arguments)
        if not jobs:
            raise UsageError(_why_none(arguments.store))
        while arguments.watch:
            time.sleep(budget.status_interval(max(each.job.size for each in jobs)))
            if not (later := _ask_again(arguments.store, askers)):
                print(_ENDED, file=sys.stderr)
                break
            _show(jobs := later, arguments)
    finally:
        for asker in askers.values():
            asker.close()
    has_errors = any(f["severity"] == "error" for each in jobs for f in findings_of(each))
    return FOUND if has_errors else CLEAN


def _ask(store: str | None, askers: dict[JobAddress, Asker]) -> list[JobStatus]:
    try:
        jobs = jobs_on_this_host() if store is None else jobs_in(store)
    except (OSError, TypeError, ValueError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise UsageError(f"no store of a job answers at {store} ({cause})") from None
    for job in askers.keys() - jobs:
        askers.pop(job).close()
    askers |= {job: Asker(job) for job in jobs if job not in askers}
    return _answers([askers[job] for job in jobs], is_one_store=store is not None)


def _ask_again(store: str | None, askers: dict[JobAddress, Asker]) -> list[JobStatus]:
    """Nothing, once the jobs have ended."""
    if store is None:
        return _ask(store, askers)
    jobs = _answers(list(askers.values()), is_one_store=True)
    return [job for job in jobs if not (job.trouble or job.has_ended)]


def _answers(askers: list[Asker], is_one_store: bool) -> list[JobStatus]:
    with ThreadPoolExecutor(max(len(askers), 1)) as pool:
        jobs = list(pool.map(Asker.ask, askers))
    # The jobs before the last in a store are earlier attempts, unless they answer.
    return [job for job in jobs if not is_one_store or job.is_alive or job is jobs[-1]]


def _show(jobs: list[JobStatus], arguments: argparse.Namespace) -> None:
    if arguments.json:
        print(json.dumps({"jobs": list(map(as_dict, jobs))}), flush=True)
        return
    if arguments.watch:
        is_screen = sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
        print(f"{_CLEAR_SCREEN if is_screen else ''}{time.strftime('%X')}")
    for job in jobs:
        write_lines(job_lines(job), sys.stdout)
        if arguments.watch or job is not jobs[-1]:
            print(flush=True)


def _why_none(store: str | None) -> str:
    if store is not None:
        return f"no guarded job has used the store at {store}"
    return (
        "you have no guarded job on this host. If its ranks are elsewhere, or have another TMPDIR,"
        " give --store HOST:PORT"
    )


def _store(text: str) -> str:
    host, _, port = text.strip().removeprefix("tcp://").rstrip("/").rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 1 << 16):
        raise argparse.ArgumentTypeError(f"{text!r} is not HOST:PORT, as in node-0:29500")
    return f"{host}:{port}"
