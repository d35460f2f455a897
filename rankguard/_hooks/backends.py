"""Direct access to groups and their backends, beneath the dispatcher and so beneath the guard."""

from __future__ import annotations

import math
import os
from typing import Any

import torch
import torch.distributed as dist

from rankguard._hooks.rules import GLOO, kind_of, option_of
from rankguard._hooks.stores import address_of, innermost
from rankguard._model.call import Group

_c10d: Any = torch._C._distributed_c10d
_api: Any = dist.distributed_c10d


def default_store() -> Any:
    return _api._get_default_store()


def registered_groups() -> list[Any]:
    """This process's groups, oldest first."""
    return list(_api._world.pg_group_ranks)


def global_ranks_of(group: Any) -> tuple[int, ...] | None:
    """Global ranks in group-rank order, or None for a group that torch does not know."""
    group_ranks = _api._world.pg_group_ranks.get(group)
    if group_ranks is None:
        return None
    if group is _api._world.default_pg:  # After a shrink, torch's table still has the old ranks.
        return tuple(range(group.size()))
    return tuple(map(int, sorted(group_ranks, key=group_ranks.get)))


def name_of(group: Any) -> str:
    return str(_api._world.pg_names.get(group, "unregistered"))


def describe(group: Any) -> Group:
    ranks = global_ranks_of(group)
    if ranks is None or not dist.is_initialized() or dist.get_rank() not in ranks:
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
    return unwrapped(group._get_backend(torch.device(device_type)))


def unwrapped(backend: Any) -> Any:
    return getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps it.


def kind_on(group: Any, device_type: str) -> str:
    return kind_of(backend_of(group, device_type))


def coalesces_by_rank(group: Any, device_type: str) -> bool:
    """Whether `allgather_coalesced` takes outputs by [rank][tensor], and not [tensor][rank]."""
    return device_type not in device_types_of(group) or kind_on(group, device_type) == GLOO


def gloo_connects_lazily() -> bool:
    asked = os.environ.get("TORCH_GLOO_LAZY_INIT", "").lower() in ("1", "y", "yes", "t", "true")
    return asked and "lazy_init" in _c10d.ProcessGroupGloo.create_device.__doc__


def calls_made_on(backend: Any) -> int | None:
    """The backend's own count, if it keeps one. Sends and receives may add to it on some ranks."""
    try:
        return int(backend._get_sequence_number_for_group())
    except RuntimeError:
        return None


def timeout_of(backend: Any) -> float:
    """In seconds. It is infinite for a backend that does not say."""
    timeout = option_of(backend, "_timeout")
    return math.inf if timeout is None else float(timeout.total_seconds())


def is_second_world(group: Any) -> bool:
    """Whether a group numbers its ranks from 0, and has a store that is not the job's."""
    if global_ranks_of(group) != tuple(range(group.size())):
        return False
    # A group that was split from another has a clone of its store.
    stores = _api._world.pg_map[group][1], default_store()
    own, jobs = (address_of(store) or innermost(store) for store in stores)
    return own != jobs or dist.get_rank() >= group.size()


# Torch has renamed these two, and warns about the old names.
def gather_flat(output: Any, source: Any, group: Any) -> None:
    getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(output, source, group=group)


def reduce_scatter_flat(output: Any, source: Any, group: Any) -> None:
    getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)(output, source, group=group)
