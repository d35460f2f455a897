"""Recovers whose data each slot holds: the sender whose digest it matches."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from rankguard._call import SCATTER
from rankguard._checks.aliasing import aliased_output
from rankguard._checks.evidence import Evidence
from rankguard._checks.strides import blame_strides
from rankguard._finding import Problem
from rankguard._tags.layout import EVERYONE, Letter, Tags, read_form, read_window
from rankguard._text import byte_size, first_few

# A chunk, as its sender and the rank that it was meant for.
Origin = tuple[int, int]

_DOCTOR = "Run `rankguard doctor` on these nodes"


def check_slots(evidence: Evidence, tags: Tags, held: Sequence[int]) -> Problem | None:
    receiver = evidence.group.rank if evidence.route.pattern.dealt else EVERYONE
    if tuple(held) == tags.digests and tags.receivers.count(receiver) == len(held):
        return None
    sent = _digests_sent(evidence, tags)
    origins = recover(sent, [(sender, evidence.group.rank) for sender in evidence.senders], held)
    return _explain(evidence, origins, tags.flags)


def check_own_slot(evidence: Evidence, letter: Letter, held: Sequence[int]) -> Problem | None:
    """The part of the check that needs no tag: whether this rank's data is in this rank's slot."""
    rank = evidence.group.rank
    if rank not in evidence.senders or letter.digests is None:
        return None
    slot, sent = evidence.senders.index(rank), letter.digests.get()
    dealt = evidence.route.pattern.dealt
    if held[slot] == sent[rank * dealt]:
        return None
    if evidence.aliased:
        return aliased_output(evidence, lost_data=True)
    # Only our own chunks are known yet, so the other slots are given the benefit of the doubt.
    origins = {
        digest: (rank, receiver) for receiver, digest in enumerate(sent, 0 if dealt else rank)
    }
    found = {at: origins[digest] for at, digest in enumerate(held) if digest in origins}
    flags = [letter.flags[rank * dealt]] * len(held)
    if found and not blame_strides(evidence, [slot], flags):
        return _misordered(evidence, [found.get(at) for at in range(len(held))], list(found))
    return _corrupted(evidence, [None] * len(held), [slot], flags)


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


def _digests_sent(evidence: Evidence, tags: Tags) -> dict[Origin, int]:
    group = evidence.group
    if not evidence.route.pattern.dealt:
        return {
            (s, group.rank): digest for s, digest in zip(tags.senders, tags.digests, strict=True)
        }
    return {
        (sender, meant_for): digest
        for sender, receiver, window in zip(tags.senders, tags.receivers, tags.windows, strict=True)
        for meant_for, digest in read_window(window, receiver, group.size).items()
    }


def _explain(
    evidence: Evidence, origins: list[Origin | None], flags: Sequence[int]
) -> Problem | None:
    rank, senders = evidence.group.rank, evidence.senders
    wrong = [slot for slot, origin in enumerate(origins) if origin != (senders[slot], rank)]
    if not wrong:
        return None
    if None not in origins and len(set(origins)) == len(origins):
        return _misordered(evidence, origins, wrong)
    return _corrupted(evidence, origins, wrong, flags)


def _misordered(evidence: Evidence, origins: list[Origin | None], wrong: list[int]) -> Problem:
    here = all(origin and origin[1] == evidence.group.rank for origin in origins)
    size = f"{len(origins)} x {byte_size(read_form(evidence.forms[0]).nbytes)}"
    remedy = f"The backend delivered {size} out of order. {_DOCTOR}"
    remedy += "; RANKGUARD_ACTION=repair restores the order meanwhile." if here else "."
    detail = first_few(wrong, lambda slot: _describe(evidence, slot, origins[slot]))
    return Problem("order_mismatch", "error", detail, remedy, _ranks(evidence, origins), here)


def _corrupted(
    evidence: Evidence, origins: list[Origin | None], wrong: list[int], flags: Sequence[int]
) -> Problem:
    remedy = blame_strides(evidence, wrong, flags) or (
        "Either the program wrote to this call's input or output while it was in flight, or the"
        f" backend damaged the data. Look for such a write first. If there is none: {_DOCTOR}."
    )
    detail = first_few(wrong, lambda slot: _describe(evidence, slot, origins[slot]))
    return Problem("content_mismatch", "error", detail, remedy, _ranks(evidence, origins))


def _describe(evidence: Evidence, slot: int, origin: Origin | None) -> str:
    group = evidence.group
    place = "the output" if evidence.route.pattern is SCATTER else f"slot {slot}"
    if origin is None:
        return f"{place} does not hold what {group.describe(evidence.senders[slot])} sent"
    sender, receiver = origin
    if receiver != group.rank:
        return f"{place} holds what {group.describe(sender)} sent to {group.describe(receiver)}"
    return f"{place} holds " + group.describe(sender, "'s data")


def _ranks(evidence: Evidence, origins: list[Origin | None]) -> tuple[int | None, ...]:
    # A scatter has one sender, so a chunk is known by the rank that it was meant for.
    side = 1 if evidence.route.pattern is SCATTER else 0
    return tuple(origin[side] if origin else None for origin in origins)
