"""One collective on known data, and what came out of it."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from rankguard._hooks import ops
from rankguard._model.call import Pattern, Route

WORD_BYTES = 8
# With six bits in each byte, no word is a NaN or an infinity in any float dtype.
_MASK = 0x3F3F3F3F3F3F3F3F
_SCRAMBLE = 0x2545F4914F6CDD1D

# A chunk, as its sender and the rank that it was meant for. None is data that nobody sent.
Origin = tuple[int, int] | None


class Probe(NamedTuple):
    op: str
    pattern: Pattern
    run: ops.Probe


PROBES = tuple(Probe(r.op.name, r.op.pattern, r.probe) for r in ops.OPS.values() if r.probe)


def dtypes_for(probe: Probe) -> tuple[torch.dtype, ...]:
    if probe.pattern.reduces:  # These add small integers exactly.
        return torch.float32, torch.int32, torch.float64
    return torch.float32, torch.bfloat16, torch.uint8, torch.int64


def expected_origins(probe: Probe, rank: int, size: int) -> list[Origin]:
    if probe.pattern.reduces:
        return [(0, rank)]
    receiver = rank if probe.pattern.dealt else 0
    return [(sender, receiver) for sender in Route(probe.pattern).senders(rank, size)]


def run_probe(
    probe: Probe, group: Any, nbytes: int, dtype: torch.dtype, device: torch.device
) -> list[Origin]:
    """The chunk that each of this rank's slots holds afterwards."""
    noise = torch.arange(nbytes // WORD_BYTES, device=device).mul_(_SCRAMBLE)
    run = _run_reduction if probe.pattern.reduces else _run_copy
    return run(probe, group, noise.bitwise_xor_(noise >> 29), dtype)


def _run_copy(probe: Probe, group: Any, noise: torch.Tensor, dtype: torch.dtype) -> list[Origin]:
    rank, size = dist.get_rank(group), group.size()
    noise &= _MASK  # Its first word is zero, so a chunk starts with its own number.
    receivers = range(size * Route(probe.pattern).sends(rank) if probe.pattern.dealt else 1)
    source = noise.new_empty(len(receivers), len(noise))
    source[:] = noise.new_tensor([_spread(1 + rank * size + r) for r in receivers])[:, None]
    source ^= noise
    output = noise.new_zeros(len(expected_origins(probe, rank, size)), len(noise))
    probe.run(output.view(dtype), source.view(dtype), group)

    whole = (output.bitwise_xor_(noise) == output[:, :1]).all(dim=1).tolist()
    found = [_collect(word) - 1 for word in output[:, 0].tolist()]
    return [
        divmod(number, size) if intact and 0 <= number < size * size else None
        for number, intact in zip(found, whole, strict=True)
    ]


def _run_reduction(
    probe: Probe, group: Any, noise: torch.Tensor, dtype: torch.dtype
) -> list[Origin]:
    rank, size = dist.get_rank(group), group.size()
    base = noise.view(torch.int32 if dtype.itemsize == 4 else torch.int64).bitwise_and(7).to(dtype)
    # Every rank adds to each chunk, and the sum says which chunk it is.
    numbers = torch.arange(1, size + 1, device=noise.device) * (0 if rank else 1) + rank % 2
    output = base.new_zeros(1, len(base))
    probe.run(output, base + numbers.to(dtype)[:, None], group)

    excess = output[0] - base * size - size // 2
    number = float(excess[0])
    intact = bool((excess == excess[0]).all()) and number.is_integer() and 1 <= number <= size
    return [(0, int(number) - 1) if intact else None]


def _spread(number: int) -> int:
    return sum((number >> 6 * i & 0x3F) << 8 * i for i in range(WORD_BYTES))


def _collect(word: int) -> int:
    return -1 if word & ~_MASK else sum((word >> 8 * i & 0x3F) << 6 * i for i in range(WORD_BYTES))
