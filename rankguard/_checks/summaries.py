"""A summary is one number for one call. A group's summaries pass only if all is well.

- In an all-gather it is a hash of the slots' digests and of what all ranks must share. If that is
  equal on all ranks, and each rank's own slot is right, then every slot is right on every rank.
- In an all-to-all a sender adds a hash of each chunk, and its receiver subtracts one of the slot.
  Of the hash of what all must share, rank 0 gives minus the others' sum. So all add up to zero.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from rankguard._checks.slots import own_slot_is_right
from rankguard._model.call import ALL_GATHER, ALL_TO_ALL
from rankguard._record.meta import TensorMeta, squeezed
from rankguard._record.plan import Plan

_ENDS = struct.Struct("=II")


class _Hashes(NamedTuple):
    shared: int
    chunks: list[int]  # For an all-to-all: of each chunk's and each slot's ends and meta.
    slots: list[int]


def can_summarise(plan: Plan) -> bool:
    return _hashes(plan) is not None


def summarise(plan: Plan, origin: int, sent: bytes, held: bytes) -> int | None:
    """The call's summary, or None if only the tags can tell."""
    hashes = _hashes(plan)
    if hashes is None or not own_slot_is_right(plan, sent, held):
        return None
    seed = hashes.shared ^ origin
    if plan.route.pattern is ALL_GATHER:
        return xxh3_64_intdigest(held, seed)
    weight = 1 if plan.group.rank else 1 - plan.group.size
    entries = _mixed(sent, hashes.chunks) - _mixed(held, hashes.slots)
    return weight * xxh3_64_intdigest(b"", seed) + entries


def _mixed(digests: bytes, seeds: Iterable[int]) -> int:
    # Not Python's own hash of a tuple: that is nearly linear, so swaps would cancel in the sum.
    return sum([xxh3_64_intdigest(digests[8 * i : 8 * i + 8], s) for i, s in enumerate(seeds)])


def _hashes(plan: Plan) -> _Hashes | None:
    if "hashes" not in plan.derived:
        plan.derived["hashes"] = _work_out_hashes(plan)
    hashes: _Hashes | None = plan.derived["hashes"]
    return hashes


def _work_out_hashes(plan: Plan) -> _Hashes | None:
    pattern, rank = plan.route.pattern, plan.group.rank
    if pattern not in (ALL_GATHER, ALL_TO_ALL) or plan.aliased or plan.own_slot is None:
        return None
    slot, chunk = plan.own_slot
    sent, read = plan.input_metas[chunk], plan.slot_metas[slot]
    # Shapes do not count where every rank reshapes its own chunk, as some ops allow.
    reshapes = sent != read
    if reshapes and not (plan.op.may_reshape and sent[:2] == read[:2]):
        return None
    shared = plan.parts, plan.label, plan.module, reshapes
    if pattern is ALL_GATHER:
        return _Hashes(
            _hash((shared, [_meta_hash(meta, False) for meta in plan.slot_metas])), [], []
        )

    def seed(sender: int, receiver: int, meta: TensorMeta) -> int:
        return xxh3_64_intdigest(_ENDS.pack(sender, receiver), _meta_hash(meta, reshapes))

    chunks = [seed(rank, receiver, meta) for receiver, meta in enumerate(plan.input_metas)]
    slots = [seed(sender, rank, meta) for sender, meta in enumerate(plan.slot_metas)]
    return _Hashes(_hash(shared), chunks, slots)


@lru_cache(maxsize=1024)
def _meta_hash(meta: TensorMeta, any_shape: bool) -> int:
    return _hash(meta[:2] if any_shape else (*meta[:2], squeezed(meta.shape)))


def _hash(value: object) -> int:
    return xxh3_64_intdigest(ascii(value).encode())
