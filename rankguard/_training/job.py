"""What the training checks ask of the job that they run in."""

from __future__ import annotations

import os
import socket
from typing import Any, Protocol

from rankguard._checks.outcomes import Outcomes
from rankguard._record.group import GroupState


class Job(Protocol):
    world_size: int

    @property
    def outcomes(self) -> Outcomes | None:
        """None while no job is being checked."""

    def checked_state(self, group: Any, device_type: str) -> GroupState | None:
        """None unless it has several ranks, and they can be compared. Group None is the world."""

    def note_step(self, step: int, has_ended: bool) -> None:
        """The optimizers have taken so many steps. If one `has_ended`, it was just now."""

    def forward_starting(self) -> None:
        """A wrapper has made the calls that come before its forward pass."""


def this_process() -> str:
    return f"{socket.gethostname()}, pid {os.getpid()}"
