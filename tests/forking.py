"""For test programs: ranks forked from one process start far sooner than torchrun's."""

import multiprocessing
import sys
import tempfile

import torch.distributed as dist

from tests import faults


def launch(program, size=3, backend="gloo"):
    """Runs `program(rank)` on every rank, and returns whether they all succeeded."""

    def main(rank, store):
        if backend == "miswired":
            faults.register_miswired()
        dist.init_process_group(backend, store, rank=rank, world_size=size)
        program(rank)
        dist.barrier()
        sys.stdout.flush()

    with tempfile.TemporaryDirectory() as folder:
        context = multiprocessing.get_context("fork")
        ranks = [context.Process(target=main, args=(r, f"file://{folder}/s")) for r in range(size)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(60)
            process.kill()
    return not any(process.exitcode for process in ranks)
