"""Everything that `rankguard compare` hooks in the command's processes."""

from __future__ import annotations

from rankguard._base.startup import when_imported
from rankguard._compare.outputs import install_output_hooks
from rankguard._logging.internal_errors import log_internal_errors


def install_compare_hooks() -> None:
    install_output_hooks()
    when_imported("torch", _on_torch)


def _on_torch() -> None:
    with log_internal_errors:
        from rankguard._compare.gathers import GatherHooks
        from rankguard._compare.samplers import SamplerHooks
        from rankguard._compare.trial import Trial
        from rankguard._hooks.patches import Patches

        trial, patches = Trial.of_this_run(), Patches()
        GatherHooks(trial).install(patches)
        SamplerHooks(trial).install(patches)
