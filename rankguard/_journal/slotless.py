"""Launches the calls whose data is not read: collectives without slots, sends and receives."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from rankguard import _reasons as reasons
from rankguard._call import MONITORED_BARRIER, Call, Op
from rankguard._intercept.launch import Launch
from rankguard._journal.group import GroupState
from rankguard._journal.launch import reason_nothing_runs, stream_id, takes_a_number
from rankguard._journal.steps import Step
from rankguard._reporting.internal_errors import log_internal_error
from rankguard._reporting.reporter import reporter
from rankguard._signals import is_interruption


def launch_without_slots(
    call: Call,
    tensors: Sequence[torch.Tensor],
    launch: Launch,
    state: GroupState,
    deferred: str | None,
) -> None:
    """`deferred` is why the backend only takes note of the call, if it does."""
    if deferred and not takes_a_number(deferred, state):
        launch()
        reporter.count_unverified(state.group.name, call.site, call.op.name, deferred)
        return
    try:
        steps = state.trace.steps.without_slots(call, tensors)
    except Exception as error:  # Usually arguments that torch is about to reject.
        if is_interruption(error):
            raise
        launch_in_trace(call.op, state.trace.steps.unknown(call.op.name), launch, state)
        reporter.count_unverified(state.group.name, call.site, call.op.name, reasons.INTERNAL_ERROR)
        log_internal_error(error)
    else:
        launch_in_trace(call.op, steps, launch, state, stream_id(call, state))


def launch_in_trace(
    op: Op, steps: tuple[Step, ...], launch: Launch, state: GroupState, stream: int = 0
) -> None:
    # That barrier waits for its peers inside the launch, where it must not keep other threads out.
    waits_inside = op.pattern is MONITORED_BARRIER
    with state.lock:
        state.trace.launch(Launch.nothing() if waits_inside else launch, steps, stream)
    if waits_inside:
        launch()


def launch_message(
    call: Call, tensors: Sequence[torch.Tensor], launch: Launch, state: GroupState
) -> None:
    deferred = reason_nothing_runs(call, state)
    is_valid = call.route.root < state.group.size  # If not, torch has its own error for it.
    if not is_valid or (deferred and not takes_a_number(deferred, state)):
        launch()
    else:
        step = state.trace.steps.without_slots(call, tensors)[0]
        state.trace.launch_message(launch, step, stream_id(call, state))
