"""The dispatcher's ops, and how each that has slots lays out its inputs and outputs.

`OPS` is the one list of those: the kernels, the hooks on raw backends and the doctor all read it.
Each takes its outputs, its inputs and its group, in that order.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from rankguard._hooks.backends import coalesces_by_rank, gather_flat, reduce_scatter_flat
from rankguard._model.call import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    BARRIER,
    BROADCAST,
    GATHER,
    MONITORED_BARRIER,
    RECEIVE,
    REDUCE,
    REDUCE_SCATTER,
    SCATTER,
    SEND,
    Chunks,
    Op,
    Parts,
    Shape,
)

# From outputs, inputs, further arguments and group size: the parts of outputs and inputs.
Layout = Callable[[Any, Any, Sequence[Any], int], tuple[Parts, Parts]]
# Makes the call for the doctor, from an output and an input with a row for each chunk, and a group.
Probe = Callable[[Tensor, Tensor, Any], object]


class Row(NamedTuple):
    op: Op
    layout: Layout
    methods: tuple[str, ...]  # Its names on a `ProcessGroup` or backend, in any version of torch.
    probe: Probe | None = None
    optional: bool = False  # Only newer versions of torch have it.
    by_tensor: Layout | None = None  # For a backend that has the outputs the other way round.
    is_flat: bool = False  # One tensor holds the chunks of all ranks.

    def lay_out(
        self, group: Any, device_type: str, args: Sequence[Any], size: int, ignores_strides: bool
    ) -> tuple[Parts, Parts]:
        """A `LayOut`, once it has the first three arguments."""
        outputs, inputs, rest = args[0], args[1], args[3:]
        if self.by_tensor is not None and not coalesces_by_rank(group, device_type):
            return self.by_tensor(outputs, inputs, rest, size)
        if ignores_strides and self.is_flat:
            return _in_memory_order(self.layout, outputs, inputs, rest, size)
        return self.layout(outputs, inputs, rest, size)


def _in_memory_order(
    layout: Layout, output: Any, source: Any, rest: Any, size: int
) -> tuple[Parts, Parts]:
    """NCCL takes a channels-last tensor, and moves its bytes as they lie."""
    raw_output, raw_source = _as_it_lies(output), _as_it_lies(source)
    slots, chunks = layout(raw_output, raw_source, rest, size)
    is_reordered = raw_output is not output or raw_source is not source
    if is_reordered and layout is _gather_flat and output.shape[1:] == source.shape[1:]:
        # The program means to read the output by its own strides, which may not be the input's.
        slots[0].shapes = ((len(source), *raw_output.shape[1:]),) * size
    return slots, chunks


def _as_it_lies(tensor: Any) -> Any:
    if not isinstance(tensor, Tensor):
        return list(map(_as_it_lies, tensor))
    if tensor.is_contiguous() or tensor.dim() < 4:
        return tensor
    channels_last = tensor.detach().movedim(1, -1)
    return channels_last if channels_last.is_contiguous() else tensor


def _listed(tensors: Sequence[Tensor]) -> Chunks:
    return Chunks(tensors, tuple([tensor.shape for tensor in tensors]))


def _single(tensor: Tensor) -> Chunks:
    return Chunks((tensor,), (tensor.shape,), tensor.is_contiguous(), True)


def _packed(tensor: Tensor, shapes: tuple[Shape, ...], total: int, even: bool) -> Chunks:
    if total != tensor.numel():
        raise ValueError(f"{len(shapes)} chunks do not fill a tensor of shape {tensor.shape}")
    if tensor.is_contiguous():
        return Chunks((tensor,), shapes, True, even)
    rows = [math.prod(shape) * len(tensor) // total for shape in shapes]
    return Chunks(tensor.detach().split(rows), shapes, False, even)


def _split(tensor: Tensor, rows: Sequence[int], size: int) -> Chunks:
    """A flat tensor cut along its first dimension. Without `rows`, NCCL may cut within a row."""
    if not rows and (not tensor.dim() or len(tensor) % size):
        count = tensor.numel() // size
        return _packed(tensor, ((count,),) * size, count * size, even=True)
    shapes = tuple([(count, *tensor.shape[1:]) for count in rows or [len(tensor) // size] * size])
    return _packed(tensor, shapes, sum(map(math.prod, shapes)), even=not rows)


def _lists(nested: Sequence[Sequence[Tensor]]) -> Parts:
    return [_listed(tensors) for tensors in nested if tensors]


def _gather_lists(outputs: Any, inputs: Any, rest: Any, size: int) -> tuple[Parts, Parts]:
    return _lists(outputs), [_single(tensor) for tensor in inputs]


def _gather_by_rank(outputs: Any, inputs: Any, rest: Any, size: int) -> tuple[Parts, Parts]:
    return _gather_lists(list(zip(*outputs, strict=True)), inputs, rest, size)


def _gather_flat(output: Tensor, piece: Tensor, rest: Any, size: int) -> tuple[Parts, Parts]:
    """The program reads each chunk of `output` like `piece`."""
    slots = _packed(output, (piece.shape,) * size, piece.numel() * size, True)
    return (slots,), (_single(piece),)


def _gather_flats(outputs: Any, inputs: Any, rest: Any, size: int) -> tuple[Parts, Parts]:
    calls = [_gather_flat(*pair, rest, size) for pair in zip(outputs, inputs, strict=True)]
    return [slots for (slots,), _ in calls], [piece for _, (piece,) in calls]


def _all_to_all_lists(outputs: Any, inputs: Any, rest: Any, size: int) -> tuple[Parts, Parts]:
    return (_listed(outputs),), (_listed(inputs),)


def _all_to_all_flat(output: Tensor, source: Tensor, rest: Any, size: int) -> tuple[Parts, Parts]:
    return (_split(output, rest[0], size),), (_split(source, rest[1], size),)


def _reversed(gather: Layout) -> Layout:
    """A scatter's arguments are a gather's with inputs and outputs exchanged."""

    def layout(outputs: Any, inputs: Any, rest: Any, size: int) -> tuple[Parts, Parts]:
        many, one = gather(inputs, outputs, rest, size)
        return one, many

    return layout


def _gather_flat_to_root(output: Any, piece: Any, rest: Any, size: int) -> tuple[Parts, Parts]:
    is_root = output.numel() == piece.numel() * size
    return _gather_flat(output, piece, rest, size) if is_root else ((), (_single(piece),))


def _first_rank(group: Any) -> int:
    return dist.get_global_rank(group, 0)


def _probe_coalesced(output: Tensor, rows: Tensor, group: Any) -> None:
    by_rank = coalesces_by_rank(group, output.device.type)
    outputs = [[slot] for slot in output] if by_rank else [list(output)]
    group.allgather_coalesced(outputs, [rows[0]]).wait()


# The probes use root 0 and equal splits: on a miswired gloo, anything else crashes.
OPS = {
    "allgather_": Row(
        Op("all_gather", ALL_GATHER, "tensor", "tensor_list", may_reshape=True),
        _gather_lists,
        ("allgather",),
        lambda out, rows, group: dist.all_gather(list(out), rows[0], group),
    ),
    "_allgather_base_": Row(
        Op("all_gather_into_tensor", ALL_GATHER),
        _gather_flat,
        ("_allgather_base", "all_gather_single"),
        lambda out, rows, group: gather_flat(out.view(-1), rows[0], group),
        is_flat=True,
    ),
    "allgather_coalesced_": Row(
        Op("all_gather_coalesced", ALL_GATHER),
        _gather_by_rank,
        ("allgather_coalesced",),
        _probe_coalesced,
        by_tensor=_gather_lists,
    ),
    "allgather_into_tensor_coalesced_": Row(
        Op("all_gather_into_tensor_coalesced", ALL_GATHER),
        _gather_flats,
        ("allgather_into_tensor_coalesced", "all_gather_single_coalesced"),
        lambda out, rows, g: g.allgather_into_tensor_coalesced([out.view(-1)], [rows[0]]).wait(),
        is_flat=True,
    ),
    "gather_": Row(
        Op("gather", GATHER, "tensor", "gather_list"),
        _gather_lists,
        ("gather",),
        lambda out, rows, group: dist.gather(rows[0], list(out) or None, _first_rank(group), group),
    ),
    "gather_into_tensor_": Row(
        Op("gather_single", GATHER),
        _gather_flat_to_root,
        ("gather_into_tensor", "gather_single"),
        optional=True,
        is_flat=True,
    ),
    "scatter_": Row(
        Op("scatter", SCATTER, "scatter_list", "tensor"),
        _reversed(_gather_lists),
        ("scatter",),
        lambda out, rows, g: dist.scatter(out[0], list(rows) or None, _first_rank(g), g),
    ),
    "alltoall_": Row(
        Op("all_to_all", ALL_TO_ALL, "input_tensor_list", "output_tensor_list"),
        _all_to_all_lists,
        ("alltoall",),
        lambda out, rows, group: dist.all_to_all(list(out), list(rows), group),
    ),
    "alltoall_base_": Row(
        Op("all_to_all_single", ALL_TO_ALL, may_reshape=True),
        _all_to_all_flat,
        ("alltoall_base", "all_to_all_single"),
        lambda out, rows, group: dist.all_to_all_single(out, rows, group=group),
        is_flat=True,
    ),
    "reduce_scatter_": Row(
        Op("reduce_scatter", REDUCE_SCATTER, "input_list"),
        _reversed(_gather_lists),
        ("reduce_scatter",),
        lambda out, rows, group: dist.reduce_scatter(out[0], list(rows), group=group),
    ),
    "_reduce_scatter_base_": Row(
        Op("reduce_scatter_tensor", REDUCE_SCATTER, ends_in_wait=True),
        _reversed(_gather_flat),
        ("_reduce_scatter_base", "reduce_scatter_single"),
        lambda out, rows, group: reduce_scatter_flat(out[0], rows.view(-1), group),
        is_flat=True,
    ),
    "reduce_scatter_tensor_coalesced_": Row(
        Op("reduce_scatter_tensor_coalesced", REDUCE_SCATTER, ends_in_wait=True),
        _reversed(_gather_flats),
        ("reduce_scatter_tensor_coalesced", "reduce_scatter_single_coalesced"),
        is_flat=True,
    ),
}

# Each takes its tensors and its group. Those that are paired come with their name on a backend.
OPS_WITHOUT_SLOTS = {
    "allreduce_": (Op("all_reduce", ALL_REDUCE), "allreduce"),
    "allreduce_coalesced_": (Op("all_reduce_coalesced", ALL_REDUCE), "allreduce_coalesced"),
    "broadcast_": (Op("broadcast", BROADCAST), "broadcast"),
    "reduce_": (Op("reduce", REDUCE), "reduce"),
    "barrier": (Op("barrier", BARRIER), "barrier"),
    "monitored_barrier_": (Op("monitored_barrier", MONITORED_BARRIER), "monitored_barrier"),
    "send": (Op("send", SEND), None),
    "recv_": (Op("recv", RECEIVE), None),
    "recv_any_source_": (Op("recv", RECEIVE), None),
}

# What a program may call on a group itself.
METHODS = {
    *(method for row in OPS.values() for method in row.methods),
    *(method or op.name for op, method in OPS_WITHOUT_SLOTS.values()),
}
