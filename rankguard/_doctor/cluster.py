"""The doctor as a job of its own: it chooses the groups, and may start the processes."""

from __future__ import annotations

import os
import pickle
import socket
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from rankguard._doctor.examination import examine_group, report_on
from rankguard._doctor.results import DoctorReport
from rankguard._hooks import backends
from rankguard._hooks.groups import can_keep_rank_order

_TIMEOUT = timedelta(minutes=5)


def examine_job(max_bytes: int, store: dist.Store | None = None) -> tuple[int, DoctorReport]:
    """Run as every rank of a job. Returns this rank's number, and the report that all share."""
    joined_here = not dist.is_initialized()
    if joined_here:
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        dist.init_process_group("gloo", None, _TIMEOUT, size, rank, store)
    rank = dist.get_rank()
    hosts, gpus = zip(*_from_everyone((_host(), _claim_gpu())), strict=True)
    tests_nccl = None not in gpus and len(set(gpus)) == len(gpus)
    skips_gpus = not tests_nccl and any(gpus)
    notes = [] if tests_nccl else ["NCCL skipped: not every rank has a GPU of its own."]
    if skips_gpus:
        notes.append("Give each rank one, or set CUDA_VISIBLE_DEVICES= to test gloo alone.")
    if not can_keep_rank_order():
        notes.append("Unsorted subgroup skipped: this version of torch always sorts.")

    results = []
    for backend in (None, "nccl") if tests_nccl else (None,):
        for name, ranks in _subgroups(list(hosts)):
            group = dist.group.WORLD
            if backend or name != "world":
                unsorted = {"sort_ranks": False} if ranks != sorted(ranks) else {}
                group = dist.new_group(ranks, _TIMEOUT, backend, **unsorted)  # type: ignore[arg-type]
            if rank in ranks:
                results += examine_group(name, group, max_bytes)
    # Rank 0 is in every group, so its report is whole.
    report = _from_everyone(report_on(results, notes, skips_gpus) if rank == 0 else None)[0]
    if joined_here:
        dist.destroy_process_group()
    return rank, report


def _subgroups(hosts: list[str]) -> Iterator[tuple[str, list[int]]]:
    everyone = list(range(len(hosts)))
    yield "world", everyone
    if len(hosts) > 2:
        yield "strided subgroup", everyone[::2]
    if len(hosts) > 1 and can_keep_rank_order():
        yield "unsorted subgroup", [*everyone[:0:-1][: max(len(hosts) - 2, 1)], 0]
    last_on_host = {host: rank for rank, host in enumerate(hosts)} | {hosts[0]: 0}
    if len(last_on_host) > 1:
        yield "subgroup across hosts", sorted(last_on_host.values())


def _from_everyone(value: Any) -> list[Any]:
    """Through the store, since the backend is what is in doubt."""
    store = dist.PrefixStore("rankguard-doctor", backends.default_store())
    rank, size = dist.get_rank(), dist.get_world_size()
    turn = store.add(f"turn/{rank}", 1)
    store.set(f"{turn}/{rank}", pickle.dumps(value))  # type: ignore[arg-type]
    values = [pickle.loads(store.get(f"{turn}/{other}")) for other in range(size)]
    dist.barrier()  # Rank 0 may host the store, and must outlast its readers.
    return values


def _host() -> str:
    # Two launchers on one machine stand for two hosts.
    return f"{socket.gethostname()}/{os.environ.get('GROUP_RANK', '')}"


def _claim_gpu() -> str | None:
    """Choose this rank's GPU. Returns what NCCL tells it from others by."""
    count = torch.cuda.device_count() if dist.is_nccl_available() else 0
    if not count:
        return None
    # Under `srun --gpus-per-task=1` each rank sees only its own, as GPU 0.
    index = int(os.environ.get("LOCAL_RANK", dist.get_rank())) % count
    torch.cuda.set_device(index)
    host = os.environ.get("NCCL_HOSTID", socket.gethostname())
    return f"{host}/{torch.cuda.get_device_properties(index).uuid}"
