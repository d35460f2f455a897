"""Tensors that are not contiguous. In some calls, gloo reads and writes them as if they were."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rankguard._record.plan import Plan


def blame_strides(plan: Plan, slots: Iterable[int], strided: Sequence[bool]) -> str | None:
    """The remedy for the first of `slots` that was sent from, or written to, a strided tensor.

    `strided` says, for each slot, whether its sender's chunk was.
    """
    op, group = plan.op, plan.group
    for slot in slots:
        if strided[slot]:
            index = f"[{group.rank}]" if op.input_name.endswith("list") else ""
            name = f"`{op.input_name}{index}` on {group.describe(plan.senders[slot])}"
            fix = "Send it as `.contiguous()`."
        elif slot in plan.strided_slots:
            index = f"[{slot}]" if op.output_name.endswith("list") else ""
            name = f"This rank's `{op.output_name}{index}`"
            fix = "Receive into a `.contiguous()` tensor, and copy from that."
        else:
            continue
        return f"{name} is not contiguous, and the backend ignores its strides. {fix}"
    return None
