"""Measures what the guard costs. Run it on an idle machine: python scripts/benchmark.py [PART...]

Timings are ratios to the unguarded call. The variants take turns within one run, and a second
unguarded variant, the control, shows the noise.
"""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
import warnings
from functools import partial
from pathlib import Path

import structlog
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import rankguard
from rankguard import _switch
from rankguard._base.text import byte_size
from rankguard._checks.summaries import summarise
from rankguard._digests.device import device_digests
from rankguard._digests.host import host_digests
from rankguard._exchange import budget
from rankguard._hooks.ops import OPS
from rankguard._hooks.rules import Rules
from rankguard._hooks.store_socket import StoreSocket
from rankguard._logging.log_context import copy_log_context
from rankguard._model import call as _call
from rankguard._record.samples import take_samples
from rankguard._record.templates import Templates
from rankguard._training.guard import TrainingGuard

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.counting import counting
from tests.jobs import serve_store
from tests.simulation import World
from tests.timing import GUARDS, checked, interleaved

PARTS = {}


def part(function):
    PARTS[function.__name__] = function
    return function


@contextlib.contextmanager
def store_server():
    """A TCPStore in a process of its own, as under torchrun. Yields its port and its CPU clock."""

    def serve(pipe):
        store = serve_store()
        pipe.send(store.port)
        while pipe.recv():
            pipe.send(time.process_time())

    def cpu_seconds():
        ours.send(True)
        return ours.recv()

    ours, theirs = multiprocessing.Pipe()
    server = multiprocessing.get_context("fork").Process(target=serve, args=(theirs,))
    server.start()
    try:
        yield ours.recv(), cpu_seconds
    finally:
        server.kill()
        server.join()


def on_ranks(size, program):
    """Runs `program(rank)` on forked gloo ranks. Rank 0 prints."""

    def main(rank, port):
        torch.set_num_threads(1)  # After a fork, two threads must not race to rebuild the pool.
        store = dist.TCPStore("127.0.0.1", port)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
        program(rank)
        dist.barrier()
        sys.stdout.flush()
        os._exit(0)

    sys.stdout.flush()
    with store_server() as (port, _):
        context = multiprocessing.get_context("fork")
        ranks = [context.Process(target=main, args=(rank, port)) for rank in range(size)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(1800)
            process.kill()
    if any(process.exitcode for process in ranks):
        sys.exit("a rank failed")


def show(*cells):
    if not dist.is_initialized() or dist.get_rank() == 0:
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def prepend_and_sort(mine):
    """The usual hand-written recipe, which is right only for 1-D tensors of a wide dtype."""
    tagged = torch.cat([mine.new_tensor([dist.get_rank()]), mine])
    slots = [torch.empty_like(tagged) for _ in range(dist.get_world_size())]
    dist.all_gather(slots, tagged)
    return [slot[1:] for slot in sorted(slots, key=lambda slot: int(slot[0]))]


@part
def gathers(rounds):
    def program(rank):
        size = dist.get_world_size()
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        debug_group = dist.new_group()
        dist.set_debug_level(dist.DebugLevel.OFF)
        for nbytes, calls in ((64, 128), (1 << 16, 128), (1 << 20, 64), (1 << 24, 6)):
            mine, flat = torch.rand(nbytes // 4) + rank, torch.empty(size * nbytes // 4)
            forms = {"flat": (dist.all_gather_into_tensor, flat)}
            if size == 2:
                forms["list"] = dist.all_gather, [torch.empty_like(mine) for _ in range(size)]
            for form, (function, output) in forms.items():

                def gather(group=None, function=function, output=output, mine=mine):
                    function(output, mine, group)

                variants = dict.fromkeys(("plain", "control", *GUARDS), gather)
                variants["DETAIL"] = lambda gather=gather: gather(debug_group)
                variants["recipe"] = lambda mine=mine: prepend_and_sort(mine)
                seconds, ratios = interleaved(variants, calls * 2 // size, rounds * 2 // size)
                show(size, form, byte_size(nbytes), f"{seconds * 1e3:.2f} ms", *ratios)

    show("Ranks", "Form", "Per rank", "Unguarded", "Control", *GUARDS, "DETAIL", "Recipe")
    on_ranks(2, program)
    on_ranks(4, program)


def audit_seconds():
    return time.clock_gettime(
        time.pthread_getcpuclockid(_switch._lifecycle._calls.job.audit._ident)
    )


@part
def cpu(rounds):
    """The CPU time that the guard adds to a call of 64 bytes, on the dearer rank."""
    calls = 1024

    def program(rank):
        mine, flat, zeros = torch.rand(16) + rank, torch.empty(32), torch.zeros(16)
        measure("gather", lambda: dist.all_gather_into_tensor(flat, mine))
        measure("all_reduce", lambda: dist.all_reduce(zeros))
        measure("broadcast", lambda: dist.broadcast(zeros, 0))
        measure("barrier", dist.barrier)

    def measure(op, call):
        guards = GUARDS if op == "gather" else ["log", "deep"]  # Nobody waits for a pairing.
        times = {name: [] for name in ("plain", "control", *guards)}
        for _, name in itertools.product(range(rounds), times):
            audit = audit_seconds if name in GUARDS else float
            if name in GUARDS:
                rankguard.enable(**GUARDS[name])
            call()
            before, started = checked(), (time.thread_time(), audit())
            for _ in range(calls):
                call()
            rankguard.flush()
            times[name].append((time.thread_time() - started[0], audit() - started[1]))
            assert name not in GUARDS or checked() - before >= calls
            rankguard.disable()
        plain = [own for own, _ in times.pop("plain")]
        for name, samples in times.items():
            added = [(own - p, audit, p) for (own, audit), p in zip(samples, plain, strict=True)]
            ratio = statistics.median((own + audit) / p for own, audit, p in added)
            medians = (
                statistics.median(column) / calls * 1e6 for column in zip(*added, strict=True)
            )
            results = [None] * 2
            dist.all_gather_object(results, (ratio, *medians))
            ratio, own, audit, unguarded = max(results)
            cells = f"{unguarded:.0f} us", f"{own:+.0f} us", f"{audit:+.0f} us"
            show(op, name, *cells, f"{ratio:.2f}")

    show("Call", "Setting", "Plain call", "Calling thread", "Audit thread", "Added, in plain calls")
    on_ranks(2, program)


@part
def context(rounds):
    """What it takes to copy structlog's context variables, which each call does once."""

    def microseconds(function):
        return min(timeit.repeat(function, number=2000, repeat=rounds)) / 2000 * 1e6

    show("Bound", "Copy", "In reads by structlog")
    config = {"rate": 0.1, "layers": [64] * 1000}
    for name, variables in (
        ("Nothing", {}),
        ("A step, an epoch and a name", {"step": 41, "epoch": 2, "run": "baseline"}),
        ("A step and a large dict", {"step": 41, "config": config}),
    ):
        with structlog.contextvars.bound_contextvars(**variables):
            ours, theirs = map(
                microseconds, (copy_log_context, structlog.contextvars.get_contextvars)
            )
        show(name, f"{ours:.1f} us", f"{ours / theirs:.1f}")


@part
def store(rounds):
    """What a message costs the server, when its receiver is waiting for it."""
    show("Message", "Server CPU", "As `budget.py` prices it")
    with store_server() as (port, cpu_seconds):
        sender, receiver = (StoreSocket("127.0.0.1", port, name, "") for name in "ab")
        for nbytes, count in ((64, 300 * rounds), (1 << 14, 100 * rounds), (1 << 17, 20 * rounds)):
            started = cpu_seconds()
            for _ in range(count):
                sender.push([("b", bytes(nbytes))])
                while not receiver.pop(1):
                    pass
            price = budget.SECONDS_PER_MESSAGE + nbytes * budget.SECONDS_PER_BYTE
            seconds = (cpu_seconds() - started) / count
            show(byte_size(nbytes), f"{seconds * 1e6:.0f} us", f"{price * 1e6:.0f} us")


@part
def scale(rounds):
    """The simulated protocol on a square mesh, each rank all-gathering in its row and column."""
    show("Ranks", "Interval", "Server load", "Median delay", "Longest", "Memory at 100 calls/s")
    for width in (8, 32, 128):
        world = World(width * width, seed=0)
        ranks = range(world.size)
        groups = [world.new_group(ranks[at : at + width]) for at in ranks[::width]]
        groups += [world.new_group(ranks[at::width]) for at in range(width)]
        interval = 4 * budget.SECONDS_PER_MESSAGE * world.size / budget.ROUNDS_SHARE
        interval = max(interval, budget.TICK_SECONDS)
        pause, calls = interval / 4.3, 0
        while world.now < max(3 * interval, 30):
            for key in groups:
                world.call(key)
            calls += 2
            world.run_until(world.now + pause)
        load, ended = world.server_seconds / world.now, world.now
        world.run_until(ended + 2 * interval)
        outcomes = world.outcomes()
        assert all(o.concluded and not (o.unverified or o.problems) for o in outcomes)
        delays = [outcome.concluded - outcome.completed for outcome in outcomes]
        peak = max(rank.peak_bytes for rank in world.ranks) * 100 / (calls / ended)
        seconds = (
            world.ranks[0].auditor.exchange.rounds.interval,
            statistics.median(delays),
            max(delays),
        )
        interval, *delay = (f"{value:.1f} s" for value in seconds)
        show(f"{world.size:,}", interval, f"{load:.1%}", *delay, byte_size(round(peak)))


def sharded(model):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh("cpu", (2,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


@part
def training(rounds):
    def program(rank):
        measure("FSDP2", sharded)
        measure("DDP", lambda model: DistributedDataParallel(model, bucket_cap_mb=1))
        measure("By hand", lambda model: model, average_gradients)

    def average_gradients(model):
        """Deep mode wires, digests and reads the loop of each of these 48 calls."""
        works = {}
        for name, parameter in model.named_parameters():
            works[name] = dist.all_reduce(parameter.grad, async_op=True)
        for name, parameter in model.named_parameters():
            works[name].wait()
            parameter.grad /= 2

    def measure(name, distribute, after_backward=lambda model: None):
        layers = [
            torch.nn.TransformerEncoderLayer(256, 4, 1024, 0.0, batch_first=True) for _ in "abcd"
        ]
        model = distribute(torch.nn.Sequential(*layers))
        optimizer, batch = torch.optim.AdamW(model.parameters()), torch.randn(8, 128, 256)

        def step():
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            after_backward(model)
            optimizer.step()

        seconds, ratios = interleaved(dict.fromkeys(("plain", "control", *GUARDS), step), 2, rounds)
        show(name, f"{seconds * 1e3:.0f} ms", *ratios)

    show("Training", "Step", "Control", *GUARDS)
    on_ranks(2, program)


@part
def state(rounds):
    """What the checks of the training state take of a step, timed inside the guard."""
    spent = [0.0]

    def timed(method):
        def timing(*args, **kwargs):
            started = time.perf_counter()
            method(*args, **kwargs)
            spent[0] += time.perf_counter() - started

        return timing

    def layers(count, width):
        layer = partial(
            torch.nn.TransformerEncoderLayer, width, 4, 4 * width, 0.0, batch_first=True
        )
        return torch.nn.Sequential(*(layer() for _ in range(count)))

    def measure(name, distribute, count, width, tokens, steps):
        rankguard.enable()
        torch.manual_seed(0)
        model = distribute(layers(count, width))
        optimizer, shares = torch.optim.AdamW(model.parameters()), []
        torch.manual_seed(dist.get_rank())
        for phase in steps:
            spent[0], audit, started = 0.0, audit_seconds(), time.perf_counter()
            for _ in range(phase):
                optimizer.zero_grad()
                model(torch.randn(*tokens, width)).square().mean().backward()
                optimizer.step()
            seconds = time.perf_counter() - started
            shares += [f"{each / seconds:.2%}" for each in (spent[0], audit_seconds() - audit)]
        assert not rankguard.findings()
        sizes = [each.numel() for each in model.parameters()]
        show(
            name,
            f"{len(sizes):,}",
            byte_size(4 * sum(sizes)),
            f"{seconds / phase * 1e3:.0f} ms",
            *shares,
        )
        rankguard.disable()

    def program(rank):
        events = "wrapped forward_seen call_starting step_starting step_ended _backward_starting"
        for name in events.split():
            setattr(TrainingGuard, name, timed(getattr(TrainingGuard, name)))
        for name, distribute in (("DDP", DistributedDataParallel), ("FSDP2", sharded)):
            measure(name, distribute, 4, 256, (8, 128), (64, 36))
            measure(name, distribute, 84, 32, (4, 32), (64, 96))
            measure(name, distribute, 10, 512, (2, 64), (64, 96))

    show("Training", "Tensors", "Weights", "Step", *["Program's thread", "Audit"] * 2)
    on_ranks(2, program)


@part
def memory(rounds):
    def peak_mib():
        status = Path("/proc/self/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) / 1024

    def program(rank):
        for mebibytes in (16, 256):
            mine, flat = torch.rand(mebibytes << 18), torch.zeros(mebibytes << 19)
            peaks = []
            for guarded in (False, True, False, True):  # The first two only warm up.
                if guarded:
                    rankguard.enable()
                dist.barrier()
                time.sleep(0.3)  # Gloo frees its own copy on another thread.
                Path("/proc/self/clear_refs").write_text("5")
                dist.all_gather_into_tensor(flat, mine)
                peaks.append(peak_mib())
                rankguard.disable()
            show(f"{mebibytes} MiB", f"{peaks[2]:.1f} MiB", f"{peaks[3] - peaks[2]:+.1f} MiB")

    show("Per rank", "Peak, unguarded", "Guarded")
    on_ranks(2, program)


def best_seconds(function, repeats):
    def once():
        started = time.perf_counter()
        function()
        return time.perf_counter() - started

    return min(once() for _ in range(repeats))


@part
def slots(rounds):
    """All that a rank does for a sound all-gather among that many ranks."""

    def cost(size, name, output, mine):
        row, templates = OPS[name], Templates(_call.Group("0", 0, tuple(range(size))), "0", Rules())
        call = _call.Call(row.op, _call.Route(row.op.pattern), None, mine[0].device, "cpu", True)

        def check():
            call.outputs, inputs = row.layout(output, mine, (), size)
            sent, held = host_digests(inputs), host_digests(call.outputs)
            assert summarise(templates.with_slots(call, inputs)[0].plan, 0, sent, held) is not None

        return f"{best_seconds(check, rounds * 2) / size * 1e6:.2f} us"

    show("Ranks", "Per slot, flat", "Per slot, list")
    for size in (64, 1024, 16384):
        flat = torch.rand(size, 2)
        packed = cost(size, "_allgather_base_", flat, flat[0])
        show(size, packed, cost(size, "allgather_", [list(flat)], [flat[0]]))


@part
def digests(rounds):
    data = torch.rand(8, 2 << 20)
    parts, target = OPS["_allgather_base_"].layout(data, data[0], (), 8)[0], data.clone()
    copy = best_seconds(lambda: target.copy_(data), rounds)
    show("Digest of 64 MiB", "Time", "Ratio to a copy")
    for name, digest in (("xxh3", host_digests), ("torch ops", device_digests)):
        seconds = best_seconds(partial(digest, parts), rounds)
        show(name, f"{seconds * 1e3:.1f} ms", f"{seconds / copy:.1f}")


@part
def launches(rounds):
    """What a call among 8 ranks would run on a GPU. With TRITON_INTERPRET=1, by Triton."""
    show("Call", "Input and output", "Kernels", "Of them Triton's", "Bytes read", "In passes")
    gather, scatter = OPS["_allgather_base_"].layout, OPS["_reduce_scatter_base_"].layout
    even, odd = (torch.ones(8, length, dtype=torch.bfloat16) for length in (1 << 21, (1 << 21) + 1))
    calls = {
        "Flat gather": gather(even, even[0], (), 8),
        "Flat gather, odd length": gather(odd, odd[1], (), 8),
        "Gather into a list": OPS["allgather_"].layout([list(even)], [even[0]], (), 8),
        "All-to-all": OPS["alltoall_base_"].layout(even, even, ((), ()), 8),
        "Reduce-scatter": scatter(even[0], even, (), 8),
    }
    device_digests(gather(even[:, :1].clone(), even[0, :1], (), 8)[1])  # The self-test.
    for name, sides in calls.items():
        with counting() as counts:
            for parts in sides:
                chunks = range(len(parts[0].shapes))
                take_samples(parts, chunks) if name == "Reduce-scatter" else device_digests(parts)
        nbytes = sum(sum(chunks.sizes_in_bytes()) for [chunks] in sides)
        cells = counts.launches, counts.kernels.count("digest"), f"{counts.bytes_read:,}"
        show(name, f"{nbytes:,}", *cells, f"{counts.bytes_read / nbytes:.2f}")


@part
def reports(rounds):
    """A real job's report, multiplied to 1,000 ranks of 100 distinct findings."""
    with tempfile.TemporaryDirectory() as seed, tempfile.TemporaryDirectory() as folder:

        def program(rank):
            rankguard.enable(report=seed, ignore="aliased_output")
            dist.all_gather([torch.zeros(1)] * 2, torch.ones(1) * rank)
            rankguard.flush()

        on_ranks(2, program)
        lines = next(Path(seed).iterdir()).read_text().splitlines()
        header, finding, counters = map(json.loads, lines[:3])
        for rank in range(1000):
            records = [header | {"rank": rank, "world_size": 1000}]
            for line in range(100):
                place = {"site": f"/job/train.py:{line}"}
                records += [
                    finding | place | {"global_rank": rank, "ignored": False},
                    counters | place,
                ]
            text = "".join(json.dumps(record) + "\n" for record in [*records, {"type": "summary"}])
            Path(folder, f"{rank}.jsonl").write_text(text)
        started = time.perf_counter()
        command = [sys.executable, "-X", "importtime", "-m", "rankguard", "report", folder]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        assert "100 errors" in result.stdout, result.stdout
        show("Merging 1,000 files of 100 findings", "Imports torch")
        show(
            f"{time.perf_counter() - started:.1f} s", "yes" if " torch\n" in result.stderr else "no"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--rounds", type=int, default=18, help="turns for each variant")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ["GLOO_SOCKET_IFNAME"] = loopback
    warnings.simplefilter("ignore", FutureWarning)
    torch.set_num_threads(1)
    rankguard.disable()
    print(f"torch {torch.__version__}, Python {sys.version.split()[0]}, {os.cpu_count()} cores")
    for name in arguments.parts or PARTS:
        print()
        PARTS[name](arguments.rounds)
