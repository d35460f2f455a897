"""Digests on the tensor's own device: by Triton where it passes a self-test, or by torch ops.

Both give the same bits on every device, so the ranks of one job may choose differently.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache

import torch

from rankguard._base.signals import is_interruption
from rankguard._digests.torch_ops import TILE_BYTES, digests_by_torch_ops, keys_and_weights, mix
from rankguard._digests.triton_trial import require_that_it_compiles, target_of
from rankguard._logging import log
from rankguard._model.call import Chunks, Parts, require_memory

Digester = Callable[[Chunks], torch.Tensor]

_PART_WEIGHT = 0x2545F4914F6CDD1D


def device_digests(parts: Parts) -> torch.Tensor:
    """One int64 for each peer, over its chunk in every part, on the current stream.

    The host does not wait for that stream. The first use of a device runs the self-test.
    """
    # A kernel that is given a wrong address would end the program, where torch only raises.
    require_memory(parts)
    digests = _digests(parts[0])
    for chunks in parts[1:]:
        digests = torch.add(_digests(chunks), digests, alpha=_PART_WEIGHT)
    return digests


def _digests(chunks: Chunks) -> torch.Tensor:
    device = chunks.tensors[0].device
    digester = digester_for(device)
    with _current(device):
        return digester(chunks) if _suits_triton(chunks) else digests_by_torch_ops(chunks)


def takes_one_kernel(chunks: Chunks) -> bool:
    """Whether Triton digests them. The kernels of torch ops vary with the tensors' layout."""
    has_triton = digester_for(chunks.tensors[0].device) is not digests_by_torch_ops
    return has_triton and _suits_triton(chunks)


def _suits_triton(chunks: Chunks) -> bool:
    device = chunks.tensors[0].device
    return all(tensor.is_contiguous() and tensor.device == device for tensor in chunks.tensors)


@cache
def digester_for(device: torch.device) -> Digester:
    """The first call for a device blocks the host, and must not fall inside a graph capture."""
    module = torch.get_device_module(device)
    # The current stream may be waiting for peers that wait for this host.
    with _current(device), _allowing_syncs(device), module.stream(module.Stream(device)):
        keys_and_weights(device)
        if device.type != ("cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"):
            return digests_by_torch_ops
        try:
            require_that_it_compiles(target_of(device))
            from rankguard._digests.triton_kernel import digests_by_triton

            _require_the_same_bits(digests_by_triton, device)
        except Exception as error:
            if is_interruption(error):
                raise
            cause = f"{type(error).__name__}: {str(error).strip()[:200]}"
            log.notice("slow_digest", f"digests on {device} are slower without Triton ({cause})")
            return digests_by_torch_ops
    return digests_by_triton


def _current(device: torch.device) -> AbstractContextManager[object]:
    """Triton launches on the current device, which need not be the tensor's."""
    return torch.cuda.device(device.index if device.type == "cuda" else -1)


@contextmanager
def _allowing_syncs(device: torch.device) -> Iterator[None]:
    """The program may have asked torch to warn or raise at each one."""
    with ExitStack() as stack:
        if device.type == "cuda" and (mode := torch.cuda.get_sync_debug_mode()):
            stack.callback(torch.cuda.set_sync_debug_mode, mode)
            torch.cuda.set_sync_debug_mode(0)
        yield


def _require_the_same_bits(digester: Digester, device: torch.device) -> None:
    length = 2 * TILE_BYTES + 3  # So each of four chunks in a row is aligned in another way.
    data = (mix(torch.arange(4 * length, device=device)) % 256).to(torch.uint8)
    samples = [
        Chunks([data], ((length,),) * 4, packed=True, even=True),
        Chunks([data.view(torch.bool)], ((1,), (0,), (4 * length - 1,)), packed=True),
    ]
    for sample in samples:
        if not torch.equal(digester(sample), digests_by_torch_ops(sample)):
            raise ArithmeticError("the kernel failed its self-test")
