"""What the protocol asks of the process that it runs in. A simulation brings its own."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Protocol

from rankguard._deep.evidence import Evidence
from rankguard._description import Description, Launched, Position, Threads
from rankguard._finding import Problem
from rankguard._journal.group import GroupState
from rankguard._journal.record import Record
from rankguard._site import Site


class Outcomes(Protocol):
    """What becomes of the protocol's results."""

    def conclude(self, record: Record, state: GroupState) -> None:
        """Close a record that has an answer."""

    def release(self, record: Record) -> None:
        """The audit holds the record no longer."""

    def counted(self) -> None:
        """Some calls have been counted as paired."""

    def warn_inactive(self, op: str, site: Site, state: GroupState) -> None: ...

    def report(
        self, problem: Problem, call: Description, state: GroupState, number: int, logs: bool
    ) -> bool:
        """Make a finding. Returns whether it stands, and is not one that the user ignores."""

    def report_evidence(
        self, problem: Problem, evidence: Evidence, state: GroupState, logs: bool
    ) -> None:
        """Make a finding of a deep check."""

    def open_stall(
        self,
        problem: Problem,
        launched: Launched,
        state: GroupState,
        threads: Collection[int],
        notice: str | None,
    ) -> bool:
        """Keep the `hang` that it would be until a wait of `threads` returns, and log any `notice`.

        Returns whether it stands.
        """

    def give_hang(self, logs: bool, calls_back: bool) -> None:
        """The open stall cannot end, or the process is about to. Do not keep its `hang` back."""

    def close_stall(self, notice: str | None) -> None: ...

    def give_up(self) -> None:
        """The program's wait is hopeless. End the process, if the user wants that."""


class Program(Protocol):
    """What the audit can see of its own process, and of the others on its host."""

    def stall_seconds(self, state: GroupState) -> float:
        """How long a wait on that group may be before it is a stall."""

    def last_calls(self) -> list[Launched]: ...

    def threads(self, calls: Sequence[Launched]) -> Threads: ...

    def waiting_since(self) -> dict[int, float]:
        """For each thread that is in a wait which we hook: when that began. It is cheap.

        Polling comes under `UNKNOWN_THREAD`.
        """

    def dead_neighbours(self) -> list[int]:
        """The ranks on this host that have died. It is cheap."""

    def neighbours(self) -> dict[int, Position]:
        """The other ranks on this host, as their files show them."""
