"""What must hold on a GPU. Each check is one rank's program, in a job that has been started."""

import copy
import inspect
import os
import time
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.parallel import DistributedDataParallel

import rankguard
from rankguard._cli import main
from rankguard._digests.device import device_digests, digester_for
from rankguard._digests.torch_ops import BLOCK_BYTES, TILE_BYTES, digests_by_torch_ops
from rankguard._model.call import Chunks
from rankguard._model.context import holding, unguarded
from tests import faults, routes, stand_in
from tests.gpu.job import Check

CHECKS = {}
NCCL = ("nccl",)
DEEP = {"RANKGUARD_DEEP": "1"}


def check(title, **options):
    def register(function):
        CHECKS[function.__name__] = Check(function, title, **options)
        return function

    return register


def payload(setup):
    return routes.payload(dist.get_rank()).to(setup.device)


def senders(slots):
    return routes.senders([slot.cpu() for slot in slots])


def counts():
    torch.cuda.synchronize()
    rankguard.flush()
    assert rankguard.findings() == [], rankguard.findings()
    return rankguard.stats().verified, rankguard.stats().unverified


def assert_counts(verified, unverified=None):
    assert counts() == (verified, unverified or {}), rankguard.stats()


def connecting(setup):
    dist.all_reduce(total := torch.ones(1, device=setup.device))
    assert total.item() == setup.size


CONNECTING = Check(connecting, "Connecting, unguarded", {"RANKGUARD": "0"}, seconds=60)


@check("Triton, torch ops and the CPU agree on digests", backends=NCCL, most_ranks=1)
def digests(setup):
    if setup.gpus:
        assert digester_for(torch.device("cuda", 0)) is not digests_by_torch_ops
    for length in (0, 1, 6, 4097, TILE_BYTES, 2 * TILE_BYTES + 2, BLOCK_BYTES + 3):
        data = torch.randint(256, (3 * length + 3,), dtype=torch.uint8)
        for offset in range(4):
            found = []
            for memory in (data, data.to(setup.device)):
                flat = memory[offset : offset + 3 * length]
                rows, shapes = list(flat.view(3, length)), ((length,),) * 3
                forms = [Chunks([flat], shapes, True, True), Chunks(rows, shapes)]
                forms.append(Chunks([flat.view(torch.bool)], shapes, True))
                forms.append(Chunks([flat[::2]], (flat[::2].shape,)))
                found.append([device_digests([form]).tolist() for form in forms])
            found.append([digests_by_torch_ops(form).tolist() for form in forms])
            assert found[0] == found[1] == found[2], (length, offset, found)


def call_every_op(setup):
    """Returns how many calls this rank can judge."""
    names = ["as_list", "flat", "in_place", "awaited", "polled"]
    if setup.backend == "nccl":  # Gloo coalesces only on the CPU.
        names += "functional", "coalescing_manager"
    for name in names:
        assert senders(routes.GATHERS[name](payload(setup))) == tuple(range(setup.size)), name
    routes.to_root(payload(setup))
    odd = torch.rand(setup.size, 1001, device=setup.device).bfloat16()
    dist.all_gather_into_tensor(torch.empty_like(odd).flatten(), odd[0])
    rows = torch.rand(setup.size, 64, device=setup.device)
    dist.scatter(torch.empty_like(rows[0]), list(rows) if dist.get_rank() == 0 else None)
    dist.all_to_all_single(torch.empty_like(rows), rows)
    dist.reduce_scatter_tensor(torch.empty_like(rows[0]), rows.flatten())
    dist.all_reduce(rows)
    dist.broadcast(rows, 0)
    dist.reduce(rows + 1, 0)
    dist.barrier()
    if setup.backend == "gloo":
        return len(names) + 4 + (dist.get_rank() == 0)
    rows = torch.rand_like(rows)
    dist.all_to_all(list(torch.empty_like(rows)), list(rows))
    torch.cuda.synchronize()  # The kernels that sample a list are loaded only on an idle device.
    dist.reduce_scatter(torch.empty_like(rows[0]), list(rows))
    ragged = [torch.rand(3 + rank, device=setup.device) for rank in range(setup.size)]
    dist.all_gather(ragged, ragged[dist.get_rank()].clone())
    return len(names) + 7 + (dist.get_rank() == 0)


@check("Every op")
def every_op(setup):
    assert_counts(call_every_op(setup), {"only the root can check": 1} if dist.get_rank() else {})
    assert (rankguard.stats().paired, rankguard.stats().unpaired) == (4, {}), rankguard.stats()


CHECKS["raising"] = Check(every_op, "Every op, under `raise`", {"RANKGUARD_ACTION": "raise"})
CHECKS["batching"] = Check(
    every_op, "Every op, in batches", {"RANKGUARD_ACTION": "raise", "RANKGUARD_BATCH": "4"}, NCCL
)


@check("Calls that a later one completes, and a side stream", backends=NCCL)
def completion(setup):
    ragged = [torch.zeros(3 + rank, device=setup.device) for rank in range(setup.size)]
    for slots in (routes.empty_slots(payload(setup)), ragged):
        for is_async in (True, False):
            mine = torch.rand_like(slots[dist.get_rank()])
            torch.cuda._sleep(200_000_000)  # So that the call is still to run when we look at it.
            work = dist.all_gather(slots, mine, async_op=True)
            later = dist.all_reduce(torch.ones(1, device=setup.device), async_op=is_async)
            if later is not None:
                later.wait()
            work.wait()
    module = torch.get_device_module(setup.device)
    with module.stream(module.Stream()):
        routes.awaited(payload(setup))
    verified, unverified = counts()
    assert (verified >= 4, verified + unverified.get("no wait was seen", 0)) == (True, 5), (
        unverified
    )


def miswired_group(setup):
    def create(store, rank, size, timeout):
        if setup.backend == "gloo":
            return dist.ProcessGroupGloo(store, size - 1 - rank, size, timeout)
        return dist.ProcessGroupNCCL(store, size - 1 - rank, size, dist.ProcessGroupNCCL.Options())

    devices = ["cpu", "cuda"] if setup.backend == "gloo" else [setup.device]
    dist.Backend.register_backend("reversed", create, devices=devices)
    faults.keep_own_rank(group := dist.new_group(backend="reversed"))
    return group


def gather_miswired(setup):
    """Returns whose data the slots hold, in a list and in a flat output."""
    group, mine = miswired_group(setup), payload(setup)
    slots = routes.as_list(mine, group)
    dist.all_gather_into_tensor(flat := routes.empty_flat(mine), mine, group, async_op=True).wait()
    rankguard.flush()
    found = [(finding.kind, finding.recovered_ranks) for finding in rankguard.findings()]
    assert found == [("order_mismatch", (1, 0))] * 2, rankguard.findings()
    return senders(slots), senders(routes.split(flat))


@check("A real misorder is caught", least_ranks=2)
def misorder(setup):
    assert gather_miswired(setup) == ((1, 0), (1, 0))


@check("It is repaired", env={"RANKGUARD_ACTION": "repair"}, least_ranks=2)
def repair(setup):
    assert gather_miswired(setup) == ((0, 1), (0, 1))


@check("Chaos permutes a gather", env={"RANKGUARD_CHAOS": "fuzz"}, least_ranks=2)
def chaos(setup):
    assert senders(routes.flat(payload(setup))) == senders(routes.awaited(payload(setup))) == (1, 0)
    assert_counts(2)


@check("The first digest does not wait behind a receive", backends=NCCL, least_ranks=2, seconds=60)
def first_use(setup):
    message = torch.ones(1, device=setup.device)
    mine, output = payload(setup), routes.empty_flat(payload(setup))
    with holding(unguarded, True):
        dist.all_gather_into_tensor(output, mine)  # NCCL connects, and loads its own kernels.
    receiving = dist.get_rank() == 0
    dist.recv(message, 1) if receiving else dist.send(message, 0)
    work = dist.irecv(message, 1) if receiving else None
    dist.all_gather_into_tensor(output, mine)
    work.wait() if receiving else dist.send(message, 0)
    assert_counts(1)


@check("A rare kernel is not loaded behind a receive", backends=NCCL, least_ranks=2, seconds=60)
def rare_kernel(setup):
    message, counts_of = torch.ones(1, device=setup.device), torch.arange(128, device=setup.device)
    rows, output = (counts_of + dist.get_rank()).int(), counts_of[:64].int()
    with holding(unguarded, True):
        dist.reduce_scatter_tensor(output, rows)  # NCCL connects, and loads its own kernels.
    receiving = dist.get_rank() == 0
    dist.recv(message, 1) if receiving else dist.send(message, 0)
    work = dist.irecv(message, 1) if receiving else None
    dist.reduce_scatter_tensor(output, rows)
    work.wait() if receiving else dist.send(message, 0)
    torch.cuda.synchronize()
    dist.reduce_scatter_tensor(output, rows)
    assert counts()[0] == (1 if setup.gpus else 2), rankguard.stats()


@check("Raw memory: channels-last, and a cut within a row", backends=NCCL)
def raw_memory(setup):
    image = torch.rand(1, 3, 4, 5, device=setup.device).to(memory_format=torch.channels_last)
    dist.all_gather_into_tensor(output := image.new_empty(setup.size * 60), image)
    assert torch.equal(output.chunk(setup.size)[dist.get_rank()], image.movedim(1, -1).flatten())
    row = torch.rand(1, 8, device=setup.device)
    dist.all_to_all_single(torch.empty_like(row), row)
    assert_counts(2)


@check("A group that was split", backends=NCCL, least_ranks=2)
def split(setup):
    if setup.gpus:  # As `init_process_group(device_id=...)` does.
        dist.group.WORLD.bound_device_id = torch.device("cuda", torch.cuda.current_device())
    connecting(setup)
    group = dist.split_group(split_ranks=[[0, 1]]) if setup.gpus else dist.new_group()
    assert senders(routes.as_list(payload(setup), group)) == (0, 1)
    assert_counts(1)


@check("No host sync under `log`", backends=NCCL)
def no_host_sync(setup):
    mine, rows = payload(setup), torch.rand(setup.size, 64, device=setup.device)

    def step():
        routes.flat(mine)
        routes.awaited(mine)
        dist.all_to_all_single(torch.empty_like(rows), rows)
        dist.reduce_scatter_tensor(torch.empty_like(rows[0]), rows.flatten())

    step()  # It loads the kernels, which may block.
    torch.cuda._sleep(8_000_000_000)  # About four seconds.
    (awake := torch.cuda.Event()).record()
    torch.cuda.set_sync_debug_mode("error")
    step()
    torch.cuda.set_sync_debug_mode("default")
    assert not awake.query()
    assert_counts(8)


@check("CPU tensors on one rank raise no alarm", backends=("gloo",))
def mixed_devices(setup):
    mine = payload(setup)
    assert senders(routes.as_list(mine.cpu() if dist.get_rank() else mine)) == (0, 1)
    verified, unverified = counts()
    assert verified + sum(unverified.values()) == 1


@check("Graph capture", backends=NCCL)
def capture(setup):
    mine = payload(setup)
    with holding(unguarded, True):
        routes.flat(mine)  # NCCL connects at its first call.
    for _ in range(2):
        torch.cuda.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            slots = routes.flat(mine)
        graph.replay()
        assert senders(slots) == senders(routes.flat(mine)) == tuple(range(setup.size))
    assert_counts(2, {"graph capture": 2})


@check('`torch.compile(mode="reduce-overhead")`', backends=NCCL, seconds=200)
def reduce_overhead(setup):
    options = {"mode": "reduce-overhead"} if setup.gpus else {"backend": "aot_eager"}
    step = torch.compile(lambda x: torch.cat(routes.functional(x + 1)) - 1, **options)
    for _ in range(4):
        assert senders(routes.split(step(payload(setup)))) == tuple(range(setup.size))
    verified, unverified = counts()
    # Inductor warms a graph up, captures it, and then replays it where no hook can see.
    assert list(unverified) == ["graph capture"] if setup.gpus else verified == 4, unverified
    torch._dynamo.reset()  # A graph that is alive keeps the group from being destroyed.


def train(model, setup):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    generator = torch.Generator().manual_seed(dist.get_rank())
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(64, 256, generator=generator).to(setup.device)).square().mean().backward()
        optimizer.step()
    return [getattr(p, "_local_tensor", p).detach().cpu() for p in model.parameters()]


def assert_same_bits_unguarded(distribute, setup):
    """Returns the guarded run's counts."""
    torch.manual_seed(0)
    layers = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4))).to(setup.device)
    guarded = train(distribute(copy.deepcopy(layers)), setup)
    assert counts()[1] == {}, rankguard.stats()
    stats = rankguard.stats()
    rankguard.disable()
    assert all(map(torch.equal, guarded, train(distribute(layers), setup)))
    return stats


@check("FSDP2 keeps its bits, and is verified", least_ranks=2)
def fsdp(setup):
    def shard(model):
        mesh = dist.init_device_mesh(setup.device, (setup.size,))
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        return model

    assert assert_same_bits_unguarded(shard, setup).verified == 3 * 4 * 3, rankguard.stats()


@check("DDP keeps its bits, is paired, and frees its first buckets")
def ddp(setup):
    layers = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64)).to(setup.device)
    model = DistributedDataParallel(layers, bucket_cap_mb=0.001, gradient_as_bucket_view=True)
    model(batch := torch.ones(64, device=setup.device)).sum().backward()
    first = StorageWeakRef(layers[0].weight.grad.untyped_storage())
    model.zero_grad()
    model(batch).sum().backward()
    torch.cuda.synchronize()
    time.sleep(1)
    connecting(setup)  # NCCL's watchdog keeps a finished call's tensors until the next call.
    assert first.expired()
    stats = assert_same_bits_unguarded(DistributedDataParallel, setup)
    assert (stats.paired >= 5, stats.unpaired) == (True, {}), stats


@check("A drift, a repeated batch and a NaN are found, with no host sync", least_ranks=2)
def training_state(setup):
    torch.manual_seed(0)
    model = DistributedDataParallel(torch.nn.Linear(64, 64).to(setup.device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    batches, rank = torch.randn(12, 8, 64).to(setup.device), dist.get_rank()
    batches[10, 0, 0] = torch.nan if rank == 1 else 0
    for step, batch in enumerate(batches):
        optimizer.param_groups[0]["lr"] = 0.1 + rank * (step == 5)
        if setup.gpus and setup.backend == "nccl":  # DDP itself syncs in its first two steps.
            torch.cuda.set_sync_debug_mode("error" if 2 < step < 11 else "default")
        model(batch).square().mean().backward()
        optimizer.step(), optimizer.zero_grad()
    torch.cuda.synchronize()
    dist.barrier()
    rankguard.flush()
    found = {finding.kind: finding.step for finding in rankguard.findings()}
    assert found == {"same_batch": 0, "replica_mismatch": 6, "non_finite": 10}, rankguard.stats()


@check("A call in `backward()` has the user's line and label", least_ranks=2)
def backward(setup):
    model = DistributedDataParallel(torch.nn.Linear(4, 4).to(setup.device))
    loss = model(torch.ones(4, device=setup.device)).sum()
    with rankguard.label(f"batch {dist.get_rank()}"):
        line, _ = inspect.currentframe().f_lineno, loss.backward()
    rankguard.flush()
    found = [(finding.kind, finding.site) for finding in rankguard.findings()]
    assert found == [("label_mismatch", f"{__file__}:{line}")], rankguard.findings()


CHECKS["deep_ops"] = Check(every_op, "Every op, in deep mode", DEEP)
CHECKS["deep_fsdp"] = Check(fsdp, "FSDP2 in deep mode", DEEP, least_ranks=2)


@check("Deep mode finds early uses and a repeated sum", env=DEEP, least_ranks=2)
def deep(setup):
    work = dist.all_reduce(total := payload(setup), async_op=True)
    total.sum()
    work.wait()
    dist.all_reduce(total)
    mine = payload(setup)
    work = dist.all_gather_into_tensor(routes.empty_flat(mine), mine, async_op=True)
    mine.mul_(1)  # It leaves the values, so the gather is sound whoever wins the race.
    work.wait()
    torch.cuda.synchronize()
    rankguard.flush()
    kinds = sorted(finding.kind for finding in rankguard.findings())
    assert kinds == ["read_before_wait", "reduced_twice", "write_before_wait"], kinds


@check(
    "A stall is explained, and withdrawn",
    env={"RANKGUARD_STALL": "2"},
    least_ranks=2,
    logs=("rankguard: stall", "dist.all_reduce(late)", "time.sleep(8)", "the ranks moved on"),
)
def stall(setup):
    connecting(setup)
    late = torch.ones(1, device=setup.device)
    if dist.get_rank() == 1:
        time.sleep(8)
    dist.all_reduce(late)
    assert late.item() == 2
    assert_counts(0)


@check(
    "A hang on different calls is explained",
    env={"RANKGUARD_STALL": "0"},
    least_ranks=2,
    logs=("call_mismatch", "dist.barrier()", "dist.broadcast(data, 0)"),
    hangs=True,
)
def hang(setup):
    connecting(setup)
    dist.broadcast(data := torch.ones(1 << 20, device=setup.device), 0)  # NCCL connects for it.
    if not setup.gpus:
        stand_in.load().behaviour.host_runs_ahead = True
    if dist.get_rank() == 0:
        dist.barrier()
    else:
        dist.broadcast(data, 0)
    torch.cuda.synchronize()
    time.sleep(20)


def await_rank_1(setup, group, absence):
    dist.all_reduce(data := torch.ones(1, device=setup.device), group=group)  # NCCL connects.
    torch.cuda.synchronize()
    if not setup.gpus:
        stand_in.load().behaviour.host_runs_ahead = True
    if dist.get_rank() == 1:
        absence()
    dist.all_reduce(data, group=group, async_op=True).wait()
    torch.cuda.synchronize()


_HANGING = {"env": {"RANKGUARD_STALL": "0"}, "backends": NCCL, "least_ranks": 2, "hangs": True}


@check("A hang is told before the watchdog aborts", logs=("rankguard: hang", "busy"), **_HANGING)
def watchdog(setup):
    await_rank_1(setup, dist.new_group(timeout=timedelta(seconds=12)), lambda: time.sleep(60))


@check("A wait for a rank that has died is hopeless", logs=("cannot go on",), **_HANGING)
def dead_peer(setup):
    await_rank_1(setup, None, lambda: os._exit(0))


def _kernel_on(setup):
    """A function that keeps the device busy for about so many seconds."""
    if not setup.gpus:
        return stand_in.act_as_a_device()
    return lambda seconds: torch.cuda._sleep(int(seconds * 1.7e9))


@check(
    "A slow device is a straggler, by the device's clock",
    backends=NCCL,
    least_ranks=2,
    logs=("rankguard: straggler: rank 1", "Its device is slow"),
)
def slow_device(setup):
    optimizer = torch.optim.SGD([torch.ones(1, device=setup.device, requires_grad=True)], lr=0.1)
    kernel, data = _kernel_on(setup), torch.ones(1, device=setup.device)
    for _ in range(160):
        kernel(0.06 * dist.get_rank())
        dist.all_reduce(data)
        optimizer.step()
        torch.cuda.synchronize()


@check(
    "A device that does not reach a call is named",
    env={"RANKGUARD_STALL": "2"},
    backends=NCCL,
    least_ranks=2,
    logs=("its device has not reached the call", "the ranks moved on"),
)
def stuck_device(setup):
    connecting(setup)
    data = torch.ones(1, device=setup.device)
    _kernel_on(setup)(8 * dist.get_rank())
    dist.all_reduce(data)
    torch.cuda.synchronize()
    time.sleep(2)


@check("The doctor", backends=NCCL, seconds=150)
def doctor(setup):
    assert (report := rankguard.doctor(max_bytes=1 << 20)).ok, str(report)
    assert main(["doctor", "--max-bytes", "64"]) == (0 if setup.size > 1 else 2)


warnings.simplefilter("ignore", FutureWarning)  # Newer versions of torch rename the flat calls.
