"""Receives the events of jobs, groups and meshes, and settles what is open when they end."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from rankguard import _reasons as reasons
from rankguard._call import Group
from rankguard._chaos.observations import start_observing
from rankguard._checks.rank_order import check_group_order, check_mesh_order
from rankguard._finding import Problem
from rankguard._guard.calls import CallGuard
from rankguard._guard.flights import Flights
from rankguard._guard.job import Job
from rankguard._guard.lane import Lane
from rankguard._guard.outbox import Outbox
from rankguard._intercept import backends
from rankguard._intercept.devices import capturing_graph
from rankguard._intercept.groups import can_keep_rank_order
from rankguard._intercept.runtime import no_torch_modes
from rankguard._reporting.internal_errors import log_internal_errors
from rankguard._reporting.reporter import reporter
from rankguard._site import Site
from rankguard._tags.host_channel import keep_forever

# How long an ending process waits for tags from ranks that have not ended yet.
_GRACE_SECONDS = 2.0
# How long `enable()` in a running job waits for the other ranks, so that they can agree at once.
_ARMING_SECONDS = 10.0


class Lifecycle:
    def __init__(self, calls: CallGuard, before_job: Callable[[], bool]) -> None:
        """`before_job` reads the settings afresh, and says whether the guard is still on."""
        self._calls, self._before_job = calls, before_job

    def job_starting(self, store: Any, rank: int, size: int) -> None:
        if self._before_job():
            self._start(store, rank, size, late=False)

    def join_unannounced(self) -> None:
        with log_internal_errors:
            reporter.job_started(dist.get_rank(), dist.get_world_size(), torch.__version__)

    @property
    def needs_arming(self) -> bool:
        job = self._calls.job
        return job.roster is None or any(lane.outvoted for lane in job.lanes())

    def arm(self) -> None:
        """Start guarding a running job. All ranks call this at the same point."""
        self.leave()
        self._start(backends.default_store(), dist.get_rank(), dist.get_world_size(), late=True)
        job = self._calls.job
        with log_internal_errors, no_torch_modes():
            if job.roster is not None and dist.get_backend() != "fake":
                job.roster.await_everyone(_ARMING_SECONDS)
            for group in backends.registered_groups():
                job.open_lanes(group, None, just_created=False)

    def configure_chaos(self) -> None:
        with log_internal_errors:
            self._calls.job.configure_chaos(reporter.settings)

    def leave(self) -> None:
        """Stop guarding a job that goes on."""
        roster = self._calls.job.roster
        self._end(None)
        if roster is not None:
            roster.withdraw()

    def group_created(self, process_group: Any, global_ranks: Sequence[int]) -> None:
        with log_internal_errors, no_torch_modes():
            self._calls.job.open_lanes(process_group, global_ranks, just_created=True)

    def group_ending(self, process_group: Any | None) -> None:
        for outbox in self._end(process_group):
            outbox.responder.raise_if_due()

    def process_exiting(self) -> None:
        # NCCL lanes stay open: a later exit handler may still make a call that its peers tag.
        self._settle(self._calls.job.lanes(), lambda lane: lane.kind == "gloo")
        reporter.job_ended()

    def forked(self) -> None:
        keep_forever((self._calls.job, self._calls.flights))  # Their threads did not come along.
        self._calls.job, self._calls.flights = Job(), Flights()

    def flush(self) -> None:
        lanes = self._calls.job.lanes()
        outboxes = [lane.outbox for lane in lanes if lane.outbox is not None]
        with log_internal_errors, no_torch_modes():
            sent = []
            for lane in lanes:
                with lane.launching:
                    if lane.outbox is not None:
                        sent.append((lane.outbox, lane.outbox.send_all(asynchronous=True)))
            for outbox, exchanges in sent:
                outbox.await_all(exchanges)
        self.poll()
        reporter.save()
        for outbox in outboxes:
            outbox.responder.raise_if_due()

    def poll(self) -> None:
        with log_internal_errors, no_torch_modes():
            if not capturing_graph("cuda" if torch.cuda.is_initialized() else "cpu"):
                self._calls.flights.sweep()
                for lane in self._calls.job.lanes():
                    if lane.outbox is not None:
                        lane.outbox.poll()

    def ranks_requested(
        self, op: str, process_group: Any, asked: Sequence[int], site: Site
    ) -> None:
        group = backends.describe(process_group)
        problem = check_group_order(op, asked, group.global_ranks, can_keep_rank_order())
        _warn(problem, op, site, group)

    def mesh_created(self, dimensions: Sequence[tuple[str, Any, list[int]]], site: Site) -> None:
        for name, process_group, asked in dimensions:
            group = backends.describe(process_group)
            self._calls.job.mesh_groups.add(group.name)
            problem = check_mesh_order(name, asked, group.global_ranks, can_keep_rank_order())
            _warn(problem, "DeviceMesh", site, group)

    def _start(self, store: Any, rank: int, size: int, late: bool) -> None:
        self._end(None)  # An earlier start may have failed halfway.
        with log_internal_errors, no_torch_modes():
            reporter.job_started(rank, size, torch.__version__)
            self._calls.job.announce(store, rank, size, reporter.settings, late)
            start_observing(rank)

    def _end(self, process_group: Any | None) -> list[Outbox]:
        job = self._calls.job
        lanes = job.lanes(process_group)
        outboxes = [lane.outbox for lane in lanes if lane.outbox is not None]
        self._settle(lanes, lambda lane: True)
        job.forget(process_group)
        if process_group is None:
            self._calls.job = Job()
            reporter.job_ended()
        return outboxes

    def _settle(self, lanes: list[Lane], closes: Callable[[Lane], bool]) -> None:
        with log_internal_errors, no_torch_modes():
            for flight in self._calls.flights.all():
                if flight.lane in lanes:
                    self._calls.flights.abandon(flight, reasons.NEVER_WAITED)
            healthy = {lane.outbox: lane for lane in lanes if lane.outbox and not lane.has_failed}
            for outbox, lane in healthy.items():
                # On the program's communicator, a message that no peer answers would hang it.
                if not lane.shares_communicator:
                    outbox.send_all(asynchronous=True)
            deadline = time.monotonic() + _GRACE_SECONDS
            for outbox in healthy:
                outbox.poll()
                while outbox.busy and time.monotonic() < deadline:
                    time.sleep(0.001)
                    outbox.poll()
        for lane in filter(closes, lanes):
            with log_internal_errors:
                lane.close("the guard has ended on this group")


def _warn(problem: Problem | None, op: str, site: Site, group: Group) -> None:
    if problem is not None:
        reporter.report(reporter.finding_for(problem, op, site, group), site)
