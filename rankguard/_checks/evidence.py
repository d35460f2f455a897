"""What this rank knows about one call. It holds no payload, so it can wait for a batch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rankguard._call import Group, Op, Route
from rankguard._finding import Problem


@dataclass(slots=True)
class Evidence:
    op: Op
    route: Route
    group: Group
    senders: range  # Whose data each slot should hold.
    label: str = ""
    module: str = ""
    reduce_op: str = ""
    sequence: int = 0
    forms: Sequence[bytes] = ()  # How this rank reads each slot.
    precisions: Sequence[Any] = ()  # For a reduce-scatter: of each sampled position.
    aliased: str | None = None  # Which outputs share memory.
    strided: Sequence[int] = ()  # The slots that are not contiguous.


@dataclass(slots=True)
class Verdict:
    problems: list[Problem]
    unverified: str | None = None
    indistinguishable: bool = False
