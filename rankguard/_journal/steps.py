"""Describes calls for pairing, once for each line and layout."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from xxhash import xxh3_64_digest

from rankguard._call import (
    ALL_GATHER,
    ALL_TO_ALL,
    BARRIER,
    REDUCE_SCATTER,
    SCATTER,
    SPARSE_ALL_REDUCE,
    Call,
    Group,
)
from rankguard._context import current_module, unguarded
from rankguard._description import ANY_SOURCE, Description
from rankguard._intercept.backward import label_of_call
from rankguard._intercept.rules import Rules
from rankguard._intercept.runtime import no_function_modes
from rankguard._journal.meta import meta_of, shortened
from rankguard._journal.plan import Plan
from rankguard._reporting.last_calls import fitted
from rankguard._reporting.ledger import Tally
from rankguard._reporting.reporter import reporter
from rankguard._site import Site

_MOST_STEPS = 1024
_MOST_SPLITS = 32
_TAGS_TOLD_APART = 64  # A program may use a new tag for each message.


@dataclass(frozen=True, slots=True, eq=False)
class Step:
    """One of a group's calls, ready to be written down and sent."""

    call: Description
    text: bytes
    checksum: int
    fingerprint: bytes  # Equal on two ranks if their calls and lines are.
    channel: str
    tally: Tally | None  # None if the call is counted elsewhere, or not at all.


def make_step(call: Description, rank: int = 0, tally: Tally | None = None) -> Step:
    shared = call._replace(key="", lines=(), via=None, blocking=False, splits=None)
    shared = shared._replace(is_unsure=False)
    if call.pattern and call.sizes_are_tagged:
        shared = shared._replace(nbytes=None, dtype="", shape="")
    fingerprint = xxh3_64_digest(shared.encode())
    return Step(call, *fitted(call), fingerprint, call.channel(rank), tally)


class Steps:
    """A bounded cache of one group's steps. A call has several if its backend runs it as such."""

    def __init__(self, group: Group, key: str, rules: Rules) -> None:
        self._group, self._key, self._rules = group, key, rules
        self._cache: dict[Hashable, tuple[Step, ...]] = {}
        self._sites: dict[str, Site] = {}  # By `Description.stack`.
        self._is_unsure = False

    def set_unsure(self, is_unsure: bool) -> None:
        """For `Description.is_unsure`, from the next call on."""
        self._is_unsure, self._cache = is_unsure, {}

    def site_of(self, call: Description) -> Site:
        """Of one of this rank's calls, with the stack that a description leaves out."""
        site = self._sites.get(call.stack)
        return site if site and (site.where, site.via) == (call.lines[0], call.via) else call.site

    def without_slots(self, call: Call, tensors: Sequence[torch.Tensor]) -> tuple[Step, ...]:
        label = label_of_call()
        with no_function_modes():
            layouts = [(t.dtype, t.shape, t.is_sparse) for t in tensors]
        how = call.route, call.reduce_op, call.blocking, call.tag % _TAGS_TOLD_APART
        key = call.site, call.op.name, how, label, current_module.get(), unguarded.get(), *layouts
        return self._cache.get(key) or self._keep(key, self._describe(call, layouts, label))

    def with_slots(self, call: Call, plan: Plan | None) -> tuple[Step, ...]:
        key = (
            plan or (call.site, call.op.name, call.route, call.reduce_op),
            call.blocking,
            call.parts,
        )
        if (steps := self._cache.get(key)) is not None:
            return steps
        described = self._outline(call)
        # Gloo runs a coalesced reduce-scatter as several too, which a peer may make one by one.
        if call.parts > 1 and (self._rules.on_stream or call.route.pattern is REDUCE_SCATTER):
            return self._keep(key, (make_step(described),) * call.parts)
        return self._keep(key, (make_step(_measured(described, plan) if plan else described),))

    def unknown(self, op: str) -> tuple[Step, ...]:
        """For a call that takes a number, and of which nothing more is known."""
        described = Description(self._key, self._group.name, op)
        return self._cache.get(op) or self._keep(op, (make_step(described),))

    def _keep(self, key: Hashable, steps: tuple[Step, ...]) -> tuple[Step, ...]:
        if len(self._cache) >= _MOST_STEPS:
            self._cache.clear()
        self._cache[key] = steps
        return steps

    def _outline(self, call: Call) -> Description:
        (pattern, root), site = call.route, call.site
        if pattern.rooted and root != ANY_SOURCE:
            root = self._group.global_ranks[root]
        if stack := site.signature.hex() if site.stack else "":
            if stack not in self._sites and len(self._sites) >= _MOST_STEPS:
                self._sites.clear()
            self._sites[stack] = site
        return Description(
            self._key,
            self._group.name,
            call.op.name,
            pattern.name,
            site.lines,
            site.via,
            stack,
            call.blocking or site.blocks,
            site.by_ddp,
            root if pattern.rooted else None,
            call.tag % _TAGS_TOLD_APART if self._rules.matches_tags else 0,
            call.reduce_op,
            label=None if site.shadows else "",
            runs_as_sum=pattern is BARRIER and self._rules.on_stream,
            is_unsure=self._is_unsure,
            in_destructor=site.in_destructor,
        )

    def _describe(self, call: Call, layouts: list[Any], label: str | None) -> tuple[Step, ...]:
        described, group = self._outline(call), self._group
        tally = None
        if not (unguarded.get() or described.is_message):
            tally = reporter.tally_for(group.name, call.site, call.op.name)
            label = None if label is None or call.site.shadows else shortened(label)
            described = described._replace(label=label, module=shortened(current_module.get()))
        parts = [[layout] for layout in layouts] if self._rules.on_stream else [layouts]
        first, *rest = [_sized(described, part) for part in parts or [[]]]
        rank = group.global_ranks[group.rank]
        return make_step(first, rank, tally), *[make_step(part, rank) for part in rest]


def _sized(call: Description, layouts: list[Any]) -> Description:
    if not layouts:
        return call
    metas = [meta_of(dtype, shape) for dtype, shape, _ in layouts]
    call = call._replace(dtype=metas[0].dtype)
    if layouts[0][2]:  # Each rank has its own number of values.
        is_reduced = call.root is None
        return call._replace(pattern=SPARSE_ALL_REDUCE.name) if is_reduced else call
    return call._replace(
        nbytes=sum(meta.nbytes for meta in metas),
        elements=sum(shape.numel() for _, shape, _ in layouts),
        shape="" if metas[1:] else metas[0].shape,
    )


def _measured(call: Description, plan: Plan) -> Description:
    """With the sizes that must be equal on all ranks, whichever function each has called."""
    pattern, inputs, slots = plan.route.pattern, plan.input_metas, plan.slot_metas
    call = call._replace(label=plan.label, module=plan.module)
    if pattern is ALL_TO_ALL:
        if not len(inputs) == len(slots) == plan.group.size <= _MOST_SPLITS:
            return call
        sent, expected = (tuple([meta.nbytes for meta in metas]) for metas in (inputs, slots))
        return call._replace(splits=(plan.group.rank, sent, expected))
    for chunk in (slots if pattern is SCATTER else inputs)[:1]:
        whole = slots if pattern in (ALL_GATHER, REDUCE_SCATTER) else [chunk]
        nbytes = sum(meta.nbytes for meta in whole)
        call = call._replace(nbytes=nbytes, dtype=chunk.dtype, shape=chunk.shape)
    return call
