"""Puts all the hooks in place, or none."""

from __future__ import annotations

from rankguard._hooks.autograd import install_gradient_hooks
from rankguard._hooks.backward import install_backward_hook
from rankguard._hooks.bypass import install_bypass_hooks
from rankguard._hooks.devices import install_device_hooks
from rankguard._hooks.exits import install_exit_hooks
from rankguard._hooks.frameworks import ddp, deepspeed, fsdp1, fsdp2, megatron
from rankguard._hooks.fsdp import install_fsdp_labels
from rankguard._hooks.groups import install_group_hooks
from rankguard._hooks.kernels import install_kernels
from rankguard._hooks.launchers import install_launcher_hooks
from rankguard._hooks.listener import CallListener, GroupListener, TrainingListener
from rankguard._hooks.optimizers import install_optimizer_hooks
from rankguard._hooks.patches import Patches
from rankguard._hooks.runtime import below_autograd, no_torch_modes
from rankguard._hooks.windows import install_window_hooks
from rankguard._hooks.work import functional_calls_in_flight, install_work_hooks


def install_hooks(
    calls: CallListener, groups: GroupListener, training: TrainingListener
) -> Patches:
    """Raises, with torch as it was, if this version of torch lacks something that we need."""
    patches = Patches()
    try:
        with no_torch_modes(), below_autograd():
            functional_calls_in_flight()
        install_kernels(patches, calls)
        install_work_hooks(patches, calls)
        install_bypass_hooks(patches, calls)
        install_window_hooks(patches, calls)
        install_device_hooks(patches, calls)
        install_group_hooks(patches, groups)
        install_exit_hooks(patches, groups)
        install_launcher_hooks(patches, groups.stopping_workers)
        install_backward_hook(patches, calls.backward_ended)
        install_fsdp_labels(patches)
        install_gradient_hooks(patches)
        training.install(patches)
        install_optimizer_hooks(patches, training)
        for framework in (ddp, fsdp1, fsdp2, deepspeed, megatron):
            framework.install(patches, training)
    except BaseException:
        patches.undo()
        raise
    return patches
