"""The one place where this process's findings and counts are kept, logged and saved."""

from __future__ import annotations

import dataclasses
import os
import platform
import socket
import sys
import threading
import time
from collections.abc import Callable, Collection
from functools import lru_cache
from typing import Any

from rankguard._base.exit import final_status
from rankguard._logging import log
from rankguard._logging.internal_errors import log_internal_errors
from rankguard._logging.log_context import copy_log_context, decode_log_context
from rankguard._model.call import Group
from rankguard._model.finding import LOGGED_ONCE, Finding, Problem, RankGuardError
from rankguard._model.notice import Notice
from rankguard._model.settings import Settings
from rankguard._model.site import Site
from rankguard._report.callbacks import Callback, Callbacks
from rankguard._report.ledger import Ledger, Stats, Tally, next_serial
from rankguard._report.report_file import REFRESH_SECONDS, ReportFile
from rankguard._report.summary import print_summary
from rankguard._version import VERSION

_MAY_BE_CAUGHT = "hang", "rank_failed"

# In `unraised`, the key of an error that any group's next collective raises.
ANY_GROUP = object()


class Reporter:
    def __init__(self) -> None:
        self.settings = Settings()
        self.callbacks = Callbacks()
        self.start_over()

    def start_over(self) -> None:
        """Also for a forked child, which must not repeat its parent's findings."""
        self.ledger = Ledger()
        self.callbacks.start_over()
        # While a job is audited, this logs a finding unless another rank has logged the same.
        self.log_once: Callable[[Finding], None] = log.finding
        self._lock = threading.RLock()
        self._identity: dict[str, Any] = {}
        self._file: ReportFile | None = None
        self._saved: Stats | None = None
        self._started = self._saved_at = self._refresh_at = 0.0
        self._ended = self.has_crashed = False
        self._summarised: Stats | None = None
        self.unraised: dict[object, RankGuardError] = {}  # By group. They outlive it.
        self.stall: Finding | None = None  # What the open stall is, if the process ends now.
        self._stalled_threads: Collection[int] = ()
        # A `hang` or a `rank_failed` whose exception the program may catch. It is a warning, but
        # the report file has it as an error until the program is seen to go on.
        self.failed_wait: Finding | None = None

    def configure(self, settings: Settings) -> None:
        self.settings = settings
        log.use_format(settings.log_format)
        self.save()

    def job_started(self, rank: int, world_size: int, torch_version: str) -> None:
        self._identity = {
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "rank": rank,
            "world_size": world_size,
            "started": time.time(),
            "jobs": self._identity.get("jobs", 0) + 1,
            "versions": {
                "rankguard": VERSION,
                "torch": torch_version,
                "python": platform.python_version(),
            },
        }
        self._ended, self._started = False, time.monotonic()
        self.save()
        self.callbacks.start()

    def add_callback(self, callback: Callback) -> None:
        self.callbacks.add(callback)
        if self._identity:  # A thread would be in the way of a process that has yet to fork.
            self.callbacks.start()

    @property
    def path(self) -> str | None:
        """Of this process's report file."""
        return None if self._file is None else os.path.abspath(self._file.path)

    def note_job(self, name: str, last_calls: str | None) -> None:
        self._identity |= {"job": name, "last_calls": last_calls}
        self.save()

    def job_ended(self) -> None:
        self._ended, self.log_once = True, log.finding
        self.save()

    def summarise(self) -> None:
        """At destroy, since a worker may be killed next, and at exit if there is news by then."""
        stats = self.ledger.stats()  # That a warning has become an error is no news.
        stats = dataclasses.replace(stats, errors=stats.errors + stats.warnings, warnings=0)
        if self._identity and stats != self._summarised:
            self._summarised = stats
            rank, size = self._identity["rank"], self._identity["world_size"]
            print_summary(self.ledger, rank, size, self.settings.chaos)

    def tally_for(self, group: str, site: Site, op: str) -> Tally:
        return self.ledger.tally((group, site.where, site.via, op))

    def count_unverified(self, group: str, site: Site, op: str, reason: str) -> Tally:
        """Count a call that gets no record."""
        tally = self.tally_for(group, site, op)
        tally.seen += 1
        tally.skipped[reason] += 1
        return tally

    def refresh(self) -> None:
        """Save the counts if that is due. It is for the audit's thread, about once a second."""
        now = time.monotonic()
        if self._file is None or now < self._refresh_at:
            return
        # A file that is fresh shows a reader on another host that its process is alive.
        if now >= self._saved_at + REFRESH_SECONDS or self.ledger.stats() != self._saved:
            self.save()

    def save(self) -> None:
        folder = self.settings.report
        with log_internal_errors, self._lock:
            if folder is None or not self._identity:
                self._file = None
                return
            header = self._identity | {
                "saved": time.time(),
                "settings": dataclasses.asdict(self.settings),
            }
            if self._file is None or self._file.folder != folder:
                self._file = ReportFile(folder, header)
            self._file.header = header
            summary = {"crashed": self.has_crashed} if self._ended else None
            failed, ledger = self.failed_wait, self.ledger
            entries = ledger.entries if failed is None else ledger.entries_with_error(failed)
            self._saved = ledger.stats()
            self._file.refresh(list(entries.values()), ledger, self.stall, summary)
            # A job that is killed young still leaves its counts.
            now = self._saved_at = time.monotonic()
            self._refresh_at = now + min((now - self._started) / 2, REFRESH_SECONDS)

    def finding_for(
        self,
        problem: Problem,
        op: str,
        site: Site,
        group: Group | None,
        context: str | None = None,
        **fields: Any,
    ) -> Finding:
        """`context` is the log context of the call. Without it, this thread is making the call."""
        ranks = global_ranks = None
        if group is not None and problem.recovered_ranks is not None:
            ranks, global_ranks = _rank_lists(problem.recovered_ranks, group.global_ranks)
        step, variables = decode_log_context(copy_log_context() if context is None else context)
        return Finding(
            problem.kind,
            problem.severity,
            op,
            site.where,
            problem.detail,
            problem.remedy,
            via=site.via,
            group=group.name if group else None,
            rank=group.rank if group else None,
            global_rank=group.global_ranks[group.rank] if group else self._identity.get("rank"),
            host=socket.gethostname(),
            time=time.time(),
            recovered_ranks=ranks,
            recovered_global_ranks=global_ranks,
            context=variables,
            step=step if problem.step is None else problem.step,
            culprits=problem.culprits,
            stack=site.short_stack,
            last_calls=problem.last_calls,
            **fields,
        )

    def report(
        self, finding: Finding, site: Site, logged: bool = True, serial: int | None = None
    ) -> bool:
        """Returns whether the finding stands, and is not one that the user ignores."""
        ignored = self.settings.ignores(finding.kind, site)
        with self._lock:
            entry = self.ledger.add(finding, ignored, next_serial() if serial is None else serial)
            is_first = entry.count == 1
            if finding.kind in _MAY_BE_CAUGHT and (finding.severity, ignored) == ("warning", False):
                self.failed_wait = finding
                self.save()
            elif is_first and self._file is not None:
                with log_internal_errors:
                    self._file.append(entry)
        if is_first and not ignored:
            with log_internal_errors:
                self.callbacks.send(finding)
        if is_first and logged and not ignored:
            with log_internal_errors:  # Outside the lock: a handler may wait for the program.
                write = self.log_once if finding.kind in LOGGED_ONCE else log.finding
                write(finding)
        return not ignored

    def keep(self, notice: Notice) -> None:
        """For a notice that this rank logs."""
        with self._lock:
            self.ledger.add_notice(notice)
        self.save()

    def withdraw(self, kind: str, event: str, why: str) -> None:
        """The latest notice of a kind no longer holds."""
        for notice in [each for each in self.ledger.notices if each.kind == kind][-1:]:
            notice.withdrawal = notice.withdrawal or why
        self.save()
        with log_internal_errors:
            log.warning(event, why)

    def give_notice(self, notice: Notice) -> None:
        """A rank logs one of each kind. A later one takes its place in the report."""
        if self.settings.ignores(notice.kind, Site(notice.site)):
            return
        for at, earlier in enumerate(self.ledger.notices):
            if earlier.kind == notice.kind:
                self.ledger.notices[at] = dataclasses.replace(notice, time=earlier.time)
                return
        self.keep(notice)
        with log_internal_errors:
            log.told(notice)

    def note_progress(self) -> None:
        """A call has completed, or the job is being ended. That may be part of a failure."""
        if self.failed_wait and sys.exc_info()[0] is None and not final_status():
            self.failed_wait = None
            self.save()

    def process_ending(self) -> None:
        """A failed wait that ends the process is an error after all."""
        failed, self.failed_wait = self.failed_wait, None
        if failed is not None and self.has_crashed:
            with self._lock:
                error = self.ledger.make_error(failed)
            self.callbacks.send(error)
        if failed is not None:
            self.save()

    def raise_if_due(self, key: object) -> None:
        if key not in self.unraised or self.callbacks.is_calling:  # It is the program's to meet.
            return
        self.callbacks.wait()
        if (error := self.unraised.pop(key, None)) is not None:
            try:
                raise error
            finally:
                del error  # A cycle through the traceback would keep the payload alive.

    def set_stall(self, finding: Finding | None, threads: Collection[int] = ()) -> None:
        """Keep an open stall in the report file, where it is a finding if the process is killed."""
        if finding is not None or self.stall is not None:
            self.stall, self._stalled_threads = finding, threads
            self.save()

    def end_stall_of(self, thread: int) -> None:
        """A wait has returned. The process may end before the audit notices."""
        if thread in self._stalled_threads:
            self.set_stall(None)

    def confirm_stall(self) -> None:
        """Make the open stall a finding. It has been logged."""
        finding, self.stall = self.stall, None
        if finding is not None:
            self.report(finding, Site(finding.site, finding.via), logged=False)

    def refine(self, early: Finding, full: Finding, site: Site) -> None:
        """Replace a finding that a rank made alone, and log what the other ranks' tags add."""
        with self._lock:
            is_first = self.ledger.refine(early, full)
        if is_first:
            self.save()
            if full.detail != early.detail and not self.settings.ignores(full.kind, site):
                log.finding(full)


@lru_cache(maxsize=16)  # Repeats of a finding share these, which are as long as the group.
def _rank_lists(
    ranks: tuple[int | None, ...], global_ranks: tuple[int, ...]
) -> tuple[tuple[int | None, ...], tuple[int | None, ...]]:
    return ranks, tuple(None if rank is None else global_ranks[rank] for rank in ranks)


reporter = Reporter()
os.register_at_fork(after_in_child=reporter.start_over)
