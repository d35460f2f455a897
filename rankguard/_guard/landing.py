"""The second half of a call: the program knows that it is complete, and is about to read it."""

from __future__ import annotations

from rankguard import _reasons as reasons
from rankguard._call import SCATTER, Call, MemoryGone, require_memory
from rankguard._guard.check import measure_outputs
from rankguard._guard.flights import Flight
from rankguard._guard.job import Job
from rankguard._guard.launch import hears_from_senders
from rankguard._reporting.internal_errors import log_internal_error
from rankguard._reporting.reporter import reporter


def land(flight: Flight, job: Job) -> None:
    """Never raises. An error that is due waits in the lane's responder."""
    call = flight.call
    if call is None:
        return
    try:
        _measure(flight, call)
        _judge(flight, call)
        if flight.fuzz_tally is not None and job.injector is not None:
            outcome = job.injector.fuzz(call, flight.spared)
            flight.fuzz_tally.chaos[outcome] += 1
            if flight.fuzz_tally.chaos[outcome] == 1:
                reporter.save()  # The search must learn of every site, however the job ends.
    except Exception as error:
        log_internal_error(error)
        flight.drop_outputs(reasons.INTERNAL_ERROR)


def _measure(flight: Flight, call: Call) -> None:
    check, channel = flight.check, flight.lane.channel
    try:
        if call.fault is not None:
            raise call.fault
        if not call.blocking:
            require_memory(call.outputs)
        if check is not None and check.doubt is not None:
            check.give_up(check.doubt)
            reporter.tick()
        elif check is not None and not check.closed and channel is not None:
            measure_outputs(check, call, channel)
    except MemoryGone:
        flight.drop_outputs(reasons.OUTPUT_GONE)
    except Exception as error:
        log_internal_error(error)
        flight.drop_outputs(reasons.INTERNAL_ERROR)


def _judge(flight: Flight, call: Call) -> None:
    lane, check, outbox = flight.lane, flight.check, flight.lane.outbox
    # Under `log`, an accelerator's host must not wait for its device.
    block = not lane.shares_communicator or reporter.settings.action != "log"
    if hears_from_senders(flight) and not (call.route.pattern is SCATTER and _held_up(flight)):
        if outbox is not None and flight.exchanges:
            outbox.follow(flight.exchanges, block, check)
        if lane.kind == "gloo" and not call.route.pattern.rooted:
            lane.note_all_arrived()  # On NCCL, a wait says nothing about the other hosts.
            lane.connected |= bool(flight.exchanges)
    if outbox is not None:
        if check is not None:
            outbox.judge(check, call.outputs, block)
        if outbox.busy:
            outbox.poll()


def _held_up(flight: Flight) -> bool:
    """Whether a scatter's tags may be waiting for a late rank that its payload did not need."""
    lane = flight.lane
    if lane.shares_communicator or lane.outbox is None or not flight.exchanges:
        return False
    return not (lane.connected and lane.outbox.gets_its_turn(flight.exchanges[-1]))
