"""The second half of a call: the program knows that it is complete, and is about to read it."""

from __future__ import annotations

import itertools
from typing import Any

from rankguard._base.bell import Bell
from rankguard._checks.slots import check_own_slot
from rankguard._exchange import budget
from rankguard._logging.internal_errors import log_internal_error, reason_for
from rankguard._model.call import BARRIER, Call, Unreadable, require_memory
from rankguard._model.finding import Problem
from rankguard._model.taps import gather_taps
from rankguard._record.group import GroupState
from rankguard._record.in_flight import InFlight
from rankguard._record.readings import read_digests, read_samples
from rankguard._record.record import Record, State, peek
from rankguard._report.reporter import reporter
from rankguard._runtime.job import Job
from rankguard._runtime.respond import conclude, report_early
from rankguard._runtime.thread import Audit

# Under `log`, how long a rank that knows its output to be wrong waits to learn the whole order.
_WHOLE_ORDER_SECONDS = 0.5


def on_complete(entry: InFlight, job: Job, by_host: bool) -> bool:
    """Measure the output, and wait for any verdict that is due.

    `by_host` if the host knows that the call is complete, and not only the current stream.
    Returns whether this is a point at which an error that waits on the group is to be raised.
    """
    call, record, state = entry.call, entry.record, entry.state
    may_raise = reporter.settings.batch == 1
    if not (call.outputs or record or entry.is_barrier or entry.fuzz_tally):
        return may_raise
    try:
        if not call.blocking:
            require_memory(call.outputs)
        if job.audit is not None:
            if record is not None and record.state is State.IN_FLIGHT:
                own = _measure(record, call, state, by_host)
                entry.record = None  # From here on it is closed by its answer, or for lack of one.
                if own is None and record.waiter is None:
                    record.state = State.MEASURED
                else:
                    _await_verdict(record, own, call, state, job.audit)
                    may_raise |= own is not None
            if not may_raise or call.op.pattern is BARRIER:
                may_raise |= _end_batch(entry, record, job.audit)
        if entry.fuzz_tally is not None and job.injector is not None:
            outcome = job.injector.fuzz(call, entry.spared)
            entry.fuzz_tally.chaos[outcome] += 1
            if entry.fuzz_tally.chaos[outcome] == 1:
                reporter.save()  # The search must learn of every site, however the job ends.
        if gather_taps and call.route.pattern.family == "gather":
            for tap, chunks in itertools.product(gather_taps, call.outputs):
                tap(call.site, chunks.views())
    except Unreadable as unreadable:
        entry.drop_outputs(unreadable.reason)
    except BaseException as error:
        if record is not None:
            if record.state is State.IN_FLIGHT:
                record.give_up(reason_for(error))
            record.waiter = None  # If it has been measured, the audit will judge it.
        entry.drop_outputs(reason_for(error))
        log_internal_error(error)
    return may_raise


def _measure(record: Record, call: Call, state: GroupState, by_host: bool) -> Problem | None:
    """Read the output. Returns what the rank's own slot shows, if that can be known now."""
    sent: Any = record.sent
    held: Any
    if call.route.pattern.reduces:
        held = record.held = read_samples(call.outputs, range(1), call.on_device)
    else:
        held = record.held = read_digests(call.outputs, call.on_device)
    if call.on_device:
        state.last_download = None if state.on_device else held
        waits = reporter.settings.action != "log"
        if waits:
            held.wait(min(budget.LONGEST_DEVICE_WAIT, state.timeout / 4))
        sent, held = peek(sent), peek(held)
        record.is_read_late = by_host and held is None
        if held is None:
            record.waiter = None  # The audit will judge it, and any error is raised later.
        if not waits:
            return None
    return check_own_slot(record.plan, sent, held) if sent and held else None


def _await_verdict(
    record: Record, own: Problem | None, call: Call, state: GroupState, audit: Audit
) -> None:
    """For a call that is judged before the program goes on, or whose own slot is wrong."""
    logs = reporter.settings.action == "log"
    tally = record.plan.tally
    if record.waiter is None and not (logs and tally.had_wrong_own_slot):
        record.waiter, tally.had_wrong_own_slot = Bell(), True
    record.state = State.MEASURED
    if record.waiter is None:
        return
    if record.shows_all_came:
        state.channels.all_started = True
    seconds = _WHOLE_ORDER_SECONDS if logs else audit.longest_wait
    if record.plan.receives_bytes and audit.await_answer(record, state, seconds):
        conclude(record, state, call.outputs)
    elif own is not None and _needs_no_tag(own, record):
        report_early(record, state, own)
    record.waiter = None
    if own is not None and not logs:
        audit.settle({state: record.number})


def _needs_no_tag(problem: Problem, record: Record) -> bool:
    # Without the tags, a chunk that went astray looks like one whose strides were ignored.
    plan = record.plan
    return problem.kind != "content_mismatch" or not (plan.strided_inputs or plan.strided_slots)


def _end_batch(entry: InFlight, record: Record | None, audit: Audit) -> bool:
    """End the batch if this is its Nth call, or a barrier. Returns whether it was."""
    state, batch = entry.state, reporter.settings.batch
    if entry.is_barrier:
        state.channels.all_started |= not state.on_device
        state.end_batch(state.trace.launched)
    else:
        state.calls_in_batch += record is not None
        if record is None or state.calls_in_batch < batch:
            return False
        state.end_batch(record.number)
    if batch > 1 and reporter.settings.action != "log":
        audit.settle({state: state.batch_end})
    return True
