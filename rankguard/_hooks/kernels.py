"""Kernels on the `c10d::` dispatcher ops, which every route to a collective passes through.

To wrap the Python functions would miss names imported earlier, DTensor, DDP and compiled graphs. A
kernel sees them all, once each, and returns torch's own Work.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from functools import partial
from time import monotonic
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.distributed import ProcessGroup, ReduceOp, Work, distributed_c10d
from torch.utils._pytree import tree_leaves

from rankguard._hooks.backward import circumstances_of_call, program_thread
from rankguard._hooks.launch import Launch
from rankguard._hooks.listener import CallListener
from rankguard._hooks.ops import OPS, OPS_WITHOUT_SLOTS, Row
from rankguard._hooks.patches import Patches
from rankguard._hooks.runtime import hide_from_dynamo, no_torch_modes, set_eval_frame, untraced
from rankguard._hooks.sites import caller_argument, find_site
from rankguard._hooks.threads import means_lost_contact, waits
from rankguard._logging.internal_errors import log_internal_error, log_internal_errors
from rankguard._model import reasons
from rankguard._model.call import BARRIER, MONITORED_BARRIER, RECEIVE, SEND, Call, Op, Route
from rankguard._model.context import unguarded
from rankguard._model.description import ANY_SOURCE
from rankguard._model.site import UNKNOWN_SITE

Kernel = Callable[..., Any]

_C: Any = torch._C
_BENEATH_US = _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)
_META = _C.DispatchKey.Meta
_CPU = torch.device("cpu"), "cpu"
_REDUCE_OPS = {op.value: name for name, op in ReduceOp.RedOpType.__members__.items()}
_USUAL_REDUCE_OPS = {id(ReduceOp.SUM): "SUM", id(ReduceOp.AVG): "AVG"}
# By the id of their code: the functions that pass their argument `op` straight to a kernel.
_TAKE_A_REDUCE_OP = {
    id(inspect.unwrap(getattr(distributed_c10d, name)).__code__)
    for name in (
        "all_reduce",
        "reduce",
        "reduce_scatter",
        "reduce_scatter_tensor",
        "reduce_scatter_single",
    )
    if hasattr(distributed_c10d, name)
}


def install_kernels(patches: Patches, listener: CallListener) -> None:
    kernels = {
        name: _call_kernel(_find("c10d", name), row.op, row, listener)
        for name, row in OPS.items()
        if not row.optional or hasattr(torch.ops.c10d, name)
    }
    for name, (op, _) in OPS_WITHOUT_SLOTS.items():
        kernels[name] = _call_kernel(_find("c10d", name), op, None, listener)
    _register(patches, "c10d", kernels)

    functional = "_c10d_functional"
    names = [n for n in ("wait_tensor", "wait_tensors") if hasattr(torch.ops._c10d_functional, n)]
    _register(patches, functional, {n: _wait_kernel(_find(functional, n), listener) for n in names})


def _find(namespace: str, name: str) -> Any:
    return getattr(getattr(torch.ops, namespace), name).default


def _register(patches: Patches, namespace: str, kernels: dict[str, Kernel]) -> None:
    library = torch.library.Library(namespace, "IMPL")
    patches.on_undo(library._destroy)
    for name, kernel in kernels.items():
        library.impl(name, kernel, "BackendSelect", with_keyset=True)


def _position(op: Any, *names: str) -> int | None:
    """Arguments move between versions of torch, so they are found by name."""
    found = (i for i, argument in enumerate(op._schema.arguments) if argument.name in names)
    return next(found, None)


class _Keys(NamedTuple):
    beneath_us: Any
    is_fake: bool
    is_cpu: bool


_keys_seen: dict[int, _Keys] = {}


def _read_keys(keyset: Any) -> _Keys:
    keys = _Keys(keyset & _BENEATH_US, keyset.has(_META), keyset.has(_C.DispatchKey.CPU))
    return _keys_seen.setdefault(keyset.raw_repr(), keys)


def _work_of(result: Any) -> Any:
    boxed = result[-1] if type(result) is tuple else result
    return None if boxed is None else Work.unbox(boxed)


def _name_of(reduce_op: Any, caller: FrameType | None) -> str:
    """To ask the boxed op costs a quarter of a plain call, and torch before 2.8 does not say."""
    arguments = caller.f_locals if caller and id(caller.f_code) in _TAKE_A_REDUCE_OP else {}
    if name := _USUAL_REDUCE_OPS.get(id(arguments.get("op"))):
        return name
    is_shown = reduce_op._has_method("op")  # Its `__getattr__` is several times dearer.
    return _REDUCE_OPS.get(reduce_op._get_method("op")(), "") if is_shown else ""


def _device_of(nested: Any) -> tuple[torch.device, str]:
    with no_torch_modes():
        devices = (leaf.device for leaf in tree_leaves(nested) if isinstance(leaf, torch.Tensor))
        return next(((device, device.type) for device in devices), _CPU)


def _call_kernel(op: Any, named: Op, row: Row | None, listener: CallListener) -> Kernel:
    """Only an op with slots has a `row`."""
    # Unlike `get_kernel(...).call_boxed`, this releases the GIL. Gloo deadlocks otherwise.
    redispatch, lost_contact = op._handle.redispatch_boxed, listener.lost_contact
    pattern, group_at = named.pattern, 2 if row else 1
    is_message, has_data = pattern in (SEND, RECEIVE), pattern not in (BARRIER, MONITORED_BARRIER)
    plain_route = Route(pattern, ANY_SOURCE if pattern is RECEIVE else 0)
    root_at, reduce_op_at = _position(op, "root_rank", "src", "dst"), _position(op, "reduce_op")
    async_at, tag_at = _position(op, "async_op", "asyncOp"), _position(op, "tag")
    has_parts = row is not None and "coalesced" in named.name
    lacks_root = pattern.rooted and not is_message and root_at is None
    if _position(op, "process_group") != group_at or lacks_root:
        raise AttributeError(f"{op._schema} does not have the arguments that we know")

    def tell(args: Any, launch: Launch, is_fake: bool, is_cpu: bool) -> None:
        group, caller = ProcessGroup.unbox(args[group_at]), sys._getframe(1).f_back
        try:
            site = find_site(caller)
        except Exception as error:  # The call must still take its number.
            log_internal_error(error)
            site = UNKNOWN_SITE
        if is_fake:
            if not (is_message or unguarded.get()):
                listener.passed_through(named.name, group, site, reasons.FAKE)
            return
        if async_at is None:
            blocking = not is_message and caller_argument("async_op") is False
        else:  # Trailing arguments that have their default are left out.
            blocking = len(args) > async_at and not args[async_at]
        route = Route(pattern, args[root_at]) if root_at else plain_route
        device, kind = _CPU if is_cpu else _device_of(args[:2])
        thread, label, context = circumstances_of_call()
        call = Call(named, route, group, device, kind, blocking, site, thread, label, context)
        if reduce_op_at:
            call.reduce_op = _name_of(args[reduce_op_at], caller)
        if row is not None:
            if has_parts:
                call.parts = len(args[1])
            listener.collective(call, partial(row.lay_out, group, kind, args), launch)
        elif tag_at:
            call.tag = args[tag_at]
            listener.message(call, args[0], launch)
        else:
            listener.collective_without_slots(call, args[0] if has_data else (), launch)

    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        tracer, launch = set_eval_frame(None), None  # As `untraced` does, with one call less.
        try:
            beneath_us, is_fake, is_cpu = _keys_seen.get(keyset.raw_repr()) or _read_keys(keyset)
            launch = Launch(redispatch, (beneath_us, *args), kwargs, _work_of, lost_contact)
            tell(args, launch, is_fake, is_cpu)
            if not launch.results:
                launch()
            return launch.results[0]
        except Exception as error:
            launch = launch or Launch(redispatch, (keyset & _BENEATH_US, *args), kwargs, _work_of)
            is_late = not launch.results
            result = launch.finish(error)
            if is_late:
                listener.missed_call(None if is_message else named.name)
            return result
        finally:
            set_eval_frame(tracer)

    return hide_from_dynamo(kernel)


def _wait_kernel(op: Any, listener: CallListener) -> Kernel:
    def kernel(keyset: Any, waited: Any) -> Any:
        keys, thread = _keys_seen.get(keyset.raw_repr()) or _read_keys(keyset), program_thread()
        try:
            since, _ = waits[thread] = monotonic(), False
            if not keys.is_fake:
                listener.wait_starting(thread)
            result = op.redispatch(keys.beneath_us, waited)
        except Exception as error:
            if means_lost_contact(error):
                with log_internal_errors:
                    listener.lost_contact()
            raise
        finally:
            waits.pop(thread, None)
        if not keys.is_fake:
            listener.wait_ended(thread, since)
        if listener.watching and not keys.is_fake:
            with log_internal_errors:
                listener.tensors_waited(waited if isinstance(waited, list) else [waited])
        return result

    return untraced(kernel)
