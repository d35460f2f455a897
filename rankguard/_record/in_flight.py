"""Calls that have been launched, and whose completion the program has not yet seen."""

from __future__ import annotations

import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import Any

import torch

from rankguard._hooks.backward import program_thread
from rankguard._hooks.devices import capturing_anywhere
from rankguard._hooks.rules import GLOO
from rankguard._hooks.tensors import is_used_elsewhere
from rankguard._hooks.work import (
    finished_work,
    functional_calls_in_flight,
    has_succeeded,
    raw_is_completed,
)
from rankguard._memory.overlap import extent_of, share_memory
from rankguard._model import chaos_selection as selection
from rankguard._model import reasons
from rankguard._model.call import BARRIER, Call, Span, tensors_of
from rankguard._record.group import GroupState
from rankguard._record.readings import current_stream
from rankguard._record.record import Record
from rankguard._record.templates import Template
from rankguard._record.trace import Place
from rankguard._record.traffic import traffic
from rankguard._report.ledger import Tally, next_serial
from rankguard._report.reporter import reporter

# Nothing shows whether a functional call will ever be waited for, so at most this many are held.
_MOST_FUNCTIONAL_CALLS = 1024
_CHEAP_TO_SWEEP = 64
_RLock = type(threading.RLock())  # To make one takes no Python call.
_serial_of = attrgetter("serial")


@dataclass(slots=True, eq=False)
class InFlight:
    """A call's tensors and Work, which its record must not hold."""

    state: GroupState
    call: Call
    tensors: Sequence[torch.Tensor] = ()  # What a call without slots writes.
    work: Any = None
    templates: tuple[Template, ...] = ()  # If its tensors have been looked at.
    record: Record | None = None
    is_counted: bool = False
    fuzz_tally: Tally | None = None  # Set when fuzz has a say in this call.
    spared: str | None = None
    stream: Any = None  # The current one at its launch, if its tensors are read on a device.
    is_awaited: bool = False
    is_joined: bool = False  # The program has called its `wait()`.
    is_kept_for_barrier: bool = False
    extent: Span | None = None
    serial: int = field(default_factory=next_serial)
    # Two threads may watch one Work. The one that takes the call holds this while it reads the
    # outputs, so that the other cannot return to the program and change them meanwhile.
    lock: threading.RLock = field(default_factory=_RLock)
    is_taken: bool = False
    is_finished: bool = False  # Its outputs have been read, or never will be.
    watched: Any = None  # The deep checks' view of it, for as long as they follow it.
    places: Sequence[Place] = ()  # On a stream. A coalescing window has one for each of its calls.
    may_raise: bool = False  # Its completion is a point at which the group's error is raised.

    @property
    def written(self) -> Sequence[torch.Tensor]:
        return self.tensors or tensors_of(self.call.outputs)

    def measure_extent(self) -> Span:
        self.extent = extent_of(self.written)
        return self.extent

    @property
    def is_barrier(self) -> bool:
        return self.call.op.pattern is BARRIER

    @property
    def is_queued(self) -> bool:
        """Whether it runs in order with its backend's other calls, behind the host."""
        return self.stream is not None and self.state.on_device

    @property
    def is_on_its_own_stream(self) -> bool:
        """Whether the current stream is the call's. On another, a digest may race with a write."""
        return self.stream is None or bool(self.stream == current_stream(self.call.device))

    @property
    def is_off_limits(self) -> bool:
        """Whether to read its outputs, or to query its Work, could spoil a graph capture."""
        return self.call.on_device and capturing_anywhere(self.call.device_type)

    @property
    def has_future(self) -> bool:
        """Up to torch 2.9, NCCL has none for a list of unequal tensors, and to ask is a crash."""
        plan = self.templates[0].plan if self.templates else None
        return plan is not None and self.state.rules.has_futures and not plan.is_ragged

    @property
    def handle_is_held(self) -> bool:
        return sys.getrefcount(self.work) > _OUR_REFERENCES

    @property
    def belongs_to_python(self) -> bool:
        """If not, C++ may have waited unseen, and the outputs may have changed since."""
        return self.handle_is_held or self.call.site.returns_handle

    def keep_as_writer(self, reason: str) -> None:
        """The outputs will not be read, but a later call must know that they are being written."""
        with self.lock:
            self.drop_outputs(reason)
            self.tensors, self.call.outputs = self.written, ()

    def count_unrecorded(self, reason: str) -> None:
        """Count the call as unverified, unless it has had a record or has been counted."""
        if not self.is_counted:
            self.is_counted = True
            name = self.state.group.name
            reporter.count_unverified(name, self.call.site, self.call.op.name, reason)

    def drop_outputs(self, reason: str) -> None:
        """The outputs will not be read, so count the call as unverified."""
        with self.lock:
            if self.record is not None:
                self.record.give_up(reason)
            if self.fuzz_tally is not None:
                self.fuzz_tally.chaos[self.spared or selection.UNSEEN] += 1
            self.record = self.fuzz_tally = None


def _count_our_references() -> int:
    entry = InFlight(None, None, work=object())  # type: ignore[arg-type]
    return sys.getrefcount(entry.work)


_OUR_REFERENCES = _count_our_references()


class CallsInFlight:
    """Calls that were launched and not yet awaited. Nothing else in the guard holds their Works.

    A call stays until it is finished, and the deep checks have let go of it too.
    """

    def __init__(self) -> None:
        # Holding a Work keeps its Python object, so the caller's `wait()` comes on that same one.
        self.by_work: dict[int, InFlight] = {}
        self._left_by_sweep = 0
        # Of the last asynchronous calls that were read on a device: each Work's id, and its record.
        self.being_read: deque[tuple[int, Record]] = deque(maxlen=_CHEAP_TO_SWEEP)

    def add(self, entry: InFlight) -> None:
        if (held := self.by_work.get(key := id(entry.work))) is not None:
            entry.watched = held.watched
        self.by_work[key] = entry
        if entry.state.on_device:
            traffic.calls.add(entry)

    def watch(self, state: GroupState, call: Call, work: Any, watched: object) -> None:
        """Keep a call for the deep checks. `add` may follow, if its outputs matter too."""
        entry = InFlight(state, call, work=work, is_taken=True, is_finished=True, watched=watched)
        self.by_work[id(work)] = entry

    def unwatch(self, entry: InFlight) -> Any:
        """Returns what `watch` was given, or None if another thread has been quicker."""
        watched, entry.watched = entry.watched, None
        if entry.is_finished:
            self.by_work.pop(id(entry.work), None)
        return watched

    def all(self) -> list[InFlight]:
        """Those that are not finished, oldest first."""
        return [e for e in sorted(self.by_work.values(), key=_serial_of) if not e.is_finished]

    def all_watched(self) -> list[InFlight]:
        """Those that the deep checks follow, oldest first."""
        return [e for e in sorted(self.by_work.values(), key=_serial_of) if e.watched is not None]

    def before(self, entry: InFlight) -> list[InFlight]:
        """The calls that were launched on the same backend before `entry`."""
        return [e for e in self.all() if e.state is entry.state and e.serial < entry.serial]

    def finish(self, entry: InFlight, read: Callable[[], object]) -> None:
        """Call `read` and let go of the call, unless another thread does. Then wait for that."""
        with entry.lock:
            if not entry.is_taken:
                try:
                    entry.is_taken = True
                    if entry.state.on_device:
                        self._leave_device(entry)
                    if entry.call.on_device and entry.record and not entry.call.blocking:
                        self.being_read.append((id(entry.work), entry.record))
                    read()
                finally:
                    entry.is_finished = True
                    if entry.watched is None:
                        self.by_work.pop(id(entry.work), None)

    def seen_again(self, work: Any) -> None:
        """A second wait for a call may let another stream overwrite what we have yet to read."""
        for key, record in list(self.being_read):
            if key == id(work) and record.awaits_download:
                record.is_read_late = True

    def abandon(self, entry: InFlight, reason: str) -> None:
        self.finish(entry, partial(entry.drop_outputs, reason))

    def writing(self, tensors: Sequence[torch.Tensor]) -> list[InFlight]:
        """The calls that write any element of `tensors`."""
        start, end = extent_of(tensors)
        near = [
            entry
            for entry in self.all()
            if (extent := entry.extent or entry.measure_extent())[0] < end and start < extent[1]
        ]
        return [entry for entry in near if share_memory(entry.written, tensors)]

    def sweep_if_cheap(self, barrier_may_follow: bool = False) -> None:
        """Sweep, but among many calls only once their number has doubled."""
        count = len(self.by_work)
        self._left_by_sweep = min(self._left_by_sweep, count)
        if count <= _CHEAP_TO_SWEEP or count > 2 * self._left_by_sweep:
            self.sweep(barrier_may_follow)

    def sweep(self, barrier_may_follow: bool = False) -> None:
        """Let go of the outputs of calls for which no wait can come any more."""
        thread = program_thread()  # Another thread may be about to receive its handle.
        parked, unowned = min(functional_calls_in_flight(), _MOST_FUNCTIONAL_CALLS), []
        for entry in self.all():
            is_spoken_for = entry.call.thread != thread or entry.handle_is_held or entry.is_awaited
            if is_spoken_for or entry.is_taken or entry.is_off_limits:
                continue
            if parked and entry.call.site.functional and not entry.belongs_to_python:
                unowned.append(entry)
            elif _has_ended(entry) and not (barrier_may_follow and self._keep_for_barrier(entry)):
                self.abandon(entry, reasons.NEVER_WAITED)
        # No more than torch has parked can still meet a `wait_tensor`. The latest are likeliest.
        for entry in unowned[:-parked]:
            if parked == _MOST_FUNCTIONAL_CALLS:
                self.abandon(entry, reasons.OVER_BUDGET)
            elif _has_ended(entry):
                self.abandon(entry, reasons.NEVER_WAITED)
        self._left_by_sweep = len(self.by_work)

    def _leave_device(self, entry: InFlight) -> None:
        traffic.note_stream(current_stream(entry.call.device))  # A wait has moved it there.
        traffic.calls.discard(entry)
        for place in entry.places:
            place.end(entry.is_joined and entry.is_on_its_own_stream)

    def _keep_for_barrier(self, entry: InFlight) -> bool:
        """Keep a call that has ended, for as long as the program has any of its outputs."""
        is_wanted = entry.record is not None or entry.fuzz_tally is not None
        if not is_wanted or entry.call.on_device or not entry.call.site.returns_handle:
            return False
        with entry.lock:
            if not entry.is_kept_for_barrier:
                if entry.is_taken or not has_succeeded(entry.work):
                    return False
                # The call's own Work holds the outputs, and would hide that the program does not.
                del self.by_work[id(entry.work)]
                entry.work, entry.is_kept_for_barrier = finished_work(), True
                self.by_work[id(entry.work)] = entry
        return is_used_elsewhere(entry.written)


def _has_ended(entry: InFlight) -> bool:
    if not entry.state.rules.checks_slots:
        return True  # Its Work may never say.
    # Gloo's reduce-scatter does its last step in `wait()`, and is never complete before.
    is_lazy = entry.state.kind == GLOO and entry.call.route.pattern.reduces
    return is_lazy or bool(raw_is_completed(entry.work))
