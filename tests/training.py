"""Small models, data and loops for the tests of the training state."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from tests.jobs import run_job

PLANTED = 70  # A fault begins at this step, after the early steps and their frequent sweeps.
STEPS = PLANTED + 32


class Net(nn.Module):
    def __init__(self, dropout=0.0, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.stem, self.body, self.head = nn.Linear(8, 16), nn.Linear(16, 16), nn.Linear(16, 4)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return self.head(self.dropout(self.body(self.stem(x).tanh()).tanh()))


def batch(step, part=None):
    """Another for each step and `part`, which is this rank unless it is given."""
    part = dist.get_rank() if part is None else part
    return torch.randn(4, 8, generator=torch.Generator().manual_seed(1000 * step + part))


def one_batch(step):
    """The same on all ranks."""
    return batch(step, 0)


def loss_of(output):
    return (output.float() - 1).square().mean()


def sgd(model, **options):
    return torch.optim.SGD(model.parameters(), **{"lr": 0.05} | options)


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01)


def steps_of(model, optimizer, steps=STEPS, data=batch):
    """Trains, and yields each step's number between its backward pass and its optimizer."""
    for step in range(steps):
        optimizer.zero_grad()
        loss_of(model(data(step))).backward()
        yield step
        optimizer.step()


def train(model, optimizer=None, steps=STEPS, data=batch):
    for _ in steps_of(model, optimizer or sgd(model), steps, data):
        pass


def average(tensors, group=None):
    for tensor in tensors:
        dist.all_reduce(tensor.detach(), group=group)
        tensor.detach().div_(dist.get_world_size(group))


def average_gradients(model, group=None):
    average([each.grad for each in model.parameters() if each.grad is not None], group)


def ddp(**options):
    return DDP(Net(**options))


def fsdp2(model, shape=None):
    from torch.distributed.fsdp import fully_shard

    shape = shape or (dist.get_world_size(),)
    mesh = dist.init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    for module in (model.body, model):
        fully_shard(module, mesh=mesh)
    return model


def fsdp1(model, shape=None, **options):
    from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    if shape:
        mesh = dist.init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard"))
        options |= {"device_mesh": mesh, "sharding_strategy": ShardingStrategy.HYBRID_SHARD}
    policy = ModuleWrapPolicy([nn.Linear])
    return FullyShardedDataParallel(
        model, auto_wrap_policy=policy, device_id=torch.device("cpu"), **options
    )


def tensor_parallel(model, mesh=None):
    """The stem stays a plain tensor, and the head's bias is a replicated DTensor."""
    from torch.distributed.tensor import parallel

    plan = {"body": parallel.ColwiseParallel(), "head": parallel.RowwiseParallel()}
    mesh = mesh or dist.init_device_mesh("cpu", (dist.get_world_size(),))
    return parallel.parallelize_module(model, mesh, plan)


def the_finding(kind, program, size=2, **options):
    """Runs a job in which each rank makes this one finding, which is logged once."""
    ranks = run_job(program, size, **options)
    log = "".join(rank.stderr for rank in ranks)
    assert [set(rank.kinds) for rank in ranks] == [{kind}] * size, log
    assert log.count(f"rankguard: {kind} in ") == 1, log
    return ranks[0].findings[0]
