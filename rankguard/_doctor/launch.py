"""Finds the job that the doctor is to be part of, or starts one on this machine."""

from __future__ import annotations

import multiprocessing
import multiprocessing.connection
import os
import re
import socket
import sys
import tempfile
from typing import Any

from rankguard._doctor.results import DoctorReport

_DEFAULT_PROCESSES = 4


def is_part_of_a_job() -> bool:
    """Under srun, this also sets the variables that torch looks for."""
    import torch.distributed as dist

    os.environ.update(_slurm_variables())
    return dist.is_initialized() or ("RANK" in os.environ and "WORLD_SIZE" in os.environ)


def _slurm_variables() -> dict[str, str]:
    """What torchrun would have set. A batch script's own shell is not a step, and has none."""
    env = os.environ
    tasks = env.get("SLURM_STEP_NUM_TASKS") or ("SLURM_STEP_ID" in env and env.get("SLURM_NTASKS"))
    if "RANK" in env or "SLURM_PROCID" not in env or not tasks or tasks == "1":
        return {}
    nodes = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST", "127.0.0.1")
    first_node = re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]
    return {
        "RANK": env["SLURM_PROCID"],
        "WORLD_SIZE": tasks,
        "LOCAL_RANK": env.get("SLURM_LOCALID", "0"),
        "MASTER_ADDR": env.get("MASTER_ADDR", first_node),
        "MASTER_PORT": env.get("MASTER_PORT", str(20000 + int(env.get("SLURM_JOB_ID", 0)) % 10000)),
    }


def examine_locally(max_bytes: int, processes: int | None) -> DoctorReport:
    import torch

    gpus = torch.cuda.device_count()
    size = processes or (gpus if gpus > 1 else _DEFAULT_PROCESSES)
    # Forking saves an import of torch for each rank, but is not safe with CUDA or on macOS.
    context: Any = multiprocessing.get_context(
        "spawn" if gpus or sys.platform != "linux" else "fork"
    )
    with tempfile.TemporaryDirectory(prefix="rankguard-") as folder:
        store = os.path.join(folder, "store")
        pipes = [context.Pipe(duplex=False) for _ in range(size)]
        workers = [
            context.Process(target=_work, args=(rank, size, store, max_bytes, pipes[rank][1]))
            for rank in range(size)
        ]
        try:
            for worker in workers:
                worker.start()
            return _collect(
                {pipe: worker for (pipe, _), worker in zip(pipes, workers, strict=True)}
            )
        finally:
            for worker in filter(lambda worker: worker.pid, workers):
                worker.kill()
                worker.join()


def _collect(waiting: dict[Any, Any]) -> DoctorReport:
    reports: list[DoctorReport] = []
    while waiting:
        multiprocessing.connection.wait([*waiting, *(w.sentinel for w in waiting.values())])
        for pipe, worker in list(waiting.items()):
            died = not worker.is_alive()
            if pipe.poll():
                del waiting[pipe]
                if isinstance(result := pipe.recv(), str):
                    raise RuntimeError(result)
                reports.append(result)
            elif died:
                raise RuntimeError(f"a test process died, with exit status {worker.exitcode}")
    return reports[0]


def _work(rank: int, size: int, store: str, max_bytes: int, pipe: Any) -> None:
    import torch

    from rankguard._doctor.cluster import examine_job
    from rankguard._switch import disable

    disable()
    torch.set_num_threads(1)
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    try:
        pipe.send(examine_job(max_bytes, torch.distributed.FileStore(store, size))[1])
    except Exception as error:
        pipe.send(f"rank {rank}: {error}")
