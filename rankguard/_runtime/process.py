"""The real process around the protocol: what the audit sees of it, and does to it."""

from __future__ import annotations

import math
import os
import socket
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from rankguard._hangs.failure import Failure
from rankguard._hangs.meeting import Meeting
from rankguard._hangs.stall_clock import DEFAULT_STALL_SECONDS
from rankguard._hooks.threads import read_threads, waiting_since
from rankguard._logging import log
from rankguard._logging.internal_errors import log_internal_errors
from rankguard._logging.log_context import current_step
from rankguard._model.description import KILLED, DeviceWait, Launched, Position, Threads
from rankguard._model.ending import Ending
from rankguard._model.finding import Problem, error_for
from rankguard._model.notice import STALL, Notice
from rankguard._model.site import Site
from rankguard._model.status import RankStatus
from rankguard._record.group import GroupState
from rankguard._record.record import Record
from rankguard._report.callbacks import AT_EXIT
from rankguard._report.last_calls import LastCalls, read_position
from rankguard._report.ledger import Entry
from rankguard._report.local_files import has_died, is_first_on_host, mark_as_stopped
from rankguard._report.reporter import ANY_GROUP, reporter
from rankguard._runtime.respond import conclude
from rankguard._runtime.timeline import Timeline

_RELIST_SECONDS = 60.0
_MOST_IN_A_STATUS, _LONGEST_HEADLINE = 8, 200


class Process:
    """The `Host` of a real job."""

    def __init__(
        self,
        last_calls: LastCalls,
        timeline: Timeline,
        warn_inactive: Callable[[str, Site, GroupState], None],
        is_first_to: Callable[[str], bool],
    ) -> None:
        self._last_calls, self.warn_inactive = last_calls, warn_inactive
        self.is_first_to, self._timeline = is_first_to, timeline
        self.released_bytes = 0
        self._neighbours: dict[int, str] = {}
        self._endings: dict[int, Ending | None] = {}
        self._relist_at = 0.0
        self.ending: Ending | None = None
        self.is_excused = False
        self._failure_stands: bool | None = None  # None until there has been one.

    def note_ending(self, ending: Ending) -> None:
        self.ending = ending
        self._last_calls.note_ending(ending)

    def note_excuse(self, is_excused: bool) -> None:
        self.is_excused = is_excused
        self._last_calls.note_excuse(is_excused)

    def excuse_the_dead(self) -> None:
        for rank, position in self.neighbours().items():
            if position.state == KILLED:
                mark_as_stopped(self._neighbours[rank])

    def identify(self, position: Position) -> None:
        position.host, position.pid = socket.gethostname(), os.getpid()
        position.step, position.ending = current_step(), self.ending
        position.is_excused = self.is_excused or self._last_calls.was_stopped

    def add_findings_and_pace(self, status: RankStatus) -> None:
        ledger, status.seconds_per_step = reporter.ledger, self._timeline.meter.seconds_per_step
        entries = [entry for entry in list(ledger.entries.values()) if not entry.ignored]
        if reporter.stall is not None:
            entries.append(Entry(replace(reporter.stall, kind=STALL, severity="warning"), False, 1))
        status.findings = list(map(_brief, entries[:_MOST_IN_A_STATUS]))
        notices = [each for each in ledger.notices if each.kind != STALL and not each.withdrawal]
        status.notices = [
            {"kind": n.kind, "headline": n.headline} for n in notices[:_MOST_IN_A_STATUS]
        ]

    def is_first_on_host(self, act: str) -> bool:
        path = self._last_calls.path
        return path is None or is_first_on_host(path, act)

    def report_failure(self, failure: Failure, speaks: Callable[[], bool]) -> bool:
        if self._failure_stands is None:
            finding = failure.finding
            site = Site(finding.site, finding.via)
            self._failure_stands = reporter.report(finding, site, speaks())
        return self._failure_stands

    def conclude(self, record: Record, state: GroupState) -> None:
        conclude(record, state)

    def give_notice(self, notice: Notice) -> None:
        reporter.give_notice(notice)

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
            reporter.keep(Notice(STALL, notice, finding.detail, {"culprits": finding.culprits}))
            with log_internal_errors:
                log.stall(notice, replace(finding, kind=STALL, severity="warning"))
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
            reporter.withdraw(STALL, "stall_withdrawn", notice)

    def give_up(self) -> None:
        if reporter.settings.on_hang != "exit":
            return
        try:
            reporter.confirm_stall()
            reporter.job_ended()
            if self.is_first_to("say why the ranks exit"):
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
        meeting = self.meeting
        return self._last_calls.read() + ([] if meeting is None else [meeting.launched])

    @property
    def meeting(self) -> Meeting | None:
        return self._timeline.meeting

    def device_wait(self) -> DeviceWait | None:
        return self._timeline.marks.first_pending()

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
        found = {rank: read_position(path) for rank, path in self._neighbours.items()}
        positions = {rank: position for rank, position in found.items() if position is not None}
        for rank, position in positions.items():  # A signal shows only until the parent asks.
            position.ending = self._endings[rank] = position.ending or self._endings.get(rank)
        return positions

    def _list_neighbours(self) -> None:
        self._neighbours = self._last_calls.neighbours()
        self._relist_at = time.monotonic() + _RELIST_SECONDS


def _brief(entry: Entry) -> dict[str, object]:
    fields = "kind", "severity", "op", "site", "step", "culprits"
    headline = entry.first.detail.partition("\n")[0].removesuffix(":")[:_LONGEST_HEADLINE]
    return {name: getattr(entry.first, name) for name in fields} | {"headline": headline}


def _with_parting(problem: Problem, state: GroupState) -> Problem:
    if state.parted_at_batch and problem.kind in ("call_mismatch", "hang"):
        return replace(problem, detail=f"{problem.detail}\n{state.parted_at_batch}")
    return problem
