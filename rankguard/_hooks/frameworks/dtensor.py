"""A DTensor's local tensor is a replica along each mesh dimension that is placed as `Replicate`."""

from __future__ import annotations

import sys
from typing import Any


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
