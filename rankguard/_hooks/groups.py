"""Hooks on the making and ending of groups and meshes."""

from __future__ import annotations

import inspect
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from rankguard._hooks.backends import default_store, global_ranks_of
from rankguard._hooks.listener import GroupListener
from rankguard._hooks.patches import Patches, Wrapper
from rankguard._hooks.runtime import no_torch_modes, untraced
from rankguard._hooks.sites import caller_argument, find_site
from rankguard._logging.internal_errors import log_internal_errors
from rankguard._model.context import holding

_api: Any = dist.distributed_c10d

# A mesh makes its groups itself, and a wrong order there is the mesh's.
_making_mesh = ContextVar("rankguard_making_mesh", default=False)


def can_keep_rank_order() -> bool:
    return "sort_ranks" in inspect.signature(dist.new_group).parameters


def install_group_hooks(patches: Patches, listener: GroupListener) -> None:
    def wrap_public(name: str, wrapper: Wrapper) -> None:
        if hasattr(dist, name):
            patches.wrap_export(dist, name, wrapper)
        elif hasattr(_api, name):
            patches.wrap(_api, name, wrapper)

    known = {"group_size", "group_rank", "global_ranks_in_group", "store", "group_desc"}
    if not known <= inspect.signature(_api._new_process_group_helper).parameters.keys():
        raise AttributeError("_new_process_group_helper does not have the arguments that we know")
    # Public functions may have been imported before us. These helpers are looked up at each call.
    patches.wrap(_api, "_new_process_group_helper", _creating(listener))
    patches.wrap(
        sys.modules[dist.rendezvous.__module__], "_create_c10d_store", _connecting(listener)
    )
    patches.wrap(_api, "_new_group_with_tag", _requesting(listener))
    wrap_public("split_group", _splitting(listener))
    # `DeviceMesh` has imported `split_group` by name. Only newer versions of torch have these two.
    if hasattr(_api, "_register_pg_in_world"):
        patches.wrap(_api, "_register_pg_in_world", _registering(listener))
    if hasattr(_api, "_finalize_shrunk_group"):
        patches.wrap(_api, "_finalize_shrunk_group", _shrinking(listener))
    if hasattr(_api, "_add_ephemeral_timeout_for_all_pgs"):
        patches.wrap(_api, "_add_ephemeral_timeout_for_all_pgs", _extending_timeouts(listener))
    wrap_public("destroy_process_group", _ending(listener))
    wrap_public("_abort_process_group", _ending(listener))
    patches.wrap(_api, "_unregister_process_group", _unregistering(listener))
    patches.wrap(_api, "_update_default_pg", _replacing_default(listener))
    patches.wrap(dist.device_mesh.DeviceMesh, "__init__", _meshing(listener, "DeviceMesh"))
    patches.wrap(dist.device_mesh.DeviceMesh, "from_group", _meshing(listener, "from_group"))
    for name in ("ProcessGroup", "Backend", "ProcessGroupGloo", "ProcessGroupNCCL"):
        owner = getattr(torch._C._distributed_c10d, name, object)
        for method in vars(owner).keys() & {"set_timeout", "_set_default_timeout"}:
            patches.replace(owner, method, _setting_timeout(getattr(owner, method), listener))


def _arguments(function: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
    return inspect.signature(function).bind(*args, **kwargs).arguments


def _creating(listener: GroupListener) -> Wrapper:
    def wrapper(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        given = _arguments(wrapped, args, kwargs)
        ranks, size = given["global_ranks_in_group"], given["group_size"]
        # RL trainers call this helper themselves, to make a world with the inference engines.
        is_default = given.get("group_desc") == "default_pg" and not dist.is_initialized()
        is_numbered = size >= 0  # MPI numbers its ranks itself.
        if is_default and is_numbered:
            listener.job_starting(given["store"], int(given["group_rank"]), int(size))
        is_of_the_job = is_default or (dist.is_initialized() and given["store"] is default_store())
        try:
            if is_of_the_job and is_numbered:
                with log_internal_errors:
                    timeout = (given.get("timeout") or timedelta.max).total_seconds()
                    members = [int(rank) for rank in ranks] or range(size)
                    listener.meeting_starting(str(given.get("group_name")), members, timeout)
            result = wrapped(*args, **kwargs)
        except BaseException as error:
            with log_internal_errors:
                listener.meeting_ended(error)
            if is_default:  # Another attempt may need the store's port.
                with log_internal_errors:
                    listener.group_ending(None, may_raise=False)
            raise
        listener.meeting_ended(None)
        if isinstance(group := result[0], dist.ProcessGroup):
            if is_default and not is_numbered:
                listener.job_starting(given["store"], group.rank(), size := group.size())
            with log_internal_errors:
                if is_of_the_job:
                    listener.group_created(group, [int(r) for r in ranks] or range(size))
                else:
                    listener.second_world_created(group)
        return result

    return wrapper


def _connecting(listener: GroupListener) -> Wrapper:
    def wrapper(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        done = store = None
        with log_internal_errors:
            given = _arguments(wrapped, args, kwargs)
            names = "hostname", "port", "rank", "world_size"
            if not dist.is_initialized():  # If it is, this store is for a second world.
                done = listener.store_connecting(*(given[name] for name in names))
        try:
            store = wrapped(*args, **kwargs)
        finally:
            if done is not None:
                done(store is not None)
        return store

    return wrapper


def _requesting(listener: GroupListener) -> Wrapper:
    def wrapper(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        asked = args[0] if args else kwargs.get("ranks")
        if args and isinstance(asked, Iterator):  # Torch would use it up.
            asked, given = itertools.tee(asked)
            args = given, *args[1:]
        group = wrapped(*args, **kwargs)
        with log_internal_errors:
            _note_request(listener, "new_group", group, asked)
        return group

    return wrapper


def _splitting(listener: GroupListener) -> Wrapper:
    def wrapper(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        group = wrapped(*args, **kwargs)
        ranks = global_ranks_of(group)
        if ranks is not None:
            with log_internal_errors:
                listener.group_created(group, ranks)
                given = _arguments(wrapped, args, kwargs)
                parent = dist.get_process_group_ranks(given.get("parent_pg") or dist.group.WORLD)
                splits = ([parent[rank] for rank in split] for split in given["split_ranks"])
                asked = next((split for split in splits if set(split) == set(ranks)), None)
                _note_request(listener, "split_group", group, asked)
        return group

    return wrapper


def _registering(listener: GroupListener) -> Wrapper:
    def wrapper(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        result = wrapped(*args, **kwargs)
        with log_internal_errors:
            if caller_argument("split_ranks") is not None:
                group = _arguments(wrapped, args, kwargs)["pg"]
                listener.group_created(group, global_ranks_of(group) or ())
        return result

    return wrapper


def _shrinking(listener: GroupListener) -> Wrapper:
    def wrapper(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        group = wrapped(*args, **kwargs)
        with log_internal_errors:
            if group is _api._world.default_pg:
                listener.job_shrunk(group)
            else:
                listener.group_created(group, global_ranks_of(group) or ())
        return group

    return wrapper


def _setting_timeout(inner: Any, listener: GroupListener) -> Any:
    def set_timeout(*args: Any, **kwargs: Any) -> Any:
        result = inner(*args, **kwargs)
        with log_internal_errors:
            listener.timeout_changed()
        return result

    return untraced(set_timeout)


def _extending_timeouts(listener: GroupListener) -> Wrapper:
    def wrapper(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        result = wrapped(*args, **kwargs)
        with log_internal_errors:
            listener.timeouts_extended(_arguments(wrapped, args, kwargs)["timeout"].total_seconds())
        return result

    return wrapper


def _note_request(listener: GroupListener, op: str, group: Any, asked: Any) -> None:
    ordered = isinstance(asked, Iterable) and not isinstance(asked, set | frozenset)
    if ordered and isinstance(group, dist.ProcessGroup) and not _making_mesh.get():
        listener.ranks_requested(op, group, [int(rank) for rank in asked], find_site())


def _ending(listener: GroupListener) -> Wrapper:
    def wrapper(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        group = args[0] if args else kwargs.get("group")
        try:
            with log_internal_errors:
                listener.group_ending(None if group is dist.group.WORLD else group, may_raise=True)
        finally:
            result = wrapped(*args, **kwargs)
        return result

    return wrapper


# The next two see an end that came through a name imported before us. They run
# halfway through torch's teardown, so a late error cannot be raised there.


def _unregistering(listener: GroupListener) -> Wrapper:
    def wrapper(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        name = args[0] if args else kwargs.get("group_name")
        with log_internal_errors:
            if (group := listener.group_named(name)) is not None:
                listener.group_ending(group, may_raise=False)
        return wrapped(*args, **kwargs)

    return wrapper


def _replacing_default(listener: GroupListener) -> Wrapper:
    def wrapper(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        if args == (None,):
            with log_internal_errors:
                listener.group_ending(None, may_raise=False)
        return wrapped(*args, **kwargs)

    return wrapper


def _meshing(listener: GroupListener, maker: str) -> Wrapper:
    def wrapper(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        with holding(_making_mesh, True):
            result = wrapped(*args, **kwargs)
        # A slice of a mesh is made with no groups, and is given its parent's.
        if maker == "from_group" or kwargs.get("_init_backend", True):
            with log_internal_errors, no_torch_modes():
                mesh = result if maker == "from_group" else instance
                listener.mesh_created(_dimensions(mesh), find_site())
        return result

    return wrapper


def _dimensions(mesh: Any) -> list[tuple[str, Any, list[int]]]:
    has_groups = hasattr(mesh, "_dim_group_names") or hasattr(mesh, "_dim_group_infos")
    coordinate = mesh.get_coordinate() if has_groups else None
    if coordinate is None:
        return []
    dimensions = []
    for dim, name in enumerate(mesh.mesh_dim_names or range(len(coordinate))):
        row = mesh.mesh[(*coordinate[:dim], slice(None), *coordinate[dim + 1 :])]
        dimensions.append((str(name), mesh.get_group(dim), row.tolist()))
    return dimensions
