"""A few of a tensor's values, and its sum, computed on its device.

They take only copies and the few kernels that `load_kernels` runs. So they can be read at any
moment, whatever the tensors' shapes are. See `traffic.py`.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from rankguard._model.call import span_of

RUN_BYTES = 32
SUMMED_DTYPES = torch.float32, torch.bfloat16, torch.float16, torch.float64


def run_start(nbytes: int) -> int:
    """Where a tensor's run of values begins: in the middle, since a first row is often padding."""
    return max(nbytes - RUN_BYTES, 0) // 2 // 16 * 16


def as_flat(tensor: torch.Tensor) -> torch.Tensor:
    """A view of all the memory from its first element to its last."""
    start, end = span_of(tensor)
    return tensor.detach().as_strided(((end - start) // tensor.itemsize,), (1,))


def take_runs(tensors: Sequence[torch.Tensor | None], device: torch.device) -> torch.Tensor:
    """`RUN_BYTES` of each tensor, padded with zeros."""
    runs = torch.zeros(len(tensors), RUN_BYTES // 8, dtype=torch.int64, device=device)
    for row, tensor in zip(runs.view(torch.uint8), tensors, strict=True):
        if tensor is not None:
            run = as_flat(tensor).view(torch.uint8)[run_start(tensor.nbytes) :][:RUN_BYTES]
            row[: len(run)].copy_(run)
    return runs


def sum_dtype(tensor: torch.Tensor) -> torch.dtype:
    """A sum in float16 would overflow."""
    return torch.float32 if tensor.dtype is torch.float16 else tensor.dtype


def take_sums(tensors: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
    """Each tensor's sum, at the start of eight bytes."""
    sums = torch.zeros(len(tensors), 1, dtype=torch.int64, device=device)
    for word, tensor in zip(sums, tensors, strict=True):
        dtype = sum_dtype(tensor)
        torch.sum(tensor.detach(), dim=None, dtype=dtype, out=word.view(dtype)[0])
    return sums


def load_kernels(device: torch.device) -> None:
    take_sums([torch.zeros(64, dtype=dtype, device=device) for dtype in SUMMED_DTYPES], device)
