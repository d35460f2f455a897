"""An asynchronous call's input or output is changed before its wait.

It misses a write that leaves the values as they were, one to a part of a larger buffer, and one
under inference mode. A `reduce`'s input is not watched through an earlier alias or off its root.
Nor is a send's buffer after a receive from that peer, which may be its reply.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

import torch

from rankguard._checks.evidence import Comparison
from rankguard._deep.watched import Check, Ending, Watched
from rankguard._exchange.check import LATER
from rankguard._hooks.backward import is_in_custom_forward
from rankguard._hooks.tensors import version_of
from rankguard._memory.overlap import share_memory
from rankguard._model.call import ALL_REDUCE, BROADCAST, REDUCE, Call, span_of
from rankguard._model.finding import Problem
from rankguard._record.record import Reading, peek
from rankguard._report.source import quoted

_REMEDY = (
    "Call `wait()` first, or give the call a tensor of its own. Until then the backend may read or"
    " write these at any moment, so the result depends on timing."
)


def write_problem(what: str, call: Call, lines: str) -> Problem:
    detail = f"{what} this {call.op.name} before its wait:{lines}"
    return Problem("write_before_wait", "warning", detail, _REMEDY)


def check_writes(watched: Watched) -> Check:
    """Finds the writes that pass the tripwire by, as all to an input do."""
    call = watched.call
    if call.route.pattern is REDUCE or not watched.is_settled:  # Gloo scribbles on that input.
        return
    # An alias is safe from a later `t_()` or `.data =` on the program's tensor.
    sent = [t.detach() for t in watched.inputs if _stays_the_same(t, watched)]
    before = list(map(watched.digest, sent))
    counted = [t for t in watched.inputs if _counts_only_the_programs_writes(t, watched)]
    if counted and is_in_custom_forward():  # `mark_dirty` counts as a write.
        counted = []
    if not (sent or counted):
        return
    yield
    versions = [(tensor, _layout(tensor), version_of(tensor)) for tensor in counted]
    ending = yield
    if ending is Ending.UNSEEN or watched.is_disturbed:
        return
    side = "tensor" if call.route.pattern is ALL_REDUCE else "input"
    problem = write_problem(f"something changed the {side} of", call, f"\n  {quoted(call.site)}")
    if any(_layout(t) == layout and version_of(t) != version for t, layout, version in versions):
        watched.report(problem, call.site)
    elif not watched.call.on_device:
        if list(map(watched.digest, sent)) != before:
            watched.report(problem, call.site)
    elif ending is Ending.AWAITED and sent:
        after = list(map(watched.digest, sent))
        # Only the audit can wait for a device's digests. A channel of this rank alone takes them.
        group = watched.state.group
        channel = watched.state.channels.get(COMPARISON.name, (group.global_ranks[group.rank],))
        evidence = watched.evidence(COMPARISON, partial(_differ, before, after), lambda _: problem)
        evidence.submit(channel, number := channel.reached + 1)
        channel.reached = number


def _stays_the_same(tensor: torch.Tensor, watched: Watched) -> bool:
    return span_of(tensor) in watched.own_slots or not share_memory([tensor], watched.outputs)


def _counts_only_the_programs_writes(tensor: torch.Tensor, watched: Watched) -> bool:
    """A version is shared by all views of one base, and a backend's own copies add to it."""
    call = watched.call
    if tensor.nbytes != tensor.untyped_storage().nbytes():
        return False
    if call.route.pattern not in (ALL_REDUCE, BROADCAST):
        return not share_memory([tensor], watched.outputs)
    is_direct = watched.state.rules.on_stream or call.device_type == "cpu"
    is_single = len(watched.inputs) == 1 and "coalesced" not in call.op.name
    return is_direct and is_single and tensor.is_contiguous() and call.reduce_op != "AVG"


def _layout(tensor: torch.Tensor) -> tuple[object, ...]:
    """To change this counts as a write too."""
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def _differ(before: Sequence[Reading], after: Sequence[Reading]) -> object:
    old, new = list(map(peek, before)), list(map(peek, after))
    return LATER if None in (*old, *new) else old != new


def _compare(values: Mapping[int, bool]) -> dict[int, bool]:
    return {rank: True for rank, differs in values.items() if differs}


COMPARISON = Comparison("writes", _compare)
