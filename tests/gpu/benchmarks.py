"""What the guard costs on a GPU, each figure as a ratio within one run."""

import statistics
import time

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import rankguard
from rankguard._digests.device import device_digests
from rankguard._digests.torch_ops import digests_by_torch_ops
from rankguard._model.call import Chunks
from tests.gpu.job import Check
from tests.timing import interleaved

_SLOTS, _ROUNDS, _CALLS = 8, 7, 5


def _seconds(function):
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(_CALLS):
        function()
    torch.cuda.synchronize()
    return time.perf_counter() - started


def digest(setup):
    length = (64 << 20 if setup.gpus else 1 << 10) + 1
    data = torch.rand(_SLOTS * length, device=setup.device, dtype=torch.bfloat16)
    target = torch.empty_like(data)
    even, odd = (
        Chunks([data[: _SLOTS * n]], ((n,),) * _SLOTS, True, True) for n in (length - 1, length)
    )
    digests = {
        "aligned": lambda: device_digests([even]),
        "odd lengths": lambda: device_digests([odd]),
        "torch ops": lambda: digests_by_torch_ops(even),
    }
    ratios = {
        name: [_seconds(function) / _seconds(lambda: target.copy_(data)) for _ in range(_ROUNDS)]
        for name, function in digests.items()
    }
    return ", ".join(f"{name} {statistics.median(found):.2f}" for name, found in ratios.items())


def fsdp_step(setup):
    width, tokens = (1024, 512) if setup.gpus else (16, 4)
    options = {"batch_first": True, "device": setup.device, "dtype": torch.bfloat16}
    layers = [torch.nn.TransformerEncoderLayer(width, 8, 4 * width, 0.0, **options) for _ in "abcd"]
    model, mesh = torch.nn.Sequential(*layers), dist.init_device_mesh(setup.device, (setup.size,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    batch = torch.randn(32, tokens, width, device=setup.device, dtype=torch.bfloat16)

    def step():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        torch.cuda.synchronize()

    rankguard.disable()
    seconds, (control, log) = interleaved(dict.fromkeys(("plain", "control", "log"), step), 2, 6)
    note = ", mostly sockets" if setup.gpus == 1 else ""  # That flatters the guard.
    return f"{log} (control {control}, step {seconds * 1e3:.0f} ms{note})"


_BENCHMARK = {"backends": ("nccl",), "is_benchmark": True}
BENCHMARKS = {
    "digest_time": Check(digest, "A digest of 1 GiB, in device copies", most_ranks=1, **_BENCHMARK),
    "fsdp_time": Check(
        fsdp_step, "An FSDP2 step under `log`, in unguarded steps", least_ranks=2, **_BENCHMARK
    ),
}
