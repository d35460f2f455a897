"""What a run shows of how the program splits and gathers its rows."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from rankguard._compare.samplers import LOADED, SAMPLED, TRAINED, SamplerPass
from rankguard._model.site import Site
from rankguard._runs.observations import GATHERED, STARTED, Observation
from rankguard._runs.values import Array, Omitted

_MOST_SLOT_LENGTHS = 16
_TRACED_VALUES = 1 << 14  # This many of an array tell which gather it came from.


@dataclass
class Gather:
    """The calls that one process made from one place, for one kind of value."""

    site: Site
    declared: bool
    process: int
    calls: list[list[Any]] = field(default_factory=list)  # The slots of each: arrays, or lists.

    @cached_property
    def values(self) -> Counter[Any]:
        return Counter(_scalars(self.calls))

    @cached_property
    def largest(self) -> list[Any]:
        """The slots of the call that has the most rows."""
        return max(self.calls, key=lambda slots: sum(shape_of(slot)[0] for slot in slots))

    def could_give(self, rows: int) -> bool:
        """Whether its calls, or the first, have that many rows on some axis, but for padding."""
        for calls in (self.calls, self.calls[:1]):
            shapes = [shape_of(slot) for slots in calls for slot in slots]
            for lengths in zip(*shapes, strict=False):
                if rows <= sum(lengths) < 2 * rows:
                    return True
        return False


class Facts:
    def __init__(self, observations: Sequence[Observation], ranks: int) -> None:
        """`ranks` is how many were asked for."""
        self.world_size = max((o.value for o in observations if o.verb == STARTED), default=None)
        self.has_trained = any(one.verb == TRAINED for one in observations)
        self.has_loaded = any(one.verb == LOADED for one in observations)
        self.gathers = _gathers(observations)
        self.passes: list[tuple[Site, SamplerPass]] = []  # All ranks', since their last backward.
        self.spared_passes: dict[str, int] = {}  # How many came before it, by rank.
        by_rank = defaultdict(list)
        for one in observations:
            if one.verb in (SAMPLED, TRAINED):
                by_rank[one.rank].append(one)
        for rank, own in by_rank.items():
            start = max((at + 1 for at, one in enumerate(own) if one.verb == TRAINED), default=0)
            if not any(isinstance(one.value, Omitted) for one in own):
                self.spared_passes[rank] = sum(one.verb == SAMPLED for one in own[:start])
                self.passes += [(one.site, SamplerPass(*one.value)) for one in own[start:]]

        calls = [slots for gather in self.gathers.values() for slots in gather.calls]
        sizes = [*map(len, calls), *(each.ranks for _, each in self.passes)]
        self.group_sizes = [n for n in dict.fromkeys([*sizes, self.world_size or ranks]) if n > 1]
        self.batch_sizes = sorted({each.batch for _, each in self.passes})
        lengths = Counter(length for slots in calls for length in shape_of(slots[0])[:2])
        self.slot_lengths = [length for length, _ in lengths.most_common(_MOST_SLOT_LENGTHS)]

    def origin_of(self, result: Array, rows: int) -> Gather | None:
        """The gather that delivered the result's values, or else the last of its size."""
        values = Counter(result.values[:_TRACED_VALUES])

        def likelihood(gather: Gather) -> tuple[float, bool]:
            share = (values & gather.values).total() / values.total()
            return share if share > 0.9 else 0.0, gather.could_give(rows)

        best = max(reversed(self.gathers.values()), key=likelihood, default=None)
        return best if best and any(likelihood(best)) else None


def shape_of(slot: Array | list[Any]) -> tuple[int, ...]:
    return slot.shape if isinstance(slot, Array) else (len(slot),)


def _gathers(observations: Sequence[Observation]) -> dict[str, Gather]:
    """By `gather_key`. A gather's calls end at the first that was too large to record."""
    gathers: dict[str, Gather] = {}
    cut_short = set()
    for one in (one for one in observations if one.verb == GATHERED):
        if not isinstance(one.value, list) or any(isinstance(s, Omitted) for s in one.value):
            cut_short.add((one.name, one.process))
        elif (one.name, one.process) not in cut_short:
            gather = gathers.setdefault(one.name, Gather(one.site, one.declared, one.process))
            if gather.process == one.process:
                gather.calls.append(one.value)
    return gathers


def _scalars(value: Any) -> Iterator[Any]:
    if isinstance(value, Array):
        yield from value.values[:_TRACED_VALUES]
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _scalars(item)
    else:
        yield value
