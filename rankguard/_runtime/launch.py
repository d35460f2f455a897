"""The first half of a call: find its plan, digest its input, and launch it with a record."""

from __future__ import annotations

from rankguard._base.bell import Bell
from rankguard._base.signals import is_interruption
from rankguard._hooks.devices import (
    capturing_anywhere,
)
from rankguard._hooks.launch import Launch
from rankguard._hooks.rules import GLOO
from rankguard._hooks.runtime import no_torch_modes
from rankguard._hooks.tensors import has_memory
from rankguard._hooks.work import raw_is_completed
from rankguard._logging.internal_errors import log_internal_error
from rankguard._model import chaos_selection as selection
from rankguard._model import reasons
from rankguard._model.call import Call, LayOut, Parts, Unreadable, tensors_of
from rankguard._model.site import UNKNOWN_SITE
from rankguard._record.in_flight import CallsInFlight, InFlight
from rankguard._record.readings import current_stream, prepare_output, read_digests, read_samples
from rankguard._record.record import Record
from rankguard._record.samples import sampled_receivers
from rankguard._report.ledger import next_serial
from rankguard._report.reporter import reporter
from rankguard._runtime.devices import takes_a_number
from rankguard._runtime.job import Job

_UNREADABLE = reasons.INPUT_IN_FLIGHT, reasons.GRAPH_CAPTURE


def launch_call(
    entry: InFlight, lay_out: LayOut, launch: Launch, job: Job, in_flight: CallsInFlight
) -> bool:
    """Launch and count a call, and fill in `entry`. Returns whether to watch for its completion."""
    call, state, audit, fault = entry.call, entry.state, job.audit, None
    with state.lock:
        entry.serial = next_serial()  # Under the lock, so that it follows the backend's order.
        try:
            if call.deferred:
                doubt: str | None = _prepare_deferred(entry, lay_out, in_flight)
            else:
                doubt = _prepare(entry, lay_out, job, in_flight)
            templates = entry.templates or state.trace.templates.with_unread_slots(call)
        except Exception as error:  # Usually arguments that torch is about to reject.
            if is_interruption(error):
                raise
            fault, doubt = error, reasons.INTERNAL_ERROR
            templates = state.trace.templates.unknown(call.op.name)
        record = entry.record
        try:
            if call.on_device and not takes_a_number(call, state, templates):
                launch()
            else:
                state.trace.launch(call, launch, templates, record, doubt)
            entry.work = launch.work()
        except BaseException:
            fault = None  # A cycle through its traceback would keep the call's tensors alive.
            raise
        if record is not None and audit is not None:
            audit.admitted_bytes += record.nbytes
    if audit is not None and (state.channels.calls.is_awaited or (record and record.waiter)):
        audit.notice(state)
    if record is not None and doubt is None:
        return True
    if record is None:
        entry.count_unrecorded(doubt or reasons.INTERNAL_ERROR)
    if fault is not None:  # It is ours to report only now that torch has accepted the call.
        log_internal_error(fault)
        fault = None
        entry.drop_outputs(reasons.INTERNAL_ERROR)
    elif doubt == reasons.INACTIVE and state.refusal is None:
        job.warn_only_paired(state, call.op.name, call.site)
    elif doubt == reasons.INACTIVE:
        job.warn_inactive(state, call.op.name, call.site)
    return not call.deferred and (state.rules.checks_slots or entry.fuzz_tally is not None)


def _prepare(entry: InFlight, lay_out: LayOut, job: Job, in_flight: CallsInFlight) -> str | None:
    """Fill in `entry`. Returns why this rank cannot judge the call, if it cannot."""
    call, state = entry.call, entry.state
    family = call.route.pattern.family
    doubt = state.refusal if family in reporter.settings.ops else reasons.FAMILY_OFF
    if call.site is UNKNOWN_SITE:
        return doubt or reasons.INTERNAL_ERROR
    with no_torch_modes():
        outputs, inputs = lay_out(state.group.size, state.rules.on_stream)
        for chunks in (*outputs, *inputs):
            for tensor in chunks.tensors:
                if not has_memory(tensor):
                    return doubt or reasons.NO_MEMORY
        call.outputs = outputs if call.blocking else [chunks.detached() for chunks in outputs]
        if state.rules.checks_slots:
            clash = None
            if call.on_device:
                entry.stream = current_stream(call.device)
            if call.on_device and capturing_anywhere(call.device_type):
                _spoil_overlaps(entry, in_flight)
                clash = reasons.GRAPH_CAPTURE
            elif in_flight.by_work:
                clash = _settle_overlaps(entry, inputs, in_flight)
            doubt = doubt or _open_record(entry, inputs, job, clash)
        elif doubt is None:  # The plan's sizes serve for pairing.
            entry.templates = state.trace.templates.with_slots(call, inputs)
            doubt = reasons.INACTIVE
        if job.injector is not None and family == "gather" and outputs:
            _plan_chaos(entry, call, job)
    return doubt


def _prepare_deferred(entry: InFlight, lay_out: LayOut, in_flight: CallsInFlight) -> str | None:
    """A call in a window is not read, but it will write its outputs."""
    call, state = entry.call, entry.state
    if call.deferred == reasons.COALESCING and state.rules.checks_slots:
        with no_torch_modes():
            call.outputs = lay_out(state.group.size, state.rules.on_stream)[0]
            _spoil_overlaps(entry, in_flight)
    return call.deferred


def _spoil_overlaps(entry: InFlight, in_flight: CallsInFlight) -> None:
    """Like `_settle_overlaps`, for a call that is not read. It asks the device nothing."""
    for earlier in in_flight.writing(entry.written):
        earlier.drop_outputs(reasons.OUTPUT_GONE)


def _settle_overlaps(entry: InFlight, inputs: Parts, in_flight: CallsInFlight) -> str | None:
    """Deal with earlier calls that write this one's memory. Returns how they spoil its check."""
    in_flight.sweep_if_cheap(barrier_may_follow=not entry.call.blocking)
    writers = in_flight.writing(tensors_of(inputs))
    clash = None if all(raw_is_completed(w.work) for w in writers) else reasons.INPUT_IN_FLIGHT
    for earlier in in_flight.writing(entry.written):
        earlier.drop_outputs(reasons.OUTPUT_GONE)
        # Gloo runs two calls at once, so the earlier one may be the last to write.
        if entry.state.kind == GLOO and not raw_is_completed(earlier.work):
            clash = clash or reasons.OUTPUT_GONE
    return clash


def _open_record(entry: InFlight, inputs: Parts, job: Job, doubt: str | None) -> str | None:
    """The input is read before the launch, because the output may overwrite it."""
    call, state = entry.call, entry.state
    if job.audit is None or not (job.audit.has_room and state.channels.calls.has_room):
        return reasons.OVER_BUDGET
    entry.templates = state.trace.templates.with_slots(call, inputs)
    plan = entry.templates[0].plan
    assert plan is not None
    record = Record(plan, state.trace.launched + 1, call.context, entry.serial)
    is_readable = plan.input_is_whole and doubt not in _UNREADABLE
    receivers = None  # Only a reduction has them, because it is sampled.
    if call.route.pattern.reduces:
        receivers = sampled_receivers(record.number, state.group.size, job.world_size)
        if not receivers:
            return reasons.NOT_SAMPLED
        doubt = doubt or (None if state.group.rank in receivers else reasons.NOT_SAMPLED)
    try:
        if call.on_device and call.outputs and doubt is None:
            prepare_output(call.outputs, is_sampled=bool(receivers))
        if is_readable and receivers:
            record.sent = read_samples(inputs, receivers, call.on_device)
        elif is_readable:
            record.sent = read_digests(inputs, call.on_device)
    except Unreadable as unreadable:
        doubt = doubt or unreadable.reason
    if reporter.settings.waits_at_each_call:
        record.waiter = Bell()
    entry.record, entry.is_counted, plan.tally.seen = record, True, plan.tally.seen + 1
    return doubt or (None if plan.senders else reasons.NOT_ROOT)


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
