"""Tells of optimizers, of their steps, and of the checkpoints that modules load."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from rankguard._hooks.listener import TrainingListener
from rankguard._hooks.patches import Patches
from rankguard._hooks.runtime import never_compile, untraced
from rankguard._hooks.sites import frames_from
from rankguard._logging.internal_errors import log_internal_errors

# The code of the function that torch puts around each `step`, and that calls the hooks.
_STEP = Optimizer.profile_hook_step(print).__code__
_LISTINGS = torch.nn.Module.parameters.__code__, torch.nn.Module.named_parameters.__code__


def install_optimizer_hooks(patches: Patches, listener: TrainingListener) -> None:
    def making(wrapped: Any, optimizer: Any, args: Any, kwargs: Any) -> None:
        modules: list[torch.nn.Module] = []
        with log_internal_errors:  # Now, since the optimizer uses up a generator.
            modules = _modules_behind(args[0] if args else kwargs.get("params"))
        wrapped(*args, **kwargs)
        with log_internal_errors:
            listener.optimizer_made(optimizer, modules)

    def loaded(result: Any, module: Any, /, *args: Any, **kwargs: Any) -> None:
        listener.state_loaded(module)

    patches.wrap(Optimizer, "__init__", making)
    patches.observe(torch.nn.Module, "load_state_dict", loaded)
    for owner in (Optimizer, torch.nn.Module):
        patches.observe(owner, "zero_grad", lambda *args, **kwargs: listener.gradients_zeroed())
    patches.on_undo(register_optimizer_step_pre_hook(_hook(listener.step_starting)).remove)
    patches.on_undo(register_optimizer_step_post_hook(_hook(listener.step_ended)).remove)


def is_in_outermost_step() -> bool:
    """For a step's hook. False where one optimizer's step has called another's."""
    # A count of our own would be left wrong by a step that raises.
    return sum(frame.f_code is _STEP for frame in frames_from(sys._getframe(1))) <= 1


def _hook(tell: Callable[[Any], None]) -> Callable[[Any, Any, Any], None]:
    @untraced
    def tell_if_outermost(optimizer: Any) -> None:
        with log_internal_errors:
            if is_in_outermost_step():
                tell(optimizer)

    def hook(optimizer: Any, args: Any, kwargs: Any) -> None:
        # Torch's optimizers with this option break the graph at this very point anyway. Another
        # optimizer may be compiled with `fullgraph=True`, so its compiled steps go unseen.
        if not torch.compiler.is_compiling() or "differentiable" in optimizer.defaults:
            tell_if_outermost(optimizer)

    return never_compile(hook)


def _modules_behind(parameters: Any) -> list[torch.nn.Module]:
    """An optimizer keeps no names, but a generator such as `model.parameters()` has the model."""
    groups = parameters if type(parameters) in (list, tuple) else ()
    given = [parameters, *(group.get("params") for group in groups if type(group) is dict)]
    listings = [each for each in given if inspect.isgenerator(each) and each.gi_code in _LISTINGS]
    return [module for each in listings for module in _self_in(each)]


def _self_in(generator: Any) -> list[torch.nn.Module]:
    variables = inspect.getgeneratorlocals(generator)
    return [variables["self"]] if "self" in variables else []
