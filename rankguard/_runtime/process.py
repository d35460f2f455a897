"""The real process around the protocol: what the audit sees of it, and does to it."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from rankguard._base.text import printable
from rankguard._hangs.stall_clock import DEFAULT_STALL_SECONDS
from rankguard._hooks.threads import read_threads, waiting_since
from rankguard._logging import log
from rankguard._logging.internal_errors import log_internal_errors
from rankguard._model.description import Launched, Position, Threads
from rankguard._model.finding import TRAINING_KINDS, Finding, Problem, error_for
from rankguard._model.site import Site
from rankguard._record.group import GroupState
from rankguard._record.record import Record
from rankguard._report.callbacks import AT_EXIT
from rankguard._report.last_calls import LastCalls, has_died, read_position
from rankguard._report.reporter import ANY_GROUP, reporter
from rankguard._runtime.respond import conclude

_RELIST_SECONDS = 60.0


class Process:
    """The `Host` of a real job."""

    def __init__(
        self,
        last_calls: LastCalls,
        warn_inactive: Callable[[str, Site, GroupState], None],
        is_first_to: Callable[[str], bool],
    ) -> None:
        self._last_calls, self.warn_inactive = last_calls, warn_inactive
        self.is_first_to = is_first_to
        self.released_bytes = 0
        self._neighbours: dict[int, str] = {}
        self._relist_at = 0.0

    def conclude(self, record: Record, state: GroupState) -> None:
        conclude(record, state)

    def release(self, record: Record) -> None:
        self.released_bytes += record.nbytes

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
        problem = _with_parting(problem, state)
        finding = reporter.finding_for(problem, op, site, state.group, context, sequence=sequence)
        if logs and problem.kind in TRAINING_KINDS:
            logs = self.is_first_to(act_of_logging(finding))
        stands = reporter.report(finding, site, logs)
        # The program meets a hang as torch's own error, or not at all.
        is_due = reporter.settings.action != "log" and finding.kind != "hang"
        if stands and is_due and finding.severity == "error":
            reporter.unraised.setdefault(ANY_GROUP, error_for(finding))
        return stands

    def open_stall(
        self,
        problem: Problem,
        launched: Launched,
        state: GroupState,
        threads: Collection[int],
        notice: str | None,
    ) -> bool:
        if reporter.settings.ignores(problem.kind, launched.call.site):
            return False
        site, sequence, context = state.source_of(*launched[:2])
        problem = _with_parting(problem, state)
        finding = reporter.finding_for(
            problem, launched.call.op, site, state.group, context, sequence=sequence
        )
        reporter.set_stall(finding, threads)
        if notice is not None:
            with log_internal_errors:
                log.stall(notice, replace(finding, kind="stall", severity="warning"))
        return True

    def give_hang(self, logs: bool, calls_back: bool) -> None:
        if (finding := reporter.stall) is not None:
            with log_internal_errors:
                if calls_back:
                    reporter.callbacks.send(finding)
                if logs:
                    log.finding(finding)

    def close_stall(self, notice: str | None) -> None:
        reporter.set_stall(None)
        if notice is not None:
            with log_internal_errors:
                log.warning("stall_withdrawn", notice)

    def give_up(self) -> None:
        if reporter.settings.on_hang != "exit":
            return
        try:
            reporter.confirm_stall()
            reporter.job_ended()
            log.notice("exit", "exit status 1, because RANKGUARD_ON_HANG=exit")
            self._last_calls.remove()
            reporter.callbacks.wait(AT_EXIT)
        finally:
            os._exit(1)  # The program's threads are stuck, and torch's teardown would join them.

    def stall_seconds(self, state: GroupState) -> float:
        seconds = reporter.settings.stall
        return (
            min(DEFAULT_STALL_SECONDS, state.timeout / 2)
            if seconds is None
            else seconds or math.inf
        )

    def last_calls(self) -> list[Launched]:
        return self._last_calls.read()

    def threads(self, calls: Sequence[Launched]) -> Threads:
        return read_threads(calls)

    def waiting_since(self) -> dict[int, float]:
        return waiting_since()

    def dead_neighbours(self) -> list[int]:
        if time.monotonic() >= self._relist_at:
            self._list_neighbours()
        return [rank for rank, path in self._neighbours.items() if has_died(path)]

    def neighbours(self) -> dict[int, Position]:
        self._list_neighbours()
        found = {rank: read_position(path, rank) for rank, path in self._neighbours.items()}
        return {rank: position for rank, position in found.items() if position is not None}

    def _list_neighbours(self) -> None:
        self._neighbours = self._last_calls.neighbours()
        self._relist_at = time.monotonic() + _RELIST_SECONDS


def act_of_logging(finding: Finding) -> str:
    """For `is_first_to`. Hosts may keep the program in different folders."""
    return f"log {finding.kind} {printable(os.path.basename(finding.site))}"


def _with_parting(problem: Problem, state: GroupState) -> Problem:
    if state.parted_at_batch and problem.kind in ("call_mismatch", "hang"):
        return replace(problem, detail=f"{problem.detail}\n{state.parted_at_batch}")
    return problem
