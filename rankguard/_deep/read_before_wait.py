"""An asynchronous call's output is used before its wait, whether or not the data has arrived.

It misses a read through an alias made before the call, unless a nearby caller has that in a
variable or as its `.grad`, and a read of a buffer of which the call has only a part. Nothing is
watched after a barrier or `get_future()`.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from rankguard._deep.aliases import aliases_of
from rankguard._deep.watched import Check, Watched
from rankguard._deep.write_before_wait import write_problem
from rankguard._hooks.sites import find_site, is_called_from
from rankguard._hooks.tensors import filled_bases
from rankguard._hooks.tripwire import Tripwire, wires_on
from rankguard._hooks.uses import Use
from rankguard._memory.overlap import share_memory
from rankguard._model.finding import Problem
from rankguard._model.site import Site
from rankguard._report.source import quoted

_REMEDY = (
    "Call `wait()` on that call's own Work first. Until then the output may hold its old values,"
    " and on gloo a wait for a later call does not stand in for it."
)


def wire_outputs(watched: Watched) -> Check:
    """A view's base is wired only if the call fills it. An input never is: to read one is fine."""
    # Dynamo would trace the code after this call, and specialise it on the wired class.
    if not watched.outputs or is_called_from("torch._dynamo.eval_frame"):
        return
    yield
    wire = watched.wire = Tripwire(partial(_report, watched), watched.own_slots)
    for tensor in (*watched.outputs, *filled_bases(watched.outputs), *aliases_of(watched.outputs)):
        wire.attach(tensor)
    yield


def check_earlier_calls(watched: Watched, pending: Sequence[Watched]) -> None:
    """A collective reads its inputs and writes its outputs, as any other function does."""
    uses = ((Use.READ, watched.inputs), (Use.WRITE, watched.outputs))
    wired = [(use, wire) for use, tensors in uses for t in tensors for wire in wires_on(t)]
    for earlier in filter(watched.may_meet, pending):
        is_in_order = earlier.state is watched.state and watched.state.on_device
        for use, wire in wired:
            if wire is earlier.wire and not is_in_order:
                wire.trip(use, watched.call.op.name)
        if share_memory(earlier.outputs, watched.inputs):
            watched.is_settled = False
        written = [*earlier.outputs, *(earlier.inputs if is_in_order else ())]
        if share_memory(written, watched.outputs):
            earlier.is_disturbed = True


def _report(watched: Watched, use: Use, function: str) -> None:
    call, site = watched.call, find_site()
    name = f"`{function}`" if function and not function.startswith("__") else "this line"
    # Through a helper, the use and the call may have one line. Then the callers tell them apart.
    shown = call.site.lines[: 2 if call.site.where == site.where else 1]
    lines = "".join(f"\n  {quoted(Site(line))}" for line in shown)
    if use.writes:
        watched.is_disturbed = True
        watched.report(write_problem(f"{name} changes the output of", call, lines), site)
    else:
        detail = f"{name} reads the output of this {call.op.name} before its wait:{lines}"
        watched.report(Problem("read_before_wait", "warning", detail, _REMEDY), site)
