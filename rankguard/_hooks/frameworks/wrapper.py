"""What a framework declares about a model that it has wrapped."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import torch

Named = list[tuple[str, torch.Tensor]]
Finder = Callable[[], "torch.Tensor | None"]


class Parameters:
    """Some of the program's parameters, as they are now.

    It keeps none of them: a strong reference would hold their memory, and a weak one would make
    `torch.utils.swap_tensors` fail.
    """

    def listing(self) -> Named:
        """In an order that is the same on all ranks. It is empty once their owner is gone."""
        raise NotImplementedError

    def finder(self, name: str) -> Finder:
        """A quick way to one of them."""
        raise NotImplementedError

    def note_on(self, name: str, parameter: torch.Tensor) -> str:
        """Why it may drift, if there is a reason: "added", "unfrozen", "moved" or "max_norm"."""
        return ""


class ModuleParameters(Parameters):
    """Those of a module that `is_copied`, by their name and themselves."""

    def __init__(self, module: torch.nn.Module, is_copied: Callable[[str, Any], bool]) -> None:
        self._module, self._is_copied = weakref.ref(module), is_copied

    def listing(self) -> Named:
        module = self._module()
        named = () if module is None else module.named_parameters()
        return [(name, each) for name, each in named if self._is_copied(name, each)]

    def finder(self, name: str) -> Finder:
        return partial(_parameter_of, weakref.ref(self._holder_of(name)), name.rpartition(".")[2])

    def note_on(self, name: str, parameter: torch.Tensor) -> str:
        return "max_norm" if vars(self._holder_of(name)).get("max_norm") else ""

    def _holder_of(self, name: str) -> Any:
        """A wrapper, such as torch's for checkpointing, may stand in for the module itself."""
        return reduce(getattr, name.split(".")[:-1], self._module())


def _parameter_of(holder: Callable[[], Any], name: str) -> torch.Tensor | None:
    return getattr(holder(), name, None)


@dataclass(frozen=True)
class Replicas:
    """Parameters that should be equal on all ranks of a group."""

    group: Any
    parameters: Parameters
    is_data_parallel: bool = True  # If not, each rank computes their gradients for itself.


class Wrapper:
    """It does not keep the framework's object alive. Adapters override what they know."""

    name: str  # The framework's, for messages.
    needs_forward = False  # It reduces no gradients unless the forward pass goes through it.
    copies_parameters = False  # Its optimizer may step on copies or shards of the parameters.
    why_no_replicas: str | None = None  # A reason, if it has none.

    def __init__(self, owner: Any) -> None:
        self._owner = weakref.ref(owner)

    @property
    def owner(self) -> Any:
        """The framework's object, or None once it is gone."""
        return self._owner()

    def module(self) -> torch.nn.Module:
        """The wrapped model. None of its parameters is left for the guard to guess about."""
        module: torch.nn.Module = self.owner.module
        return module

    def replicas(self) -> list[Replicas]:
        return []

    def data_groups(self) -> list[Any]:
        """The groups that reduce its gradients, and whose ranks should have different batches."""
        return []

    def will_reduce(self) -> bool:
        """At a forward pass: whether the backward pass is to reduce the gradients."""
        return True

    def why_not_now(self) -> str | None:
        """A reason, if the program has since allowed the replicas to differ."""
        return None


def is_expert(parameter: Any) -> bool:
    """Megatron and DeepSpeed mark so a parameter that the data-parallel group does not share."""
    return vars(parameter).get("allreduce") is False


def is_split(parameter: Any) -> bool:
    """Megatron marks so a parameter of which each tensor-parallel rank has a part."""
    return bool(vars(parameter).get("tensor_model_parallel"))
