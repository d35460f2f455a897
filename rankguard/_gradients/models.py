"""Finds the program's models, and gives each parameter a key that holds on any number of ranks."""

from __future__ import annotations

import gc
from collections.abc import Collection, Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from torch import Tensor
from torch.nn import Module

from rankguard._gradients.reading import Key
from rankguard._hooks.shards import Parameter, describe, parameters_of
from rankguard._hooks.sites import program_frames


class Named(NamedTuple):
    name: str  # For the user.
    parameter: Parameter


def all_modules() -> list[Module]:
    """An optimizer has no names for its parameters, and no way back to their model."""
    return [each for each in gc.get_objects() if _is_module(each)]


def outermost(modules: Sequence[Module]) -> list[Module]:
    inner = {id(child) for module in modules for child in module.children()}
    return [module for module in modules if id(module) not in inner]


def name_parameters(
    models: Sequence[Module], trained: Sequence[Tensor], called: Collection[int] = ()
) -> dict[Key, Named]:
    """All parameters of the models that have a `trained` one, and then of those that were `called`.

    Both come in the program's order, which numbers the models. `called` has ids of modules.
    """
    listings = sorted(((list(parameters_of(m)), m) for m in models), key=lambda e: -len(e[0]))
    owners: dict[int, tuple[list[Parameter], object]] = {}
    for parameters, model in reversed(listings):  # Where two models share a part, the larger wins.
        ids = *(id(each.held) for each in parameters), *map(id, model.modules())
        owners |= dict.fromkeys(ids, (parameters, model))
    for tensor in trained:
        owners.setdefault(id(tensor), ([describe("", tensor)], tensor))
    trains = {id(owners[id(tensor)][1]): owners[id(tensor)] for tensor in trained}
    serves = {id(owners[at][1]): owners[at] for at in called if at in owners and owners[at][0]}
    named: dict[Key, Named] = {}
    for number, (parameters, owner) in enumerate((trains | serves).values()):
        is_only = len(trains) == 1 and isinstance(owner, Module) and not number
        label = "" if is_only else _variable_for(owner) or f"{type(owner).__name__} {number + 1}"
        for path, parameter in _paths(parameters):
            named[number, path] = Named(f"{label}.{parameter.path}".strip("."), parameter)
    return named


def _is_module(value: object) -> bool:
    """A proxy would answer `isinstance` with code of its own."""
    return issubclass(type(value), Module) and "_modules" in vars(value)


def _paths(parameters: Sequence[Parameter]) -> Iterator[tuple[str, Parameter]]:
    """Without what they all begin with, which may be a framework's wrapper in one run only."""
    holders = zip(*(each.path.split(".")[:-1] for each in parameters), strict=False)
    shared = sum(1 for _ in takewhile(lambda names: len(set(names)) == 1, holders))
    return ((each.path.split(".", shared)[-1], each) for each in parameters)


def _variable_for(owner: object) -> str | None:
    """The program's name for it, or else for the module that it wraps."""
    scopes = [scope for frame in program_frames() for scope in (frame.f_locals, frame.f_globals)]
    for each in (owner, *(list(owner.children())[:1] if isinstance(owner, Module) else ())):
        for scope in scopes:
            if name := next((name for name, value in scope.items() if value is each), None):
                return name
    return None
