"""One check on one setup, as processes with a time limit."""

import faulthandler
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from tests.gpu import rehearsal

PASSED = "passed"


@dataclass(frozen=True)
class Setup:
    backend: str
    size: int
    gpus: int  # 0 in a rehearsal.

    @property
    def device(self):
        return "cuda" if self.gpus else "cpu"

    def __str__(self):
        name = "NCCL" if self.gpus else "The stand-in for NCCL"
        if self.backend == "gloo":
            name = "Gloo with CUDA tensors" if self.gpus else "Gloo"
        shared = " on one GPU" if self.size > self.gpus == 1 else ""
        return f"{name}, {self.size} rank{'s' * (self.size > 1)}{shared}"

    def environment(self, rank):
        env = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": self.size}
        env |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_DEBUG": "WARN"}
        if self.size > self.gpus:  # NCCL refuses two ranks on one GPU of one host.
            env |= {"NCCL_HOSTID": f"rankguard-{rank}", "NCCL_NET": "Socket"}
            env |= {"NCCL_MNNVL_ENABLE": 0, "NCCL_NVLS_ENABLE": 0}
        return {name: str(value) for name, value in env.items()}


@dataclass(frozen=True)
class Check:
    function: Callable  # Takes the setup. A benchmark returns its figures, in words.
    title: str
    env: dict = field(default_factory=dict)
    backends: tuple = ("nccl", "gloo")
    least_ranks: int = 1
    most_ranks: int = 2
    logs: tuple = ()  # The log must have each of these.
    hangs: bool = False  # It is ended as soon as it has.
    seconds: float = 100
    is_benchmark: bool = False

    def runs_on(self, setup):
        return setup.backend in self.backends and setup.size >= self.least_ranks


class Job:
    def __init__(self, check, setup, deadline):
        self.check, self.setup = check, setup
        self._deadline = min(deadline, time.monotonic() + check.seconds)
        self._folder = tempfile.TemporaryDirectory(prefix="rankguard-gpu-")
        ranks = Setup(setup.backend, min(setup.size, check.most_ranks), setup.gpus)
        context = multiprocessing.get_context("spawn" if setup.gpus else rehearsal.START_METHOD)
        self._processes = [
            context.Process(target=_run_rank, args=(check, ranks, rank, self._folder.name))
            for rank in range(ranks.size)
        ]
        sys.stdout.flush()
        for process in self._processes:
            process.start()

    def log(self):
        paths = sorted(Path(self._folder.name).glob("*.log"))
        return "".join(f"--- rank {p.stem}\n{p.read_text(errors='replace')}" for p in paths)

    def outcome(self):
        """None while it runs."""
        statuses = [process.exitcode for process in self._processes]
        missing = [text for text in self.check.logs if text not in self.log()]
        if "internal error" in self.log():
            return "FAILED: an internal error"
        if self.check.hangs and not missing:
            return PASSED
        if any(statuses):
            return f"FAILED: exit status {next(filter(None, statuses))}"
        if None in statuses:
            return "FAILED: timed out" if time.monotonic() > self._deadline else None
        if missing:
            return f"FAILED: the log lacks {missing[0]!r}"
        return Path(self._folder.name, "figures").read_text() or PASSED

    def end(self):
        """Returns the log, with the stacks of the ranks that were still running."""
        running = [process for process in self._processes if process.is_alive()]
        for process in running:
            os.kill(process.pid, signal.SIGUSR2)
        for process in running:
            process.join(0.2)
            process.kill()
            process.join(5)
        with self._folder:
            return self.log()


def _run_rank(check, setup, rank, folder):
    with open(f"{folder}/{rank}.log", "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR2)
    os.environ.update(setup.environment(rank) | check.env)
    try:
        torch.set_num_threads(1)
        backend = setup.backend if setup.gpus else rehearsal.begin(setup, folder)
        torch.cuda.set_device(rank % max(setup.gpus, 1))
        store = dist.FileStore(f"{folder}/store", setup.size)
        dist.init_process_group(backend, None, timedelta(minutes=3), setup.size, rank, store)
        figures = check.function(setup)
        torch.cuda.synchronize()
        dist.destroy_process_group()
    except BaseException:
        traceback.print_exc()
        os._exit(1)  # Torch's teardown may wait for the other rank.
    if rank == 0:
        Path(folder, "figures").write_text(figures or "")
