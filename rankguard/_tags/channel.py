"""What the two ways of carrying tags have in common."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

import torch

from rankguard._call import Parts, Route
from rankguard._tags.layout import Letter, Tags
from rankguard._tags.readings import Reading
from rankguard._tags.samples import POSITIONS


class TagsLost(Exception):
    """A transfer failed or timed out, which usually means that a rank has gone."""


class Transfer(Protocol):
    """One batch of tags on its way."""

    def arrived(self) -> bool:
        """Never blocks. Raises `TagsLost`."""

    def follow_payload(self, block: bool) -> None:
        """The payload is complete, so every sender has sent. Raises `TagsLost`."""

    def tags(self, index: int) -> Tags: ...

    def reduced(self, index: int) -> list[list[list[float]]]:
        """The reduced samples and magnitudes, for each chunk of a reduce-scatter."""


class Channel(Protocol):
    broken: bool

    def digest(self, parts: Parts) -> Reading[list[int]]: ...

    def read(self, samples: torch.Tensor) -> Reading[Any]: ...

    def stage(self, samples: torch.Tensor) -> Any:
        """What a letter carries for `samples` until it is sent."""

    def send(
        self, route: Route, letters: Sequence[Letter], device: torch.device, asynchronous: bool
    ) -> Transfer:
        """Launches the exchange whatever the letters hold: the other ranks are counting on it."""

    def close(self) -> None: ...


def empty_samples(capacity: int, size: int, device: torch.device | str) -> torch.Tensor:
    return torch.zeros(capacity, 2, size, POSITIONS, dtype=torch.float64, device=device)
