"""Launches the calls whose data is not read: collectives without slots, sends and receives."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from rankguard._base.signals import is_interruption
from rankguard._checks.sends import Sends, submit_message
from rankguard._hooks.launch import Launch
from rankguard._logging.internal_errors import log_internal_error
from rankguard._model import reasons
from rankguard._model.call import MONITORED_BARRIER, Call
from rankguard._model.context import unguarded
from rankguard._record.group import GroupState
from rankguard._record.templates import Template
from rankguard._report.reporter import reporter
from rankguard._runtime.devices import takes_a_number


def launch_without_slots(
    call: Call, tensors: Sequence[torch.Tensor], launch: Launch, state: GroupState
) -> None:
    try:
        templates = state.trace.templates.without_slots(call, tensors)
    except Exception as error:  # Usually arguments that torch is about to reject.
        if is_interruption(error):
            raise
        launch_unread(call, state.trace.templates.unknown(call.op.name), launch, state)
        reporter.count_unverified(state.group.name, call.site, call.op.name, reasons.INTERNAL_ERROR)
        log_internal_error(error)
    else:
        launch_unread(call, templates, launch, state)


def launch_unread(
    call: Call, templates: tuple[Template, ...], launch: Launch, state: GroupState
) -> None:
    """For any collective whose data is not read."""
    if call.on_device and not takes_a_number(call, state, templates):
        launch()
        if templates[0].tally is not None and call.deferred:
            reporter.count_unverified(state.group.name, call.site, call.op.name, call.deferred)
    elif call.op.pattern is MONITORED_BARRIER:
        # It waits for its peers inside the launch, where it must not keep other threads out.
        with state.lock:
            state.trace.launch(call, Launch.nothing(), templates)
        launch()
    else:
        with state.lock:
            state.trace.launch(call, launch, templates)


def launch_message(
    call: Call, tensors: Sequence[torch.Tensor], launch: Launch, state: GroupState, sends: Sends
) -> None:
    if call.route.root >= state.group.size:  # Torch has its own error for that.
        launch()
        return
    if not state.rules.matches_tags:
        call.tag = 0
    sequence = sends.before_launch(state, call)
    templates = state.trace.templates.without_slots(call, tensors)[:1]
    if call.on_device and not takes_a_number(call, state, templates):
        launch()
        return
    number = state.trace.launch_message(call, launch, templates[0])
    if not unguarded.get():
        # NCCL may run batched messages on another communicator, so a batch acts as another tag.
        tag = -1 if call.deferred == reasons.COALESCING else call.tag
        submit_message(state, sequence, templates[0], number, tag)
