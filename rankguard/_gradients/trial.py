"""What one run is to do. It reaches the command's processes in a file."""

from __future__ import annotations

import pickle
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rankguard._gradients.reading import Key, Seeds

FIRST, SECOND = 0, 1  # The batches that the first run keeps of each loader.
_NAME = "trial"


@dataclass(frozen=True)
class Trial:
    is_first: bool = False  # It keeps its batches for the later runs.
    # By rank: the batches that it is to get as one. Any other rank gets the first batch.
    batches: Mapping[int, Sequence[int]] = field(default_factory=dict)
    other_noise: Collection[int] = ()  # These ranks draw other random numbers than the rest.
    seeds: Seeds = field(default_factory=dict)  # To use in place of the program's.
    steps: int = 1  # Of each optimizer.
    # With a mean and a deviation, a parameter gets new values, the same however it is sharded.
    weights: Mapping[Key, tuple[float, float]] = field(default_factory=dict)
    jitter: float = 0.0  # Each weight is changed by up to this part of itself.

    def save(self, folder: Path) -> None:
        (folder / _NAME).write_bytes(pickle.dumps(self))

    @staticmethod
    def load(folder: Path) -> Trial:
        trial: Trial = pickle.loads((folder / _NAME).read_bytes())
        return trial
