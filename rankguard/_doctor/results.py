"""What the doctor found, and how it reads."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

from rankguard._base.text import byte_size, printable, short_list

Status = Literal["ok", "failed", "skipped"]

# From NVIDIA/nccl#1906. The version that fixes it is not established.
_MISORDERING_NCCL = ("2.26.2", "2.27.3")


@dataclass(frozen=True)
class Failure:
    """An op's smallest failing size, as the first rank that saw it. Sizes are bytes per rank."""

    smallest_failing_bytes: int
    largest_passing_bytes: int | None
    dtype: str
    global_rank: int
    detail: str
    recovered_ranks: tuple[int | None, ...]
    recovered_global_ranks: tuple[int | None, ...]


@dataclass(frozen=True)
class OpResult:
    op: str
    statuses: tuple[Status, ...]  # One for each of the group's sizes.
    failure: Failure | None = None
    skipped_because: str | None = None
    error: str | None = None  # What the backend raised. The group's later ops were not tried.


@dataclass(frozen=True)
class GroupResult:
    name: str
    backend: str
    global_ranks: tuple[int, ...]
    sizes: tuple[int, ...]
    ops: tuple[OpResult, ...]

    @property
    def was_tested(self) -> bool:
        """Whether some op has passed at each size."""
        return all(any(op.statuses[at] == "ok" for op in self.ops) for at in range(len(self.sizes)))


@dataclass(frozen=True)
class DoctorReport:
    versions: dict[str, str | None]
    groups: tuple[GroupResult, ...]
    notes: tuple[str, ...] = ()
    skipped_gpus: bool = False  # The job has GPUs, and none was tested.

    @property
    def ok(self) -> bool:
        """Whether every group was tested, and the GPUs if there are any, and nothing failed."""
        tested = bool(self.groups) and all(group.was_tested for group in self.groups)
        return tested and not (self.failed or self.skipped_gpus)

    def __bool__(self) -> bool:
        return self.ok

    @property
    def failed(self) -> bool:
        return any(op.failure or op.error is not None for group in self.groups for op in group.ops)

    @property
    def tested_order(self) -> bool:
        return any(len(group.global_ranks) > 1 for group in self.groups)

    @property
    def warnings(self) -> list[str]:
        nccl = self.versions.get("nccl")
        if nccl not in _MISORDERING_NCCL:
            return []
        return [
            f"NCCL {nccl} is known to misorder large all-gathers on some machines"
            " (NVIDIA/nccl#1906). Its maintainers' workaround is NCCL_ALGO=allgather:^NVLS."
        ]

    def as_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, "warnings": self.warnings, **dataclasses.asdict(self)}

    def __str__(self) -> str:
        lines = [", ".join(f"{name} {v or 'not present'}" for name, v in self.versions.items())]
        for group in self.groups:
            lines += ["", *_table(group), *_explanations(group)]
        lines += ["", *self.notes, *(f"Warning: {warning}" for warning in self.warnings)]
        return "\n".join(map(printable, [*lines, self._verdict()]))

    def _verdict(self) -> str:
        if self.failed:
            return "FAILED: do not trust collectives on these nodes."
        if self.skipped_gpus:
            return "No verdict: gloo passed, but the GPUs were not tested."
        if not self.ok:
            untested = sorted({group.backend for group in self.groups if not group.was_tested})
            return f"No verdict: {' and '.join(untested) or 'the backend'} could not be tested."
        if not self.tested_order:
            return "No verdict on order: that takes two ranks or more."
        return "Passed: every byte arrived in its place."


def _table(group: GroupResult) -> list[str]:
    rows = [["bytes per rank", *map(byte_size, group.sizes)]]
    rows += [[op.op, *(s.upper() if s == "failed" else s for s in op.statuses)] for op in group.ops]
    title = f"{group.name} on {group.backend}, global ranks {short_list(group.global_ranks)}"
    return [title, *(f"  {row[0]:<33}" + "".join(f"{c:>11}" for c in row[1:]) for row in rows)]


def _explanations(group: GroupResult) -> list[str]:
    lines = []
    for op in group.ops:
        if failure := op.failure:
            passing = failure.largest_passing_bytes
            lines.append(
                f"  {op.op} fails from {failure.smallest_failing_bytes:,} bytes per rank"
                f" ({failure.dtype})" + (f", and passes at {passing:,}" if passing else "")
            )
            lines.append(f"    on global rank {failure.global_rank}: {failure.detail}")
            if len(failure.recovered_global_ranks) > 1:
                shown = ["?" if rank is None else rank for rank in failure.recovered_global_ranks]
                lines.append(f"    global ranks by slot: {short_list(shown)}")
        if op.error is not None:
            lines.append(f"  {op.op} raised an error, so nothing more was tried: {op.error}")
        if op.skipped_because:
            lines.append(f"  {op.op} skipped: {op.skipped_because}")
    return lines
