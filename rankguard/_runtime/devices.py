"""What differs for a call on a device, where the host runs ahead and may only record the call.

These facts were read in torch's `ProcessGroupNCCL.cpp`, and in the implementation that torch 2.16
calls `nccl`. None has been seen on a GPU.

- A synchronous call runs on the current stream and may return no Work. So its output is digested
  straight after it, on that stream.
- `wait()` blocks the stream and not the host, and with a timeout it may abort the communicator. So
  we give no timeout, and only a digest that has arrived proves that the peers came.
- Asynchronous calls run in order on the communicator's stream. So an input that an earlier call
  still writes is not digested, and a later wait completes the earlier calls.
- `wait()` releases the tensors that it kept from the allocator. So we never wait for a call that
  still runs. A later asynchronous wait has joined it, or else its future does.
- A Work holds its outputs. So we keep none of DDP's, and no more of functional calls than torch has
  parked.
- Calls in a coalescing window or a graph's capture only run later, so their data is not read. Nor
  is that of Inductor's warm-up, whose memory pool admits no other tensors.
- An event query or an allocation on any thread can invalidate a capture. So the audit's thread
  makes no device call, and no thread of ours makes one during a capture.
- The watchdog aborts the process at a timeout, from its own thread. So a `hang` is told before
  that.
- `split_group` gives the new group a clone of the store, so a store is known by its address.
  `shrink_group` on the default group gives its survivors new ranks, so it starts a new job.
"""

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
