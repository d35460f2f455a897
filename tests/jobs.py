"""Real jobs on loopback, each with a timeout."""

import contextlib
import faulthandler
import gc
import inspect
import io
import json
import multiprocessing
import multiprocessing.connection
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
import traceback
import warnings
from collections import Counter
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

import pytest
import torch.distributed as dist

import rankguard
from rankguard._cli import main as cli
from tests import faults, stand_in
from tests.forking import destroy
from tests.interpreters import PYTHON, ROOT, THOROUGH
from tests.versions import FSDP_RUNS_ON_CPU, STORE_TAKES_A_SOCKET

LARGE = 4096  # The "large" fault misorders payloads of this many bytes or more.
FAULTS = ("miswired", "large")
ACCELERATOR_PATH = {"RANKGUARD_ACCELERATOR_PATH": "1"}
LAZY = {"TORCH_GLOO_LAZY_INIT": "1"}
REPAIR = {"RANKGUARD_ACTION": "repair"}
RAISE = {"RANKGUARD_ACTION": "raise"}
BATCH = {"RANKGUARD_BATCH": "4"}
DEEP = {"RANKGUARD_DEEP": "1"}
PATHS = [pytest.param({}, id="host"), pytest.param(ACCELERATOR_PATH, id="accelerator")]
SETTINGS = [*PATHS, pytest.param(BATCH, id="batched")]

MANY_RANKS = 4096 if THOROUGH else 320  # In a simulation.

repeat = pytest.mark.skipif(not THOROUGH, reason="it repeats other tests: set THOROUGH=1")
needs_fsdp = pytest.mark.skipif(not FSDP_RUNS_ON_CPU, reason="this torch runs FSDP2 on GPUs only")


def seeds(count):
    """All but the first quarter are repeats."""
    return [pytest.param(seed, marks=[repeat] * (4 * seed >= count)) for seed in range(count)]


def each_with(extra, environments):
    return [pytest.param(env.values[0] | extra, id=env.id) for env in environments]


@dataclass
class Rank:
    value: object = None
    findings: list = field(default_factory=list)
    stats: rankguard.Stats = None
    stdout: str = ""
    stderr: str = ""
    status: int | None = None

    @property
    def kinds(self):
        return [finding.kind for finding in self.findings]


def serve_store(**options):
    """On IPv4 alone: otherwise it asks DNS for each client's name, which can take seconds."""
    options |= {"is_master": True, "wait_for_workers": False}
    if not STORE_TAKES_A_SOCKET:
        return dist.TCPStore("127.0.0.1", 0, **options)
    listener = socket.create_server(("127.0.0.1", 0))
    return dist.TCPStore(*listener.getsockname(), master_listen_fd=listener.detach(), **options)


def store_on_rank_0(path, rank, size, **options):
    """As `tcp://` makes, but on a port that is sure to be free."""
    if rank == 0:
        store = serve_store(**options)
        path.with_suffix(".draft").write_text(str(store.port))
        path.with_suffix(".draft").rename(path)
        await_condition(lambda: store.add("connected", 0) == size - 1)
        return store
    await_condition(path.exists)
    store = dist.TCPStore("127.0.0.1", int(path.read_text()))
    store.add("connected", 1)
    return store


STORES = {
    "tcp": store_on_rank_0,
    "tcp without libuv": lambda *where: store_on_rank_0(*where, use_libuv=False),
    "file": lambda path, rank, size: dist.FileStore(str(path), size),
}


def run_job(
    program,
    size=2,
    *,
    env=None,
    fault=None,
    wiring=faults.rotate_all_but_first,
    unguarded=(),
    init=True,
    backend="gloo",
    like=None,
    store="tcp",
    timeout=60,
    dying=(),
    until=None,
    linger=0.2,
    internal_errors=False,
    reaps_late=False,
):
    """Runs `program(rank)` on forked ranks. With `init=False` it is `program(rank, start)`.

    With `like`, the backend is the compiled stand-in, under that name.
    `env` may be a function of the rank. Ranks in `dying` may end without a result.
    A job that is meant to hang is killed `linger` seconds after some rank has logged `until`.
    With `reaps_late`, the others can read a dead rank's status until all have ended.
    """

    def main(rank, folder):
        gc.freeze()  # To visit what earlier tests have left would copy its pages.
        for stream, number in (("stdout", 1), ("stderr", 2)):
            file = open(f"{folder}/{rank}.{stream}", "w", buffering=1)  # noqa: SIM115
            os.dup2(file.fileno(), number)
            setattr(sys, stream, file)
        # To dump a thread that is still running can turn gloo's abort into a segfault.
        faulthandler.enable(all_threads=False)
        faulthandler.register(signal.SIGUSR2)
        warnings.simplefilter("ignore", FutureWarning)
        os.environ["TMPDIR"] = folder  # For the last calls of a rank that dies.
        os.environ.update((env(rank) if callable(env) else env) or {})
        if rank in unguarded:
            rankguard.disable()
        _connect_together(folder)
        starts = []

        def start(**options):
            starts.append(None)
            if "store" not in options:
                options["store"] = STORES[store](Path(folder, f"store{len(starts)}"), rank, size)
            options = {"timeout": timedelta(seconds=2 * timeout), "backend": backend, **options}
            if like is not None:
                options["backend"] = stand_in.register(like, wiring if fault else None)
            elif fault == "miswired":
                faults.register_miswired(wiring)
                options["backend"] = "miswired"
            dist.init_process_group(rank=rank, world_size=size, **options)
            if fault == "miswired":
                faults.keep_own_rank(dist.group.WORLD)
            if fault == "large":
                faults.misorder_large_payloads(LARGE, wiring)

        try:
            value = (start(), program(rank))[1] if init else program(rank, start)
            if dist.is_initialized():
                destroy()
        except SystemExit:  # It ends as a worker does, with no destroy and no result.
            raise
        except BaseException:
            traceback.print_exc()
            print(rankguard.stats(), file=sys.stderr)
            os._exit(1)
        result = Rank(value, rankguard.findings(), rankguard.stats())
        Path(folder, f"{rank}.result").write_bytes(pickle.dumps(result))

    with tempfile.TemporaryDirectory() as folder:
        context = multiprocessing.get_context("fork")
        processes = [context.Process(target=main, args=(rank, folder)) for rank in range(size)]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # xdist's thread holds no lock.
            # A rank keeps the stack that forked it, and pytest's is long and slow to read.
            forker = threading.Thread(target=lambda: [p.start() for p in processes], daemon=False)
            forker.start()
            forker.join()
        if until is not None:
            dying = range(size)
            _kill_once_logged(processes, folder, until, linger, timeout)
        for process in processes if reaps_late else ():
            multiprocessing.connection.wait([process.sentinel], timeout)
        statuses = _await(processes, timeout, dying)
        ranks = [_read_rank(folder, rank, status) for rank, status in enumerate(statuses)]
    logs = "".join(f"--- rank {n}\n{rank.stderr}" for n, rank in enumerate(ranks))
    logs = re.sub(r'  File ".*/(_pytest|pluggy|xdist|execnet|multiprocessing)/.*\n', "", logs)
    failed = {n: s for n, s in enumerate(statuses) if s is None or (s != 0 and n not in dying)}
    assert not failed, f"exit statuses {failed} (None is a hang)\n{logs}"
    assert internal_errors or "internal error" not in logs, logs
    return ranks


def _connect_together(folder):
    """Gloo fails to connect to a peer that has ended, so each waits until all have connected."""
    register, made = dist.distributed_c10d._register_process_group, Counter()

    def register_and_wait(name, group):
        register(name, group)
        made[name] += 1
        with open(Path(folder, f"{name}.{made[name]}.connected"), "ab", buffering=0) as file:
            file.write(b".")
            # The members of a lazy or a fake group do not meet, and some are meant to die.
            with contextlib.suppress(AssertionError):
                await_condition(lambda: os.path.getsize(file.name) >= group.size(), 1)

    if not LAZY.keys() & os.environ.keys():
        dist.distributed_c10d._register_process_group = register_and_wait


def in_one_job(programs):
    """A program that runs these in turn, and returns by name the `Rank` that each would have had.

    It has the findings and the counts that were added while that one ran.
    """

    def added(after, before):
        return dict(Counter(after) - Counter(before)) if isinstance(after, dict) else after - before

    def program(rank):
        outcomes = {}
        for name, each in programs.items():
            known, before = len(rankguard.findings()), vars(rankguard.stats())
            value = each(rank)
            rankguard.flush()
            counts = {key: added(now, before[key]) for key, now in vars(rankguard.stats()).items()}
            outcomes[name] = Rank(value, rankguard.findings()[known:], rankguard.Stats(**counts))
        return outcomes

    return program


def _kill_once_logged(processes, folder, text, linger, timeout):
    def is_over():
        logs = (path.read_text() for path in Path(folder).glob("*.stderr"))
        return any(text in log for log in logs) or not any(p.is_alive() for p in processes)

    with contextlib.suppress(AssertionError):  # The caller's test will show what is missing.
        await_condition(is_over, timeout)
        await_condition(lambda: not any(p.is_alive() for p in processes), linger)
    for number in (signal.SIGSTOP, signal.SIGKILL):  # So that none sees another die.
        for process in filter(lambda process: process.is_alive(), processes):
            os.kill(process.pid, number)


def _await(processes, timeout, dying):
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline and any(process.is_alive() for process in processes):
        if any(process.exitcode and n not in dying for n, process in enumerate(processes)):
            deadline = min(deadline, time.monotonic() + 2)
        if running := [process.sentinel for process in processes if process.is_alive()]:
            multiprocessing.connection.wait(running, 0.1)
        time.sleep(0.001)  # A sentinel closes a moment before its process can be collected.
    statuses = [process.exitcode for process in processes]
    for process in processes:
        if process.is_alive():
            os.kill(process.pid, signal.SIGUSR2)  # Its stacks go to its stderr.
            process.join(0.2)
            process.kill()
        process.join()
    return statuses


def _read_rank(folder, rank, status):
    path = Path(folder, f"{rank}.result")
    result = pickle.loads(path.read_bytes()) if path.exists() else Rank()
    result.status = status
    result.stdout = Path(folder, f"{rank}.stdout").read_text()
    stderr = Path(folder, f"{rank}.stderr").read_text()
    # A newer torch warns about our miswired backend.
    result.stderr = re.sub(r".*(FlightRecorderHook|function hasHooks).*\n", "", stderr)
    return result


def await_condition(condition, seconds=20):
    started = time.monotonic()
    while not condition():
        waited = time.monotonic() - started
        assert waited < seconds, "the condition never held"
        time.sleep(min(0.005 + waited / 20, 0.05))


def thread_ids():
    """One that times the start of a job or a group ends a moment after it, so await a count."""
    return set(os.listdir("/proc/self/task"))


def assert_clean(ranks, verified=None, unverified=None):
    for rank in ranks:
        assert rank.findings == [], rank.findings
        if verified is not None:
            counts = rank.stats.verified, rank.stats.unverified
            assert counts == (verified, unverified or {}), (counts, rank.stderr)


def log_of(ranks):
    return "".join(rank.stderr for rank in ranks)


def line_of(function, text):
    """As a message shows the one line of `function` that contains `text`."""
    lines, first = inspect.getsourcelines(function)
    [number] = [first + at for at, line in enumerate(lines) if text in line]
    return f"{Path(inspect.getsourcefile(function)).name}:{number}"


def assert_row(log, *parts):
    """Some line of the log has all of `parts`, in order."""
    assert re.search("".join(rf".*{re.escape(part)}(?!\d)" for part in parts), log), (parts, log)


def report_on(folder, *options):
    """The exit status and the JSON of `rankguard report`."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = cli(["report", str(folder), "--json", *options])
    return status, json.loads(output.getvalue())


def run_command(*command, env=None, timeout=120, cwd=None):
    """Runs a fresh program to its end."""
    with start_command(*command, env=env, cwd=cwd) as process:
        stdout, stderr = process.communicate(timeout=timeout)
    assert "internal error" not in stderr, stderr
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


@contextlib.contextmanager
def start_command(*command, env=None, cwd=None):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **(env or {})}
    process = subprocess.Popen(
        list(map(str, command)),
        env=environment,
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        if process.poll() is None:
            process.terminate()  # torchrun ends its workers on this.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def torchrun(size, *options, python=PYTHON):
    launcher = *python, "-m", "torch.distributed.run", "--nproc-per-node", size
    return (*launcher, *(options or ("--standalone",)), "--local-addr", "127.0.0.1")


def write_program(folder, source, name="program.py"):
    path = Path(folder, name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(source).lstrip())
    return path
