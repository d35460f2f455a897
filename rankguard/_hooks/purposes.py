"""What torch's own calls are for, in words that a user can find in the program."""

from __future__ import annotations

from collections.abc import Sequence

from rankguard._model.site import BUFFER_SYNC

_DDP = "torch.nn.parallel.distributed"
_C10D = "torch.distributed.distributed_c10d"
_FSDP1 = "torch.distributed.fsdp._runtime_utils"
_FSDP2 = "torch.distributed.fsdp._fully_shard._fsdp_collectives"
# A module and a function on the stack. The first that is there names the call.
_PURPOSES = (
    ("torch.distributed.algorithms.join", "__exit__", "Join's stand-in call"),
    (_DDP, "__init__", "DDP's first sync, in its constructor"),
    (_DDP, "_sync_buffers", BUFFER_SYNC),
    (_DDP, "_pre_forward", "DDP's bookkeeping in forward()"),
    ("torch.nn.modules._functions", "forward", "SyncBatchNorm's statistics in forward()"),
    ("torch.nn.modules._functions", "backward", "SyncBatchNorm's gradients in backward()"),
    (_FSDP2, "foreach_all_gather", "FSDP's gather of weights"),
    (_FSDP2, "foreach_reduce", "FSDP's reduction of gradients"),
    (_FSDP1, "_unshard", "FSDP's gather of weights"),
    (_FSDP1, "_post_backward_hook", "FSDP's reduction of gradients"),
    ("torch.distributed.checkpoint.state_dict_saver", "_save_state_dict", "a checkpoint's save"),
    ("torch.distributed.checkpoint.state_dict_loader", "_load_state_dict", "a checkpoint's load"),
    ("torch.distributed.optim.zero_redundancy_optimizer", "_sync_params", "ZeRO's sync of weights"),
    *((_C10D, name, name) for name in ("all_gather_object", "gather_object")),
    *((_C10D, name, name) for name in ("broadcast_object_list", "scatter_object_list")),
)


def purpose_of(functions: Sequence[tuple[str, str]]) -> str:
    """`functions` are the modules and names on a stack. It is "" for the program's own call."""
    return next((text for module, name, text in _PURPOSES if (module, name) in functions), "")
