"""What the checks ask of the process that they run in. A simulation brings its own."""

from __future__ import annotations

from typing import Protocol

from rankguard._model.finding import Problem
from rankguard._model.notice import Notice
from rankguard._model.site import Site
from rankguard._record.group import GroupState
from rankguard._record.record import Record


class Outcomes(Protocol):
    def conclude(self, record: Record, state: GroupState) -> None:
        """Close a record that has an answer."""

    def release(self, record: Record) -> None:
        """The audit holds the record no longer."""

    def warn_inactive(self, op: str, site: Site, state: GroupState) -> None: ...

    def give_notice(self, notice: Notice) -> None:
        """Log it and keep it. A later one of its kind only updates it."""

    def is_first_to(self, act: str) -> bool:
        """True for one of the ranks that ask, or for any that cannot reach the others."""

    def is_first_on_host(self, act: str) -> bool:
        """True for one of this host's processes that ask. It needs no store."""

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
