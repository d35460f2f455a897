"""Receives the events of jobs, groups and meshes, and settles what is open when they end."""

from __future__ import annotations

import contextlib
import ctypes
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from rankguard._checks.rank_order import check_group_order, check_mesh_order
from rankguard._deep.guard import DeepGuard
from rankguard._hooks import backends
from rankguard._hooks.devices import capturing_anywhere
from rankguard._hooks.groups import can_keep_rank_order
from rankguard._hooks.launchers import Statuses
from rankguard._hooks.runtime import no_torch_modes
from rankguard._hooks.sites import find_site
from rankguard._hooks.threads import is_from_a_lost_call
from rankguard._logging.internal_errors import log_internal_errors
from rankguard._model import reasons
from rankguard._model.call import Group
from rankguard._model.finding import Problem
from rankguard._model.site import Site
from rankguard._model.syntax import SettingsError
from rankguard._record.downloads import finish_downloads
from rankguard._record.group import GroupState
from rankguard._report.reporter import ANY_GROUP, reporter
from rankguard._runs.observations import start_observing
from rankguard._runtime.calls import CallGuard
from rankguard._runtime.failing import Failing, ReadEnding
from rankguard._runtime.job import Job
from rankguard._runtime.launcher import before_workers_are_stopped
from rankguard._runtime.store_wait import watch_store_wait

_DEVICE_SECONDS = 5.0  # A device may be waiting for a late rank.


class Lifecycle:
    """The `GroupListener`, and what the public functions ask of a job."""

    def __init__(self, calls: CallGuard, before_job: Callable[[], bool]) -> None:
        """`before_job` reads the settings afresh, and says whether the guard is still on."""
        self._calls, self._before_job = calls, before_job
        self._failing = Failing()

    def job_starting(self, store: Any, rank: int, size: int) -> None:
        if self._before_job():
            self._start(store, rank, size, late=False)

    def store_connecting(
        self, host: str, port: int, rank: int, size: int
    ) -> Callable[[bool], None]:
        with contextlib.suppress(SettingsError):  # It is raised when the job starts.
            if self._before_job():
                return watch_store_wait(f"{host}:{port}", rank, size, find_site())
        return lambda has_store: None

    def meeting_starting(self, name: str, ranks: Sequence[int], timeout: float) -> None:
        self._calls.job.meeting_starting(name, ranks, timeout, find_site())

    def meeting_ended(self, error: BaseException | None) -> None:
        try:
            if is_from_a_lost_call(error):
                self._calls.lost_contact()
        finally:
            self._calls.job.timeline.meeting_ended()

    def job_shrunk(self, process_group: Any) -> None:
        self.job_starting(backends.default_store(), process_group.rank(), process_group.size())
        self._calls.job.start_audit()
        self._calls.job.open(process_group)

    def join_unannounced(self) -> None:
        with log_internal_errors:
            reporter.job_started(dist.get_rank(), dist.get_world_size(), torch.__version__)

    @property
    def needs_arming(self) -> bool:
        """Whether the running job started without this rank's guard, or without another's."""
        job = self._calls.job
        if job.audit is None or job.roster is None:
            return True
        return job.roster.is_incomplete or job.audit.has_missed_a_guard

    def end_batches(self) -> None:
        """Wait for the verdicts so far, and for the audit to learn which ranks have no guard."""
        job = self._calls.job
        with log_internal_errors:
            for state in job.states():
                state.end_batch(state.trace.launched)
            if job.audit is not None:
                job.audit.catch_up(job.states())

    def arm(self) -> None:
        """Start guarding a running job. All ranks call this at the same point."""
        self.leave()
        self._start(backends.default_store(), dist.get_rank(), dist.get_world_size(), late=True)
        with log_internal_errors:
            self._calls.job.start_audit()
            for group in backends.registered_groups():
                self._calls.job.open(group)

    def configure_chaos(self) -> None:
        with log_internal_errors:
            self._calls.job.configure_chaos()

    def configure_deep(self, is_on: bool) -> None:
        calls = self._calls
        with log_internal_errors:
            if is_on and calls.deep is None:
                calls.deep = DeepGuard(lambda: calls.job, calls.in_flight)
            elif not is_on and calls.deep is not None:
                deep, calls.deep = calls.deep, None
                deep.close()

    def leave(self) -> None:
        """Stop guarding a job that goes on."""
        self._end_job(job_goes_on=True)

    def group_created(self, process_group: Any, global_ranks: Sequence[int]) -> None:
        self._calls.job.start_audit()
        self._calls.job.open(process_group, global_ranks)

    def second_world_created(self, process_group: Any) -> None:
        if backends.uses_dispatcher(process_group):
            self._calls.job.refuse_second_world(process_group)

    def timeout_changed(self) -> None:
        for state in self._calls.job.states():
            if state.backend is not None:
                state.timeout = backends.timeout_of(state.backend)

    def timeouts_extended(self, seconds: float) -> None:
        for state in self._calls.job.states():
            is_extended = state.trace.paired <= state.extended_after
            state.extension = seconds + (state.extension if is_extended else 0)
            state.extended_after = state.trace.begun

    def group_named(self, name: object) -> Any | None:
        return self._calls.job.group_named(name)

    def group_ending(self, process_group: Any | None, may_raise: bool) -> None:
        job = self._calls.job
        states = job.states(process_group)
        reporter.note_progress()
        if process_group is None:
            self._end_job(job_goes_on=False, ending=self._failing.ending_at_destroy)
            with log_internal_errors:
                reporter.summarise()
                reporter.callbacks.wait()
        else:
            self._abandon_calls(states)
            if job.audit is not None:
                job.audit.drop(states)
            job.forget(process_group)
        for state in states:
            if may_raise:
                state.raise_if_due()
        if may_raise:
            reporter.raise_if_due(ANY_GROUP)

    def process_exiting(self) -> None:
        self._end_job(job_goes_on=False, ending=self._failing.ending_at_exit)
        self._failing.process_exiting()

    def main_thread_ended(self) -> None:
        self._failing.job_ending(self._calls.job, self._failing.ending_at_exit)

    def exit_called(self, status: int, is_final: bool) -> None:
        self._failing.exit_called(self._calls.job, status, is_final)

    def stopping_workers(self, statuses: Statuses, is_for_a_failure: bool) -> None:
        before_workers_are_stopped(statuses, is_for_a_failure)

    def forked(self) -> None:
        # The parent's threads did not come along, so these must never meet their destructors.
        kept = self._calls.job, dict(self._calls.in_flight.by_work)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))
        if self._calls.deep is not None:
            self._calls.deep.forked()
        self._calls.training.forked()
        self._failing = Failing()
        self._calls.job.last_calls.disown()
        self._calls.job = Job()
        self._calls.in_flight.by_work.clear()

    def settle(self) -> None:
        """Wait for the verdicts that are due, without waiting for a late rank or for NCCL."""
        job, batched = self._calls.job, reporter.settings.batch > 1
        with log_internal_errors:
            if self._sweep() and not batched:
                for download in filter(None, [state.last_download for state in job.states()]):
                    download.wait(_DEVICE_SECONDS)
            if job.audit is not None:
                through = {s: s.batch_end if batched else s.trace.launched for s in job.states()}
                job.audit.settle(through, all_checks=not batched)
            reporter.callbacks.wait()

    def flush(self) -> None:
        job = self._calls.job
        with log_internal_errors:
            if self._sweep():
                finish_downloads(_DEVICE_SECONDS)
            if job.audit is not None:
                job.audit.flush(job.states())
            self._calls.training.conclude()
            reporter.callbacks.wait()
        reporter.save()
        for state in job.states():
            state.end_batch(state.trace.launched)
            state.raise_if_due()
        reporter.raise_if_due(ANY_GROUP)

    def ranks_requested(
        self, op: str, process_group: Any, asked: Sequence[int], site: Site
    ) -> None:
        group = backends.describe(process_group)
        problem = check_group_order(op, asked, group.global_ranks, can_keep_rank_order())
        _warn(problem, op, site, group)

    def mesh_created(self, dimensions: Sequence[tuple[str, Any, list[int]]], site: Site) -> None:
        for name, process_group, asked in dimensions:
            group = backends.describe(process_group)
            self._calls.job.open(process_group)  # An older torch may have split it unseen.
            self._calls.job.mesh_groups.add(group.name)
            problem = check_mesh_order(name, asked, group.global_ranks, can_keep_rank_order())
            _warn(problem, "DeviceMesh", site, group)

    def _start(self, store: Any, rank: int, size: int, late: bool) -> None:
        self._end_job(job_goes_on=False)  # An earlier start may have failed halfway.
        with log_internal_errors:
            self._failing = Failing()
            reporter.job_started(rank, size, torch.__version__)
            self._calls.job.announce(store, rank, size, late)
            start_observing(rank, size)

    def _end_job(self, job_goes_on: bool, ending: ReadEnding = lambda: None) -> None:
        job = self._calls.job
        try:
            job.cancel_early_start()
            self._stop_audit(job, job_goes_on, ending)
        finally:
            self._calls.job = Job()
            job.close()
            reporter.job_ended()

    def _stop_audit(self, job: Job, job_goes_on: bool, ending: ReadEnding) -> None:
        with log_internal_errors:
            self._abandon_calls(job.states())
        with log_internal_errors:
            if job.audit is not None and not job_goes_on and _has_failed_unseen(job):
                job.audit.explain_failure()
        with log_internal_errors:
            self._failing.job_ending(job, ending)
        with log_internal_errors:
            self._calls.training.job_ending()
        with log_internal_errors:
            if job.audit is not None:
                job.audit.stop(job.states(), job_goes_on, job.hosts_store)
        with log_internal_errors:
            self._calls.training.job_ended(job_goes_on)

    def _abandon_calls(self, states: list[GroupState]) -> None:
        if self._calls.deep is not None:
            self._calls.deep.forget(states)
        for entry in self._calls.in_flight.all():
            if entry.state in states:
                self._calls.in_flight.abandon(entry, reasons.NEVER_WAITED)

    def _sweep(self) -> bool:
        """Returns False, having done nothing, while a graph is being captured."""
        if capturing_anywhere("cuda" if torch.cuda.is_initialized() else "cpu"):
            return False
        with no_torch_modes():
            self._calls.in_flight.sweep()
        return True


def _has_failed_unseen(job: Job) -> bool:
    """DDP waits in C++, so its failure shows only as the exception that ends the job."""
    error = sys.exc_info()[1] or getattr(sys, "last_value", None)
    return is_from_a_lost_call(error) and any(
        not c.call.blocking for c in job.last_calls.read()[-1:]
    )


def _warn(problem: Problem | None, op: str, site: Site, group: Group) -> None:
    if problem is not None:
        reporter.report(reporter.finding_for(problem, op, site, group), site)
