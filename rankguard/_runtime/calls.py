"""Receives the events of calls, and decides when each call has completed."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from functools import partial
from sys import exc_info
from typing import Any

import torch

from rankguard._checks.sends import Sends
from rankguard._deep.guard import DeepGuard
from rankguard._hooks.backends import name_of
from rankguard._hooks.backward import program_thread
from rankguard._hooks.devices import capturing_graph, is_any_graph_being_captured
from rankguard._hooks.launch import Launch
from rankguard._hooks.listener import Captured
from rankguard._hooks.rules import GLOO, kind_of
from rankguard._hooks.runtime import no_torch_modes
from rankguard._hooks.threads import is_from_a_lost_call
from rankguard._hooks.work import raw_is_completed, raw_wait
from rankguard._logging.internal_errors import log_internal_error, log_internal_errors, reason_for
from rankguard._model import reasons
from rankguard._model.call import BARRIER, RECEIVE, SEND, Call, LayOut, inputs_of
from rankguard._model.context import unguarded
from rankguard._model.site import UNKNOWN_SITE, Site
from rankguard._model.taps import call_taps
from rankguard._record.group import GroupState
from rankguard._record.implied import is_implied, succeeds, way_to_join
from rankguard._record.in_flight import CallsInFlight, InFlight
from rankguard._record.readings import current_stream
from rankguard._record.traffic import traffic
from rankguard._report.reporter import ANY_GROUP, reporter
from rankguard._runtime.completion import on_complete
from rankguard._runtime.devices import begin_on_device
from rankguard._runtime.endings import handled_exception
from rankguard._runtime.job import Job
from rankguard._runtime.launch import launch_call
from rankguard._runtime.slotless import launch_message, launch_unread, launch_without_slots
from rankguard._training.guard import TrainingGuard


class _Window(threading.local):
    """The calls that a backend has only taken note of, in this thread's coalescing window."""

    def __init__(self) -> None:
        self.calls: list[InFlight] = []


class CallGuard:
    """The `CallListener`. A `RankGuardError` comes from where the program sees a call complete."""

    def __init__(self) -> None:
        self.job = Job()
        self.in_flight = CallsInFlight()
        self.deep: DeepGuard | None = None
        self.training = TrainingGuard(lambda: self.job)
        self._window, self._sends = _Window(), Sends()

    @property
    def watching(self) -> bool:
        is_watching = bool(self.in_flight.by_work) or self.job.uses_devices
        return is_watching or (self.deep is not None and self.deep.has_functional_calls)

    def collective(self, call: Call, lay_out: LayOut, launch: Launch) -> None:
        if unguarded.get():  # Our own functions check their calls themselves.
            state = self._begin(call, (), launch)
            launch_unread(call, state.trace.templates.with_unread_slots(call), launch, state)
            self.job.timeline.launch_ended(call, launch)
            return
        entry = InFlight(self._begin(call, lay_out, launch), call)
        try:
            is_watched = launch_call(entry, lay_out, launch, self.job, self.in_flight)
            self.job.timeline.launch_ended(call, launch)
            if is_watched:
                self._track(entry, launch)
                if call.site.waits_in_cpp and entry.work is not None:
                    self.completed(entry.work, waited=False)
            elif entry.state.on_device:
                entry.keep_as_writer(reasons.COALESCING)
                self._follow(entry, launch)
            if reporter.unraised:  # After the launch, so that the peers are not left without it.
                reporter.raise_if_due(ANY_GROUP)
        except BaseException as error:
            reason = reasons.FAILED if launch.was_rejected else reason_for(error)
            entry.count_unrecorded(reason)
            entry.drop_outputs(reason)
            raise

    def collective_without_slots(
        self, call: Call, tensors: Sequence[torch.Tensor], launch: Launch
    ) -> None:
        state = self._begin(call, tensors, launch)
        try:
            launch_without_slots(call, tensors, launch, state)
        finally:
            self.job.timeline.launch_ended(call, launch)
        if unguarded.get():
            return
        if call.op.pattern is BARRIER and state.rules.checks_slots and not call.deferred:
            self._track(InFlight(state, call, work=launch.work()), launch)
        elif self.in_flight.by_work or call.on_device:
            self._note_write(call, tensors, launch, state)
        if state.trace.refusal == reasons.INACTIVE:
            self.job.warn_inactive(state, call.op.name, call.site)
        if reporter.unraised:
            reporter.raise_if_due(ANY_GROUP)

    def message(self, call: Call, tensors: Sequence[torch.Tensor], launch: Launch) -> None:
        state = self._begin(call, tensors, launch)
        launch_message(call, tensors, launch, state, self._sends)
        self.job.timeline.launch_ended(call, launch)
        if self.in_flight.by_work or call.on_device:
            self._note_write(call, tensors if call.op.pattern is RECEIVE else (), launch, state)

    def passed_through(self, op: str, process_group: Any, site: Site, reason: str) -> None:
        reporter.count_unverified(name_of(process_group), site, op, reason)

    def raw_collective(self, call: Call, backend: Any, launch: Launch) -> None:
        state = next((state for state in self.job.states() if state.backend is backend), None)
        traffic.has_unseen_calls |= state.on_device if state else kind_of(backend) != GLOO
        if state is None:
            launch()
            return
        if self.deep is not None:  # It may be a barrier.
            self.deep.forget([state])
        # Its end will show that of the earlier calls.
        if call.op.pattern is BARRIER or state.on_device:
            for earlier in self.in_flight.all():
                if earlier.state is state:
                    earlier.drop_outputs(reasons.NEVER_WAITED)
        if state.on_device and is_any_graph_being_captured():
            state.note_unknown_graph()
        launch_unread(call, state.trace.templates.unknown(call.op.name), launch, state)

    def raw_message(self, backend: Any) -> None:
        for state in self.job.states():
            state.counts_all_messages &= state.backend is not backend

    def missed_call(self, op: str | None) -> None:
        for state in self.job.states():
            state.refuse(reasons.OUT_OF_STEP)
        if op is not None:
            reporter.count_unverified("unknown", UNKNOWN_SITE, op, reasons.INTERNAL_ERROR)

    def lost_contact(self) -> None:
        if self.job.audit is not None:
            self.job.audit.explain_failure()

    def wait_starting(self, thread: int) -> None:
        try:
            self.job.timeline.wait_starting(thread)
        except Exception as error:  # The program's wait must still be made.
            log_internal_error(error)

    def wait_ended(self, thread: int, since: float) -> None:
        try:
            self.job.timeline.wait_ended(thread, since)
        except Exception as error:
            log_internal_error(error)

    def backward_ended(self, error: BaseException | None) -> None:
        with log_internal_errors:
            self.job.timeline.pass_ended()
            if error is not None and is_from_a_lost_call(error):  # DDP waits where we cannot see.
                self.lost_contact()

    def completed(self, work: Any, waited: bool, with_timeout: bool = False) -> None:
        if reporter.stall is not None:
            reporter.end_stall_of(program_thread())
        if reporter.failed_wait is not None:
            reporter.note_progress()
        if self.deep is not None:
            self.deep.completed(work, waited)
        calls = self.in_flight.by_work
        if (entry := calls.get(id(work))) is not None:
            earlier = self._implied_by(entry) if len(calls) > 1 else ()
            self._complete(entry, earlier, waited, with_timeout)
        elif self.in_flight.being_read:
            self.in_flight.seen_again(work)

    def window_closed(self, work: Any) -> None:
        calls, self._window.calls = self._window.calls, []
        places = [place for entry in calls for place in entry.places]
        if work is None or not calls:
            for place in places:
                place.end(is_joined=False)
            return
        last = calls[-1]
        last.tensors = [tensor for entry in calls for tensor in entry.written]
        last.work, last.places = work, places
        self.in_flight.add(last)

    def lost(self, work: Any, reason: str) -> None:
        if self.deep is not None:
            self.deep.lost(work)
        entry = self.in_flight.by_work.get(id(work))
        if entry is not None:
            for earlier in self._implied_by(entry):
                earlier.drop_outputs(reason)
            if reason == reasons.FUTURE and entry.state.on_device:  # It may be running still.
                entry.keep_as_writer(reason)
            else:
                self.in_flight.abandon(entry, reason)
            entry.state.has_failed |= reason == reasons.FAILED

    def tensors_waited(self, tensors: Sequence[torch.Tensor]) -> None:
        if self.deep is not None:
            self.deep.tensors_waited(tensors)
        with no_torch_modes():
            waited = self.in_flight.writing(tensors)
        for entry in waited:  # Torch has let go of them all, and the first to complete may sweep.
            entry.is_awaited = not entry.belongs_to_python
        for entry in waited:
            if not entry.belongs_to_python:
                self.completed(entry.work, waited=True)
            elif not entry.is_off_limits and raw_is_completed(entry.work):
                self.completed(entry.work, waited=False)
            else:  # An eager call, for which `wait_tensor` may or may not have waited.
                entry.drop_outputs(reasons.NEVER_WAITED)

    def device_synchronized(self) -> None:
        traffic.has_unseen_calls = False
        if self.deep is not None:
            self.deep.device_synchronized()
        for entry in self.in_flight.all():
            if not entry.is_queued or not entry.belongs_to_python:
                continue
            if not entry.is_off_limits and raw_is_completed(entry.work):
                self.completed(entry.work, waited=False)
            else:  # Some backends learn only later, from their watchdog, that it is complete.
                entry.drop_outputs(reasons.NEVER_WAITED)

    def graph_replayed(self, captured: Captured | None) -> None:
        stream = 0
        if self.job.uses_devices and torch.cuda.is_initialized():
            traffic.note_stream(current := torch.cuda.current_stream())
            stream = hash(current)
        # A group without a backend has ended, or the guard has been switched off and on since.
        if captured is None or any(state.backend is None for state, _ in captured):
            while self.job.may_have_graphs:
                self.job.may_have_graphs.pop().note_unknown_graph()
        for (state, _), (count, last) in (captured or {}).items():
            with state.lock:
                state.trace.add_replayed(count, last, stream)

    def _begin(
        self, call: Call, tensors: LayOut | Sequence[torch.Tensor], launch: Launch
    ) -> GroupState:
        job = self.job
        state = job.state_of(call.process_group, call.device_type)
        if exc_info()[0] is not None or call.op.pattern is BARRIER:
            call.handling = handled_exception()
        if state.on_device or call.device_type != "cpu":
            begin_on_device(call, state)
        if self.training.is_training:
            self.training.call_starting(call, state, tensors)
        if self.deep is not None:
            self.deep.watch(call, state, tensors, launch)
        if call_taps:
            _tap(call, state, tensors)
        if not job.has_called:
            job.first_call()
        job.timeline.call_starting(call, state)
        return state

    def _note_write(
        self, call: Call, tensors: Sequence[torch.Tensor], launch: Launch, state: GroupState
    ) -> None:
        """A call whose data we do not read has been launched, and writes `tensors`."""
        with no_torch_modes():
            if capturing_graph(call.device_type):
                return
            for earlier in self.in_flight.writing(tensors) if tensors else ():
                earlier.drop_outputs(reasons.OUTPUT_GONE)
            self.in_flight.sweep_if_cheap(barrier_may_follow=not call.blocking)
        is_message = call.op.pattern in (SEND, RECEIVE)  # It is not in order with collectives.
        if state.rules.on_stream if is_message else state.on_device and tensors:
            stream = None if is_message else current_stream(call.device)
            entry = InFlight(state, call, tensors, launch.work(), stream=stream, is_counted=True)
            self._follow(entry, launch)

    def _follow(self, entry: InFlight, launch: Launch) -> None:
        """Follow a call on a device whose output we do not read, but a later call may."""
        call, state = entry.call, entry.state
        # DDP waits in C++, and its Work would keep a bucket alive after it has let go of it.
        if not state.rules.checks_slots or call.site.is_ddps_own:
            return
        if call.deferred is None:
            self._track(entry, launch)
        elif call.deferred == reasons.COALESCING:
            _post(entry, launch)
            self._window.calls.append(entry)

    def _track(self, entry: InFlight, launch: Launch) -> None:
        if entry.work is not None:
            if launch.place is not None:
                _post(entry, launch)
            self.in_flight.add(entry)
        else:  # NCCL has queued it on the current stream, so whatever we queue comes after it.
            self._complete(entry, self._implied_by(entry), waited=True)

    def _implied_by(self, entry: InFlight) -> Sequence[InFlight]:
        """The calls whose end that of `entry` may show."""
        return self.in_flight.before(entry) if entry.is_queued or entry.is_barrier else ()

    def _complete(
        self, entry: InFlight, earlier: Sequence[InFlight], waited: bool, with_timeout: bool = False
    ) -> None:
        entry.is_joined = waited
        by_host = with_timeout or not waited or entry.is_barrier or entry.state.waits_block_the_host
        try:
            with no_torch_modes():
                self.in_flight.finish(entry, partial(self._read, entry, earlier, waited, by_host))
                if self.in_flight.by_work:
                    self.in_flight.sweep_if_cheap()
        except BaseException as error:
            for unread in (entry, *earlier):  # The program may change these outputs from now on.
                unread.drop_outputs(reason_for(error))
            raise
        if reporter.unraised and any(each.may_raise for each in (entry, *earlier)):
            entry.state.raise_if_due()

    def _read(
        self, entry: InFlight, earlier: Sequence[InFlight], waited: bool, by_host: bool
    ) -> None:
        if entry.is_off_limits or not (waited or entry.is_on_its_own_stream):
            reason = reasons.GRAPH_CAPTURE if entry.is_off_limits else reasons.NEVER_WAITED
            for unread in (entry, *earlier):
                unread.drop_outputs(reason)
        elif waited or succeeds(entry, raw_wait):
            for other in earlier:
                if is_implied(other, entry):
                    self.in_flight.finish(other, partial(self._read_implied, other, entry, by_host))
            entry.may_raise = on_complete(entry, self.job, by_host)

    def _read_implied(self, earlier: InFlight, entry: InFlight, by_host: bool) -> None:
        join = way_to_join(earlier, entry) if earlier.call.outputs else None
        if join is None:
            earlier.drop_outputs(reasons.NEVER_WAITED)
        elif succeeds(earlier, join):
            earlier.may_raise = on_complete(earlier, self.job, by_host)


def _tap(call: Call, state: GroupState, tensors: LayOut | Sequence[torch.Tensor]) -> None:
    with log_internal_errors, no_torch_modes():
        for tap in call_taps:
            tap(call, inputs_of(tensors, state.group.size))


def _post(entry: InFlight, launch: Launch) -> None:
    if launch.place is not None:
        entry.places = [launch.place]
        if entry.call.site.may_be_left_posted and not entry.call.blocking:
            launch.place.post()
