"""For test programs: ranks forked from one process start far sooner than torchrun's."""

import multiprocessing
import sys
import tempfile

import torch.distributed as dist

from tests import faults


def launch(program, size=3, backend="gloo", as_rank_0=False):
    """Runs `program(rank)` on every rank, and returns whether they all succeeded.

    With `as_rank_0` the caller is that rank, which saves a fork.
    """

    def main(rank, store):
        if backend == "miswired":
            faults.register_miswired()
        dist.init_process_group(backend, store, rank=rank, world_size=size)
        program(rank)
        dist.barrier()
        sys.stdout.flush()

    with tempfile.TemporaryDirectory() as folder:
        context, store = multiprocessing.get_context("fork"), f"file://{folder}/s"
        ranks = [context.Process(target=main, args=(r, store)) for r in range(as_rank_0, size)]
        for process in ranks:
            process.start()
        if as_rank_0:
            main(0, store)
            destroy()
        for process in ranks:
            process.join(60)
            process.kill()
    return not any(process.exitcode for process in ranks)


def destroy():
    """Torch 2.6 deadlocks when a group frees its backend while holding the GIL, so outlive it."""
    groups = filter(
        lambda group: type(group) is dist.ProcessGroup, dist.distributed_c10d._world.pg_map
    )
    backends = [group._get_backend(device) for group in groups for device in group._device_types]
    dist.destroy_process_group()
    del backends
