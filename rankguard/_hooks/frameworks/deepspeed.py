"""DeepSpeed's engine. Up to ZeRO stage 2, each data-parallel rank has the whole model."""

from __future__ import annotations

from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from rankguard._hooks.frameworks.wrapper import ModuleParameters, Replicas, Wrapper, is_expert
from rankguard._hooks.listener import TrainingListener
from rankguard._hooks.patches import Patches
from rankguard._model import reasons


def install(patches: Patches, listener: TrainingListener) -> None:
    wrappers = WeakIdKeyDictionary()

    def made(result: Any, engine: Any, /, *args: Any, **kwargs: Any) -> None:
        wrappers[engine] = wrapper = _DeepSpeed(engine)
        listener.wrapped(wrapper)

    def forward(result: Any, engine: Any, /, *args: Any, **kwargs: Any) -> None:
        if engine in wrappers:
            listener.forward_seen(wrappers[engine], (args, kwargs))

    def patch(module: Any) -> None:
        patches.observe(module.DeepSpeedEngine, "__init__", made)
        patches.observe(module.DeepSpeedEngine, "forward", forward)

    patches.when_imported("deepspeed.runtime.engine", patch)


class _DeepSpeed(Wrapper):
    name, why_no_replicas = "DeepSpeed", reasons.FULLY_SHARDED
    copies_parameters = True

    def replicas(self) -> list[Replicas]:
        if self.owner.zero_optimization_stage() > 2:
            return []
        parameters = ModuleParameters(self.module(), lambda name, each: not is_expert(each))
        return [Replicas(group, parameters) for group in self.data_groups()]

    def data_groups(self) -> list[Any]:
        # At stage 3 each parameter has its group, which may be another object for the same ranks.
        own = (vars(each).get("ds_process_group") for each in self.module().parameters())
        groups = next(own, None), vars(self.owner).get("seq_data_parallel_group")
        group = next(filter(None, groups), self.owner.data_parallel_group)
        return [] if group is None else [group]
