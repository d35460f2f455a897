"""Labels FSDP2's collectives with their module."""

from __future__ import annotations

from typing import Any

from rankguard._context import current_module
from rankguard._intercept.patches import Patches
from rankguard._reporting.faults import contained

# A rank that compiles or recomputes a module names it through these, and another may not.
_WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module")


def install_fsdp_labels(patches: Patches) -> None:
    def patch(module: Any) -> None:
        with contained:
            for method in ("unshard", "post_backward"):
                patches.wrap(module.FSDPParamGroup, method, _labelled)

    patches.when_imported("torch.distributed.fsdp._fully_shard._fsdp_param_group", patch)


def _labelled(wrapped: Any, param_group: Any, args: Any, kwargs: Any) -> Any:
    name = ""
    with contained:
        path = (param_group._module_fqn or "").split(".")
        name = ".".join(part for part in path if part not in _WRAPPER_NAMES)
    token = current_module.set(name)
    try:
        return wrapped(*args, **kwargs)
    finally:
        current_module.reset(token)
