"""Whether the calls that paired up were meant for each other, by their labels."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rankguard._base.text import first_few
from rankguard._model.finding import Problem

if TYPE_CHECKING:
    from rankguard._checks.tags import Tags
    from rankguard._record.plan import Plan


def check_labels(plan: Plan, tags: Tags) -> list[Problem]:
    label, unknown = plan.label, tags.labels.count(None)
    if label is not None and tags.labels.count(label) + unknown != len(tags.labels):
        labels = zip(plan.senders, tags.labels, strict=True)
        others = [(s, text) for s, text in labels if text is not None and text != label]
        remedy = (
            "The program's ranks make these calls in different orders. Give them one order: loop"
            " over `sorted(keys)`, with the same keys on every rank."
        )
        return [_problem(plan, "label", label, others, remedy)]

    # A rank may stand in for FSDP with calls of its own, so a missing name is no mismatch.
    agreeing = {plan.module, ""}
    if plan.module and not agreeing.issuperset(tags.modules):
        pairs = zip(plan.senders, tags.modules, strict=True)
        others = [(sender, text) for sender, text in pairs if text not in agreeing]
        remedy = (
            "The program's ranks ran different modules, so their shards were mixed. Every rank"
            " must run the same sharded modules in the same order, or shard their parent only."
        )
        return [_problem(plan, "FSDP module", plan.module, others, remedy)]
    return []


def _problem(
    plan: Plan, noun: str, mine: str, others: list[tuple[int, str]], remedy: str
) -> Problem:
    def name(text: str) -> str:
        return f"{noun} {text!r}" if text else f"no {noun}"

    theirs = first_few(
        others, lambda other: f"{plan.group.describe(other[0])} has {name(other[1])}"
    )
    return Problem("label_mismatch", "error", f"this rank has {name(mine)}; {theirs}", remedy)
