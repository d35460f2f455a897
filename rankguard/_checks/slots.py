"""Recovers whose data each slot holds: the sender whose digest it matches.

Equal payloads are interchangeable, so they are never a fault. A stray chunk from outside the
receiver's window of tags cannot be traced, nor can a coalesced gather in which only some tensors
were misordered. Those are a `content_mismatch`.
"""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rankguard._base.text import byte_size, first_few
from rankguard._checks.aliasing import aliased_output
from rankguard._checks.strides import blame_strides
from rankguard._model.call import SCATTER
from rankguard._model.finding import Problem

if TYPE_CHECKING:
    from rankguard._checks.tags import Tags
    from rankguard._record.plan import Plan

# A chunk, as its sender and the rank that it was meant for.
Origin = tuple[int, int]

_DOCTOR = "Run `rankguard doctor` on these nodes"


def check_slots(plan: Plan, tags: Tags, held: bytes) -> Problem | None:
    if held == tags.digests:
        return None
    return _explain(plan, _digests_sent(plan, tags), array("Q", held), tags.strided)


def check_drill(plan: Plan, held: bytes, order: Sequence[int]) -> Problem | None:
    """What a sound gather would have shown if its slots had come in `order`."""
    digests = array("Q", held)
    sent = {(sender, plan.group.rank): digest for sender, digest in enumerate(digests)}
    return _explain(plan, sent, [digests[rank] for rank in order], [False] * len(order))


def own_slot_is_right(plan: Plan, sent: bytes, held: bytes) -> bool:
    slot, chunk = plan.own_digests
    return held[slot] == sent[chunk]


def check_own_slot(plan: Plan, sent: bytes, held: bytes) -> Problem | None:
    """The part of the check that needs no tag: whether this rank's data is in this rank's slot."""
    if own_slot_is_right(plan, sent, held) or plan.own_slot is None:
        return None
    if plan.aliased:
        return aliased_output(plan, lost_data=True)
    rank, (slot, chunk), slots = plan.group.rank, plan.own_slot, array("Q", held)
    # Only our own chunks are known, so the other slots are given the benefit of the doubt.
    receivers = enumerate(array("Q", sent), 0 if plan.route.pattern.dealt else rank)
    origins = {digest: (rank, receiver) for receiver, digest in receivers}
    found = {at: origins[digest] for at, digest in enumerate(slots) if digest in origins}
    strided = [chunk in plan.strided_inputs] * len(slots)
    if found and not blame_strides(plan, [slot], strided):
        return _misordered(plan, [found.get(at) for at in range(len(slots))], list(found))
    return _corrupted(plan, [None] * len(slots), [slot], strided)


def recover(
    sent: dict[Origin, int], expected: Sequence[Origin], held: Sequence[int]
) -> list[Origin | None]:
    """The chunk in each slot. Equal chunks are interchangeable, so a right slot keeps its own."""
    origins = [
        o if sent.get(o) == digest else None for o, digest in zip(expected, held, strict=True)
    ]
    placed, ours = set(origins), set(expected)
    unplaced = defaultdict(list)
    # Popped from the end, so that this rank's chunks are used before other ranks'.
    for origin in sorted(sent, key=lambda origin: (origin in ours, -origin[0], -origin[1])):
        if origin not in placed:
            unplaced[sent[origin]].append(origin)
    copies = {digest: origin for origin, digest in sent.items()}
    for slot, digest in enumerate(held):
        if origins[slot] is None:
            origins[slot] = unplaced[digest].pop() if unplaced[digest] else copies.get(digest)
    return origins


def _digests_sent(plan: Plan, tags: Tags) -> dict[Origin, int]:
    if not plan.route.pattern.dealt:
        pairs = zip(plan.senders, array("Q", tags.digests), strict=True)
        return {(sender, plan.group.rank): digest for sender, digest in pairs}
    return {
        (sender, receiver): digest
        for sender, window in zip(plan.senders, tags.windows, strict=True)
        for receiver, digest in enumerate(array("Q", window), tags.first_receiver)
    }


def _explain(
    plan: Plan, sent: dict[Origin, int], held: Sequence[int], strided: Sequence[bool]
) -> Problem | None:
    rank, senders = plan.group.rank, plan.senders
    origins = recover(sent, [(sender, rank) for sender in senders], held)
    wrong = [slot for slot, origin in enumerate(origins) if origin != (senders[slot], rank)]
    if not wrong:
        return None
    if None not in origins and len(set(origins)) == len(origins):
        return _misordered(plan, origins, wrong)
    return _corrupted(plan, origins, wrong, strided)


def _misordered(plan: Plan, origins: list[Origin | None], wrong: list[int]) -> Problem:
    here = all(origin and origin[1] == plan.group.rank for origin in origins)
    size = f"{len(origins)} x {byte_size(plan.slot_metas[0].nbytes)}"
    remedy = f"The backend delivered {size} out of order. {_DOCTOR}"
    remedy += "; RANKGUARD_ACTION=repair restores the order meanwhile." if here else "."
    detail = first_few(wrong, lambda slot: _describe(plan, slot, origins[slot]))
    return Problem("order_mismatch", "error", detail, remedy, _ranks(plan, origins), here)


def _corrupted(
    plan: Plan, origins: list[Origin | None], wrong: list[int], strided: Sequence[bool]
) -> Problem:
    remedy = blame_strides(plan, wrong, strided) or (
        "Either the program wrote to this call's input or output while it was in flight, or the"
        f" backend damaged the data. Look for such a write first. If there is none: {_DOCTOR}."
    )
    detail = first_few(wrong, lambda slot: _describe(plan, slot, origins[slot]))
    return Problem("content_mismatch", "error", detail, remedy, _ranks(plan, origins))


def _describe(plan: Plan, slot: int, origin: Origin | None) -> str:
    group = plan.group
    place = "the output" if plan.route.pattern is SCATTER else f"slot {slot}"
    if origin is None:
        return f"{place} does not hold what {group.describe(plan.senders[slot])} sent"
    sender, receiver = origin
    if receiver != group.rank:
        return f"{place} holds what {group.describe(sender)} sent to {group.describe(receiver)}"
    return f"{place} holds " + group.describe(sender, "'s data")


def _ranks(plan: Plan, origins: list[Origin | None]) -> tuple[int | None, ...]:
    # A scatter has one sender, so a chunk is known by the rank that it was meant for.
    side = 1 if plan.route.pattern is SCATTER else 0
    return tuple(origin[side] if origin else None for origin in origins)
