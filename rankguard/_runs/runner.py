"""One run of the user's command, and everything that it left behind."""

from __future__ import annotations

import contextlib
import glob
import math
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rankguard._merged.merge import MergedReport, merge_path
from rankguard._model.settings import OBSERVE_VARIABLE
from rankguard._report import local_files
from rankguard._runs.observations import STDOUT_FILE, Observation, read_observations

LEAST_TIMEOUT = 20.0
_STDERR_BYTES = 1 << 16
_POLL_SECONDS = 0.02


class NoVerdict(Exception):
    """Nothing can be said about this command."""

    def __init__(self, reason: str, output: str = "") -> None:
        super().__init__(reason)
        self.output = output


@dataclass
class Run:
    status: int | None  # None if it hung.
    seconds: float
    stdout: str
    stderr: str  # Its end.
    observations: list[Observation]
    report: MergedReport

    def require_success(self, name: str) -> None:
        if self.status is None:
            raise NoVerdict(f"{name} did not finish in time: raise --timeout", self.stderr)
        if self.status:
            raise NoVerdict(f"{name} failed, with exit status {self.status}", self.stderr)


def run_once(
    command: Sequence[str],
    variables: Mapping[str, str],
    timeout: float | None,
    keep_stdout: bool = True,
    is_over: Callable[[], bool] = lambda: False,
) -> Run:
    """Run `command` guarded. None of its processes on this machine outlives the call.

    Once it `is_over` it is killed, with no chance to save anything, and counts as a success.
    """
    with tempfile.TemporaryDirectory(prefix="rankguard-") as folder:
        environment = {
            **os.environ,
            **variables,
            "RANKGUARD": "1",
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
                stdout=stdout if keep_stdout else subprocess.DEVNULL,
                stderr=stderr,
                start_new_session=True,
            )
        was_cut_short = False
        try:
            was_cut_short = _wait(process, started + (timeout or math.inf), is_over)
            status = 0 if was_cut_short else process.poll()
        finally:
            _end_run(process, f"{OBSERVE_VARIABLE}={folder}\0".encode(), not was_cut_short)
        seconds = time.monotonic() - started
        texts = out.read_text(errors="replace"), _end_of(err)
        run = Run(status, seconds, *texts, list(read_observations(folder)), merge_path(folder))
        _remove_leftovers(folder)
        return run


def _wait(process: subprocess.Popen[bytes], deadline: float, is_over: Callable[[], bool]) -> bool:
    """Until the process ends, the time is up or the run is over. Returns whether it is over."""
    while not is_over():
        if process.poll() is not None or time.monotonic() > deadline:
            return is_over()
        time.sleep(_POLL_SECONDS)
    return True


def _remove_leftovers(folder: str) -> None:
    """A rank that is killed leaves its last calls, and a store's file would spoil the next run."""
    for file in local_files.all_files():
        if (file.label.report or "").startswith(folder):
            for path in filter(os.path.isabs, (file.path, file.label.job.store)):
                with contextlib.suppress(OSError):
                    os.remove(path)


def _end_of(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _STDERR_BYTES))
        return file.read().decode(errors="replace")


def _end_run(process: subprocess.Popen[bytes], marker: bytes, is_gentle: bool) -> None:
    """End the command and its workers, and nothing else.

    torchrun gives each worker a session of its own, and a worker may be an orphan by now. What
    they all share is an environment that names this run's folder.
    """
    if is_gentle and process.poll() is None:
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
