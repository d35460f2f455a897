"""Output slots that share memory."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rankguard._model.finding import Problem

if TYPE_CHECKING:
    from rankguard._record.plan import Plan


def aliased_output(plan: Plan, lost_data: bool) -> Problem:
    result = "one rank's data overwrote another's" if lost_data else "unequal data would be lost"
    return Problem(
        "aliased_output",
        "error" if lost_data else "warning",
        f"{plan.aliased} of `{plan.op.output_name}` share memory, so {result}",
        "The program passed overlapping outputs, as `[t] * n` does. Give each slot its own"
        " tensor: `[torch.empty_like(t) for _ in range(n)]`.",
    )
