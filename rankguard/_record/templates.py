"""All that repeats from call to call, worked out once for each line and layout."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from rankguard._base.cache import BoundedCache
from rankguard._exchange.check import Value, value_of
from rankguard._hooks.rules import Rules
from rankguard._hooks.runtime import no_function_modes
from rankguard._memory.overlap import find_aliased_slots
from rankguard._model.call import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    BARRIER,
    REDUCE_SCATTER,
    SCATTER,
    SPARSE_ALL_REDUCE,
    TAGS_TOLD_APART,
    Call,
    Group,
    Parts,
)
from rankguard._model.context import current_module, unguarded
from rankguard._model.description import ANY_SOURCE, Description
from rankguard._model.site import UNKNOWN_SITE, Site
from rankguard._record.meta import meta_of, shortened
from rankguard._record.plan import Plan, make_plan
from rankguard._report.last_calls import Entry, entry_for
from rankguard._report.ledger import Tally
from rankguard._report.reporter import reporter

_MOST_TEMPLATES = 2048
# A plan grows with its group. One with this many slots takes the room of another template.
_SLOTS_PER_TEMPLATE, _LARGEST_WEIGHT = 32, _MOST_TEMPLATES // 16
_MOST_SPLITS = 32


@dataclass(frozen=True, slots=True, eq=False)
class Template:
    """One line's call on one group, with tensors of one layout. It holds no tensor."""

    call: Description
    entry: Entry  # That description, for the ring of last calls.
    value: Value  # For pairing. Two ranks have one fingerprint if their calls and lines agree.
    channel: str
    site: Site
    tally: Tally | None  # Where pairing counts the call. One with slots is counted by its plan.
    plan: Plan | None


def make_template(
    call: Description,
    rank: int = 0,
    site: Site = UNKNOWN_SITE,
    tally: Tally | None = None,
    plan: Plan | None = None,
) -> Template:
    shared = call._replace(lines=(), via=None, blocking=False, splits=None, is_unsure=False)
    shared = shared._replace(library_lines=())
    if call.pattern and call.sizes_are_tagged:
        shared = shared._replace(nbytes=None, dtype="", shape="")
    entry = entry_for(call)
    value = value_of(entry.text, compared=shared.encode())
    return Template(call, entry, value, call.channel(rank), site, tally, plan)


class Templates:
    """One group's. A call has several templates if its backend runs it as several calls."""

    def __init__(self, group: Group, key: str, rules: Rules) -> None:
        self._group, self._key, self._rules = group, key, rules
        self._cache = BoundedCache[tuple[Template, ...]](_MOST_TEMPLATES)
        self._is_unsure = False

    def set_unsure(self, is_unsure: bool) -> None:
        """For `Description.is_unsure`, from the next call on."""
        self._is_unsure, self._cache = is_unsure, BoundedCache(_MOST_TEMPLATES)

    def site_of(self, call: Description) -> Site:
        """Of one of this rank's calls, with the stack that a description leaves out."""
        known = (templates[0] for templates in list(self._cache.values()))
        place = call.stack, call.lines[0], call.via
        sites = (t.site for t in known if (t.call.stack, t.site.where, t.site.via) == place)
        return next(sites, call.site)

    def without_slots(self, call: Call, tensors: Sequence[torch.Tensor]) -> tuple[Template, ...]:
        key: list[Hashable] = [
            call.site,
            call.op.name,
            call.route.root,
            call.reduce_op,
            call.blocking,
            call.tag % TAGS_TOLD_APART,
            call.is_unsure,
            call.handling,
            call.label,
            current_module.get(),
            unguarded.get(),
            reporter.settings.deep,
        ]
        with no_function_modes():
            for tensor in tensors:
                key += tensor.dtype, tensor.shape, tensor.is_sparse
            if (templates := self._cache.get(tuple(key))) is None:
                layouts = [(tensor.dtype, tensor.shape, tensor.is_sparse) for tensor in tensors]
                templates = self._cache.keep(tuple(key), self._describe(call, layouts))
        return templates

    def with_slots(self, call: Call, inputs: Parts) -> tuple[Template, ...]:
        """The first has the call's plan."""
        module, outputs, aliased = current_module.get(), call.outputs, None
        if (len(outputs) != 1 or not outputs[0].packed) and not call.route.pattern.reduces:
            aliased = find_aliased_slots(outputs)
        key: list[Hashable] = [
            call.site,
            call.op.name,
            call.route.root,
            call.reduce_op,
            call.blocking,
            call.parts,
            call.on_device,
            call.handling,
            call.label,
            module,
            aliased,
            len(inputs),
        ]
        for chunks in (*inputs, *outputs):
            if chunks.packed:
                key += chunks.tensors[0].dtype, chunks.shapes[0] if chunks.even else chunks.shapes
            else:
                key += *[(t.dtype, t.is_contiguous()) for t in chunks.tensors], chunks.shapes
        if (templates := self._cache.get(tuple(key))) is None:
            plan = make_plan(call, inputs, self._group, self._rules, module, aliased)
            weight = min(1 + self._group.size // _SLOTS_PER_TEMPLATE, _LARGEST_WEIGHT)
            templates = self._cache.keep(tuple(key), self._describe_slots(call, plan), weight)
        return templates

    def with_unread_slots(self, call: Call) -> tuple[Template, ...]:
        """For a call with slots whose tensors are not looked at."""
        key = (
            call.site,
            call.op.name,
            call.route,
            call.reduce_op,
            call.blocking,
            call.parts,
            call.handling,
        )
        return self._cache.get(key) or self._cache.keep(key, self._describe_slots(call, None))

    def unknown(self, op: str) -> tuple[Template, ...]:
        """For a call that takes a number, and of which nothing more is known."""
        described = Description(self._key, self._group.name, op)
        return self._cache.get(op) or self._cache.keep(op, (make_template(described),))

    def _describe_slots(self, call: Call, plan: Plan | None) -> tuple[Template, ...]:
        described, count = self._outline(call), 1
        # Gloo runs a coalesced reduce-scatter as several too, which a peer may make one by one.
        if call.parts > 1 and (self._rules.on_stream or call.route.pattern is REDUCE_SCATTER):
            count = call.parts
        elif plan is not None:
            described = _measured(described, plan)
        first = described._replace(may_cross=plan is not None)
        rest = (make_template(described, site=call.site),) * (count - 1)
        return make_template(first, site=call.site, plan=plan), *rest

    def _outline(self, call: Call) -> Description:
        (pattern, root), site = call.route, call.site
        if pattern.rooted and root != ANY_SOURCE:
            root = self._group.global_ranks[root]
        return Description(
            self._key,
            self._group.name,
            call.op.name,
            pattern.name,
            site.lines,
            site.via,
            site.signature.hex() if site.stack else "",
            call.blocking or site.blocks,
            site.by_ddp,
            root if pattern.rooted else None,
            call.tag % TAGS_TOLD_APART,
            call.reduce_op,
            label=None if site.shadows else "",
            runs_as_sum=pattern is BARRIER and self._rules.on_stream,
            is_unsure=self._is_unsure or call.is_unsure,
            in_destructor=site.in_destructor,
            library_lines=site.library_lines,
            purpose=site.purpose,
            handling=call.handling,
        )

    def _describe(self, call: Call, layouts: list[Any]) -> tuple[Template, ...]:
        described, group, site = self._outline(call), self._group, call.site
        tally = None
        if not (unguarded.get() or described.is_message):
            tally = reporter.tally_for(group.name, site, call.op.name)
            label = None if call.label is None or site.shadows else shortened(call.label)
            described = described._replace(label=label, module=shortened(current_module.get()))
        parts = [[layout] for layout in layouts] if self._rules.on_stream else [layouts]
        first, *rest = [_sized(described, part) for part in parts or [[]]]
        # Under `Join`, a rank that has finished makes the others' calls from lines of its own.
        is_programs = tally is not None and not (site.by_ddp or site.shadows)
        if reporter.settings.deep and call.route.pattern is ALL_REDUCE and is_programs:
            first = first._replace(may_cross=True)
        rank = group.global_ranks[group.rank]
        others = [make_template(part, rank, site) for part in rest]
        return make_template(first, rank, site, tally), *others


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
