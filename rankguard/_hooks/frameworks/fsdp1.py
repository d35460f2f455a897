"""Torch's `FullyShardedDataParallel`. Its flat shards are replicas if it is hybrid or unsharded."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from rankguard._hooks.frameworks.wrapper import Finder, Named, Parameters, Replicas, Wrapper
from rankguard._hooks.listener import TrainingListener
from rankguard._hooks.patches import Patches
from rankguard._model import reasons


def install(patches: Patches, listener: TrainingListener) -> None:
    wrappers = WeakIdKeyDictionary()

    def forward(inputs: Any, root: Any, /, *args: Any, **kwargs: Any) -> None:
        if not root._is_root:
            return
        if root not in wrappers:
            wrappers[root] = _FSDP1(root)
        listener.forward_seen(wrappers[root], inputs)

    patches.when_imported(
        "torch.distributed.fsdp.fully_sharded_data_parallel",
        lambda module: patches.observe(module, "_root_pre_forward", forward),
    )


class _FSDP1(Wrapper):
    name, why_no_replicas = "FSDP", reasons.FULLY_SHARDED

    def module(self) -> torch.nn.Module:
        root: torch.nn.Module = self.owner
        return root

    def replicas(self) -> list[Replicas]:
        root = self.owner
        is_unsharded = root.sharding_strategy.name == "NO_SHARD"
        group = root.process_group if is_unsharded else vars(root).get("_inter_node_pg")
        return [] if group is None else [Replicas(group, _Shards(root))]

    def data_groups(self) -> list[Any]:
        groups = self.owner.process_group, vars(self.owner).get("_inter_node_pg")
        return [group for group in groups if group is not None]


class _Shards(Parameters):
    """Those of the modules that are sharded as the root is."""

    def __init__(self, root: Any) -> None:
        self._states = {
            f"the flat shard of {name.replace('_fsdp_wrapped_module.', '') or 'the root'}": (
                weakref.ref(module)
            )
            for name, module in root.named_modules()
            if vars(module).get("_handle") is not None
            and vars(module).get("sharding_strategy") == root.sharding_strategy
            and module.process_group is root.process_group
        }

    def listing(self) -> Named:
        shards = [(name, self.finder(name)()) for name in self._states]
        return [(name, shard) for name, shard in shards if shard is not None]

    def finder(self, name: str) -> Finder:
        def find() -> torch.Tensor | None:
            if (state := self._states[name]()) is None:
                return None
            flat = state._handle.flat_param
            shard: torch.Tensor = flat._local_shard.detach().requires_grad_(flat.requires_grad)
            return shard

        return find
