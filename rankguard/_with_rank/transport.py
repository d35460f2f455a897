"""Sends each rank's envelope and payload as one message, and sorts what arrives."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.distributed as dist

from rankguard._base.text import dtype_name, first_few
from rankguard._digests.host import as_bytes
from rankguard._hooks import backends
from rankguard._hooks.sites import find_site
from rankguard._model import reasons
from rankguard._model.call import Group
from rankguard._model.context import holding, unguarded
from rankguard._model.finding import Problem, error_for
from rankguard._report.reporter import reporter
from rankguard._with_rank.envelope import Envelope, aligned, pack, slots_by_rank, unpack


def tensor_for(data: bytes, group: Any) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).to(backends.object_device(group))


def bytes_of(tensor: torch.Tensor) -> bytes:
    return as_bytes(tensor.cpu().contiguous())


def gather_tagged(
    op: str, tensor: torch.Tensor, process_group: Any, dst: int | None
) -> tuple[list[torch.Tensor], tuple[int, ...]] | None:
    """The tensors in group-rank order, and the global rank of each."""
    require_plain(op, tensor)
    if dist.get_rank(process_group) < 0:
        dist.all_gather([], tensor, process_group)  # For torch's own warning.
        return None
    group = backends.describe(dist.group.WORLD if process_group is None else process_group)
    if dst is not None and dst not in group.global_ranks:
        raise ValueError(f"{op}: dst={dst!r} is not the global rank of a member of the group")

    head = pack(Envelope(group.rank, dtype_name(tensor.dtype), tuple(tensor.shape)))
    with holding(unguarded, True), torch.no_grad():
        # A maximum is the same in any order, so this step needs no tag.
        sizes = torch.tensor([len(head), aligned(tensor.nbytes)], device=tensor.device)
        dist.all_reduce(sizes, dist.ReduceOp.MAX, process_group)
        head_bytes, body_bytes = sizes.tolist()
        message = torch.zeros(head_bytes + body_bytes, dtype=torch.uint8, device=tensor.device)
        message[: len(head)] = torch.frombuffer(bytearray(head), dtype=torch.uint8)
        _payload(message[head_bytes:], tensor.dtype, tuple(tensor.shape)).copy_(tensor)
        slots = _exchange(message, group, process_group, dst)

    if slots is None:
        reporter.count_unverified(group.name, find_site(), op, reasons.NOT_ROOT)
        return None
    tally = reporter.tally_for(group.name, find_site(), op)
    tally.seen += 1
    tally.verified += 1
    heads = bytes_of(slots[:, :head_bytes])
    envelopes = [unpack(heads[at : at + head_bytes]) for at in range(0, len(heads), head_bytes)]
    tensors = []
    for slot in _sort(op, group, [envelope.rank if envelope else None for envelope in envelopes]):
        envelope = envelopes[slot]
        assert envelope is not None
        dtype = getattr(torch, envelope.dtype)
        tensors.append(_payload(slots[slot, head_bytes:], dtype, envelope.shape).clone())
    return tensors, group.global_ranks


def require_plain(op: str, tensor: object) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(
            f"{op} takes a tensor, not {type(tensor).__name__}: use gather_objects_with_rank"
        )
    is_dense = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)
    if not is_dense or hasattr(tensor, "to_local"):
        raise TypeError(
            f"{op} takes a plain dense tensor: use to_dense, dequantize or to_local first"
        )
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"{op} does not carry gradients, and this tensor requires them. Pass tensor.detach(),"
            " or use torch.distributed.nn.functional.all_gather to keep them."
        )


def _payload(body: torch.Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return body[: math.prod(shape) * dtype.itemsize].view(dtype).view(shape)


def _exchange(
    message: torch.Tensor, group: Group, process_group: Any, dst: int | None
) -> torch.Tensor | None:
    if dst not in (None, group.global_ranks[group.rank]):
        dist.gather(message, None, dst, process_group)
        return None
    slots = message.new_zeros(group.size, len(message))
    if dst is None:
        dist.all_gather(list(slots), message, process_group)
    else:
        dist.gather(message, list(slots), dst, process_group)
    return slots


def _sort(op: str, group: Group, ranks: list[int | None]) -> list[int]:
    """The slots in rank order. Reports a misorder, and raises if there is no such order."""
    ranks = [rank if rank is not None and rank < group.size else None for rank in ranks]
    slots = slots_by_rank(ranks)
    wrong = [slot for slot, rank in enumerate(ranks) if rank != slot]
    if slots is not None and not wrong:
        return slots

    def describe(slot: int) -> str:
        rank = ranks[slot]
        return f"slot {slot} holds " + (
            "no tag" if rank is None else group.describe(rank, "'s data")
        )

    kind, outcome = ("order_mismatch", "This call has restored the order, but others cannot")
    if slots is None:
        kind, outcome = "content_mismatch", "A rank's tag is missing, so its data is lost"
    remedy = f"{outcome}. Run `rankguard doctor` on these nodes."
    problem = Problem(kind, "error", first_few(wrong, describe), remedy, tuple(ranks))
    site = find_site()
    finding = reporter.finding_for(problem, op, site, group, repaired=slots is not None)
    reporter.report(finding, site)
    if slots is None:
        raise error_for(finding)
    return slots
