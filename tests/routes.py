"""Every way to make a gather. Each takes this rank's 2-D payload, and returns the slots."""

import time

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.distributed.nn.functional as dist_nn
from torch.distributed import all_gather as all_gather_imported_by_name
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard

from tests.versions import FSDP_RUNS_ON_CPU

GATHERS = {}


def route(function):
    GATHERS[function.__name__] = function
    return function


def payload(rank):
    """Large enough for the size-dependent fault. Ranks differ in one element's position only."""
    values = torch.zeros(32, 64)
    values.view(-1)[rank] = 1
    return values


def senders(slots):
    """Whose `payload` each slot holds."""
    found = tuple(int(slot.argmax()) for slot in slots)
    assert all(torch.equal(slot, payload(rank)) for slot, rank in zip(slots, found, strict=True))
    return found


def empty_slots(mine, group=None):
    return [torch.zeros_like(mine) for _ in range(dist.get_world_size(group))]


def empty_flat(mine):
    return torch.cat(empty_slots(mine))


def split(flat):
    return flat.chunk(dist.get_world_size())


@route
def as_list(mine, group=None):
    dist.all_gather(slots := empty_slots(mine, group), mine, group)
    return slots


@route
def imported_by_name(mine):
    all_gather_imported_by_name(slots := empty_slots(mine), mine)
    return slots


@route
def flat(mine):
    dist.all_gather_into_tensor(output := empty_flat(mine), mine)
    return split(output)


@route
def in_place(mine):
    output = empty_flat(mine)
    dist.all_gather_into_tensor(output, split(output)[dist.get_rank()].copy_(mine))
    return split(output)


@route
def strided(mine):
    columns = torch.stack(empty_slots(mine), dim=-1).unbind(-1)
    dist.all_gather(list(columns), mine.t().contiguous().t())
    return columns


@route
def awaited(mine):
    dist.all_gather(slots := empty_slots(mine), mine, async_op=True).wait()
    return slots


@route
def polled(mine):
    work = dist.all_gather_into_tensor(output := empty_flat(mine), mine, async_op=True)
    while not work.is_completed():
        time.sleep(0.001)
    return split(output)


@route
def completed_by_barrier(mine):
    dist.all_gather(slots := empty_slots(mine), mine, async_op=True)
    dist.barrier()
    return slots


@route
def coalesced(mine):
    halves = mine.chunk(2)
    outputs = [list(map(torch.zeros_like, halves)) for _ in range(dist.get_world_size())]
    dist.all_gather_coalesced(outputs, list(halves))
    return list(map(torch.cat, outputs))


@route
def coalescing_manager(mine):
    outputs = [empty_flat(half) for half in mine.chunk(2)]
    with dist._coalescing_manager():
        for output, half in zip(outputs, mine.chunk(2), strict=True):
            dist.all_gather_into_tensor(output, half)
    return list(map(torch.cat, zip(*map(split, outputs), strict=True)))


@route
def to_root(mine):
    slots = empty_slots(mine) if dist.get_rank() == 0 else None
    dist.gather(mine, slots, dst=0)
    return slots


@route
def objects(mine):
    dist.all_gather_object(slots := [None] * dist.get_world_size(), mine.tolist())
    return list(map(torch.tensor, slots))


@route
def objects_to_root(mine):
    slots = [None] * dist.get_world_size() if dist.get_rank() == 0 else None
    dist.gather_object(mine.tolist(), slots, dst=0)
    return slots and list(map(torch.tensor, slots))


@route
def group_method(mine):
    dist.group.WORLD.allgather([slots := empty_slots(mine)], [mine]).wait()
    return slots


@route
def with_autograd(mine):
    return [slot.detach() for slot in dist_nn.all_gather(mine.requires_grad_())]


@route
def functional(mine):
    return split(funcol.all_gather_tensor(mine, 0, dist.group.WORLD) + 0)


@route
def dtensor(mine):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return split(DTensor.from_local(mine, mesh, [Shard(0)]).full_tensor())


@route
def fsdp(mine):
    layer = torch.nn.Linear(mine.shape[1], len(mine) * dist.get_world_size(), bias=False)
    fully_shard(layer, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    with torch.no_grad():
        layer.weight.to_local().copy_(mine)
        return split(layer(torch.eye(mine.shape[1])).t())


@route
def compiled(mine):
    @torch.compile(fullgraph=True, backend="aot_eager")
    def step(output, x):
        dist.all_gather_into_tensor(output, x * 2, dist.group.WORLD)
        return output / 2

    return split(step(empty_flat(mine), mine))


ROOTED = {"to_root", "objects_to_root"}
if not FSDP_RUNS_ON_CPU:
    del GATHERS["fsdp"]
