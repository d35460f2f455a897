"""Puts the sketches of a rank's weights and gradients into its reading."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence

import torch

from rankguard._base.text import dtype_name
from rankguard._gradients.models import Named
from rankguard._gradients.reading import Gradient, Key, Piece, Reading, Step, Weights
from rankguard._gradients.sketch import FEW_BUCKETS, GRADIENT_BUCKETS, empty_sketch, sketch_of
from rankguard._hooks.frameworks.dtensor import is_dtensor
from rankguard._hooks.shards import left_to_each_rank


def add_weights(
    reading: Reading,
    parameters: Mapping[Key, Named],
    models: Sequence[torch.nn.Module],
    trained: Container[int],
) -> None:
    """`trained` has the ids of the tensors that the optimizers hold."""
    local = set[int]().union(*map(left_to_each_rank, models))
    for key, (name, (_, shape, held, shard, _)) in parameters.items():
        if key not in reading.weights:
            piece = Piece(shard.place, sketch_of(shard, shape, FEW_BUCKETS))
            moments = _moments_of(shard.values)
            facts = id(held) in trained, id(held) in local
            reading.weights[key] = Weights(name, shape, piece, moments, *facts)
            reading.has_dtensors |= is_dtensor(held)


def add_gradients(
    reading: Reading,
    parameters: Mapping[Key, Named],
    rounds: Mapping[int, int],
    step: Step,
    scale: float,
) -> None:
    """`rounds` has, by id, the tensors that this step is for, and how often each has stepped."""
    for key, (_, (_, shape, held, weights, shard)) in parameters.items():
        if (number := rounds.get(id(held))) is None:
            continue
        piece = Piece(weights.place, empty_sketch(shape, GRADIENT_BUCKETS))
        if shard is not None:
            piece = Piece(shard.place, sketch_of(shard, shape, GRADIENT_BUCKETS) / scale)
            reading.dtypes.add(dtype_name(shard.values.dtype))
        if number == len(reading.rounds):
            reading.rounds.append({})
        reading.rounds[number][key] = Gradient(piece, step)


def _moments_of(values: torch.Tensor) -> tuple[float, float]:
    if not (values.numel() and values.is_floating_point()):
        return 0.0, 0.0
    deviation, mean = torch.std_mean(values, correction=0)
    return float(mean), float(deviation)
