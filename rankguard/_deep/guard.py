"""Receives the events of calls in deep mode, and takes each call through the checks."""

from __future__ import annotations

import ast
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch

from rankguard._base.signals import is_interruption
from rankguard._deep.broadcasts import check_broadcast
from rankguard._deep.checkpoints import check_checkpoint
from rankguard._deep.loop_order import LoopOrder
from rankguard._deep.partial_evaluation import Evaluations
from rankguard._deep.pending import PendingCalls
from rankguard._deep.read_before_wait import check_earlier_calls, wire_outputs
from rankguard._deep.reduced_twice import Sums
from rankguard._deep.replicated import Replicated
from rankguard._deep.watched import Check, Ending, Watched
from rankguard._deep.write_before_wait import check_writes
from rankguard._hooks.devices import capturing_anywhere
from rankguard._hooks.frameworks.checkpoint import observe_saves
from rankguard._hooks.frameworks.dtensor import observe_from_local
from rankguard._hooks.launch import Launch
from rankguard._hooks.ops import METHODS
from rankguard._hooks.patches import Patches
from rankguard._hooks.runtime import no_torch_modes
from rankguard._hooks.tripwire import install_tripwire_hooks, is_plain
from rankguard._hooks.windows import inside_window
from rankguard._logging.internal_errors import log_internal_errors
from rankguard._model.call import (
    ALL_GATHER,
    ALL_REDUCE,
    BARRIER,
    BROADCAST,
    GATHER,
    MONITORED_BARRIER,
    RECEIVE,
    REDUCE,
    SEND,
    Call,
    LayOut,
    Span,
    Unreadable,
    span_of,
    tensors_of,
)
from rankguard._model.context import unguarded
from rankguard._model.site import Site
from rankguard._record.group import GroupState
from rankguard._record.in_flight import CallsInFlight
from rankguard._report.source import own_nodes, statements_around
from rankguard._training.job import Job


class DeepGuard:
    """It exists only while deep mode is on."""

    def __init__(self, job: Callable[[], Job], in_flight: CallsInFlight) -> None:
        self._in_flight, self._pending = in_flight, PendingCalls(in_flight)
        self._patches = Patches()
        # Two threads may watch one Work. Neither may go on while the other still ends its checks.
        self._ending = threading.RLock()
        self._loops, self._sums = LoopOrder(), Sums()
        self._evaluations = Evaluations(job)
        try:
            install_tripwire_hooks(self._patches)
            self._evaluations.install(self._patches)
            replicated = Replicated()
            observe_from_local(self._patches, lambda dtensor: replicated.check(dtensor, job()))
            observe_saves(self._patches, lambda flat, group: check_checkpoint(flat, group, job()))
        except BaseException:
            self._patches.undo()
            raise

    @property
    def has_functional_calls(self) -> bool:
        return self._pending.has_functional_calls

    def close(self) -> None:
        self.forget(None)
        self._patches.undo()

    def forked(self) -> None:
        self._ending = threading.RLock()
        self.forget(None)

    def forget(self, states: Sequence[GroupState] | None) -> None:
        """Let go of some groups' calls, or with None of all."""
        self._pending.forget(lambda watched: states is None or watched.state in states)

    def watch(
        self,
        call: Call,
        state: GroupState,
        tensors: LayOut | Sequence[torch.Tensor],
        launch: Launch,
    ) -> None:
        """Start the checks on a call that is about to be launched."""
        with log_internal_errors:
            self._evaluations.call_starting(call, state)
        if not state.rules.checks_slots or inside_window() or capturing_anywhere(call.device_type):
            self.forget([state])  # We may not see this call end, and with it the earlier ones.
            return
        with log_internal_errors, no_torch_modes():
            watched = _describe(call, state, tensors)
            if self._in_flight.by_work:
                self._pending.sweep()
                check_earlier_calls(watched, self._pending.all())
                if call.on_device and self._in_flight.writing(watched.inputs):
                    watched.is_settled = False
            if not unguarded.get() and state.group.size > 1:
                watched.checks = _advance(self._checks_for(watched))
            launch.then = partial(self._launched, watched)

    def completed(self, work: Any, waited: bool) -> None:
        with log_internal_errors, self._ending:
            self._pending.end(work, Ending.AWAITED if waited else Ending.IMPLIED)

    def lost(self, work: Any) -> None:
        with log_internal_errors, self._ending:
            self._pending.end(work, Ending.UNSEEN)

    def tensors_waited(self, tensors: Sequence[torch.Tensor]) -> None:
        with no_torch_modes(), self._ending:
            self._pending.tensors_waited(tensors)

    def device_synchronized(self) -> None:
        with self._ending:
            self._pending.end_where(lambda watched: watched.call.on_device, Ending.IMPLIED)

    def _checks_for(self, watched: Watched) -> list[Check]:
        pattern = watched.call.route.pattern
        if pattern in (BARRIER, MONITORED_BARRIER):
            return []
        checks = [wire_outputs, check_writes] if watched.is_the_programs_to_await else []
        if pattern not in (SEND, RECEIVE):
            checks += self._loops.check, self._sums.check, check_broadcast
        return [check(watched) for check in checks]

    def _launched(self, watched: Watched, work: Any) -> None:
        trace, pattern = watched.state.trace, watched.call.route.pattern
        if trace.refusal is None and pattern not in (SEND, RECEIVE):
            watched.number = trace.begun
        with log_internal_errors, no_torch_modes():
            try:
                watched.checks = _advance(watched.checks)
            finally:
                self._pending.add(watched, work)


def _advance(checks: list[Check]) -> list[Check]:
    """Run each to its next `yield`. Returns those that have not returned."""
    going = []
    for check in checks:
        with log_internal_errors:
            try:
                next(check)
            except (StopIteration, Unreadable):
                continue
            going.append(check)
    return going


def _describe(call: Call, state: GroupState, tensors: LayOut | Sequence[torch.Tensor]) -> Watched:
    (pattern, root), rank = call.route, state.group.rank
    own_slots: list[Span] = []
    inputs: Sequence[torch.Tensor] = ()
    outputs: Sequence[torch.Tensor] = ()
    try:
        if callable(tensors):
            slots, chunks = tensors(state.group.size, False)
            outputs, inputs = tensors_of(slots), tensors_of(chunks)
            if pattern in (ALL_GATHER, GATHER) and not call.blocking:
                own_slots = [span_of(part.views()[rank]) for part in slots]
        elif pattern is RECEIVE or (pattern is BROADCAST and rank != root):
            outputs = tensors
        elif pattern is ALL_REDUCE or (pattern is REDUCE and rank == root):
            inputs = outputs = tensors
        elif pattern in (BROADCAST, REDUCE, SEND):
            inputs = tensors
    except Exception as error:  # Arguments that torch is about to reject, or that have no memory.
        if is_interruption(error):
            raise
        inputs = outputs = ()
    inputs, outputs = list(filter(is_plain, inputs)), list(filter(is_plain, outputs))
    return Watched(call, state, inputs, outputs, own_slots, _gives_a_handle(call.site))


@lru_cache(maxsize=4096)
def _gives_a_handle(site: Site) -> bool:
    """C++ may wait for its own calls unseen. A group's methods are C++ too, but return the Work."""
    if site.returns_handle or site.functional or site.owner or site.by_ddp or not site.stack:
        return site.returns_handle
    path, _, line = site.stack[0].rpartition(":")
    nodes = own_nodes(statements_around(path, int(line))[-1:]) if line.isdecimal() else []
    return any(isinstance(node, ast.Attribute) and node.attr in METHODS for node in nodes)
