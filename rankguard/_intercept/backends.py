"""Direct access to groups and their backends, beneath the dispatcher and so beneath the guard."""

from __future__ import annotations

import contextlib
import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from rankguard._call import Group

_c10d: Any = torch._C._distributed_c10d
_api: Any = dist.distributed_c10d

# A tag may wait for a late rank as long as its payload does, and programs raise that limit as
# they run. Our own waits have their own limits.
_NO_TIMEOUT = timedelta(days=20)
# When connecting is a barrier, every member is known to have arrived.
_CONNECT_TIMEOUT = timedelta(minutes=2)


def default_store() -> Any:
    return _api._get_default_store()


def registered_groups() -> list[Any]:
    """This process's groups, oldest first."""
    return list(_api._world.pg_group_ranks)


def global_ranks_of(group: Any) -> tuple[int, ...] | None:
    """Global ranks in group-rank order, or None for a group that torch does not know."""
    group_ranks = _api._world.pg_group_ranks.get(group)
    return None if group_ranks is None else tuple(sorted(group_ranks, key=group_ranks.get))


def name_of(group: Any) -> str:
    return str(_api._world.pg_names.get(group, "unregistered"))


def describe(group: Any) -> Group:
    ranks = global_ranks_of(group)
    if ranks is None:
        return Group(name_of(group), group.rank(), tuple(range(group.size())))
    # Newer versions of `group.rank()` ask the backend, whose rank table is what is in doubt.
    return Group(name_of(group), ranks.index(dist.get_rank()), ranks)


def object_device(group: Any) -> str:
    """The device on which torch's own object collectives would send."""
    return "cpu" if dist.get_rank(group) < 0 else str(_api._get_object_coll_device(group))


def uses_dispatcher(group: Any) -> bool:
    return type(group) is dist.ProcessGroup


def device_types_of(group: Any) -> list[str]:
    return [device.type for device in group._device_types]


def backend_of(group: Any, device_type: str) -> Any:
    backend = group._get_backend(torch.device(device_type))
    return getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps it.


def kind_of(backend: Any) -> str:
    """`gloo`, `nccl`, `fake`, or the name of a backend that we do not know."""
    if "FakeProcessGroup" in type(backend).__name__:
        return "fake"
    name = str(backend.name()).lower()
    if isinstance(backend, _c10d.ProcessGroupGloo):
        kind = "gloo"
    elif name.startswith("nccl"):
        kind = "nccl"
    else:
        return f"{name} in Python" if name == "gloo" else name
    # The members of such a group can change without our seeing it.
    reconfigurable = getattr(getattr(backend, "options", None), "enable_reconfigure", False)
    return f"a reconfigurable {kind}" if reconfigurable else kind


def gloo_connects_lazily() -> bool:
    asked = os.environ.get("TORCH_GLOO_LAZY_INIT", "").lower() in ("1", "y", "yes", "t", "true")
    return asked and "lazy_init" in _c10d.ProcessGroupGloo.create_device.__doc__


def private_gloo(beside: Any, store: Any, rank: int, size: int) -> Any:
    """A gloo backend with workers of its own, for the same ranks as the backend `beside`."""
    if gloo_connects_lazily():
        # While it waits for a late rank to connect, it blocks its store client and its event loop.
        with contextlib.suppress(RuntimeError):
            store = store.clone()
        return _c10d.ProcessGroupGloo(store, rank, size, beside.options._timeout)
    options = _c10d.ProcessGroupGloo._Options()
    # Sharing the device spares an event-loop thread, which on a busy host costs more than a tag.
    options._devices = beside.options._devices
    options._threads = beside.options._threads
    options._timeout = _CONNECT_TIMEOUT
    return _c10d.ProcessGroupGloo(store, rank, size, options)


class Wire:
    """The collectives that carry tags. Each takes its output first and returns a Work or None."""

    def __init__(self, backend: Any, private: bool) -> None:
        self._backend = backend
        self._private = private
        self._options: dict[tuple[str, bool], Any] = {}

    # Going through the base class avoids our hooks for programs that use a raw backend.
    def all_gather(self, output: Any, source: Any, asynchronous: bool) -> Any:
        options = self._options_for("AllgatherOptions", asynchronous)
        return _c10d.Backend._allgather_base(self._backend, output, source, options)

    def all_to_all(self, output: Any, source: Any, asynchronous: bool) -> Any:
        options = self._options_for("AllToAllOptions", asynchronous)
        return _c10d.Backend.alltoall_base(self._backend, output, source, [], [], options)

    def gather(self, output: Any, source: Any, root: int, asynchronous: bool) -> Any:
        options = self._options_for("GatherOptions", asynchronous)
        options.rootRank = root
        return _c10d.Backend.gather(self._backend, self._rows(output), [source], options)

    def scatter(self, output: Any, source: Any, root: int, asynchronous: bool) -> Any:
        options = self._options_for("ScatterOptions", asynchronous)
        options.rootRank = root
        return _c10d.Backend.scatter(self._backend, [output], self._rows(source), options)

    def all_reduce(self, values: Any, takes_maximum: bool, asynchronous: bool) -> Any:
        options = self._options_for("AllreduceOptions", asynchronous)
        options.reduceOp = dist.ReduceOp.MAX if takes_maximum else dist.ReduceOp.SUM
        return _c10d.Backend.allreduce(self._backend, [values], options)

    def _rows(self, flat: Any) -> list[list[Any]]:
        return [list(flat.chunk(self._backend.size()))] if flat.numel() else []

    def _options_for(self, name: str, asynchronous: bool) -> Any:
        options = self._options.get((name, asynchronous))
        if options is None:
            options = self._options[name, asynchronous] = getattr(_c10d, name)()
            if hasattr(options, "asyncOp"):
                options.asyncOp = asynchronous
            if self._private:
                options.timeout = _NO_TIMEOUT
        return options


# Torch has renamed these two, and warns about the old names.
def gather_flat(output: Any, source: Any, group: Any) -> None:
    getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(output, source, group=group)


def reduce_scatter_flat(output: Any, source: Any, group: Any) -> None:
    getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)(output, source, group=group)
