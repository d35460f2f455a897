"""Calls that have been launched, and whose completion the program has not yet seen."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from rankguard import _reasons as reasons
from rankguard._call import BARRIER, Call, Span, tensors_of
from rankguard._chaos import selection
from rankguard._intercept.backward import program_thread
from rankguard._intercept.devices import capturing_anywhere, capturing_graph
from rankguard._intercept.rules import GLOO
from rankguard._intercept.work import functional_calls_in_flight, kept_works, raw_is_completed
from rankguard._journal.group import GroupState
from rankguard._journal.plan import Plan
from rankguard._journal.readings import current_stream
from rankguard._journal.record import Record
from rankguard._overlap import extent_of, share_memory
from rankguard._reporting.ledger import Tally
from rankguard._reporting.reporter import reporter

# Nothing shows whether a functional call will ever be waited for, so at most this many are held.
_MOST_FUNCTIONAL_CALLS = 1024
_CHEAP_TO_SWEEP = 64


@dataclass(slots=True, eq=False)
class InFlight:
    """A call's tensors and Work, which its record must not hold."""

    state: GroupState
    call: Call
    tensors: Sequence[torch.Tensor] = ()  # What a call without slots writes.
    work: Any = None
    plan: Plan | None = None
    record: Record | None = None
    is_counted: bool = False
    fuzz_tally: Tally | None = None  # Set when fuzz has a say in this call.
    spared: str | None = None
    stream: Any = None  # The current one at its launch, if its tensors are read on a device.
    is_awaited: bool = False
    thread: int = field(default_factory=program_thread)
    extent: Span | None = None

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
        device_type = self.call.device_type
        if self.state.on_device or device_type != "cpu":
            return capturing_anywhere(device_type)
        return capturing_graph(device_type)

    @property
    def has_future(self) -> bool:
        """Up to torch 2.9, NCCL has none for a list of unequal tensors, and to ask is a crash."""
        if self.plan is None or not self.state.rules.has_futures:
            return False
        return not self.plan.is_ragged

    @property
    def handle_is_held(self) -> bool:
        return sys.getrefcount(self.work) > _OUR_REFERENCES + (id(self.work) in kept_works)

    @property
    def belongs_to_python(self) -> bool:
        """If not, C++ may have waited unseen, and the outputs may have changed since."""
        return self.handle_is_held or self.call.site.returns_handle

    def count_unrecorded(self, reason: str) -> None:
        """Count the call as unverified, unless it has had a record or has been counted."""
        if not self.is_counted:
            self.is_counted = True
            name = self.state.group.name
            reporter.count_unverified(name, self.call.site, self.call.op.name, reason)

    def drop_outputs(self, reason: str) -> None:
        """The outputs will not be read, so count the call as unverified."""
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
    """Calls that were launched and not yet awaited, by their Work, oldest first."""

    def __init__(self) -> None:
        # Holding a Work keeps its Python object, so the caller's `wait()` comes on that same one.
        self.by_work: dict[int, InFlight] = {}
        self._left_by_sweep = 0

    def all(self) -> list[InFlight]:
        return list(self.by_work.values())

    def before(self, entry: InFlight) -> list[InFlight]:
        """The calls that were launched on the same backend before `entry`."""
        earlier = itertools.takewhile(lambda other: other is not entry, self.all())
        return [other for other in earlier if other.state is entry.state]

    def take(self, work: Any) -> InFlight | None:
        return self.by_work.pop(id(work), None)

    def abandon(self, entry: InFlight, reason: str) -> None:
        if self.take(entry.work) is not None:
            entry.drop_outputs(reason)

    def writing(self, tensors: Sequence[torch.Tensor]) -> list[InFlight]:
        """The calls that write any element of `tensors`."""
        start, end = extent_of(tensors)
        near = [
            entry
            for entry in self.all()
            if (extent := entry.extent or entry.measure_extent())[0] < end and start < extent[1]
        ]
        return [entry for entry in near if share_memory(entry.written, tensors)]

    def sweep_if_cheap(self) -> None:
        """Sweep, but among many calls only once their number has doubled."""
        count = len(self.by_work)
        self._left_by_sweep = min(self._left_by_sweep, count)
        if count <= _CHEAP_TO_SWEEP or count > 2 * self._left_by_sweep:
            self.sweep()

    def sweep(self) -> None:
        """Let go of the outputs of calls for which no wait can come any more."""
        thread = program_thread()  # Another thread may be about to receive its handle.
        parked, unowned = min(functional_calls_in_flight(), _MOST_FUNCTIONAL_CALLS), []
        for entry in self.all():
            is_spoken_for = entry.thread != thread or entry.handle_is_held or entry.is_awaited
            if is_spoken_for or entry.is_off_limits:
                continue
            if parked and entry.call.site.functional and not entry.belongs_to_python:
                unowned.append(entry)
            elif _has_ended(entry):
                self.abandon(entry, reasons.NEVER_WAITED)
        # No more than torch has parked can still meet a `wait_tensor`. The latest are likeliest.
        for entry in unowned[:-parked]:
            if parked == _MOST_FUNCTIONAL_CALLS:
                self.abandon(entry, reasons.OVER_BUDGET)
            elif _has_ended(entry):
                self.abandon(entry, reasons.NEVER_WAITED)
        self._left_by_sweep = len(self.by_work)


def _has_ended(entry: InFlight) -> bool:
    if not entry.state.rules.checks_slots:
        return True  # Its Work may never say.
    # Gloo's reduce-scatter does its last step in `wait()`, and is never complete before.
    is_lazy = entry.state.kind == GLOO and entry.call.route.pattern.reduces
    return is_lazy or bool(raw_is_completed(entry.work))
