"""Output slots that share memory."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rankguard._call import Parts, tensors_of
from rankguard._finding import Problem
from rankguard._overlap import find_overlap

if TYPE_CHECKING:
    from rankguard._journal.plan import Plan


def find_aliased_slots(parts: Parts) -> str | None:
    """Two outputs that share memory, in words."""
    tensors = tensors_of(parts)
    if len(tensors) < 2 or not (pair := find_overlap(tensors)):
        return None
    return "two tensors" if len(parts) > 1 else f"slots {pair[0]} and {pair[1]}"


def aliased_output(plan: Plan, lost_data: bool) -> Problem:
    result = "one rank's data overwrote another's" if lost_data else "unequal data would be lost"
    return Problem(
        "aliased_output",
        "error" if lost_data else "warning",
        f"{plan.aliased} of `{plan.op.output_name}` share memory, so {result}",
        "The program passed overlapping outputs, as `[t] * n` does. Give each slot its own"
        " tensor: `[torch.empty_like(t) for _ in range(n)]`.",
    )
