"""Receives the events of calls, and decides when each call has completed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from rankguard import _reasons as reasons
from rankguard._call import Call
from rankguard._guard.flights import Flight, Flights
from rankguard._guard.job import Job
from rankguard._guard.landing import land
from rankguard._guard.launch import launch_call, reason_nothing_runs
from rankguard._intercept.backends import name_of
from rankguard._intercept.devices import capturing_graph
from rankguard._intercept.listener import Launch
from rankguard._intercept.runtime import no_torch_modes
from rankguard._intercept.windows import inside_window
from rankguard._intercept.work import raw_get_future, raw_is_completed, raw_wait
from rankguard._reporting.internal_errors import log_internal_errors
from rankguard._reporting.reporter import reporter
from rankguard._site import Site
from rankguard._tags.readings import current_stream


class CallGuard:
    def __init__(self) -> None:
        self.job = Job()
        self.flights = Flights()

    @property
    def watching(self) -> bool:
        return bool(self.flights.by_work) or self.job.shares_communicators

    def collective(self, call: Call, launch: Launch) -> None:
        flight = launch_call(call, launch, self.job, self.flights)
        if flight is not None:
            self._track(flight)
            if call.site.waits_in_cpp:
                self._complete(flight, waited=False)

    def barrier(self, call: Call, launch: Launch) -> None:
        lane = self.job.lane_for(call.process_group, call.device_type)
        if reason_nothing_runs(call, lane):
            launch()
            return
        with lane.launching:
            flight = Flight(lane, call, work=launch())
            if lane.outbox is not None:  # Everyone meets here, so a part batch can go along.
                with log_internal_errors, no_torch_modes():
                    flight.exchanges = lane.outbox.send_all(call.stream_async)
        self._track(flight)

    def write(self, tensors: Sequence[torch.Tensor], process_group: Any, work: Any) -> None:
        flight = None
        with log_internal_errors, no_torch_modes():
            if not tensors or capturing_graph((device := tensors[0].device).type):
                return
            for earlier in self.flights.writing(tensors):
                earlier.drop_outputs(reasons.OUTPUT_GONE)
            lane = process_group and self.job.lane_for(process_group, device.type)
            if lane and lane.shares_communicator and not inside_window():
                # A later call may take this output as its input without waiting for it.
                flight = Flight(lane, None, tensors, work, stream=current_stream(device))
                self.flights.sweep()
        if flight is not None:
            self._track(flight)

    def passed_through(self, op: str, process_group: Any, site: Site, reason: str) -> None:
        with log_internal_errors:
            reporter.count_call(name_of(process_group), site, op).skipped[reason] += 1
            reporter.tick()

    def completed(self, work: Any, waited: bool) -> None:
        flight = self.flights.by_work.get(id(work))
        if flight is not None:
            self._complete(flight, waited)

    def lost(self, work: Any, reason: str) -> None:
        flights = self.flights.all()
        flight = self.flights.take(work)
        if flight is None:
            return
        flight.drop_outputs(reason)
        flight.lane.has_failed |= reason == reasons.FAILED
        if flight.is_barrier or flight.stream is not None:  # Its end shows that of earlier calls.
            for earlier in flights[: flights.index(flight)]:
                if earlier.lane is flight.lane:
                    earlier.drop_outputs(reason)

    def tensors_waited(self, tensors: Sequence[torch.Tensor]) -> None:
        waited = []
        with log_internal_errors, no_torch_modes():
            waited = self.flights.writing(tensors)
        for flight in waited:
            if not flight.belongs_to_python:
                self._complete(flight, waited=True)
            elif raw_is_completed(flight.work):
                self._complete(flight, waited=False)
            else:  # An eager call, for which `wait_tensor` may or may not have waited.
                flight.drop_outputs(reasons.NEVER_WAITED)

    def device_synchronized(self) -> None:
        for flight in self.flights.all():
            on_a_stream = flight.stream is not None and flight.belongs_to_python
            if on_a_stream and raw_is_completed(flight.work):
                self._complete(flight, waited=False)

    def _track(self, flight: Flight) -> None:
        if flight.work is not None:
            self.flights.add(flight)
            return
        # NCCL has queued it on the current stream, so whatever we queue comes after it.
        with log_internal_errors, no_torch_modes():
            self._land_with_earlier(flight, self.flights.all())
        self._raise_if_due(flight)

    def _complete(self, flight: Flight, waited: bool) -> None:
        earlier = self.flights.all()
        if self.flights.take(flight.work) is None:
            return  # Another thread has it.
        with log_internal_errors, no_torch_modes():
            if capturing_graph(
                flight.call.device_type if flight.call else flight.written[0].device.type
            ):
                flight.drop_outputs(reasons.GRAPH_CAPTURE)
            elif waited or _succeeds(flight):
                self._land_with_earlier(flight, earlier[: earlier.index(flight)])
        self._raise_if_due(flight)

    def _land_with_earlier(self, flight: Flight, earlier: list[Flight]) -> None:
        for other in earlier:
            if other.lane is flight.lane and _is_implied(other, flight):
                self.flights.take(other.work)
                if other.call is None or not _on_its_own_stream(other):
                    other.drop_outputs(reasons.NEVER_WAITED)
                elif _succeeds(other):
                    land(other, self.job)
        land(flight, self.job)
        if self.flights.by_work:
            self.flights.sweep()

    @staticmethod
    def _raise_if_due(flight: Flight) -> None:
        if flight.lane.outbox is not None:
            flight.lane.outbox.responder.raise_if_due()


def _is_implied(earlier: Flight, flight: Flight) -> bool:
    """Whether the completion of `flight` tells the program that `earlier` is complete too."""
    if not earlier.belongs_to_python:
        return False
    if earlier.stream is not None:
        return True  # A communicator runs its calls in order.
    if earlier.call is None or not flight.is_barrier:
        return False
    if earlier.call.route.pattern.reduces:  # Gloo never calls these complete before a wait.
        return not earlier.call.op.ends_in_wait
    return bool(raw_is_completed(earlier.work))


def _on_its_own_stream(flight: Flight) -> bool:
    """On another stream, our digest could race with the program's next write."""
    if flight.stream is None or not flight.written:
        return True
    return bool(flight.stream == current_stream(flight.written[0].device))


def _succeeds(flight: Flight) -> bool:
    """Wait where that cannot delay the program, to learn how the call ended and join its stream."""
    try:
        if flight.lane.kind == "nccl" and not raw_is_completed(flight.work):
            # A wait would also release the inputs, which only the program's own wait may do.
            raw_get_future(flight.work).wait()
        else:
            raw_wait(flight.work)
    except Exception:
        flight.drop_outputs(reasons.FAILED)
        return False
    return True
