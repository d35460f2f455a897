"""Whether the calls that paired up were meant for each other, by their labels."""

from __future__ import annotations

from rankguard._checks.evidence import Evidence
from rankguard._finding import Problem
from rankguard._tags.layout import Tags, fit_label, fit_module, read_text
from rankguard._text import first_few


def check_labels(evidence: Evidence, tags: Tags) -> list[Problem]:
    label = fit_label(evidence.label)
    if tags.labels.count(label) != len(tags.labels):
        others = [
            (s, text) for s, text in zip(tags.senders, tags.labels, strict=True) if text != label
        ]
        remedy = (
            "The program's ranks make these calls in different orders. Give them one order: loop"
            " over `sorted(keys)`, with the same keys on every rank."
        )
        return [_problem(evidence, "label", evidence.label, others, remedy)]

    # A rank may stand in for FSDP with calls of its own, so a missing name is no mismatch.
    agreeing = {fit_module(evidence.module), fit_module("")}
    if evidence.module and not agreeing.issuperset(tags.modules):
        pairs = zip(tags.senders, tags.modules, strict=True)
        others = [(sender, text) for sender, text in pairs if text not in agreeing]
        remedy = (
            "The program's ranks ran different modules, so their shards were mixed. Every rank"
            " must run the same sharded modules in the same order, or shard their parent only."
        )
        return [_problem(evidence, "FSDP module", evidence.module, others, remedy)]
    return []


def _problem(
    evidence: Evidence, noun: str, mine: str, others: list[tuple[int, bytes]], remedy: str
) -> Problem:
    def name(text: str) -> str:
        return f"{noun} {text!r}" if text else f"no {noun}"

    theirs = first_few(
        others, lambda other: f"{evidence.group.describe(other[0])} has {name(read_text(other[1]))}"
    )
    return Problem("label_mismatch", "error", f"this rank has {name(mine)}; {theirs}", remedy)
