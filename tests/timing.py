"""Timing in turns, for the benchmarks on CPUs and on GPUs."""

import statistics
import time

import torch.distributed as dist

import rankguard

GUARDS = {
    "log": {},
    "raise": {"action": "raise"},
    "raise, batch=64": {"action": "raise", "batch": 64},
    "deep": {"deep": True},
}


def checked():
    stats = rankguard.stats()
    return stats.verified + stats.paired


def interleaved(variants, calls, rounds):
    """The first variant's median seconds for a call, and the others' median ratios to it."""
    times = {name: [] for name in variants}
    for turn in range(rounds):
        names = list(variants)
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            if name in GUARDS:
                rankguard.enable(**GUARDS[name])
            variants[name]()
            dist.barrier()
            before, started = checked(), time.perf_counter()
            for _ in range(calls):
                variants[name]()
            rankguard.flush()
            times[name].append((time.perf_counter() - started) / calls)
            assert checked() - before >= calls * (name in GUARDS)
            rankguard.disable()
    plain, *others = times.values()
    ratios = (
        statistics.median(t / p for t, p in zip(other, plain, strict=True)) for other in others
    )
    return statistics.median(plain), [f"{ratio:.2f}" for ratio in ratios]
