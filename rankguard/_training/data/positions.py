"""At which batch of their loaders the ranks parted.

A rank that skips a batch pairs each later gradient with its peers' gradient of another batch.
Nothing fails until it runs out of batches first. To skip is no mistake in itself, so this makes no
finding: it only adds to the `call_mismatch` or the `hang` that may come.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from rankguard._base.text import first_few
from rankguard._exchange.check import Check, Skip, Value, Values, value_of
from rankguard._record.group import GroupState
from rankguard._report.call_table import rank_list


class _Move(NamedTuple):
    # From the batch of the reduction before. Ranks that have parted agree on it again.
    distance: int
    position: int
    step: int


class Positions:
    """On the program's threads."""

    def __init__(self, state: GroupState) -> None:
        self._state, self._position = state, -1

    def reduction_starting(self, position: int | None, step: int) -> None:
        trace = self._state.trace
        if position is None or position == self._position:
            return
        move, self._position = _Move(position - self._position, position, step), position
        if trace.refusal is None and trace.channel.has_room:
            trace.channel.queue.append((PositionsCheck.name, trace.launched + 1, move))


class PositionsCheck(Check[_Move]):
    name = "positions"

    def __init__(self, state: GroupState) -> None:
        self._state = state
        self._offsets: dict[int, int] = {}  # On the collector, by rank, once some have parted.

    def read(self, event: _Move, in_full: bool) -> Value:
        return value_of(event.distance)

    def compare(self, values: Values) -> Mapping[int, Any]:
        if len(values.distinct) == 1:
            return {}
        distances = values.by_rank()
        self._offsets = {rank: self._offsets.get(rank, 0) + d for rank, d in distances.items()}
        teams = sorted((distances[ranks[0]], rank_list(ranks)) for _, ranks in values.distinct)
        are_level = len(set(self._offsets.values())) == 1
        return dict.fromkeys(distances, [] if are_level else teams[:8])

    def on_result(self, number: int, event: _Move, result: list[tuple[int, str]]) -> None:
        state = self._state
        if not result:
            state.parted_at_batch = ""
        elif not state.parted_at_batch:
            before = event.position - event.distance
            batches = [(max(before + distance, 0), ranks) for distance, ranks in result]
            # A rank that has begun its next epoch has moved back, and is ahead.
            parted = before + min((d for d, _ in result if d > 0), default=result[0][0])
            state.parted_at_batch = (
                f"the ranks parted at batch {parted:,} of their loaders, counted from 0, which was"
                f" skipped on some: step {event.step:,} averaged"
                f" {first_few(batches, lambda each: f'batch {each[0]:,} of {each[1]}', ' with ')}"
            )

    def on_pass(self, number: int, event: _Move) -> None:
        pass

    def on_skip(self, number: int, event: _Move, skip: Skip) -> None:
        pass
