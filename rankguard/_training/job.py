"""What the training checks ask of the job that they run in."""

from __future__ import annotations

import os
import socket
from typing import Any, Protocol

from rankguard._checks.outcomes import Outcomes
from rankguard._model.finding import Problem
from rankguard._model.site import Site
from rankguard._record.group import GroupState


class Job(Protocol):
    world_size: int

    @property
    def outcomes(self) -> Outcomes | None:
        """None while no job is being checked."""

    def checked_state(self, group: Any, device_type: str) -> GroupState | None:
        """None unless it has several ranks, and they can be compared. Group None is the world."""

    def warn_once(self, problem: Problem, op: str, site: Site, state: GroupState) -> None:
        """Make a finding that each rank comes to alone. Only the first rank to do so logs it."""


def this_process() -> str:
    return f"{socket.gethostname()}, pid {os.getpid()}"
