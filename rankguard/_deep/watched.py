"""A call as the deep checks see it."""

from __future__ import annotations

import enum
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from rankguard._checks.evidence import Comparison, Evidence
from rankguard._hooks.tripwire import Tripwire
from rankguard._memory.overlap import extent_of, spans_meet
from rankguard._model.call import Call, Chunks, Span, require_memory
from rankguard._model.finding import Problem
from rankguard._model.site import Site
from rankguard._record.group import GroupState
from rankguard._record.readings import read_digests
from rankguard._record.record import Reading
from rankguard._report.reporter import reporter


class Ending(enum.IntEnum):
    """How the program learnt that a call is complete."""

    UNSEEN = 0  # It may have, some time ago.
    IMPLIED = 1  # Just now, from another call. A device's tensors may not be ready on this stream.
    AWAITED = 2  # Just now, and the tensors can be read.


# A check runs up to its first `yield` before the launch, and up to its second after it. The second
# gives how the call ended. A check that returns sooner has no interest in the rest.
Check = Generator[None, Ending, None]


@dataclass(slots=True, eq=False)
class Watched:
    """Its tensors are those that can be read as they lie. An all-reduce's are on both sides."""

    call: Call
    state: GroupState
    inputs: Sequence[torch.Tensor]
    outputs: Sequence[torch.Tensor]
    own_slots: Sequence[Span] = ()  # The parts of the outputs that only copy this rank's input.
    has_handle: bool = False  # Its Work goes to Python, where a wait for it shows.
    is_settled: bool = True  # No earlier call may still be writing its inputs.
    is_disturbed: bool = False  # A later call writes its tensors, or a write has been reported.
    number: int = 0  # From its launch on, if the ranks are known to number it alike.
    wire: Tripwire | None = None
    checks: list[Check] = field(default_factory=list)
    _extents: Sequence[Span] = ()

    def may_meet(self, other: Watched) -> bool:
        """A quick test that is true if the two calls share any memory."""
        for each in (self, other):
            each._extents = each._extents or (extent_of(each.inputs), extent_of(each.outputs))
        return any(spans_meet(mine, theirs) for mine in self._extents for theirs in other._extents)

    @property
    def is_the_programs_to_await(self) -> bool:
        """A sharding library has its own ways to order its calls, which are not the user's."""
        site = self.call.site
        return self.has_handle and not (self.call.blocking or site.blocks or site.owner)

    def digest(self, tensor: torch.Tensor) -> Reading:
        """Raises `Unreadable` if that cannot be done now, as when its storage has been freed."""
        parts = [Chunks((tensor,), (tensor.shape,), tensor.is_contiguous(), True)]
        require_memory(parts)
        return read_digests(parts, self.call.on_device)

    def submit(
        self,
        comparison: Comparison,
        read: Callable[[], Any],
        explain: Callable[[Any], Problem | None],
        is_coming: bool = True,
    ) -> Evidence:
        """Hand evidence on this call to the audit. It must be done straight after the launch."""
        evidence = self.evidence(comparison, read, explain, is_coming)
        if self.number:
            evidence.submit(self.state.channels.calls, self.number)
        return evidence

    def evidence(
        self,
        comparison: Comparison,
        read: Callable[[], Any],
        explain: Callable[[Any], Problem | None],
        is_coming: bool = True,
    ) -> Evidence:
        place = self.call.op.name, self.call.site, self.number or None
        return Evidence(comparison, read, explain, *place, is_coming, self.call.context)

    def report(self, problem: Problem, site: Site) -> None:
        """Make a finding that needs no other rank."""
        op, group, number = self.call.op.name, self.state.group, self.number or None
        finding = reporter.finding_for(problem, op, site, group, self.call.context, sequence=number)
        reporter.report(finding, site)
