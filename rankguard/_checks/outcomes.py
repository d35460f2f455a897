"""What the checks ask of the process that they run in. A simulation brings its own."""

from __future__ import annotations

from typing import Protocol

from rankguard._finding import Problem
from rankguard._journal.group import GroupState
from rankguard._journal.record import Record
from rankguard._site import Site


class Outcomes(Protocol):
    def conclude(self, record: Record, state: GroupState) -> None:
        """Close a record that has an answer."""

    def release(self, record: Record) -> None:
        """The audit holds the record no longer."""

    def warn_inactive(self, op: str, site: Site, state: GroupState) -> None: ...

    def report(
        self,
        problem: Problem,
        op: str,
        site: Site,
        state: GroupState,
        sequence: int | None,
        context: str,
        logs: bool,
    ) -> bool:
        """Make a finding. Returns whether it stands, and is not one that the user ignores."""
