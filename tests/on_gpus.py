"""The programs behind test_nccl.py: `torchrun --nproc-per-node 2 -m tests.on_gpus CHECK`."""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import rankguard
from rankguard._call import Chunks
from rankguard._digests.device import device_digests
from tests import routes

DEVICE = "cuda"


def digests():
    for length in (1, 7, 4096, 9 << 20):
        data = torch.randint(256, (2 * length,), dtype=torch.uint8)
        on_cpu, on_gpu = (
            [Chunks([t], [(length,)] * 2, True, True)] for t in (data, data.to(DEVICE))
        )
        assert device_digests(on_cpu).tolist() == device_digests(on_gpu).tolist()


def payload():
    return routes.payload(dist.get_rank()).to(DEVICE)


def assert_all_verified(least):
    rankguard.flush()
    stats = rankguard.stats()
    assert rankguard.findings() == []
    assert stats.verified >= least, stats


def every_op():
    mine, rank = payload(), dist.get_rank()
    for name in ("as_list", "flat", "in_place", "awaited", "polled", "functional", "to_root"):
        routes.GATHERS[name](mine)
    rows = torch.rand(2, 64, device=DEVICE)
    dist.scatter(torch.empty_like(rows[0]), list(rows) if rank == 0 else None)
    dist.all_to_all_single(torch.empty_like(rows), rows)
    dist.reduce_scatter_tensor(torch.empty_like(rows[0]), rows.flatten())
    assert_all_verified(9)


def no_host_sync():
    mine, rows = payload(), torch.rand(2, 64, device=DEVICE)

    def step():
        routes.flat(mine)
        routes.awaited(mine)
        dist.all_to_all_single(torch.empty_like(rows), rows)
        dist.reduce_scatter_tensor(torch.empty_like(rows[0]), rows.flatten())

    step()  # The first calls upload the digest's keys, and load kernels.
    torch.cuda._sleep(20_000_000_000)  # About ten seconds.
    (awake := torch.cuda.Event()).record()
    step()
    assert not awake.query()
    assert_all_verified(8)


def misorder():
    def create(store, rank, size, timeout):
        return dist.ProcessGroupNCCL(store, size - 1 - rank, size)

    dist.Backend.register_backend("reversed", create, devices=[DEVICE])
    routes.as_list(payload(), dist.new_group(backend="reversed"))
    rankguard.flush()
    assert [finding.recovered_ranks for finding in rankguard.findings()] == [(1, 0)]


def capture():
    mine = payload()
    routes.flat(mine)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        slots = routes.flat(mine)
    graph.replay()
    assert routes.senders([slot.cpu() for slot in slots]) == (0, 1)
    assert_all_verified(1)
    assert rankguard.stats().unverified == {"graph capture": 1}


def reduce_overhead():
    step = torch.compile(lambda x: torch.cat(routes.functional(x + 0)) + 0, mode="reduce-overhead")
    for _ in range(4):
        assert routes.senders(step(payload()).cpu().chunk(2)) == (0, 1)
    assert_all_verified(0)


def fsdp():
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4))).to(DEVICE)
    for module in (*model, model):
        fully_shard(module)
    for _ in range(5):
        model(torch.randn(64, 256, device=DEVICE)).square().mean().backward()
    assert_all_verified(40)


if __name__ == "__main__":
    if "LOCAL_RANK" in os.environ:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl")
    globals()[sys.argv[1]]()
    if dist.is_initialized():
        dist.destroy_process_group()
