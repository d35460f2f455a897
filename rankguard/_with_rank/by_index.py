"""Puts the rows of all ranks in the order of their indices."""

from __future__ import annotations

import operator
from array import array
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rankguard._base.text import first_few
from rankguard._with_rank.transport import gather_tagged, require_plain

_OP = "gather_by_index"


def gather_rows(
    tensor: Tensor, indices: Tensor | Iterable[int], total: int, group: Any
) -> Tensor | None:
    """What can differ between ranks is judged after the gathers, so that all raise or none does."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{_OP} takes a tensor of rows, not {type(tensor).__name__}")
    require_plain(_OP, tensor)
    message = _message(indices, operator.index(total)).to(tensor.device)
    if group is None and not (dist.is_available() and dist.is_initialized()):
        return _in_order([tensor], [message], (0,))
    rows = gather_tagged(_OP, tensor, group, None)
    messages = rows and gather_tagged(_OP, message, group, None)
    return _in_order(rows[0], *messages) if rows and messages else None


def _message(indices: Any, total: int) -> Tensor:
    """`total` and then the indices, as int64. If they do not fit that, it is a float."""
    if isinstance(indices, Tensor) and indices.dtype is torch.int64:
        return torch.cat([indices.new_tensor([total]), indices.reshape(-1)])
    listed = indices.reshape(-1).tolist() if hasattr(indices, "reshape") else indices
    try:
        return torch.frombuffer(array("q", [total, *listed]), dtype=torch.int64)
    except (TypeError, OverflowError):
        return torch.tensor([float(total)], dtype=torch.float32)


def _in_order(rows: Sequence[Tensor], messages: Sequence[Tensor], ranks: Sequence[int]) -> Tensor:
    messages = [message.cpu() for message in messages]
    total = int(messages[0][0])
    filled = [part for part in rows if part.ndim and len(part)] or rows[:1]
    for rank, part, message in zip(ranks, rows, messages, strict=True):
        if problem := _problem(part, message, total, filled[0]):
            raise ValueError(f"{_OP}: rank {rank} {problem}")

    indices = torch.cat([message[1:] for message in messages])
    # Padding comes last on its rank, so of two rows for one sample the earlier is the real one.
    order = torch.cat([torch.arange(len(message) - 1) for message in messages]).argsort(stable=True)
    order = order[indices[order].argsort(stable=True)]
    present, counts = indices[order].unique_consecutive(return_counts=True)
    if len(present) != total:
        raise ValueError(f"{_OP}: {_missing(present, total)}")
    firsts = order[counts.cumsum(0) - counts]
    return torch.cat(list(filled)).index_select(0, firsts.to(filled[0].device))


def _problem(rows: Tensor, message: Tensor, total: int, like: Tensor) -> str | None:
    indices = message[1:]
    if message.is_floating_point():
        return "has indices that are not 64-bit integers"
    if total < 0 or message[0] != total:
        return f"has total={int(message[0])}, which must be the dataset's length on every rank"
    if rows.ndim == 0:
        return "has a tensor with no rows: its first dimension must count the samples"
    if len(rows) != len(indices):
        return f"has {len(rows):,} rows for {len(indices):,} indices"
    if len(rows) and (rows.shape[1:], rows.dtype) != (like.shape[1:], like.dtype):
        return f"has rows of {_kind(rows)}, and another has rows of {_kind(like)}"
    outside = indices[(indices < 0) | (indices >= total)]
    if len(outside):
        return f"has index {int(outside[0])}, which is out of range for total={total}"
    return None


def _kind(rows: Tensor) -> str:
    return f"shape {list(rows.shape[1:])} in {str(rows.dtype).removeprefix('torch.')}"


def _missing(present: Tensor, total: int) -> str:
    early = torch.arange(min(total, len(present) + 4))  # `total` may be absurd.
    first = first_few(early[~torch.isin(early, present)][:4].tolist(), separator=", ")
    return (
        f"no rank has index {first} ({total - len(present):,} missing of total={total})."
        " Is `drop_last` set, or did a loop end early?"
    )
