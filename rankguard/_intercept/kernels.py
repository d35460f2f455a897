"""Kernels on the `c10d::` dispatcher ops, which every route to a collective passes through."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import ProcessGroup, ReduceOp, Work

from rankguard import _reasons as reasons
from rankguard._call import ALL_GATHER, BARRIER, Call, Route
from rankguard._context import unguarded
from rankguard._intercept.listener import CallListener
from rankguard._intercept.ops import OPS, WRITING_OPS, Row
from rankguard._intercept.patches import Patches
from rankguard._intercept.runtime import untraced
from rankguard._intercept.sites import caller_blocks, find_site
from rankguard._site import UNKNOWN_SITE

Kernel = Callable[..., Any]

_C: Any = torch._C
_BENEATH_US = _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)
_META = _C.DispatchKey.Meta
_CPU = torch.device("cpu")
_REDUCE_OPS = {op.value: name for name, op in ReduceOp.RedOpType.__members__.items()}


def install_kernels(patches: Patches, listener: CallListener) -> None:
    kernels = {
        name: _collective_kernel(_find("c10d", name), row, listener)
        for name, row in OPS.items()
        if not row.optional or hasattr(torch.ops.c10d, name)
    }
    kernels |= {name: _writing_kernel(_find("c10d", name), listener) for name in WRITING_OPS}
    kernels["barrier"] = _barrier_kernel(_find("c10d", "barrier"), listener)
    _register(patches, "c10d", kernels)

    functional = "_c10d_functional"
    waits = ["wait_tensor"] + ["wait_tensors"] * hasattr(torch.ops._c10d_functional, "wait_tensors")
    _register(patches, functional, {n: _wait_kernel(_find(functional, n), listener) for n in waits})


def _find(namespace: str, name: str) -> Any:
    return getattr(getattr(torch.ops, namespace), name).default


def _register(patches: Patches, namespace: str, kernels: dict[str, Kernel]) -> None:
    library = torch.library.Library(namespace, "IMPL")
    patches.on_undo(library._destroy)
    for name, kernel in kernels.items():
        library.impl(name, untraced(kernel), "BackendSelect", with_keyset=True)


def _position(op: Any, *names: str) -> int | None:
    """Arguments move between versions of torch, so they are found by name."""
    found = (i for i, argument in enumerate(op._schema.arguments) if argument.name in names)
    return next(found, None)


class _Launch:
    """The program's own call. `redispatch` releases the GIL, without which gloo can deadlock."""

    __slots__ = ("_args", "_keyset", "_kwargs", "_op", "result")

    def __init__(self, op: Any, keyset: Any, args: Any, kwargs: Any) -> None:
        self._op, self._keyset, self._args, self._kwargs = op, keyset, args, kwargs

    def run(self) -> Any:
        self.result = self._op.redispatch(self._keyset & _BENEATH_US, *self._args, **self._kwargs)
        return self.result

    def __call__(self) -> Any:
        return _work_of(self.run())


def _work_of(result: Any) -> Any:
    boxed = result[-1] if isinstance(result, tuple) else result
    return None if boxed is None else Work.unbox(boxed)


def _flag_reader(op: Any) -> Callable[[Any], tuple[bool, bool]]:
    """Reads whether the caller blocks, and whether the op is asynchronous to the stream."""
    at = _position(op, "async_op", "asyncOp")
    if at is None:
        return lambda args: (caller_blocks(), True)
    # Trailing arguments that have their default are left out.
    return lambda args: (True, False) if len(args) > at and not args[at] else (False, True)


def _device_of(keyset: Any, nested: Any) -> torch.device:
    if keyset.has(_C.DispatchKey.CPU):
        return _CPU
    pending = list(nested)
    while pending and not isinstance(pending[-1], torch.Tensor):
        pending.extend(pending.pop())
    with _C.DisableTorchFunction():
        return pending[-1].device if pending else _CPU


def _collective_kernel(op: Any, row: Row, listener: CallListener) -> Kernel:
    pattern = row.op.pattern
    read_flags = _flag_reader(op)
    root_at, reduce_op_at = _position(op, "root_rank"), _position(op, "reduce_op")
    if _position(op, "process_group") != 2 or pattern.rooted != (root_at is not None):
        raise AttributeError(f"the arguments that we know in {op._schema}")

    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        launch = _Launch(op, keyset, args, kwargs)
        if unguarded.get():
            return launch.run()
        group = ProcessGroup.unbox(args[2])
        if keyset.has(_META):
            listener.passed_through(row.op.name, group, find_site(), reasons.FAKE)
            return launch.run()
        reduce_op = _REDUCE_OPS.get(args[reduce_op_at].op(), "") if reduce_op_at else ""
        route = Route(pattern, args[root_at] if root_at else 0, reduce_op in ("MIN", "MAX"))
        device = _device_of(keyset, args[:2])
        call = Call(row.op, route, group, device, UNKNOWN_SITE, *read_flags(args), reduce_op)
        try:
            call.site = find_site()
            with _C.DisableTorchFunction(), _C._DisableTorchDispatch():
                call.outputs, call.inputs = row.layout(args[0], args[1], group.size(), args[3:])
        except Exception as error:  # Usually arguments that torch is about to reject.
            call.fault = error
        listener.collective(call, launch)
        return launch.result

    return kernel


def _barrier_kernel(op: Any, listener: CallListener) -> Kernel:
    read_flags = _flag_reader(op)

    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        launch = _Launch(op, keyset, args, kwargs)
        if unguarded.get() or keyset.has(_META):
            return launch.run()
        group, device = ProcessGroup.unbox(args[1]), _device_of(keyset, args[:1])
        call = Call(BARRIER, Route(ALL_GATHER), group, device, UNKNOWN_SITE, *read_flags(args))
        listener.barrier(call, launch)
        return launch.result

    return kernel


def _writing_kernel(op: Any, listener: CallListener) -> Kernel:
    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        result = op.redispatch(keyset & _BENEATH_US, *args, **kwargs)
        if listener.watching and not keyset.has(_META):
            listener.write(ProcessGroup.unbox(args[1]), args[0], _work_of(result))
        return result

    return kernel


def _wait_kernel(op: Any, listener: CallListener) -> Kernel:
    def kernel(keyset: Any, waited: Any) -> Any:
        result = op.redispatch(keyset & _BENEATH_US, waited)
        if listener.watching and not keyset.has(_META):
            listener.tensors_waited(waited if isinstance(waited, list) else [waited])
        return result

    return kernel
