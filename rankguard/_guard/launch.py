"""The first half of a call: digest the input, launch the payload, then send the tag."""

from __future__ import annotations

import torch

from rankguard import _reasons as reasons
from rankguard._call import Call, tensors_of
from rankguard._chaos import selection
from rankguard._guard.check import Check, note_arguments, open_check
from rankguard._guard.flights import Flight, Flights
from rankguard._guard.job import Job
from rankguard._guard.lane import Lane
from rankguard._intercept.devices import capturing_graph
from rankguard._intercept.listener import Launch
from rankguard._intercept.runtime import no_torch_modes
from rankguard._intercept.windows import inside_window
from rankguard._intercept.work import raw_is_completed, raw_wait
from rankguard._reporting.internal_errors import log_internal_errors
from rankguard._reporting.ledger import Tally
from rankguard._reporting.reporter import reporter
from rankguard._tags.readings import current_stream


def launch_call(call: Call, launch: Launch, job: Job, flights: Flights) -> Flight | None:
    """Returns a flight if there is anything to do once the call completes."""
    lane = job.lane_for(call.process_group, call.device_type)
    tally = reporter.count_call(lane.group.name, call.site, call.op.name)
    if deferred := reason_nothing_runs(call, lane):
        tally.skipped[deferred] += 1
        launch()
        return None

    flight = Flight(lane, call)
    with lane.launching:
        with no_torch_modes():
            _before_payload(flight, call, tally, job, flights)
        try:
            flight.work = launch()
        except BaseException:
            flight.drop_outputs(reasons.FAILED)  # Torch sent nothing, so neither do we.
            raise
        if flight.check is not None:
            with log_internal_errors, no_torch_modes():
                _after_payload(flight, call, flight.check, job)
    return flight


def reason_nothing_runs(call: Call, lane: Lane) -> str | None:
    """NCCL requires all ranks, or none, to be capturing or coalescing."""
    if lane.shares_communicator and inside_window():
        return reasons.COALESCING
    return reasons.GRAPH_CAPTURE if capturing_graph(call.device_type) else None


def hears_from_senders(flight: Flight) -> bool:
    """Whether completion proves that the senders have arrived. An empty call may skip the wire."""
    return any(map(torch.Tensor.numel, flight.written)) or flight.is_barrier


def _before_payload(flight: Flight, call: Call, tally: Tally, job: Job, flights: Flights) -> None:
    lane, family = flight.lane, call.route.pattern.family
    if lane.channel is not None and lane.channel.broken:
        lane.close("tags stopped arriving, because a rank has gone or has switched its guard off")
    if family not in reporter.settings.ops:
        tally.skipped[reasons.FAMILY_OFF] += 1
    elif lane.refusal is not None:
        tally.skipped[lane.reason] += 1
        with log_internal_errors:
            job.warn_inactive(lane, call.op.name, call.site)
    else:
        flight.check = open_check(call, lane.group, tally)

    try:
        if call.fault is None:
            if not call.blocking:
                call.outputs = [chunks.detached() for chunks in call.outputs]
            flight.written = tensors_of(call.outputs)
            input_ready = not flights.by_work or _settle_overlaps(flight, call, flights)
            if flight.check is not None and lane.channel is not None and input_ready:
                note_arguments(flight.check, call, lane.channel)
            if lane.shares_communicator:
                flight.stream = current_stream(call.device)
            if job.injector is not None and family == "gather" and call.outputs:
                _plan_chaos(flight, call, tally, job)
    except Exception as error:
        call.fault = error  # It is ours to report only if torch accepts the call.
    call.inputs = ()


def _settle_overlaps(flight: Flight, call: Call, flights: Flights) -> bool:
    """Deal with earlier calls that write this one's memory. Returns if its input can be read."""
    # A few may be meant to be completed by a barrier, but a GPU's memory is too dear to hold.
    if len(flights.by_work) > 16 or flight.lane.shares_communicator:
        flights.sweep()
    writers = flights.writing(tensors_of(call.inputs))
    input_ready = all(raw_is_completed(writer.work) for writer in writers)
    if flight.check is not None and not input_ready:
        flight.check.doubt = reasons.INPUT_IN_FLIGHT
    for earlier in flights.writing(flight.written):
        earlier.drop_outputs(reasons.OUTPUT_GONE)
        # Gloo runs two calls at once, so the earlier one may be the last to write.
        if flight.check and flight.lane.kind == "gloo" and not raw_is_completed(earlier.work):
            flight.check.doubt = reasons.OUTPUT_GONE
    return input_ready


def _plan_chaos(flight: Flight, call: Call, tally: Tally, job: Job) -> None:
    assert job.injector is not None
    group = flight.lane.group
    spared = job.injector.reason_to_spare(call, on_mesh=group.name in job.mesh_groups)
    if job.injector.fuzzes:
        flight.fuzz_tally, flight.spared = tally, spared
    elif spared or flight.check is None:
        tally.chaos[spared or selection.UNSEEN] += 1
    else:
        flight.check.drill = job.injector.order_for(group.size)


def _after_payload(flight: Flight, call: Call, check: Check, job: Job) -> None:
    lane = flight.lane
    lane.sequence += 1
    check.letter.sequence = check.evidence.sequence = lane.sequence
    if lane.kind == "nccl":
        lane.note_all_arrived()  # The launch needed a communicator, and making one is a barrier.
    if lane.outbox is None:
        lane.decide_at_call(lambda: _await_members(flight, call))
    if lane.outbox is not None:
        flight.exchanges = lane.outbox.post(check, call)
    elif lane.refusal is None:
        check.give_up(reasons.NOT_AGREED)
    else:
        check.give_up(lane.reason)
        with log_internal_errors:
            job.warn_inactive(lane, call.op.name, call.site)


def _await_members(flight: Flight, call: Call) -> bool:
    if not (call.blocking and not call.route.pattern.rooted and hears_from_senders(flight)):
        return False
    try:
        if flight.work is not None:
            raw_wait(flight.work)
    except RuntimeError:
        return False  # The program's own wait will raise it again.
    return True
