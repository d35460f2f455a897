"""Small, correct training programs for two ranks. Each returns a digest of its results."""

import hashlib
import shutil
import tempfile

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.distributed.checkpoint as dcp
import torch.distributed.nn.functional as dist_nn
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

from tests.versions import FSDP_RUNS_ON_CPU

WORKLOADS = {}


def workload(function):
    def program(rank):
        torch.manual_seed(0)
        generator = torch.Generator().manual_seed(rank)
        results = function(lambda *shape: torch.randn(shape, generator=generator))
        return hashlib.sha256(repr([result.tolist() for result in results]).encode()).hexdigest()

    WORKLOADS[function.__name__] = program
    return function


def two_layers():
    return nn.Sequential(nn.Linear(12, 24), nn.Tanh(), nn.Linear(24, 6))


def train(model, draw, loss_of=lambda output: output.float().square().mean()):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        loss_of(model(draw(5, 12))).backward()
        optimizer.step()
    return list(model.parameters())


def world_mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


@workload
def ddp(draw):
    return train(nn.parallel.DistributedDataParallel(two_layers()), draw)


@workload
def fsdp2(draw):
    model, mesh = two_layers(), world_mesh()
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    return [parameter.full_tensor() for parameter in train(model, draw)]


@workload
def contrastive_loss(draw):
    def loss_of(features):
        images, texts = features.chunk(2, dim=1)
        labels = torch.arange(len(images)) + len(images) * dist.get_rank()
        return nn.functional.cross_entropy(images @ torch.cat(dist_nn.all_gather(texts)).T, labels)

    return train(two_layers(), draw, loss_of)


@workload
def compiled_functional(draw):
    @torch.compile(fullgraph=True, backend="aot_eager")
    def step(x):
        everyone = funcol.all_gather_tensor(x.cos(), 0, dist.group.WORLD)
        return funcol.all_reduce(everyone.cumsum(0), "sum", dist.group.WORLD)

    return [step(draw(3, 4)) for _ in range(2)]


@workload
def checkpoint_during_training(draw):
    dist.broadcast_object_list(folder := [tempfile.mkdtemp() if dist.get_rank() == 0 else None])
    mesh, saving_group = world_mesh(), dist.new_group()
    state = {"weight": distribute_tensor(torch.randn(6, 8), mesh, [Shard(0)])}
    dcp.save(state, checkpoint_id=f"{folder[0]}/sync")
    saving = dcp.async_save(state, checkpoint_id=f"{folder[0]}/async", process_group=saving_group)
    results = [state["weight"].full_tensor() for _ in range(20)]
    saving.result()
    for name in ("sync", "async"):
        loaded = {"weight": distribute_tensor(torch.zeros(6, 8), mesh, [Shard(1)])}
        dcp.load(loaded, checkpoint_id=f"{folder[0]}/{name}")
        results.append(loaded["weight"].full_tensor())
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(folder[0])
    return results


@workload
def mixture_of_experts(draw):
    rank, size, results = dist.get_rank(), dist.get_world_size(), []
    for experts_in_use in (size, 1):  # The second round has empty splits.
        tokens = draw(7 + 2 * rank, 4)
        expert, order = (tokens.argmax(1) % experts_in_use).sort(stable=True)
        sent = torch.bincount(expert, minlength=size)
        dist.all_to_all_single(received := torch.empty_like(sent), sent)
        inbox = torch.empty(int(received.sum()), 4)
        splits = received.tolist(), sent.tolist()
        dist.all_to_all_single(inbox, tokens[order], *splits, async_op=True).wait()
        dist.all_to_all_single(back := torch.empty_like(tokens), inbox * (rank + 2), *splits[::-1])
        results.append(back)
    return results


if not FSDP_RUNS_ON_CPU:
    del WORKLOADS["fsdp2"]
