"""Groups and meshes whose order is not the one that the program asked for."""

from __future__ import annotations

from collections.abc import Sequence

from rankguard._base.text import short_list
from rankguard._model.finding import Problem


def check_group_order(
    op: str, asked: Sequence[int], real: Sequence[int], can_keep_order: bool
) -> Problem | None:
    if list(asked) == list(real):
        return None
    remedy = f"`{op}` sorted the list. Read slots by `dist.get_process_group_ranks(group)`"
    if can_keep_order:
        remedy += ", or keep your order with `new_group(ranks, sort_ranks=False)`."
    else:
        remedy += ", or pass a sorted list: this version of torch cannot keep another order."
    detail = f"the program asked for {short_list(asked)}, but slots come as {short_list(real)}"
    return Problem("group_order", "warning", detail, remedy)


def check_mesh_order(
    dimension: str, asked: Sequence[int], real: Sequence[int], can_keep_order: bool
) -> Problem | None:
    if list(asked) == list(real):
        return None
    remedy = (
        "DTensor cuts shards in the mesh's order and gathers them in the group's, which scrambles"
        " them. List the ranks in ascending order along each dimension"
    )
    if can_keep_order:
        remedy += ", or use `DeviceMesh.from_group` on `new_group(ranks, sort_ranks=False)`"
    detail = (
        f"mesh dimension {dimension} has the order {short_list(asked)},"
        f" but its group has {short_list(real)}"
    )
    return Problem("mesh_order", "warning", detail, remedy + ".")
