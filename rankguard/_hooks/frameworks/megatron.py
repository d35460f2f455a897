"""Megatron Core's `DistributedDataParallel`, and the marks on its parameters."""

from __future__ import annotations

import sys
from typing import Any

from rankguard._hooks.frameworks.wrapper import (
    ModuleParameters,
    Replicas,
    Wrapper,
    is_expert,
    is_split,
)
from rankguard._hooks.listener import TrainingListener
from rankguard._hooks.patches import Patches


def install(patches: Patches, listener: TrainingListener) -> None:
    def made(result: Any, ddp: Any, /, *args: Any, **kwargs: Any) -> None:
        listener.wrapped(_Megatron(ddp))

    patches.when_imported(
        "megatron.core.distributed.distributed_data_parallel",
        lambda module: patches.observe(module.DistributedDataParallel, "__init__", made),
    )


class _Megatron(Wrapper):
    name, copies_parameters = "Megatron", True

    def replicas(self) -> list[Replicas]:
        # Newer versions keep the groups on the wrapper, since a program may bring its own.
        data, tensor = vars(self.owner).get("dp_cp_group"), vars(self.owner).get("tp_group")
        state = sys.modules.get("megatron.core.parallel_state")
        if data is None and state is not None and state.model_parallel_is_initialized():
            data = state.get_data_parallel_group(with_context_parallel=True)
            tensor = state.get_tensor_model_parallel_group()
        shared = ModuleParameters(self.module(), lambda name, each: not is_expert(each))
        whole = ModuleParameters(
            self.module(), lambda name, each: not (is_expert(each) or is_split(each))
        )
        replicas = Replicas(data, shared), Replicas(tensor, whole, is_data_parallel=False)
        return [each for each in replicas if each.group is not None]
