"""Torch's `fully_shard`. Its parameters are DTensors, which declare their own replicas."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from rankguard._hooks.frameworks.wrapper import Wrapper
from rankguard._hooks.listener import TrainingListener
from rankguard._hooks.patches import Patches
from rankguard._model import reasons


def install(patches: Patches, listener: TrainingListener) -> None:
    wrappers = WeakIdKeyDictionary()

    def forward(inputs: Any, state: Any, /, *args: Any, **kwargs: Any) -> None:
        if state._state_ctx.iter_forward_root is not state:
            return
        if state not in wrappers:
            wrappers[state] = _FSDP2(state)
        listener.forward_seen(wrappers[state], inputs)

    patches.when_imported(
        "torch.distributed.fsdp._fully_shard._fsdp_state",
        lambda module: patches.observe(module.FSDPState, "_root_pre_forward", forward),
    )


class _FSDP2(Wrapper):
    name, why_no_replicas = "FSDP", reasons.FULLY_SHARDED

    def module(self) -> torch.nn.Module:
        modules: tuple[torch.nn.Module, ...] = self.owner._modules
        return torch.nn.ModuleList(modules) if modules[1:] else modules[0]

    def data_groups(self) -> list[Any]:
        """Those of the outermost parameters. Experts further in may have other groups."""
        for state in self.owner._state_ctx.all_states:
            # Later versions of torch have several for a module.
            for each in getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]:
                if each is not None:
                    kinds = "shard_process_group", "replicate_process_group"
                    return [vars(each.mesh_info)[k] for k in kinds if k in vars(each.mesh_info)]
        return []
