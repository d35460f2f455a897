"""The first half of a call: find its plan, digest its input, and launch it with a record."""

from __future__ import annotations

from rankguard._base.bell import Bell
from rankguard._base.signals import is_interruption
from rankguard._hooks.devices import (
    capturing_anywhere,
    capturing_graph,
    graph_being_captured,
    is_warming_up,
)
from rankguard._hooks.launch import Launch
from rankguard._hooks.rules import GLOO
from rankguard._hooks.runtime import no_torch_modes
from rankguard._hooks.tensors import has_memory
from rankguard._hooks.windows import estimating_time, inside_window
from rankguard._hooks.work import raw_is_completed
from rankguard._logging.internal_errors import log_internal_error
from rankguard._model import chaos_selection as selection
from rankguard._model import reasons
from rankguard._model.call import Call, LayOut, Parts, Unreadable, tensors_of
from rankguard._model.site import UNKNOWN_SITE
from rankguard._record.group import GroupState
from rankguard._record.in_flight import CallsInFlight, InFlight
from rankguard._record.readings import current_stream, prepare_output, read_digests, read_samples
from rankguard._record.record import Record
from rankguard._record.samples import sampled_receivers
from rankguard._record.templates import Template
from rankguard._record.traffic import traffic
from rankguard._report.ledger import next_serial
from rankguard._report.reporter import reporter
from rankguard._runtime.job import Job

_UNREADABLE = reasons.INPUT_IN_FLIGHT, reasons.GRAPH_CAPTURE


def launch_call(
    entry: InFlight, call: Call, lay_out: LayOut, launch: Launch, job: Job, in_flight: CallsInFlight
) -> bool:
    """Launch and count `call`, and fill in `entry`. Returns whether to watch for its completion."""
    state, audit, fault = entry.state, job.audit, None
    with state.lock:
        entry.serial = next_serial()  # Under the lock, so that it follows the backend's order.
        deferred = reason_nothing_runs(call, state)
        try:
            doubt = deferred or _prepare(entry, call, lay_out, job, in_flight)
            if deferred == reasons.COALESCING and state.rules.checks_slots:
                with no_torch_modes():
                    call.outputs = lay_out(state.group.size, state.rules.on_stream)[0]
                    _spoil_overlaps(entry, in_flight)
            templates = entry.templates or state.trace.templates.with_unread_slots(call)
        except Exception as error:  # Usually arguments that torch is about to reject.
            if is_interruption(error):
                raise
            fault, doubt = error, reasons.INTERNAL_ERROR
            templates = state.trace.templates.unknown(call.op.name)
        stream, record = stream_id(call, state), entry.record
        try:
            if deferred and not takes_a_number(call, state, templates):
                launch()
            else:
                state.trace.launch(launch, templates, stream, record, doubt)
            entry.work = launch.work()
        except BaseException:
            fault = None  # A cycle through its traceback would keep the call's tensors alive.
            raise
        if record is not None and audit is not None:
            audit.admit(record)
    if record is None:
        entry.count_unrecorded(doubt or reasons.INTERNAL_ERROR)
    if audit is not None and (state.channels.calls.is_awaited or (record and record.waiter)):
        audit.notice(state)
    if fault is not None:  # It is ours to report only now that torch has accepted the call.
        log_internal_error(fault)
        fault = None
        entry.drop_outputs(reasons.INTERNAL_ERROR)
    elif doubt == reasons.INACTIVE and state.refusal is None:
        job.warn_only_paired(state, call.op.name, call.site)
    elif doubt == reasons.INACTIVE:
        job.warn_inactive(state, call.op.name, call.site)
    return not deferred and (state.rules.checks_slots or entry.fuzz_tally is not None)


def reason_nothing_runs(call: Call, state: GroupState) -> str | None:
    """Why the backend only takes note of this call, to run it later."""
    if state.on_device and inside_window():
        return reasons.COALESCING
    return reasons.GRAPH_CAPTURE if capturing_graph(call.device_type) else None


def stream_id(call: Call, state: GroupState) -> int:
    """Of the stream on which a call is about to be launched, which it may then keep busy."""
    if not state.on_device:
        return 0
    traffic.note_stream(stream := current_stream(call.device))
    return hash(stream)


def takes_a_number(call: Call, state: GroupState, templates: tuple[Template, ...]) -> bool:
    """For a call that is in a window or a graph: whether it will now run, and run once."""
    if estimating_time():
        return False
    if not capturing_graph(call.device_type) or is_warming_up():
        return True
    if (graph := graph_being_captured()) is None:
        state.note_unknown_graph()
    else:
        count = graph.get((state, templates[0].channel), (0,))[0] + len(templates)
        graph[state, templates[0].channel] = count, templates[-1]
    return False


def _prepare(
    entry: InFlight, call: Call, lay_out: LayOut, job: Job, in_flight: CallsInFlight
) -> str | None:
    """Fill in `entry`. Returns why this rank cannot judge the call, if it cannot."""
    state, family = entry.state, call.route.pattern.family
    doubt = state.refusal if family in reporter.settings.ops else reasons.FAMILY_OFF
    if call.site is UNKNOWN_SITE:
        return doubt or reasons.INTERNAL_ERROR
    with no_torch_modes():
        outputs, inputs = lay_out(state.group.size, state.rules.on_stream)
        if not all(map(has_memory, (*tensors_of(outputs), *tensors_of(inputs)))):
            return doubt or reasons.NO_MEMORY
        call.outputs = outputs if call.blocking else [chunks.detached() for chunks in outputs]
        call.on_device = state.on_device or call.device_type != "cpu"
        if state.rules.checks_slots:
            if call.on_device:
                entry.stream = current_stream(call.device)
            clash = None
            if call.on_device and capturing_anywhere(call.device_type):
                _spoil_overlaps(entry, in_flight)
                clash = reasons.GRAPH_CAPTURE
            elif in_flight.by_work:
                clash = _settle_overlaps(entry, inputs, in_flight)
            doubt = doubt or _open_record(entry, call, inputs, job, clash)
        elif doubt is None:  # The plan's sizes serve for pairing.
            entry.templates = state.trace.templates.with_slots(call, inputs)
            doubt = reasons.INACTIVE
        if job.injector is not None and family == "gather" and outputs:
            _plan_chaos(entry, call, job)
    return doubt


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


def _open_record(
    entry: InFlight, call: Call, inputs: Parts, job: Job, doubt: str | None
) -> str | None:
    """The input is read before the launch, because the output may overwrite it."""
    state = entry.state
    if job.audit is None or not (job.audit.has_room and state.channels.calls.has_room):
        return reasons.OVER_BUDGET
    entry.templates = state.trace.templates.with_slots(call, inputs)
    plan = entry.templates[0].plan
    assert plan is not None
    record = Record(plan, state.trace.launched + 1)
    is_readable = plan.input_is_whole and doubt not in _UNREADABLE
    is_sampled = call.route.pattern.reduces
    receivers = range(0)
    if is_sampled:
        receivers = sampled_receivers(record.number, state.group.size, job.world_size)
        if not receivers:
            return reasons.NOT_SAMPLED
        doubt = doubt or (None if state.group.rank in receivers else reasons.NOT_SAMPLED)
    try:
        if call.on_device and call.outputs and doubt is None:
            prepare_output(call.outputs, is_sampled)
        if is_readable and is_sampled:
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
