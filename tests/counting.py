"""Counts the kernels that a block of code would launch on a GPU, and the bytes that they read."""

import contextlib
import os
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"

_NO_KERNEL = {"empty", "set_", "lift_fresh", "_unsafe_view"}
_READS_NOTHING = {"new_full", "new_zeros"}


@dataclass
class Counts:
    kernels: list = field(default_factory=list)
    bytes_read: int = 0
    largest_result: int = 0
    unaligned: int = 0  # Reads that a GPU would fault on.

    @property
    def launches(self):
        return len(self.kernels)


class _Ops(TorchDispatchMode):
    def __init__(self, counts):
        super().__init__()
        self.counts, self.is_paused = counts, False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result, counts, name = op(*args, **kwargs or {}), self.counts, op.overloadpacket.__name__
        if not (self.is_paused or op.is_view or name in _NO_KERNEL):
            inputs = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
            inputs = [] if name in _READS_NOTHING else inputs[name == "copy_" :]
            counts.kernels.append(name)
            counts.bytes_read += result.nbytes if name == "index" else sum(t.nbytes for t in inputs)
            counts.unaligned += sum(t.data_ptr() % t.itemsize != 0 for t in inputs)
            counts.largest_result = max(counts.largest_result, getattr(result, "nbytes", 0))
        return result


@contextlib.contextmanager
def counting():
    """Triton's kernels count only in its interpreter, which shows each load."""
    with contextlib.ExitStack() as stack:
        ops = stack.enter_context(_Ops(counts := Counts()))
        if INTERPRETING:
            from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

            launch, load = GridExecutor.__call__, InterpreterBuilder.create_masked_load

            def counted_launch(executor, *args, **kwargs):
                counts.kernels.append(executor.fn.__name__)
                with mock.patch.object(ops, "is_paused", True):  # The interpreter's own copies.
                    return launch(executor, *args, **kwargs)

            def counted_load(builder, pointers, mask, *args):
                width = pointers.get_element_ty().primitive_bitwidth // 8
                counts.bytes_read += int(mask.data.sum()) * width
                counts.unaligned += int((pointers.data[mask.data] % width != 0).sum())
                return load(builder, pointers, mask, *args)

            stack.enter_context(mock.patch.object(GridExecutor, "__call__", counted_launch))
            stack.enter_context(
                mock.patch.object(InterpreterBuilder, "create_masked_load", counted_load)
            )
        yield counts
