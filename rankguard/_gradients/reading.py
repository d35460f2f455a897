"""What one rank saw of its first steps, and the files in which it leaves that."""

from __future__ import annotations

import enum
import os
import pickle
from collections.abc import Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from rankguard._model.site import Site

Key = tuple[int, str]  # A parameter's model, by number, and its path there. It holds in all runs.
Seeds = dict[Hashable, object]  # By the line that gave each, and its number among that line's.


class Piece(NamedTuple):
    """The sketch of one rank's shard of a tensor."""

    place: Hashable  # As in `Shard`.
    sketch: Tensor


class Weights(NamedTuple):
    name: str
    shape: tuple[int, ...]
    piece: Piece
    moments: tuple[float, float]  # The mean and the deviation of this rank's values.
    is_trained: bool
    is_local: bool  # The program has told DDP not to average its gradient.


@dataclass(frozen=True, eq=False)
class Step:
    """One step of one optimizer, and the passes before it."""

    site: Site
    passes: int
    inputs: Tensor  # A sketch of the data that reached the model's layers, in the average pass.
    loss: float  # Of the average pass.
    rate: float | None  # The learning rate, if the update is that times the gradient.


class Gradient(NamedTuple):
    piece: Piece
    step: Step


class Role(enum.Enum):
    """What a collective of the program's own has to do with the gradient."""

    GATHER_WITHOUT_AUTOGRAD = enum.auto()  # Its input needs a gradient, and cannot get one.
    GATHER_OF_FEATURES = enum.auto()  # Also that, and nothing shows that it is meant.
    GATHER_WITH_AUTOGRAD = enum.auto()
    GATHER_OF_CONSTANTS = enum.auto()
    REDUCTION_WITHOUT_AUTOGRAD = enum.auto()  # `backward()` ran through it, as if it were none.
    REDUCTION_WITH_AUTOGRAD = enum.auto()
    REDUCTION_OF_CONSTANTS = enum.auto()
    REDUCTION_IN_BACKWARD = enum.auto()
    SUM_OF_GRADIENTS = enum.auto()


@dataclass
class Reading:
    rank: int = 0
    world_size: int = 1
    weights: dict[Key, Weights] = field(default_factory=dict)
    # The nth round has the gradient that each parameter had at its nth step.
    rounds: list[dict[Key, Gradient]] = field(default_factory=list)
    steps: int = 0
    calls: dict[Role, Site] = field(default_factory=dict)  # The first in each role.
    dtypes: set[str] = field(default_factory=set)  # In which the gradient was computed.
    seeds: Seeds = field(default_factory=dict)  # Those that the program gave.
    own_batch: int | None = None  # A hash of the first batch that the rank would have got.
    can_join: bool = True  # Several of its loaders' batches can be made into one.
    has_second_batch: bool = True
    ran_out: bool = False  # A loader came to its end.
    has_noise: bool = False  # A pass drew random numbers.
    has_dtensors: bool = False
    bypasses_ddp: bool = False
    loss_is_mean: bool = False
    loss_adds_up_rows: bool = False  # It takes no root, logarithm or ratio of their sums.
    loss_scale: float = 0.0  # The factor on the loss's sums and means.
    why_stopped: str = ""  # If it was before it had all its steps.


class _Name(NamedTuple):
    """A reading's file. The name is enough to tell whether the run is over."""

    steps: int
    is_final: int
    was_stopped: int
    rank: int
    world_size: int

    def path_in(self, folder: Path) -> Path:
        return folder / f"{'-'.join(map(str, self))}.reading"


def save_reading(reading: Reading, folder: Path, is_final: bool) -> None:
    state = int(is_final), int(bool(reading.why_stopped))
    path = _Name(reading.steps, *state, reading.rank, reading.world_size).path_in(folder)
    write_whole(path, pickle.dumps(reading))


def write_whole(path: Path, data: bytes) -> None:
    """Another process may be reading the file, or writing it too."""
    draft = path.with_suffix(f".{os.getpid()}.draft")
    draft.write_bytes(data)
    draft.replace(path)


def load_readings(folder: Path) -> list[Reading]:
    """Each rank's latest, in rank order."""
    return [pickle.loads(name.path_in(folder).read_bytes()) for name in _latest(folder)]


def is_over(folder: Path) -> bool:
    """Whether no more will come. Behind a rank that was stopped, the others are stuck."""
    names = _latest(folder)
    is_everyone = bool(names) and len(names) == names[0].world_size
    reached = min(name.steps for name in names) if is_everyone else 0
    if any(name.was_stopped and name.steps <= reached for name in names):
        return True
    return is_everyone and all(name.is_final for name in names)


def _latest(folder: Path) -> list[_Name]:
    names = sorted(_Name(*map(int, path.stem.split("-"))) for path in folder.glob("*.reading"))
    by_rank = {name.rank: name for name in names}
    return [by_rank[rank] for rank in sorted(by_rank)]
