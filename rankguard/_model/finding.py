"""What the guard reports, and the exceptions that carry it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from rankguard._base.text import context_text, indented, printable, short_frame, short_site

Severity = Literal["error", "warning"]

KINDS = (
    "order_mismatch",
    "content_mismatch",
    "call_mismatch",
    "hang",
    "rank_failed",
    "label_mismatch",
    "aliased_output",
    "dtype_mismatch",
    "shape_mismatch",
    "crossed_calls",
    "read_before_wait",
    "write_before_wait",
    "reduced_twice",
    "dataset_mismatch",
    "replica_mismatch",
    "same_batch",
    "epoch_not_set",
    "non_finite",
    "partial_evaluation",
    "group_order",
    "mesh_order",
    "guard_inactive",
)
# A mistake in the program is found by many ranks and groups alike, and only the first logs it. The
# other kinds choose their speaker themselves, or show each rank's own damaged data.
LOGGED_ONCE = frozenset(KINDS) - {
    "order_mismatch",
    "content_mismatch",
    "call_mismatch",
    "hang",
    "rank_failed",
    "guard_inactive",
}
# What `rankguard compare` finds in a program's results.
MISORDERED, PADDED, REPEATED, SCALED = RESULT_KINDS = "misordered", "padded", "repeated", "scaled"
# And with `--gradients`.
WRONG_GRADIENT, MEAN_OF_MEANS = GRADIENT_KINDS = "wrong_gradient", "mean_of_means"


@dataclass(frozen=True)
class Problem:
    """What a check saw, before it is tied to a call and a process."""

    kind: str
    severity: Severity
    detail: str
    remedy: str
    recovered_ranks: tuple[int | None, ...] | None = None
    repairable: bool = False
    last_calls: tuple[dict[str, Any], ...] = ()
    culprits: tuple[int, ...] = ()
    step: int | None = None  # If it began before the call that it is tied to.


@dataclass(frozen=True)
class Verdict:
    """What the checks made of one call. It counts as verified unless `unverified` says why not."""

    problems: Sequence[Problem] = ()
    unverified: str | None = None
    indistinguishable: bool = False


@dataclass(frozen=True)
class Finding:
    """One thing that went wrong, as one rank saw it. `str()` gives the logged message."""

    kind: str
    severity: Severity
    op: str
    site: str
    detail: str
    remedy: str
    via: str | None = None
    group: str | None = None
    sequence: int | None = None
    rank: int | None = None
    global_rank: int | None = None
    host: str = ""
    time: float = 0.0
    recovered_ranks: tuple[int | None, ...] | None = None
    recovered_global_ranks: tuple[int | None, ...] | None = None
    injected: bool = False
    repaired: bool = False
    context: dict[str, Any] = field(default_factory=dict, hash=False)
    stack: tuple[str, ...] = ()
    last_calls: tuple[dict[str, Any], ...] = field(default=(), hash=False, repr=False)
    step: int | None = None  # The optimizer steps that this rank had taken.
    culprits: tuple[int, ...] = ()  # The global ranks at fault, if they are known.

    def __str__(self) -> str:
        place = [] if self.step is None else [f"step {self.step}"]
        if self.group is not None:
            place.append(f"group {self.group}")
        if self.sequence is not None:
            place.append(f"call {self.sequence}")
        who = f"rank {self.global_rank if self.rank is None else self.rank}"
        if self.rank not in (None, self.global_rank):
            who += f", global rank {self.global_rank}"
        place.append(f"{who} on {self.host}")
        marks = (" [injected]" if self.injected else "") + (" [repaired]" if self.repaired else "")
        lines = [
            f"rankguard: {self.kind}{marks}{self.op and f' in {self.op}'}"
            f" at {short_site(self.site)} ({', '.join(place)})",
            *([f"  via {short_site(self.via)}"] if self.via else []),
            *indented(self.detail, self.remedy),
            *origin_lines(self.context, self.stack),
        ]
        return "\n".join(map(printable, lines))


def origin_lines(context: Mapping[str, Any], stack: Sequence[str]) -> list[str]:
    """When and how a call came about, for the end of a message. A stack of one is the site."""
    lines = [f"  context: {context_text(context)}"] if context else []
    if len(stack) > 1:
        lines += ["  stack, innermost first:", *(f"    {short_frame(frame)}" for frame in stack)]
    return lines


def identity_of(fields: Mapping[str, Any]) -> tuple[object, ...]:
    """Equal for the repeats of a finding, which are logged once and then counted.

    `fields` are a `Finding`'s, and `ignored`. A drill, a warning, or a repaired or ignored error
    must not use up the one log line of a real error at the same place.
    """
    marks = (bool(fields.get(mark)) for mark in ("injected", "repaired", "ignored"))
    return *(fields.get(name) for name in ("kind", "severity", "op", "site", "via")), *marks


class RankGuardError(RuntimeError):
    """Raised for an error finding that the action does not allow the program to pass."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(str(finding))
        self.finding = finding

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.finding,), self.__dict__


class RankOrderError(RankGuardError):
    """The `RankGuardError` for an `order_mismatch`."""


def error_for(finding: Finding) -> RankGuardError:
    return (RankOrderError if finding.kind == "order_mismatch" else RankGuardError)(finding)
