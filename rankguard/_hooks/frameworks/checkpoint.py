"""Tells of the saves of `torch.distributed.checkpoint`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from rankguard._hooks.patches import Patches


def observe_saves(patches: Patches, tell: Callable[[Mapping[str, Any], Any], None]) -> None:
    """`tell` gets the flattened state and the group, if the ranks saved one checkpoint together."""

    def patch(module: Any) -> None:
        from torch.distributed.checkpoint._nested_dict import flatten_state_dict

        signature = inspect.signature(module._save_state_dict)

        def saved(result: Any, /, *args: Any, **kwargs: Any) -> None:
            given = signature.bind(*args, **kwargs).arguments
            planner = given.get("planner")  # One of the program's may keep every rank's values.
            is_default = planner is None or type(planner) is module.DefaultSavePlanner
            if is_default and given.get("use_collectives", True) and not given.get("no_dist"):
                tell(flatten_state_dict(given["state_dict"])[0], given.get("process_group"))

        patches.observe(module, "_save_state_dict", saved)

    patches.when_imported("torch.distributed.checkpoint.state_dict_saver", patch)
