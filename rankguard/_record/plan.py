"""The part of a template that says which rank's data each slot of a call should hold."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from rankguard._hooks.rules import Rules
from rankguard._model.call import Call, Group, Op, Parts, Route
from rankguard._model.site import Site
from rankguard._record.meta import TensorMeta, metas_of, shortened
from rankguard._record.samples import RECEIVERS, Precision, precisions_of
from rankguard._report.ledger import Tally
from rankguard._report.reporter import reporter


@dataclass(frozen=True, eq=False)
class Plan:
    """One line's call on one group, with tensors of one layout. It holds no tensor."""

    op: Op
    route: Route
    group: Group
    site: Site
    tally: Tally
    input_metas: tuple[TensorMeta, ...]  # One, or one for each receiver of a dealt call.
    slot_metas: tuple[TensorMeta, ...]  # How this rank reads each slot.
    label: str | None = ""  # None if the thread that made the call cannot know it.
    module: str = ""
    reduce_op: str = ""
    strided_inputs: tuple[int, ...] = ()  # The chunks and the slots that are not contiguous.
    strided_slots: tuple[int, ...] = ()
    aliased: str | None = None  # Which slots share memory, in words.
    precisions: Sequence[Precision] = ()  # For a reduce-scatter: of each sampled position.
    parts: int = 1  # The calls that its backend runs it as, which a peer may make one by one.
    is_ragged: bool = False  # Its chunks or slots differ in shape.
    on_device: bool = False  # Whether it is read there, by the device's digest.
    # The checks keep here what they work out once for each plan.
    derived: dict[str, Any] = field(default_factory=dict, init=False)

    @cached_property
    def form(self) -> tuple[int, int]:
        """Where this differs between ranks, their calls of one number are not one call."""
        return self.route.root, self.parts

    @cached_property
    def senders(self) -> range:
        """Whose data each slot should hold."""
        return self.route.senders(self.group.rank, self.group.size)

    @cached_property
    def receives_bytes(self) -> bool:
        """Whether completion proves that the senders came. An empty call may skip the wire."""
        return any(meta.nbytes for meta in self.slot_metas)

    @cached_property
    def input_is_whole(self) -> bool:
        """Whether this rank has a chunk for each receiver. A scatter's receivers have none."""
        return len(self.input_metas) == (self.group.size if self.route.pattern.dealt else 1)

    @cached_property
    def own_slot(self) -> tuple[int, int] | None:
        """The slot that this rank fills itself, and the chunk of its input that goes there."""
        rank = self.group.rank
        if rank not in self.senders or self.route.pattern.reduces:
            return None
        return self.senders.index(rank), rank if self.route.pattern.dealt else 0

    @cached_property
    def own_digests(self) -> tuple[slice, ...]:
        """Where `own_slot` lies in a record's digests. Both are empty if there is none."""
        return tuple(slice(8 * at, 8 * at + 8) for at in self.own_slot or ()) or (slice(0),) * 2

    @cached_property
    def record_bytes(self) -> int:
        """About how much memory a record of this plan takes."""
        values = len(self.precisions) * min(self.group.size, RECEIVERS)
        return 400 + 8 * (values or len(self.input_metas) + len(self.slot_metas))


def make_plan(
    call: Call,
    inputs: Parts,
    group: Group,
    rules: Rules,
    module: str,
    aliased: str | None,
) -> Plan:
    pattern = call.route.pattern
    input_metas, slot_metas = metas_of(inputs), metas_of(call.outputs)
    strided_inputs = strided_slots = tuple[int, ...]()
    # Gloo respects the strides of a gather.
    if pattern.dealt or pattern.reduces or rules.on_stream:
        strided_inputs, strided_slots = _strided(inputs), _strided(call.outputs)
    if pattern.reduces:
        # Every rank gives the same shapes, so one chunk can stand for them all.
        input_metas, slot_metas = input_metas[:1], input_metas[:1] * group.size
        strided_inputs = (0,) if strided_inputs else ()
    return Plan(
        call.op,
        call.route,
        group,
        call.site,
        reporter.tally_for(group.name, call.site, call.op.name),
        input_metas,
        slot_metas,
        call.label and shortened(call.label),
        shortened(module),
        call.reduce_op,
        strided_inputs,
        strided_slots,
        aliased,
        precisions_of(call.outputs) if pattern.reduces else (),
        len(inputs) if pattern.reduces or (rules.on_stream and call.parts > 1) else 1,
        any(len(set(chunks.shapes)) > 1 for chunks in (*inputs, *call.outputs)),
        call.on_device,
    )


def _strided(parts: Parts) -> tuple[int, ...]:
    return tuple(i for c in parts for i, t in enumerate(c.tensors) if not t.is_contiguous())
