"""Whether each slot is read with the dtype and shape that its sender meant."""

from __future__ import annotations

from rankguard._checks.evidence import Evidence
from rankguard._finding import Problem, Severity
from rankguard._tags.layout import Form, Tags, read_form
from rankguard._text import first_few

Difference = tuple[int, Form, Form]


def check_forms(evidence: Evidence, tags: Tags) -> list[Problem]:
    if tags.forms == tuple(evidence.forms):
        return []
    differences = [
        (sender, read_form(sent), read_form(read))
        for sender, sent, read in zip(tags.senders, tags.forms, evidence.forms, strict=True)
        if sent != read
    ]
    reshapes = evidence.op.may_reshape and any(d[0] == evidence.group.rank for d in differences)
    # Nothing is misread in an empty chunk.
    differences = [d for d in differences if d[1].nbytes or d[2].nbytes]
    dtypes = [d for d in differences if d[1].dtype != d[2].dtype]
    if dtypes:
        remedy = "Convert to one dtype on all ranks before the call, as in `x.to(torch.float32)`."
        return [_problem(evidence, "dtype", "error", dtypes, remedy)]
    sizes = [d for d in differences if d[1].nbytes != d[2].nbytes]
    if sizes:
        remedy = (
            "Pad to one shape, or exchange the sizes first. `rankguard.gather_with_rank` takes"
            " shapes that differ."
        )
        return [_problem(evidence, "shape", "error", sizes, remedy)]
    if differences and not reshapes:
        remedy = "The elements are read in another layout. Use one shape on all ranks."
        return [_problem(evidence, "shape", "warning", differences, remedy)]
    return []


def _problem(
    evidence: Evidence, field: str, severity: Severity, differences: list[Difference], remedy: str
) -> Problem:
    def describe(difference: Difference) -> str:
        sender, sent, read = difference
        return (
            f"{evidence.group.describe(sender)} sent {field} {getattr(sent, field)},"
            f" which this rank reads as {getattr(read, field)}"
        )

    blame = f"The program's ranks disagree about the {field}. "
    return Problem(f"{field}_mismatch", severity, first_few(differences, describe), blame + remedy)
