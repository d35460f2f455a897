"""Whether each slot is read with the dtype and shape that its sender meant."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rankguard._base.text import first_few
from rankguard._model.finding import Problem, Severity
from rankguard._record.meta import TensorMeta, squeezed

if TYPE_CHECKING:
    from rankguard._checks.tags import Tags
    from rankguard._record.plan import Plan

Difference = tuple[int, TensorMeta, TensorMeta]


def check_metas(plan: Plan, tags: Tags) -> list[Problem]:
    if tags.metas == plan.slot_metas:
        return []
    differences = [
        (sender, TensorMeta(*sent), read)
        for sender, sent, read in zip(plan.senders, tags.metas, plan.slot_metas, strict=True)
        if sent != read
    ]
    reshapes = plan.op.may_reshape and any(d[0] == plan.group.rank for d in differences)
    # Nothing is misread in an empty chunk.
    differences = [d for d in differences if d[1].nbytes or d[2].nbytes]
    dtypes = [d for d in differences if d[1].dtype != d[2].dtype]
    if dtypes:
        remedy = "Convert to one dtype on all ranks before the call, as in `x.to(torch.float32)`."
        return [_problem(plan, "dtype", "error", dtypes, remedy)]
    sizes = [d for d in differences if d[1].nbytes != d[2].nbytes]
    if sizes:
        remedy = (
            "Pad to one shape, or exchange the sizes first. `rankguard.gather_with_rank` takes"
            " shapes that differ."
        )
        return [_problem(plan, "shape", "error", sizes, remedy)]
    layouts = [d for d in differences if _is_another_layout(d[1].shape, d[2].shape)]
    if layouts and not reshapes:
        remedy = "The elements are read in another layout. Use one shape on all ranks."
        return [_problem(plan, "shape", "warning", layouts, remedy)]
    return []


def _is_another_layout(sent: str, read: str) -> bool:
    """A flat shape fits any other of its size."""
    return "x" in sent and "x" in read and squeezed(sent) != squeezed(read)


def _problem(
    plan: Plan, field: str, severity: Severity, differences: list[Difference], remedy: str
) -> Problem:
    def describe(difference: Difference) -> str:
        sender, sent, read = difference
        return (
            f"{plan.group.describe(sender)} sent {field} {getattr(sent, field)},"
            f" which this rank reads as {getattr(read, field)}"
        )

    blame = f"The program's ranks disagree about the {field}. "
    return Problem(f"{field}_mismatch", severity, first_few(differences, describe), blame + remedy)
