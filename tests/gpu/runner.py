"""Runs each check on each setup that works here, and prints the table."""

import importlib.metadata
import os
import platform
import time

import torch

from tests import stand_in
from tests.gpu import benchmarks, checks
from tests.gpu.job import PASSED, Job, Setup

CHECKS = checks.CHECKS | benchmarks.BENCHMARKS
_LOG_LINES = 60


def run(names, rehearses, seconds):
    started = time.monotonic()
    deadline, gpus = started + seconds, 0 if rehearses else torch.cuda.device_count()
    if rehearses:
        stand_in.load()
        importlib.import_module("tests.preloading")  # Its ranks are forked.
    nccl, notes = Setup("nccl", 2, gpus), []
    [connected] = _run_jobs([(checks.CONNECTING, nccl)], 1, deadline).values()
    if connected != PASSED:
        notes.append(f"{nccl} did not work even without the guard ({connected}).")
        nccl = Setup("nccl", 1, gpus)
    setups, chosen = [nccl, Setup("gloo", 2, gpus)], [CHECKS[name] for name in names]
    jobs = [(check, setup) for setup in setups for check in chosen if check.runs_on(setup)]
    # The benchmarks have the GPU to themselves, and come before a hang can use up the time.
    outcomes = _run_jobs([job for job in jobs if job[0].is_benchmark], 1, deadline)
    at_once = min(max((os.cpu_count() or 1) // 4, 2), 4)
    outcomes |= _run_jobs([job for job in jobs if not job[0].is_benchmark], at_once, deadline)

    print(f"\n{_versions(gpus)}, in {time.monotonic() - started:.0f} s.", *notes)
    print("", _row("Check", *setups), _row(*["---"] * 3), sep="\n")
    for check in chosen:
        print(_row(check.title, *(outcomes.get((check.title, setup), "-") for setup in setups)))
    return int(not outcomes or any(map(_has_failed, outcomes.values())))


def _run_jobs(jobs, at_once, deadline):
    waiting, running, outcomes = list(jobs), [], {}
    try:
        while waiting or running:
            while waiting and len(running) < at_once:
                check, setup = waiting.pop(0)
                if time.monotonic() < deadline:
                    running.append(Job(check, setup, deadline))
                else:
                    outcomes[check.title, setup] = "NOT RUN: out of time"
            time.sleep(0.05)
            for job in list(running):
                if (outcome := job.outcome()) is not None:
                    running.remove(job)
                    outcomes[job.check.title, job.setup] = outcome
                    _show(job, outcome, job.end())
    finally:
        for job in running:
            job.end()
    return outcomes


def _has_failed(outcome):
    return outcome.startswith(("FAILED", "NOT RUN"))


def _show(job, outcome, log):
    print(f"{job.check.title} ({job.setup}): {outcome}", flush=True)
    for part in log.split("--- rank ")[1:] if _has_failed(outcome) else ():
        rank, *lines = part.splitlines()
        print(*(f"    rank {rank}: {line}" for line in lines[-_LOG_LINES:]), sep="\n", flush=True)


def _row(*cells):
    return "| " + " | ".join(map(str, cells)) + " |"


def _versions(gpus):
    found = [f"Python {platform.python_version()}", f"torch {torch.__version__}"]
    packages = ((d.name, d.version) for d in importlib.metadata.distributions())
    found += sorted({f"{n} {v}" for n, v in packages if "triton" in n or "nccl" in n})
    machine = f"{gpus} x {torch.cuda.get_device_name()}" if gpus else "A rehearsal, with no GPU"
    return ", ".join([machine, *found])
