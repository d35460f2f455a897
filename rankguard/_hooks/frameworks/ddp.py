"""Torch's `DistributedDataParallel`: all parameters are replicas, but for the ignored ones."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from rankguard._hooks.frameworks.wrapper import ModuleParameters, Replicas, Wrapper, is_expert
from rankguard._hooks.listener import TrainingListener
from rankguard._hooks.patches import Patches
from rankguard._model import reasons

_HOOKS = "torch.distributed.algorithms.ddp_comm_hooks"
_AVERAGING_HOOKS = f"{_HOOKS}.default_hooks", f"{_HOOKS}.powerSGD_hook"


def install(patches: Patches, listener: TrainingListener) -> None:
    wrappers = WeakIdKeyDictionary()

    def made(result: Any, ddp: Any, /, *args: Any, **kwargs: Any) -> None:
        wrappers[ddp] = wrapper = _DDP(ddp)
        listener.wrapped(wrapper)

    def forward(inputs: Any, ddp: Any, /, *args: Any, **kwargs: Any) -> None:
        if ddp not in wrappers:  # It was unpickled, or made before the guard was switched on.
            wrappers[ddp] = _DDP(ddp)
        listener.forward_seen(wrappers[ddp], inputs)

    patches.observe(DistributedDataParallel, "__init__", made)
    patches.observe(DistributedDataParallel, "_pre_forward", forward)


class _DDP(Wrapper):
    name, needs_forward = "DDP", True

    def __init__(self, ddp: Any) -> None:
        super().__init__(ddp)
        self._parameters = _Parameters(ddp)

    def replicas(self) -> list[Replicas]:
        return [Replicas(self.owner.process_group, self._parameters)]

    def data_groups(self) -> list[Any]:
        return [self.owner.process_group]

    def will_reduce(self) -> bool:
        return bool(self.owner.require_backward_grad_sync)

    def why_not_now(self) -> str | None:
        hooks = [hook for hook, _ in self.owner._comm_hooks]
        return None if all(map(_averages, hooks)) else reasons.CUSTOM_HOOK


class _Parameters(ModuleParameters):
    """DDP reduces the gradients of only those parameters that it found when it was made."""

    def __init__(self, ddp: Any) -> None:
        ignored = set(ddp.parameters_to_ignore)
        super().__init__(ddp.module, lambda name, each: not (name in ignored or is_expert(each)))
        self._as_wrapped = {id(each): _form_of(each) for each in ddp.module.parameters()}

    def note_on(self, name: str, parameter: torch.Tensor) -> str:
        was, now = self._as_wrapped.get(id(parameter)), _form_of(parameter)
        if was is None:
            return "added"
        if now[0] and not was[0]:
            return "unfrozen"
        return "moved" if now[1:] != was[1:] else super().note_on(name, parameter)


def _form_of(parameter: torch.Tensor) -> tuple[bool, torch.dtype, torch.device]:
    return parameter.requires_grad, parameter.dtype, parameter.device


def _averages(hook: Any) -> bool:
    """Whether it is one of torch's hooks that give all ranks one gradient, or a wrapper of one."""
    if getattr(hook, "__module__", None) not in _AVERAGING_HOOKS:
        return False
    inner = [cell.cell_contents for cell in getattr(hook, "__closure__", None) or ()]
    return all(map(_averages, filter(callable, inner)))
