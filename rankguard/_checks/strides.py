"""Tensors that are not contiguous. In some calls, gloo reads and writes them as if they were."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from rankguard._checks.evidence import Evidence
from rankguard._tags.layout import STRIDED


def blame_strides(evidence: Evidence, slots: Iterable[int], flags: Sequence[int]) -> str | None:
    """The remedy for the first of `slots` that was sent from, or written to, a strided tensor."""
    op, group = evidence.op, evidence.group
    for slot in slots:
        if flags[slot] & STRIDED:
            index = f"[{group.rank}]" * op.input_name.endswith("list")
            name = f"`{op.input_name}{index}` on {group.describe(evidence.senders[slot])}"
            fix = "Send it as `.contiguous()`."
        elif slot in evidence.strided:
            index = f"[{slot}]" * op.output_name.endswith("list")
            name = f"This rank's `{op.output_name}{index}`"
            fix = "Receive into a `.contiguous()` tensor, and copy from that."
        else:
            continue
        return f"{name} is not contiguous, and the backend ignores its strides. {fix}"
    return None
