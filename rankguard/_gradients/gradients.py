"""One run's readings, put together."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from rankguard._gradients.reading import Key, Piece, Reading, Role, Step, Weights
from rankguard._model.site import Site

# By parameter: its sketch on each set of ranks that has a whole copy of it.
Sketches = Mapping[Key, Sequence[Tensor]]


@dataclass(frozen=True)
class Gradients:
    readings: Sequence[Reading]  # In rank order.
    round: int = 0  # Which of each parameter's steps is meant.

    @property
    def first(self) -> Reading:
        return self.readings[0]

    @property
    def rounds(self) -> int:
        return min(len(reading.rounds) for reading in self.readings)

    @cached_property
    def parameters(self) -> dict[Key, Weights]:
        return {key: each for r in reversed(self.readings) for key, each in r.weights.items()}

    @cached_property
    def sketches(self) -> Sketches:
        rounds = (reading.rounds[self.round] for reading in self.readings)
        return _assemble((key, each.piece) for round in rounds for key, each in round.items())

    @cached_property
    def weights(self) -> Sketches:
        return _assemble((k, each.piece) for r in self.readings for k, each in r.weights.items())

    @cached_property
    def steps(self) -> list[list[Step]]:
        """Each rank's."""
        rounds = (reading.rounds[self.round].values() for reading in self.readings)
        return [list(dict.fromkeys(each.step for each in round)) for round in rounds]

    @cached_property
    def inputs(self) -> list[Tensor]:
        """Each rank's."""
        return [torch.stack([step.inputs for step in steps]).sum(0) for steps in self.steps]

    @cached_property
    def losses(self) -> list[float]:
        """Each rank's."""
        return [sum(step.loss for step in steps) for steps in self.steps]

    @cached_property
    def calls(self) -> dict[Role, Site]:
        return {role: site for r in reversed(self.readings) for role, site in r.calls.items()}

    @property
    def has_noise(self) -> bool:
        return any(reading.has_noise for reading in self.readings)

    def size_of(self, key: Key) -> int:
        return math.prod(self.parameters[key].shape)

    def optimizer_of(self, key: Key) -> Site:
        rounds = (reading.rounds[self.round] for reading in self.readings)
        return next(round[key].step.site for round in rounds if key in round)


def _assemble(pieces: Iterable[tuple[Key, Piece]]) -> Sketches:
    """The nth copy of a tensor is the sum of the nth piece from each place."""
    places: dict[Key, dict[Hashable, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
    for key, piece in pieces:
        places[key][piece.place].append(piece.sketch)
    return {
        key: [torch.stack(parts).sum(0) for parts in zip(*by_place.values(), strict=False)]
        for key, by_place in places.items()
    }
