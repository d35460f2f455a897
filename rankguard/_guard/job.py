"""This process's part in one job, from `init_process_group` to `destroy_process_group`."""

from __future__ import annotations

import contextlib
import threading
from collections import Counter
from collections.abc import Sequence
from typing import Any

import xxhash

from rankguard import _reasons as reasons
from rankguard._call import Group
from rankguard._chaos.injector import Injector, start_injector
from rankguard._finding import Problem
from rankguard._guard.lane import Lane
from rankguard._intercept import backends
from rankguard._reporting.internal_errors import log_internal_error
from rankguard._reporting.reporter import reporter
from rankguard._settings import Settings
from rankguard._site import Site
from rankguard._tags.roster import Roster

_LATE = "rankguard was switched on after init_process_group"
_REMEDY = (
    "Nothing is checked on this group. Set RANKGUARD=1 on every rank, with one version and the"
    " same RANKGUARD_OPS and RANKGUARD_BATCH; or call rankguard.enable() on all ranks together."
)


class Job:
    """Until `announce` it has no roster, and counts every call as unverified."""

    def __init__(self) -> None:
        self.roster: Roster | None = None
        self.injector: Injector | None = None
        self.shares_communicators = False
        self.mesh_groups: set[str] = set()
        self._settings = Settings()
        self._why_unannounced = _LATE
        self._rank = 0
        self._lanes: dict[tuple[Any, str], Lane] = {}
        self._name_uses: Counter[str] = Counter()
        self._lock = threading.RLock()
        self._warned = False

    def announce(self, store: Any, rank: int, size: int, settings: Settings, late: bool) -> None:
        self._settings, self._rank = settings, rank
        try:
            # Ranks that start at different points count calls differently, and must not agree.
            self.roster = Roster(store, rank, size, (*settings.wire, late))
        except (RuntimeError, TypeError):  # MPI and the fake backend have no working store.
            self._why_unannounced = "the job has no store in which ranks could agree"
        self.configure_chaos(settings)

    def configure_chaos(self, settings: Settings) -> None:
        self.injector = None
        if settings.chaos != "off" and self.roster is not None:
            self.injector = start_injector(settings, self.roster.share, self._rank == 0)

    def lanes(self, group: Any = None) -> list[Lane]:
        """The lanes of one group or of all, oldest first."""
        found = (lane for (owner, _), lane in list(self._lanes.items()) if group in (None, owner))
        return list(dict.fromkeys(found))

    def lane_for(self, group: Any, device_type: str, ranks: Sequence[int] | None = None) -> Lane:
        lane = self._lanes.get((group, device_type))
        if lane is None:
            with self._lock:
                lane = self._lanes.get((group, device_type))
                lane = lane or self._new_lane(group, device_type, ranks)
        return lane

    def open_lanes(self, group: Any, ranks: Sequence[int] | None, just_created: bool) -> None:
        if backends.uses_dispatcher(group) and not self.lanes(group):
            for device_type in sorted(backends.device_types_of(group)):
                self.lane_for(group, device_type, ranks)
            for lane in self.lanes(group):
                lane.decide_together(just_created)

    def forget(self, group: Any) -> None:
        with self._lock:
            for key in [key for key in self._lanes if group in (None, key[0])]:
                self.mesh_groups.discard(self._lanes.pop(key).group.name)

    def warn_inactive(self, lane: Lane, op: str, site: Site) -> None:
        if self._warned or lane.reason != reasons.INACTIVE:
            return
        self._warned = logged = True
        if lane.outvoted and self.roster is not None:
            with contextlib.suppress(RuntimeError):
                logged = self.roster.is_first_to("warn")  # One line for the job, not for each rank.
        problem = Problem("guard_inactive", "warning", str(lane.refusal), _REMEDY)
        reporter.report(reporter.finding_for(problem, op, site, lane.group), site, logged)

    def _new_lane(self, group: Any, device_type: str, ranks: Sequence[int] | None) -> Lane:
        ranks = ranks or backends.global_ranks_of(group)
        if ranks is None:
            lane = Lane(backends.describe(group))
            lane.refusal = "the group was not made by torch.distributed, or has been destroyed"
            return lane  # Not kept: nothing would tell us when to let go of it.

        rank = list(ranks).index(self._rank) if self.roster else group.rank()
        lane = Lane(Group(group.group_name, rank, tuple(ranks)))
        try:
            lane = self._equip(lane, group, device_type)
        except Exception as error:
            log_internal_error(error)
            lane.refusal = lane.reason = reasons.INTERNAL_ERROR
        self._lanes[group, device_type] = lane
        return lane

    def _equip(self, lane: Lane, group: Any, device_type: str) -> Lane:
        has_backend = device_type in backends.device_types_of(group)
        backend = backends.backend_of(group, device_type) if has_backend else None
        kind = backends.kind_of(backend) if has_backend else f"none for {device_type}"
        twins = (self._lanes.get((group, other)) for other in backends.device_types_of(group))
        twin = next((other for other in twins if other and other.kind == kind), None)
        lane.kind = kind
        if twin is not None:  # Gloo serves CPU and CUDA tensors in one sequence.
            lane = twin
        elif kind == "fake":
            lane.refusal = lane.reason = reasons.FAKE
        elif kind not in ("gloo", "nccl"):
            lane.refusal = f"only gloo and NCCL are supported, and the backend is {kind}"
        elif self.roster is None:
            lane.refusal = self._why_unannounced
        else:
            lane.prepare(backend, self._store_name(lane), self.roster, self._settings)
            self.shares_communicators |= lane.shares_communicator
        return lane

    def _store_name(self, lane: Lane) -> str:
        members = xxhash.xxh3_64_hexdigest(repr(lane.group.global_ranks).encode())
        name = f"{lane.group.name}/{members}/{lane.kind}"
        if not lane.group.name.isdecimal():  # A hashed name can come again after a destroy.
            self._name_uses[name] += 1
        return f"{name}/{self._name_uses[name]}"
