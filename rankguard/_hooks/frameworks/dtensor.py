"""A DTensor's local tensor is a replica along each mesh dimension that is placed as `Replicate`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from rankguard._hooks.patches import Patches


def is_dtensor(value: Any) -> bool:
    api = sys.modules.get("torch.distributed.tensor._api")
    return issubclass(type(value), getattr(api, "DTensor", ()))


def local_of(value: Any) -> Any:
    """This rank's part of a DTensor. Any other value is given back."""
    return value._local_tensor if is_dtensor(value) else value


def replica_groups(dtensor: Any) -> list[Any]:
    mesh = dtensor.device_mesh
    if mesh.get_coordinate() is None:  # This rank is not in the mesh.
        return []
    placements = enumerate(dtensor.placements)
    return [mesh.get_group(d) for d, each in placements if each.is_replicate() and mesh.size(d) > 1]


def observe_from_local(patches: Patches, tell: Callable[[Any], None]) -> None:
    """`tell` gets each DTensor that `from_local` makes. Dynamo knows that name, so it is left."""

    def patch(module: Any) -> None:
        patches.observe(module._FromTorchTensor, "forward", lambda made, *args, **_: tell(made))

    patches.when_imported("torch.distributed.tensor._api", patch)
