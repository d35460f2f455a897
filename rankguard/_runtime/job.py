"""This process's part in one job, from `init_process_group` to `destroy_process_group`."""

from __future__ import annotations

import os
import socket
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any

import torch.distributed as dist
import xxhash

from rankguard._base.signals import is_interruption
from rankguard._base.text import first_line
from rankguard._base.threads import Alarm
from rankguard._chaos.injector import Injector, start_injector
from rankguard._checks.outcomes import Outcomes
from rankguard._checks.settings import AT_FIRST_CALL, AT_FIRST_STEP, submit_settings
from rankguard._exchange import budget
from rankguard._exchange.roster import Roster
from rankguard._hangs.meeting import Meeting, start_meeting
from rankguard._hooks import backends
from rankguard._hooks.rules import FAKE, GLOO, RECONFIGURABLE, kind_of
from rankguard._hooks.stores import is_placeholder, may_host_store, store_in
from rankguard._logging.internal_errors import log_internal_errors
from rankguard._logging.log_context import current_step
from rankguard._model import reasons
from rankguard._model.call import Group
from rankguard._model.finding import Problem
from rankguard._model.site import Site
from rankguard._pace.meter import Meter
from rankguard._record.group import GroupState
from rankguard._record.traffic import traffic
from rankguard._report.last_calls import LastCalls
from rankguard._report.local_files import Label
from rankguard._report.reporter import reporter
from rankguard._runtime.thread import Audit
from rankguard._runtime.timeline import Timeline

_NO_STORE = (
    "the job has no store through which ranks could compare their calls, and RANKGUARD_STORE"
    " names no folder for one"
)
_SECOND_WORLD = "the group is a second world, with a store of its own"
_ONLY_PAIRED = "Its calls are still paired, and its hangs explained."
_REMEDY = (
    "Nothing is checked on this group. Set RANKGUARD=1 on every rank, with one version of"
    " rankguard; or call rankguard.enable() on all ranks together."
)


class Job:
    """Until `start_audit` it has no audit, and counts every call as unverified."""

    def __init__(self) -> None:
        self.roster: Roster | None = None
        self.audit: Audit | None = None
        self.injector: Injector | None = None
        self.last_calls = LastCalls()
        self.meter = Meter(lambda: self.checked_state(None, "cpu"), self.states)
        self.timeline = Timeline(self.meter)
        self.world_size = 1
        self.hosts_store = self.uses_devices = self.has_called = False
        # The groups on a device whose calls from before a late start may be in a graph.
        self.may_have_graphs: list[GroupState] = []
        self.mesh_groups: set[str] = set()
        self._why_unannounced = "rankguard was switched on after init_process_group"
        self._rank = 0
        self._store_host: int | None = None
        self._early_start: Alarm | None = None
        self._late = self._warned = self._warned_only_paired = False
        self._states: dict[tuple[Any, str], GroupState] = {}
        self._key_uses: Counter[str] = Counter()
        self._lock = threading.RLock()

    def announce(self, store: Any, rank: int, size: int, late: bool) -> None:
        """Enter this rank in the store. `late` is for a job that is already running."""
        self._rank, self.world_size, self._late = rank, size, late
        folder = reporter.settings.store
        if folder is None and is_placeholder(store):
            self._why_unannounced = _NO_STORE
            return
        try:
            if folder is not None:
                store = store_in(folder)
            # Ranks that start at different points number their calls differently.
            self.roster = Roster(store, rank, size, (late, reporter.settings.accelerator_path))
        except (OSError, RuntimeError, TypeError) as error:
            if is_interruption(error):
                raise
            which = "job's store" if folder is None else f"folder {folder} (RANKGUARD_STORE)"
            self._why_unannounced = f"the {which} cannot be written ({first_line(error)})"
            return
        self.hosts_store = may_host_store(store, rank)
        process = socket.gethostname(), os.getpid(), os.getsid(0)
        self.last_calls.open(Label(self.roster.job, rank, *process, reporter.path))
        if (step := current_step()) is not None:
            self.last_calls.note_step(step)
        reporter.note_job(self.roster.job.name, self.last_calls.path)
        self._store_host = 0 if may_host_store(store, 0) else None
        self.configure_chaos()
        if not late:  # If the job does not start, the audit must say who has not come.
            self._early_start = Alarm(budget.longest_start(size), self._start_audit_early)

    def start_audit(self) -> None:
        """Once the default group is there, if this rank has announced itself."""
        self.cancel_early_start()
        self._start_audit()

    def cancel_early_start(self) -> None:
        if self._early_start is not None:
            self._early_start.cancel()

    def meeting_starting(self, name: str, ranks: Sequence[int], timeout: float, site: Site) -> None:
        if self.roster is not None and self._rank in ranks and len(ranks) > 1:
            op = "new_group" if dist.is_initialized() else "init_process_group"
            group = Group(name, ranks.index(self._rank), tuple(ranks))
            state, launched = start_meeting(op, group, site, threading.get_ident(), self.last_calls)
            state.timeout = timeout
            self.timeline.meeting_starting(Meeting(state, launched, monotonic(), self._store_host))

    def _start_audit_early(self) -> None:
        with log_internal_errors:
            self._start_audit()

    def _start_audit(self) -> None:
        if self.roster is not None and self.audit is None:
            self.roster.connect()
            parts = self.roster, self.last_calls, self.timeline
            self.audit = Audit(*parts, self._rank, self.warn_inactive)
            reporter.log_once = self.audit.log_if_first

    def configure_chaos(self) -> None:
        self.injector = None
        if reporter.settings.chaos != "off" and self.roster is not None:
            self.injector = start_injector(reporter.settings, self.roster.share, self._rank == 0)

    def states(self, group: Any = None) -> list[GroupState]:
        """Those of one group or of all, oldest first."""
        found = (s for (owner, _), s in list(self._states.items()) if group in (None, owner))
        return list(dict.fromkeys(found))

    def group_named(self, name: object) -> Any | None:
        return next((key[0] for key, s in list(self._states.items()) if s.group.name == name), None)

    def state_of(self, group: Any, device_type: str) -> GroupState:
        state = self._states.get((group, device_type))
        if state is None:
            with self._lock:
                self.open(group)
                state = self._states.get((group, device_type)) or self._stray(group, device_type)
        return state

    @property
    def outcomes(self) -> Outcomes | None:
        return None if self.audit is None else self.audit.process

    def checked_state(self, group: Any, device_type: str) -> GroupState | None:
        """None unless it has several ranks, and they can be compared. Group None is the world."""
        if self.audit is None or not dist.is_initialized():
            return None
        group = dist.group.WORLD if group is None else group
        state = self._states.get((group, device_type)) or next(iter(self.states(group)), None)
        return state if state and state.backend is not None and state.group.size > 1 else None

    def first_call(self) -> None:
        self.has_called = True
        self._compare_settings(AT_FIRST_CALL)

    def note_step(self, step: int, has_ended: bool) -> None:
        self.last_calls.note_step(step)
        if has_ended and self.audit is not None:
            if not self.meter.trains:
                self._compare_settings(AT_FIRST_STEP)
            self.meter.step_ended()

    def forward_starting(self) -> None:
        self.timeline.pass_ended()

    def open(self, group: Any, created_with: Sequence[int] | None = None) -> None:
        """Start to record a group's calls. One that has just been made comes with its ranks."""
        ranks = created_with or backends.global_ranks_of(group)
        with self._lock:
            if ranks is None or not backends.uses_dispatcher(group) or self.states(group):
                return
            if created_with is None and self.audit and backends.is_second_world(group):
                self.refuse_second_world(group)
                return
            # As after `shrink_group` on a group whose ranks are not its global ranks.
            if self.audit and (len(ranks) != group.size() or self._rank not in ranks):
                self._refuse(group, "torch's list of the group's ranks does not fit the group")
                return
            by_kind: dict[str, GroupState] = {}  # Gloo serves CPU and CUDA tensors in one sequence.
            for device_type in sorted(backends.device_types_of(group)):
                backend = backends.backend_of(group, device_type)
                if (kind := kind_of(backend)) not in by_kind:
                    by_kind[kind] = self._new_state(group, tuple(ranks), backend, created_with)
                self._states[group, device_type] = by_kind[kind]

    def refuse_second_world(self, group: Any) -> None:
        self._refuse(group, _SECOND_WORLD)

    def forget(self, group: Any) -> None:
        with self._lock:
            for key in [key for key in self._states if group in (None, key[0])]:
                state = self._states.pop(key)
                state.backend = None  # It holds the store, which must be free to go.
                self.mesh_groups.discard(state.group.name)

    def close(self) -> None:
        """Let go of the store, at once: a re-init may need its port or its file."""
        self.forget(None)
        self.last_calls.remove()
        if self.roster is not None:
            self.roster.forget_store()
        self.roster = self.audit = None

    def warn_inactive(
        self, state: GroupState, op: str, site: Site, is_first: Callable[[], bool] = lambda: True
    ) -> None:
        """Once for each job. Where many ranks have the same to say, only the first logs it."""
        if not self._warned:
            self._warned = True
            problem = Problem("guard_inactive", "warning", state.explanation, _REMEDY)
            reporter.report(reporter.finding_for(problem, op, site, state.group), site, is_first())

    def warn_only_paired(self, state: GroupState, op: str, site: Site) -> None:
        """Once for each job, which the group's first rank logs."""
        if not self._warned_only_paired:
            self._warned_only_paired = True
            detail = f"slots are not checked on the backend {state.kind}"
            problem = Problem("guard_inactive", "warning", detail, _ONLY_PAIRED)
            finding = reporter.finding_for(problem, op, site, state.group)
            reporter.report(finding, site, state.group.rank == 0)

    def _compare_settings(self, moment: int) -> None:
        with log_internal_errors:
            if (world := self.checked_state(None, "cpu")) is not None:
                submit_settings(world, moment)

    def _refuse(self, group: Any, why: str) -> None:
        state = GroupState(Group(group.group_name, group.rank(), tuple(range(group.size()))))
        state.refuse(reasons.INACTIVE, why)
        for device_type in backends.device_types_of(group):
            self._states[group, device_type] = state

    def _stray(self, group: Any, device_type: str) -> GroupState:
        """It is not kept, since nothing would tell us when to let go of it."""
        state = GroupState(backends.describe(group))
        if self.states(group):
            state.refuse(reasons.INACTIVE, f"the group has no backend for {device_type}")
        else:
            why = "the group was not made by torch.distributed, or has been destroyed"
            state.refuse(reasons.INACTIVE, why)
        return state

    def _new_state(
        self, process_group: Any, ranks: tuple[int, ...], backend: Any, created_with: object
    ) -> GroupState:
        rank = ranks.index(self._rank) if self.audit else process_group.rank()
        group, kind = Group(process_group.group_name, rank, ranks), kind_of(backend)
        state = GroupState(group, kind, self._key_for(group, kind))
        is_running = created_with is None and self._late
        if kind == FAKE:
            state.refuse(reasons.FAKE)
        elif kind.startswith(RECONFIGURABLE):
            state.refuse(reasons.INACTIVE, f"the backend is {kind}, whose members may change")
        elif self.audit is None:
            state.refuse(reasons.INACTIVE, self._why_unannounced)
        elif (origin := backends.calls_made_on(backend) if is_running else 0) is None:
            why = f"rankguard was switched on late, and {kind} does not count its calls"
            state.refuse(reasons.INACTIVE, why)
        else:
            state.backend, state.origin = backend, origin
            state.on_device = _runs_behind_the_host(state, process_group)
            self.uses_devices |= state.on_device
            # A message from before a late start may still be on its way. Gloo's count shows that.
            state.counts_all_messages = not is_running or (kind == GLOO and not origin)
            if state.on_device and origin:
                self.may_have_graphs.append(state)
                traffic.has_unseen_calls = True
            if created_with is not None:  # Connecting a gloo is a barrier.
                state.channels.all_started = kind == GLOO and not backends.gloo_connects_lazily()
            state.timeout = backends.timeout_of(backend)
            state.watch(self.last_calls)
            self.audit.open(state)
        return state

    def _key_for(self, group: Group, kind: str) -> str:
        name = repr((group.name, group.global_ranks, kind))
        key = xxhash.xxh3_64_hexdigest(name.encode())
        if not group.name.isdecimal():  # A hashed name can come again after a destroy.
            self._key_uses[key] += 1
        return f"{key}/{self._key_uses[key]}"


def _runs_behind_the_host(state: GroupState, process_group: Any) -> bool:
    if state.rules.checks_slots:
        return state.rules.on_stream or reporter.settings.accelerator_path
    on_cpu = "cpu" in backends.device_types_of(process_group)
    return not (on_cpu and backends.kind_on(process_group, "cpu") == state.kind)
