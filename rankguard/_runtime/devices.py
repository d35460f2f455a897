"""What differs for a call on a device, where the host runs ahead and may only record the call."""

from __future__ import annotations

from rankguard._hooks.devices import (
    capturing_anywhere,
    capturing_graph,
    graph_being_captured,
    is_warming_up,
)
from rankguard._hooks.rules import GLOO
from rankguard._hooks.runtime import no_torch_modes
from rankguard._hooks.windows import estimating_time, inside_window
from rankguard._logging.internal_errors import log_internal_errors
from rankguard._model import reasons
from rankguard._model.call import BARRIER, MONITORED_BARRIER, Call
from rankguard._record.group import GroupState
from rankguard._record.readings import current_stream, prepare_device
from rankguard._record.templates import Template
from rankguard._record.traffic import traffic


def begin_on_device(call: Call, state: GroupState) -> None:
    """The first step for a call whose backend or tensors are on a device."""
    call.on_device = True
    if state.on_device and inside_window():
        call.deferred = reasons.COALESCING
    elif capturing_graph(call.device_type):
        call.deferred = reasons.GRAPH_CAPTURE
    if call.op.pattern in (BARRIER, MONITORED_BARRIER) or capturing_anywhere(call.device_type):
        return
    # This call could keep the device busy until this host does more, so load our kernels first.
    if state.rules.checks_slots and state.backend is not None:
        with log_internal_errors, no_torch_modes():
            prepare_device(call.device)
    elif state.kind != GLOO:  # We will not see this call end.
        traffic.has_unseen_calls = True


def takes_a_number(call: Call, state: GroupState, templates: tuple[Template, ...]) -> bool:
    """The last step before the launch. Returns whether the call will now run, and run once."""
    if call.deferred and estimating_time():
        return False
    if call.deferred and capturing_graph(call.device_type) and not is_warming_up():
        _note_in_graph(state, templates)
        return False
    if state.on_device:
        traffic.note_stream(stream := current_stream(call.device))
        call.stream = hash(stream)
    return True


def _note_in_graph(state: GroupState, templates: tuple[Template, ...]) -> None:
    """Each replay will take the call's numbers."""
    if (graph := graph_being_captured()) is None:
        state.note_unknown_graph()
    else:
        count = graph.get((state, templates[0].channel), (0,))[0] + len(templates)
        graph[state, templates[0].channel] = count, templates[-1]
