"""What the search for a hang asks of the process that it runs in. A simulation brings its own."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Protocol

from rankguard._hangs.failure import Failure
from rankguard._hangs.meeting import Meeting
from rankguard._model.description import DeviceWait, Launched, Position, Threads
from rankguard._model.finding import Problem
from rankguard._record.group import GroupState


class StallOutcomes(Protocol):
    """What becomes of a stall."""

    def open_stall(
        self,
        problem: Problem,
        launched: Launched,
        state: GroupState,
        threads: Collection[int],
        notice: str | None,
    ) -> bool:
        """Keep the `hang` that it would be until a wait of `threads` returns, and log any `notice`.

        Returns whether it stands.
        """

    def give_hang(self, logs: bool, calls_back: bool) -> None:
        """The open stall cannot end, or the process is about to. Do not keep its `hang` back."""

    def close_stall(self, notice: str | None) -> None: ...

    def report_failure(self, failure: Failure, speaks: Callable[[], bool]) -> bool:
        """Make a `rank_failed`, and log it if this rank `speaks`. Returns whether it stands."""

    def note_excuse(self, is_excused: bool) -> None:
        """Whether a finding that has been made would explain this process's end."""

    def excuse_the_dead(self) -> None:
        """Gloo aborts a rank over a mismatch. Nobody on this host is to call that a failure."""

    def give_up(self) -> None:
        """The program's wait is hopeless. End the process, if the user wants that."""


class Program(Protocol):
    """What the audit can see of its own process, and of the others on its host."""

    def stall_seconds(self, state: GroupState) -> float:
        """How long a wait on that group may be before it is a stall."""

    def identify(self, position: Position) -> None:
        """Fill in this process's host, pid, step and ending, and whether it is excused."""

    def is_first_on_host(self, act: str) -> bool:
        """True for one of this host's processes that ask. It needs no store."""

    def last_calls(self) -> list[Launched]:
        """With that of the `meeting`, if there is one."""

    @property
    def meeting(self) -> Meeting | None:
        """Where the program waits for a new group's members, if it does."""

    def device_wait(self) -> DeviceWait | None:
        """It is cheap."""

    def threads(self, calls: Sequence[Launched]) -> Threads: ...

    def waiting_since(self) -> dict[int, float]:
        """For each thread that is in a wait which we hook: when that began. It is cheap.

        Polling comes under `UNKNOWN_THREAD`.
        """

    def dead_neighbours(self) -> list[int]:
        """The ranks on this host that have died. It is cheap."""

    def neighbours(self) -> dict[int, Position]:
        """The other ranks on this host, as their files show them."""
