"""The known ways in which gathered rows end up out of order, each with its name and its fix."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from rankguard._compare import orders
from rankguard._compare.facts import Facts
from rankguard._compare.orders import BLOCKS, FUSED, INTERLEAVED, RESHAPED, ZIGZAG

BY_INDEX = "Use rankguard.gather_by_index({name}, indices, len(dataset))."
REPEATED_SHARDS = "repeated_shards"
_USUAL_BATCHES = (*range(2, 33), 48, 50, 64, 96, 100, 128, 256, 512, 1024)


@dataclass(frozen=True)
class Layout:
    name: str
    description: str  # It follows "They are".
    remedy: str = BY_INDEX

    @property
    def is_of_samples(self) -> bool:
        """If not, it is of the shards of a weight or a sequence."""
        return self.remedy == BY_INDEX


IN_ORDER = Layout("padded", "in order")
UNNAMED = Layout("permuted", "in an order that has no name")


def layout_of(split: str, join: str, axis: int, ranks: int) -> Layout:
    """For rows that were split by one scheme and joined by another. One of the two is `BLOCKS`."""
    concatenate = f"Join the slots with torch.cat(slots, dim={axis})."
    if split == INTERLEAVED:
        return Layout(INTERLEAVED, "rank-interleaved, as DistributedSampler deals them")
    if split == ZIGZAG:
        remedy = (
            "Join the slots' first halves in rank order, and then their second halves in reverse."
        )
        return Layout(ZIGZAG, f"split zigzag on axis {axis}, and joined as blocks", remedy)
    if split in FUSED:
        remedy = (
            f"Regroup them: x.unflatten({axis}, ({ranks}, {FUSED[split]}, -1))"
            f".transpose({axis}, {axis + 1}).flatten({axis}, {axis + 2})."
        )
        return Layout("fused", f"{split} grouped by rank, on axis {axis}", remedy)
    if join == RESHAPED:
        return wrong_axis(axis, 0)
    name = "fused" if join in FUSED else join
    description = f"split in blocks on axis {axis}, and put back as if they were {join}"
    return Layout(name, description, concatenate)


def wrong_axis(split: int, joined: int) -> Layout:
    description = f"sharded on axis {split}, and joined on axis {joined}"
    return Layout("wrong_axis", description, f"Join the slots with torch.cat(slots, dim={split}).")


def permuted_shards(shards: str) -> Layout:
    remedy = "Slot i is from rank i of the group: give each rank the shard of dist.get_rank(group)."
    return Layout("permuted_shards", f"whole shards, in the order {shards}", remedy)


def repeated_shards(shards: str) -> Layout:
    remedy = (
        "Two ranks took the same shard. Pick it by the rank in the group that gathers it, as"
        " dist.get_rank(group) gives, and not by the local rank or by that of another group."
    )
    return Layout(REPEATED_SHARDS, f"the shards {shards}", remedy)


def row_layouts(
    count: int, found: int, axis: int, ranks: int, facts: Facts
) -> Iterator[tuple[Layout, Tensor]]:
    """Ways to make `found` rows of `count`, likeliest first, each with the source of every row."""

    def dealt(
        layout: Layout, order: Callable[[int], Tensor], batch: int = 1
    ) -> Iterator[tuple[Layout, Tensor]]:
        padded = count + -count % (ranks * batch)
        if found == count or found % ranks == 0:
            yield layout, order(found) % count
        if found == count < padded:
            yield replace(layout, name="cut_too_early"), order(padded)[:count] % count

    def in_batches(batch: int) -> Iterator[tuple[Layout, Tensor]]:
        layout = Layout("batches", f"batches of {batch} that were dealt to the ranks in turn")
        if 1 < batch < found / ranks:
            yield from dealt(layout, partial(orders.in_turn, ranks=ranks, batch=batch), batch)

    if found > count and found % ranks == 0:
        yield IN_ORDER, torch.arange(found) % count
    interleaved = layout_of(INTERLEAVED, BLOCKS, axis, ranks)
    yield from dealt(interleaved, partial(orders.in_turn, ranks=ranks))
    for batch in (batch for batch in facts.slot_lengths if 1 < batch < found / ranks):
        layout = Layout("by_step", f"rank-interleaved within each step, of batch size {batch}")
        yield from dealt(layout, partial(orders.by_step, ranks=ranks, batch=batch))
    for batch in facts.batch_sizes:
        yield from in_batches(batch)
    if found == count and count % ranks == 0:
        for scheme in (ZIGZAG, *FUSED, INTERLEAVED):
            if (order := orders.order_of(scheme, count, ranks)) is not None:
                yield layout_of(scheme, BLOCKS, axis, ranks), order
                yield layout_of(BLOCKS, scheme, axis, ranks), order.argsort()
    for batch in _USUAL_BATCHES:
        yield from in_batches(batch)
