"""One run of the user's command under fuzz, and everything that it left behind."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import signal
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rankguard._chaos.observations import STDOUT_FILE
from rankguard._reporting.merge import MergedReport, merge_path
from rankguard._settings import OBSERVE_VARIABLE


@dataclass
class Run:
    status: int | None  # None if it hung.
    seconds: float
    stdout: str
    stderr: str
    observed: dict[tuple[str, str], list[Any]]  # By rank and name.
    printed: dict[str, str]  # By rank.
    report: MergedReport


def run_once(command: Sequence[str], variables: Mapping[str, str], timeout: float | None) -> Run:
    with tempfile.TemporaryDirectory(prefix="rankguard-") as folder:
        environment = {
            **os.environ,
            **variables,
            "RANKGUARD_REPORT": folder,
            OBSERVE_VARIABLE: folder,
        }
        out, err = Path(folder, STDOUT_FILE), Path(folder, "stderr")
        started = time.monotonic()
        with out.open("ab") as stdout, err.open("ab") as stderr:
            process = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        try:
            status: int | None = process.wait(timeout)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            _end_run(process, f"{OBSERVE_VARIABLE}={folder}\0".encode())
        seconds = time.monotonic() - started
        texts = out.read_text(errors="replace"), err.read_text(errors="replace")
        return Run(status, seconds, *texts, *_read_observations(folder), merge_path(folder))


def _end_run(process: subprocess.Popen[bytes], marker: bytes) -> None:
    """End the command and its workers, and nothing else.

    torchrun gives each worker a session of its own, and a worker may be an orphan by now. What
    they all share is an environment that names this run's folder.
    """
    if process.poll() is None:
        process.terminate()  # A launcher may have workers elsewhere to end.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(2)
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    for path in glob.glob("/proc/[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if marker in Path(path).read_bytes():
                os.kill(int(Path(path).parent.name), signal.SIGKILL)


def _read_observations(folder: str) -> tuple[dict[tuple[str, str], list[Any]], dict[str, str]]:
    observed, printed = defaultdict(list), defaultdict(list)
    for path in Path(folder).glob("*.observed"):
        for line in path.read_text().splitlines():
            with contextlib.suppress(ValueError):  # Torn by a kill.
                record = json.loads(line)
                if "printed" in record:
                    printed[path.stem].append(record["printed"])
                else:
                    observed[path.stem, record["name"]].append(record["value"])
    return dict(observed), {rank: "".join(texts) for rank, texts in printed.items()}
