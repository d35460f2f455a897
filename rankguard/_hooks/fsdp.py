"""Labels FSDP2's collectives with their module, and its reductions with their parameters too."""

from __future__ import annotations

import sys
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

import torch

from rankguard._hooks.patches import Patches
from rankguard._hooks.sites import frames_from
from rankguard._logging.internal_errors import log_internal_errors
from rankguard._model.context import current_module, holding

# A rank that compiles or recomputes a module names it through these, and another may not.
_WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module")

_root_names: WeakKeyDictionary[Any, str] = WeakKeyDictionary()


def install_fsdp_labels(patches: Patches) -> None:
    def patch(module: Any) -> None:
        for method in ("unshard", "post_backward"):
            patches.wrap(module.FSDPParamGroup, method, _labelled)
        patches.wrap(module, "foreach_reduce", _labelled_with_parameters)

    patches.when_imported("torch.distributed.fsdp._fully_shard._fsdp_param_group", patch)


def _labelled(wrapped: Any, param_group: Any, args: Any, kwargs: Any) -> Any:
    name = ""
    with log_internal_errors:
        name = _unwrapped(param_group._module_fqn or _root_name(param_group))
    token = current_module.set(name)
    try:
        return wrapped(*args, **kwargs)
    finally:
        current_module.reset(token)


def _labelled_with_parameters(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    """FSDP reduces only the parameters that have gradients, and two may be of one size."""
    name = current_module.get()
    with log_internal_errors:
        name = _with_parameters(name, tuple([parameter._param_fqn for parameter in args[0]]))
    with holding(current_module, name):
        return wrapped(*args, **kwargs)


@lru_cache(maxsize=1024)
def _with_parameters(module: str, paths: tuple[str | None, ...]) -> str:
    names = ", ".join(_unwrapped(path or "?").removeprefix(f"{module}.") for path in paths)
    return f"{module} (gradients of {names})".lstrip()


def _unwrapped(path: str) -> str:
    return ".".join(part for part in path.split(".") if part not in _WRAPPER_NAMES)


def _root_name(param_group: Any) -> str:
    """FSDP has no name for a module whose parent is not sharded, but the parent has."""
    if param_group not in _root_names:
        _root_names[param_group] = _name_in_caller(param_group.modules[0])
    return _root_names[param_group]


def _name_in_caller(module: torch.nn.Module) -> str:
    for frame in frames_from(sys._getframe(1)):
        if frame.f_code.co_name == "_call_impl":
            caller = frame.f_locals.get("self")
            if isinstance(caller, torch.nn.Module) and caller is not module:
                return str(next((name for name, m in caller.named_modules() if m is module), ""))
    return ""
