"""Looks for rare hangs, aborts and leaks, on Linux: python scripts/soak.py [PART...]"""

import argparse
import gc
import multiprocessing
import os
import signal
import socket
import sys
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

import structlog
import torch
import torch.distributed as dist

import rankguard

HANG_SECONDS = 20
SLACK = {"KiB resident": 4096, "objects": 200, "threads": 0, "descriptors": 0}


def gather(asynchronous=False, group=None):
    mine = torch.ones(256) * dist.get_rank()
    slots = [torch.empty_like(mine) for _ in range(dist.get_world_size(group))]
    return dist.all_gather(slots, mine, group, asynchronous)


def gather_to_root():
    slots = list(torch.empty(dist.get_world_size(), 256)) if dist.get_rank() == 0 else None
    dist.gather(torch.ones(256), slots)


# How a job ends, and the batch size that it is guarded with.
ENDINGS = {
    "destroy": (lambda: (gather(), dist.destroy_process_group()), 1),
    "no destroy": (gather, 1),
    "rooted call, no destroy": (gather_to_root, 1),
    "part batch, no destroy": (gather, 64),
    "work in flight": (lambda: gather(asynchronous=True), 1),
}


def job(program, batch, size=2, seconds=HANG_SECONDS):
    """How the job ended. Its ranks leave through the interpreter's whole shutdown."""
    ranks = []
    listener = socket.create_server(("127.0.0.1", 0))
    sys.stdout.flush()
    for rank in range(size):
        if (pid := os.fork()) == 0:
            signal.alarm(seconds)
            torch.set_num_threads(1)
            if seconds == HANG_SECONDS:
                os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            if batch:
                rankguard.enable(batch=batch)
            try:
                # Rank 0 hosts the store, which makes for the hardest exits.
                address = listener.getsockname()
                fd = listener.close() if rank else listener.detach()
                store = dist.TCPStore(*address, size, is_master=not rank, master_listen_fd=fd)
                dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
                del store
                program()
            except Exception:
                traceback.print_exc()
                os._exit(1)
            sys.exit(0)
        ranks.append(pid)
    listener.close()
    statuses = {os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in ranks}
    if -signal.SIGALRM in statuses:
        return "hang"
    return "abort" if min(statuses) < 0 else "error" if max(statuses) else "clean"


def exits(scale):
    """Torch has rare aborts of its own at exit, so each job also runs unguarded."""
    sound = True
    for name, (ending, batch) in ENDINGS.items():
        plain, guarded = Counter(), Counter()
        for _ in range(round(100 * scale)):
            for outcomes, guard in ((plain, None), (guarded, batch)):
                outcomes[job(lambda ending=ending: (gather(), ending()), guard)] += 1
        print(f"{name}: unguarded {dict(plain)}, guarded {dict(guarded)}")
        sound &= guarded.keys() - {"clean"} <= plain.keys()
    return sound


def resources():
    rankguard.flush()
    time.sleep(2.2)  # For the audit to let go of the calls that were never waited for.
    gc.collect()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return {
        "KiB resident": resident >> 10,
        "objects": len(gc.get_objects()),
        "threads": len(os.listdir("/proc/self/task")),
        "descriptors": len(os.listdir("/proc/self/fd")),
    }


def growth(step, count, batch):
    """What rank 0 gains after the first third of the steps, by which time caches are full."""
    results = multiprocessing.SimpleQueue()

    def program():
        for index in range(count):
            if index == count // 3:
                dist.barrier()
                resources()  # Its first uses grow the heap by a megabyte.
                resources()
                before = resources()
            step(index)
        dist.barrier()
        after = resources()
        dist.barrier()  # A rank that left early would take a connection off the count.
        if dist.get_rank() == 0:
            results.put({key: after[key] - before[key] for key in before})
        assert not rankguard.findings()
        dist.destroy_process_group()

    return results.get() if job(program, batch, seconds=3600) == "clean" else None


def stays_flat(name, step, count, batch=1):
    """Torch keeps a little for each group that it destroys, so this too runs unguarded."""
    plain, guarded = growth(step, count, None), growth(step, count, batch)
    print(f"{count:,} {name}: unguarded {plain}, guarded {guarded}")
    return bool(plain and guarded) and all(
        guarded[key] - plain[key] <= slack for key, slack in SLACK.items()
    )


def gathers(scale):
    def never_waited(index):
        gather(asynchronous=True)
        if index % 50 == 0:  # Without this, gloo's own queue would grow.
            dist.all_reduce(torch.ones(1))

    def in_a_step(index):
        structlog.contextvars.bind_contextvars(step=index)
        gather()

    count = round(100_000 * scale)
    return (
        stays_flat("gathers, each in a step of its own", in_a_step, count)
        & stays_flat("gathers in batches", lambda index: gather(), count, batch=64)
        & stays_flat("gathers never waited for", never_waited, count)
    )


def million(scale):
    count = round(1_000_000 * scale)
    gained = growth(lambda index: gather(), count, batch=1)
    print(f"{count:,} gathers: guarded {gained}")
    return bool(gained) and all(gained[key] <= slack for key, slack in SLACK.items())


def groups(scale):
    def make_use_and_destroy(index):
        gather(group=(group := dist.new_group()))
        dist.barrier()
        dist.destroy_process_group(group)

    return stays_flat("groups", make_use_and_destroy, round(1000 * scale))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (exits, gathers, million, groups)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every count")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    warnings.simplefilter("ignore", FutureWarning)
    rankguard.disable()
    results = [parts[name](arguments.scale) for name in arguments.parts or parts]
    print("passed" if all(results) else "FAILED")
    sys.exit(not all(results))
