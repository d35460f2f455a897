"""Launches the calls whose data is not read: collectives without slots, sends and receives."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from rankguard._base.signals import is_interruption
from rankguard._checks.sends import Sends
from rankguard._hooks.launch import Launch
from rankguard._logging.internal_errors import log_internal_error
from rankguard._model import reasons
from rankguard._model.call import MONITORED_BARRIER, Call, Op
from rankguard._model.context import unguarded
from rankguard._record.group import GroupState
from rankguard._record.templates import Template
from rankguard._report.reporter import reporter
from rankguard._runtime.launch import reason_nothing_runs, stream_id, takes_a_number


def launch_without_slots(
    call: Call,
    tensors: Sequence[torch.Tensor],
    launch: Launch,
    state: GroupState,
    deferred: str | None,
) -> None:
    """`deferred` is why the backend only takes note of the call, if it does."""
    try:
        templates = state.trace.templates.without_slots(call, tensors)
    except Exception as error:  # Usually arguments that torch is about to reject.
        if is_interruption(error):
            raise
        _launch(call, state.trace.templates.unknown(call.op.name), launch, state, deferred)
        reporter.count_unverified(state.group.name, call.site, call.op.name, reasons.INTERNAL_ERROR)
        log_internal_error(error)
    else:
        _launch(call, templates, launch, state, deferred)


def _launch(
    call: Call,
    templates: tuple[Template, ...],
    launch: Launch,
    state: GroupState,
    deferred: str | None,
) -> None:
    if deferred and not takes_a_number(call, state, templates):
        launch()
        if templates[0].tally is not None:
            reporter.count_unverified(state.group.name, call.site, call.op.name, deferred)
    else:
        launch_in_trace(call.op, templates, launch, state, stream_id(call, state))


def launch_in_trace(
    op: Op, templates: tuple[Template, ...], launch: Launch, state: GroupState, stream: int = 0
) -> None:
    # That barrier waits for its peers inside the launch, where it must not keep other threads out.
    waits_inside = op.pattern is MONITORED_BARRIER
    with state.lock:
        state.trace.launch(Launch.nothing() if waits_inside else launch, templates, stream)
    if waits_inside:
        launch()


def launch_message(
    call: Call, tensors: Sequence[torch.Tensor], launch: Launch, state: GroupState, sends: Sends
) -> None:
    if call.route.root >= state.group.size:  # Torch has its own error for that.
        launch()
        return
    templates = state.trace.templates.without_slots(call, tensors)[:1]
    if reason_nothing_runs(call, state) and not takes_a_number(call, state, templates):
        launch()
        return
    sends.before_launch(state, templates[0])
    number = state.trace.launch_message(launch, templates[0], stream_id(call, state))
    if not unguarded.get():
        sends.after_launch(state, templates[0], number, call.tag)
