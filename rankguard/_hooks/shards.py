"""Which elements of a model's parameters, and of their gradients, this rank holds."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rankguard._hooks.frameworks.dtensor import is_dtensor

# The attributes under which torch's wrappers keep the module that they wrap.
_WRAPPED = {"module", "_fsdp_wrapped_module", "_orig_mod", "_checkpoint_wrapped_module"}


class Shard(NamedTuple):
    """One rank's part of a tensor. The whole tensor is the sum of one shard from each place."""

    values: Tensor  # The program's own memory.
    place: Hashable  # Ranks with an equal place hold copies of one part.
    # From indices into the flattened `values`, to those into the whole tensor, flattened.
    positions: Callable[[Tensor], Tensor]
    share: float = 1.0  # Less if the whole is the mean of its shards.


class Parameter(NamedTuple):
    path: str  # Its name in the model, which is the same whether that is wrapped or not.
    shape: tuple[int, ...]
    held: Tensor  # What an optimizer is given. Under FSDP1 many parameters may have one.
    weights: Shard
    gradient: Shard | None


def parameters_of(model: torch.nn.Module) -> Iterator[Parameter]:
    seen: set[int] = set()
    for prefix, module in model.named_modules():
        if (flat := getattr(vars(module).get("_handle"), "flat_param", None)) is not None:
            seen |= {id(flat), *map(id, flat._params or ())}
            yield from _in_flat_parameter(prefix, flat)
        for name, parameter in module._parameters.items():
            if parameter is not None and id(parameter) not in seen and _has_values(parameter):
                seen.add(id(parameter))
                yield describe(f"{prefix}.{name}", parameter)


def describe(path: str, parameter: Tensor) -> Parameter:
    """For a plain tensor or a DTensor."""
    gradient = None if parameter.grad is None else _shard_of(parameter.grad)
    shape = tuple(parameter.shape)
    return Parameter(_without_wrappers(path), shape, parameter, _shard_of(parameter), gradient)


def left_to_each_rank(model: torch.nn.Module) -> set[int]:
    """The ids of the parameters that DDP has been told not to average."""
    wrappers = (each for each in model.modules() if "parameters_to_ignore" in vars(each))
    return {
        id(parameter)
        for ddp in wrappers
        for name, parameter in ddp.get_submodule("module").named_parameters()
        if name in vars(ddp)["parameters_to_ignore"]
    }


def _has_values(parameter: Tensor) -> bool:
    return not (torch.nn.parameter.is_lazy(parameter) or parameter.is_meta)


def _without_wrappers(path: str) -> str:
    return ".".join(part for part in path.split(".") if part and part not in _WRAPPED)


def _shard_of(tensor: Any) -> Shard:
    if not is_dtensor(tensor):
        values = tensor.detach()
        return Shard(values.to_dense() if values.is_sparse else values, (), torch.clone)
    mesh, share, place = tensor.device_mesh, 1.0, []
    # For each dimension, the indices that this rank has, along that same dimension.
    indices = [torch.arange(n).view([1] * dim + [n]) for dim, n in enumerate(tensor.shape)]
    for axis, (placement, at) in enumerate(
        zip(tensor.placements, mesh.get_coordinate() or (), strict=False)
    ):
        if placement.is_replicate():
            continue
        place.append(at)
        if placement.is_partial():
            share /= mesh.size(axis) if placement.reduce_op == "avg" else 1
        else:
            whole = indices[placement.dim]
            parts = placement._split_tensor(whole, mesh.size(axis), with_padding=False)[0]
            indices[placement.dim] = parts[at]
    positions = partial(_positions_in, tuple(tensor.shape), [each.flatten() for each in indices])
    return Shard(tensor._local_tensor.detach(), tuple(place), positions, share)


def _positions_in(shape: Sequence[int], indices: Sequence[Tensor], local: Tensor) -> Tensor:
    positions = torch.zeros_like(local)
    for dim in reversed(range(len(shape))):
        along = indices[dim].to(local.device)
        positions += along[local % len(along)] * math.prod(shape[dim + 1 :])
        local = local // len(along)
    return positions


def _in_flat_parameter(prefix: str, flat: Any) -> Iterator[Parameter]:
    """FSDP1 joins a module's parameters into one tensor, and gives each rank a run of that."""
    values = getattr(flat, "_local_shard", flat).detach()
    for at, info in enumerate(flat._shard_param_infos):
        start, first = info.offset_in_shard or 0, info.intra_param_start_idx or 0
        own = slice(start, start + (info.numel_in_shard or 0))
        place, positions = (first, own.stop - start), partial(torch.add, other=first)
        held = flat if flat._params is None else flat._params[at]
        gradient = None
        if held.grad is not None:
            mine = held.grad[own] if held is flat else held.grad
            gradient = Shard(mine.detach(), place, positions)
        path, shape = _without_wrappers(f"{prefix}.{flat._fqns[at]}"), tuple(flat._shapes[at])
        yield Parameter(path, shape, held, Shard(values[own], place, positions), gradient)
