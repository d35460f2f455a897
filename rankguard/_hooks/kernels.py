"""Kernels on the `c10d::` dispatcher ops, which every route to a collective passes through."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

import torch
from torch.distributed import ProcessGroup, ReduceOp, Work
from torch.utils._pytree import tree_leaves

from rankguard._hooks.backward import program_thread
from rankguard._hooks.launch import Launch
from rankguard._hooks.listener import CallListener
from rankguard._hooks.ops import OPS, OPS_WITHOUT_SLOTS, Row
from rankguard._hooks.patches import Patches
from rankguard._hooks.runtime import no_torch_modes, untraced
from rankguard._hooks.sites import caller_argument, find_site
from rankguard._hooks.threads import means_lost_contact, waits
from rankguard._logging.internal_errors import log_internal_error, log_internal_errors
from rankguard._model import reasons
from rankguard._model.call import BARRIER, MONITORED_BARRIER, RECEIVE, SEND, Call, Op, Route
from rankguard._model.context import unguarded
from rankguard._model.description import ANY_SOURCE
from rankguard._model.site import UNKNOWN_SITE, Site

Kernel = Callable[..., Any]
Device = tuple[torch.device, str]  # With its type.
# Takes a call's arguments, its launch, whether its tensors are fake, its device, and whether the
# caller blocks. The call is launched afterwards, if it has not been.
Receive = Callable[[Any, Launch, bool, Device, bool], None]

_C: Any = torch._C
_BENEATH_US = _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)
_META = _C.DispatchKey.Meta
_OUR_FRAMES = 4  # From `_site` up to torch's own.
_CPU = torch.device("cpu"), "cpu"
_REDUCE_OPS = {op.value: name for name, op in ReduceOp.RedOpType.__members__.items()}


def install_kernels(patches: Patches, listener: CallListener) -> None:
    kernels = {
        name: _collective_kernel(_find("c10d", name), row, listener)
        for name, row in OPS.items()
        if not row.optional or hasattr(torch.ops.c10d, name)
    }
    for name, (op, _) in OPS_WITHOUT_SLOTS.items():
        kernels[name] = _slotless_kernel(_find("c10d", name), op, listener)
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
        library.impl(name, untraced(kernel), "BackendSelect", with_keyset=True)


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
    keys = _keys_seen.get(keyset.raw_repr())
    if keys is None:
        keys = _Keys(keyset & _BENEATH_US, keyset.has(_META), keyset.has(_C.DispatchKey.CPU))
        _keys_seen[keyset.raw_repr()] = keys
    return keys


def _work_of(result: Any) -> Any:
    boxed = result[-1] if type(result) is tuple else result
    return None if boxed is None else Work.unbox(boxed)


def _name_of(reduce_op: Any) -> str:
    if reduce_op._has_method("op"):  # Its `__getattr__` is several times dearer.
        return _REDUCE_OPS.get(reduce_op._get_method("op")(), "")
    # An older torch does not show it, but the `torch.distributed` function's argument may.
    given = caller_argument("op")
    name = getattr(getattr(given, "op", given), "name", "")
    return name if name in ("SUM", "AVG") else ""


def _device_of(nested: Any) -> tuple[torch.device, str]:
    with no_torch_modes():
        devices = (leaf.device for leaf in tree_leaves(nested) if isinstance(leaf, torch.Tensor))
        return next(((device, device.type) for device in devices), _CPU)


def _site() -> Site:
    try:
        return find_site(_OUR_FRAMES)
    except Exception as error:
        log_internal_error(error)
        return UNKNOWN_SITE


def _call_kernel(
    op: Any, receive: Receive, missed: Callable[[], None], lost_contact: Callable[[], None]
) -> Kernel:
    # Unlike `get_kernel(...).call_boxed`, this releases the GIL. Gloo deadlocks otherwise.
    redispatch = op._handle.redispatch_boxed
    async_at = _position(op, "async_op", "asyncOp")
    is_message = _position(op, "tag") is not None

    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        launch = None
        try:
            beneath_us, is_fake, is_cpu = _read_keys(keyset)
            launch = Launch(redispatch, (beneath_us, *args), kwargs, _work_of, lost_contact)
            if async_at is None:
                blocking = not is_message and caller_argument("async_op") is False
            else:  # Trailing arguments that have their default are left out.
                blocking = len(args) > async_at and not args[async_at]
            receive(args, launch, is_fake, _CPU if is_cpu else _device_of(args[:2]), blocking)
            if not launch.results:
                launch()
            return launch.results[0]
        except Exception as error:
            launch = launch or Launch(redispatch, (keyset & _BENEATH_US, *args), kwargs, _work_of)
            is_late = not launch.results
            result = launch.finish(error)
            if is_late:
                missed()
            return result

    return kernel


def _collective_kernel(op: Any, row: Row, listener: CallListener) -> Kernel:
    pattern = row.op.pattern
    plain_route, is_coalesced = Route(pattern), "coalesced" in row.op.name
    root_at, reduce_op_at = _position(op, "root_rank"), _position(op, "reduce_op")
    if _position(op, "process_group") != 2 or pattern.rooted != (root_at is not None):
        raise AttributeError(f"{op._schema} does not have the arguments that we know")

    def receive(args: Any, launch: Launch, is_fake: bool, device: Device, blocking: bool) -> None:
        group, site = ProcessGroup.unbox(args[2]), _site()
        if is_fake:
            if not unguarded.get():
                listener.passed_through(row.op.name, group, site, reasons.FAKE)
            return
        route = Route(pattern, args[root_at]) if root_at else plain_route
        reduce_op = _name_of(args[reduce_op_at]) if reduce_op_at else ""
        call = Call(row.op, route, group, *device, blocking, site, reduce_op)
        if is_coalesced:
            call.parts = len(args[1])
        if unguarded.get():
            listener.own_collective(call, launch)
        else:
            listener.collective(call, partial(row.lay_out, group, device[1], args), launch)

    return _call_kernel(op, receive, listener.missed_call, listener.lost_contact)


def _slotless_kernel(op: Any, named: Op, listener: CallListener) -> Kernel:
    pattern = named.pattern
    plain_route = Route(pattern, ANY_SOURCE if pattern is RECEIVE else 0)
    root_at, reduce_op_at = _position(op, "root_rank", "src", "dst"), _position(op, "reduce_op")
    tag_at, has_data = _position(op, "tag"), pattern not in (BARRIER, MONITORED_BARRIER)
    if _position(op, "process_group") != 1:
        raise AttributeError(f"{op._schema} does not have the arguments that we know")
    is_message = pattern in (SEND, RECEIVE)
    tell = listener.message if is_message else listener.collective_without_slots

    def receive(args: Any, launch: Launch, is_fake: bool, device: Device, blocking: bool) -> None:
        group, site = ProcessGroup.unbox(args[1]), _site()
        if is_fake:
            if not (is_message or unguarded.get()):
                listener.passed_through(named.name, group, site, reasons.FAKE)
            return
        route = Route(pattern, args[root_at]) if root_at else plain_route
        reduce_op = _name_of(args[reduce_op_at]) if reduce_op_at else ""
        call = Call(named, route, group, *device, blocking, site, reduce_op)
        if tag_at:
            call.tag = args[tag_at]
        tell(call, args[0] if has_data else (), launch)

    missed = partial(listener.missed_pairing, None if is_message else named.name)
    return _call_kernel(op, receive, missed, listener.lost_contact)


def _wait_kernel(op: Any, listener: CallListener) -> Kernel:
    def kernel(keyset: Any, waited: Any) -> Any:
        keys, thread = _read_keys(keyset), program_thread()
        try:
            waits[thread] = monotonic(), False
            result = op.redispatch(keys.beneath_us, waited)
        except Exception as error:
            if means_lost_contact(error):
                with log_internal_errors:
                    listener.lost_contact()
            raise
        finally:
            waits.pop(thread, None)
        if listener.watching and not keys.is_fake:
            with log_internal_errors:
                listener.tensors_waited(waited if isinstance(waited, list) else [waited])
        return result

    return kernel
