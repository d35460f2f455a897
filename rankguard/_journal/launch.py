"""The first half of a call: find its plan, digest its input, and launch it with a record."""

from __future__ import annotations

from queue import SimpleQueue

from rankguard import _reasons as reasons
from rankguard._call import Call, tensors_of
from rankguard._chaos import selection
from rankguard._intercept.devices import capturing_graph
from rankguard._intercept.launch import Launch
from rankguard._intercept.runtime import no_torch_modes
from rankguard._intercept.windows import inside_window
from rankguard._intercept.work import raw_is_completed
from rankguard._journal.group import GroupState
from rankguard._journal.in_flight import CallsInFlight, InFlight
from rankguard._journal.job import Job
from rankguard._journal.readings import current_stream, read_digests, read_samples
from rankguard._journal.record import Record
from rankguard._journal.samples import sampled_receivers
from rankguard._reporting.internal_errors import log_internal_error, reason_for
from rankguard._reporting.reporter import reporter
from rankguard._signals import is_interruption

# A few calls whose handles were dropped may be meant to be completed by a barrier.
_KEPT_FOR_A_BARRIER = 16


def launch_call(call: Call, launch: Launch, job: Job, in_flight: CallsInFlight) -> InFlight | None:
    """Launch and count `call`. Returns what to watch, if anything is to be done at completion."""
    state = job.state_of(call.process_group, call.device_type)
    entry = InFlight(state, call)
    with state.lock:
        deferred = reason_nothing_runs(call, state)
        doubt = deferred or _prepare(entry, call, job, in_flight)
        record = entry.record
        try:
            entry.work = state.launch(launch, record, doubt)
        except BaseException as error:
            doubt = reasons.FAILED if launch.was_rejected else reason_for(error)
            entry.drop_outputs(doubt)
            raise
        finally:
            if record is None:
                reporter.count_unverified(state.group.name, call.site, call.op.name, doubt or "")
            elif state.launched == record.number and job.audit is not None:
                job.audit.admit(record)
    if job.audit is not None and (state.launch_awaited or (record and record.waiter)):
        job.audit.notice(state)
    if call.fault is not None:  # It is ours to report only now that torch has accepted the call.
        log_internal_error(call.fault)
        entry.drop_outputs(reasons.INTERNAL_ERROR)
    elif doubt == reasons.INACTIVE:
        job.warn_inactive(state, call.op.name, call.site)
    return None if deferred else entry


def reason_nothing_runs(call: Call, state: GroupState) -> str | None:
    """Why the backend only takes note of this call, to run it later."""
    if state.on_device and inside_window():
        return reasons.COALESCING
    return reasons.GRAPH_CAPTURE if capturing_graph(call.device_type) else None


def _prepare(entry: InFlight, call: Call, job: Job, in_flight: CallsInFlight) -> str | None:
    """Fill in `entry`. Returns why this rank cannot judge the call, if it cannot."""
    state, family = entry.state, call.route.pattern.family
    doubt = state.refusal if family in reporter.settings.ops else reasons.FAMILY_OFF
    if call.fault is not None:
        return doubt or reasons.INTERNAL_ERROR
    try:
        with no_torch_modes():
            if not call.blocking:
                call.outputs = [chunks.detached() for chunks in call.outputs]
            entry.written = tensors_of(call.outputs)
            if state.on_device:
                entry.stream = current_stream(call.device)
            clash = _settle_overlaps(entry, call, in_flight) if in_flight.by_work else None
            doubt = doubt or _open_record(entry, call, job, clash)
            if job.injector is not None and family == "gather" and call.outputs:
                _plan_chaos(entry, call, job)
    except Exception as error:
        if is_interruption(error):
            raise
        call.fault, doubt = error, reasons.INTERNAL_ERROR
    call.inputs = ()
    return doubt


def _settle_overlaps(entry: InFlight, call: Call, in_flight: CallsInFlight) -> str | None:
    """Deal with earlier calls that write this one's memory. Returns how they spoil its check."""
    if entry.state.on_device or len(in_flight.by_work) > _KEPT_FOR_A_BARRIER:
        in_flight.sweep_if_cheap()  # A GPU's memory is too dear to hold.
    writers = in_flight.writing(tensors_of(call.inputs))
    clash = None if all(raw_is_completed(w.work) for w in writers) else reasons.INPUT_IN_FLIGHT
    for earlier in in_flight.writing(entry.written):
        earlier.drop_outputs(reasons.OUTPUT_GONE)
        # Gloo runs two calls at once, so the earlier one may be the last to write.
        if entry.state.kind == "gloo" and not raw_is_completed(earlier.work):
            clash = clash or reasons.OUTPUT_GONE
    return clash


def _open_record(entry: InFlight, call: Call, job: Job, doubt: str | None) -> str | None:
    """The input is read before the launch, because the output may overwrite it."""
    state = entry.state
    number, group = state.launched + 1, state.group
    if job.audit is None or not job.audit.has_room:
        return reasons.OVER_BUDGET
    if call.route.pattern.reduces:
        receivers = sampled_receivers(number, group.size, job.world_size)
        if not receivers:
            return reasons.NOT_SAMPLED
    record = Record(state.plans.plan_for(call), number)
    is_readable = doubt != reasons.INPUT_IN_FLIGHT and record.plan.input_is_whole
    if is_readable and call.route.pattern.reduces:
        record.sent = read_samples(call.inputs, receivers, state.on_device)
        doubt = doubt or (None if group.rank in receivers else reasons.NOT_SAMPLED)
    elif is_readable:
        record.sent = read_digests(call.inputs, state.on_device)
    if reporter.settings.waits_at_each_call:
        record.waiter = SimpleQueue()
    record.plan.tally.seen += 1
    entry.record = record
    return doubt or (None if record.plan.senders else reasons.NOT_ROOT)


def _plan_chaos(entry: InFlight, call: Call, job: Job) -> None:
    assert job.injector is not None
    group = entry.state.group
    tally = reporter.tally_for(group.name, call.site, call.op.name)
    spared = job.injector.reason_to_spare(call, on_mesh=group.name in job.mesh_groups)
    if job.injector.fuzzes:
        entry.fuzz_tally, entry.spared = tally, spared
    elif spared or entry.record is None:
        tally.chaos[spared or selection.UNSEEN] += 1
    else:
        entry.record.drill = job.injector.order_for(group.size)
