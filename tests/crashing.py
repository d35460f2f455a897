"""A DDP job in which a rank fails: crashing.py HOW [WORD ...]. Each word changes one thing."""

import ctypes
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

HOW, WORDS = sys.argv[1], sys.argv[2:]


def fail():
    if HOW == "raises":
        raise ValueError("bad batch")
    if HOW == "loses a server":  # Its words are those of a rank that has lost a peer.
        raise RuntimeError("connection to the data server timed out")
    if HOW == "calls sys.exit":
        sys.exit(3)
    if HOW == "calls exit":
        exit("no such shard")
    if HOW == "calls os._exit":
        os._exit(4)
    if HOW == "segfaults":
        ctypes.string_at(0)
    if HOW.startswith("SIG"):
        os.kill(os.getpid(), signal.Signals[HOW])
        time.sleep(30)


def train(rank):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    torch.manual_seed(rank)
    for step in range(100_000 if HOW == "goes on" else 10):
        if step == 5 and (rank == 1 or "on all ranks" in WORDS):
            Path(f"pid{rank}").write_text(str(os.getpid()))
            fail()
        if step == 5 and "while the others are busy" in WORDS:
            time.sleep(30)
        model(torch.randn(2, 4)).sum().backward()
        optimizer.step()


def main(rank=None, store=None):
    if store is None:
        dist.init_process_group("gloo")
    else:
        dist.init_process_group("gloo", store, rank=rank, world_size=3)
    if "destroys in a finally" not in WORDS:
        return train(dist.get_rank())
    try:
        return train(dist.get_rank())
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    if "under spawn" in WORDS:
        arguments = (f"file://{Path('store').resolve()}",)
        torch.multiprocessing.start_processes(main, arguments, 3, start_method="fork")
    else:
        main()
