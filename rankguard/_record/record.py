"""One call with slots, from its launch to its verdict."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any, Protocol

from rankguard._base.bell import Bell
from rankguard._model.call import SCATTER
from rankguard._model.chaos_selection import UNSEEN
from rankguard._model.finding import Finding
from rankguard._record.plan import Plan


class Download(Protocol):
    """Digests or samples that a device may still be computing."""

    def peek(self) -> bytes | None:
        """The bytes, if they have arrived. Any thread may ask, and no device call is made."""

    def wait(self, seconds: float) -> bytes | None:
        """Block until they have arrived, for `seconds` at most, and `peek`."""


# Eight bytes for each chunk's digest or, in a reduce-scatter, for each sample.
Reading = bytes | Download


def peek(reading: Reading | None) -> bytes | None:
    return reading if reading is None or isinstance(reading, bytes) else reading.peek()


class State(enum.Enum):
    IN_FLIGHT = enum.auto()
    MEASURED = enum.auto()  # The program has seen it complete, and its output has been read.
    CLOSED = enum.auto()  # It has been counted. Its peers may still need its tag.


@dataclass(slots=True, eq=False)
class Record:
    """The program's thread owns a record while it is in flight or has a `waiter`.

    At other times the audit owns it. Only the owner changes its state.
    """

    plan: Plan
    number: int
    context: str = ""  # The program's log context at the launch.
    serial: int = 0  # Among all of the process's calls.
    sent: Reading | None = None  # None if this rank sends nothing, or could not read its input.
    held: Reading | None = None
    state: State = State.IN_FLIGHT
    answer: Any = None  # From the collector, as `_checks/verdict.py` takes it.
    waiter: Bell | None = None  # The audit rings it once `answer` is set.
    # The program was free to write to the output from another stream before the device read it.
    is_read_late: bool = False
    drill: tuple[int, ...] | None = None
    early: Finding | None = None  # What the rank's own slot showed, before the answer came.

    @property
    def nbytes(self) -> int:
        """About how much memory it takes."""
        return self.plan.record_bytes + len(self.context)

    @property
    def has_arrived(self) -> bool:
        """Whether the senders' bytes are here, which proves that they have launched the call."""
        return self.plan.receives_bytes and peek(self.held) is not None

    @property
    def shows_all_came(self) -> bool:
        """Whether it proves that every member has launched the call, and so has started."""
        return self.has_arrived and self.plan.route.pattern is not SCATTER

    @property
    def awaits_download(self) -> bool:
        """Whether a device has yet to deliver the reading of the output."""
        return self.held is not None and peek(self.held) is None

    def give_up(self, reason: str) -> None:
        """Count the call as unverified, unless it has been counted."""
        if self.state is not State.CLOSED:
            self.state = State.CLOSED
            self.plan.tally.skipped[reason] += 1
            if self.drill:
                self.plan.tally.chaos[UNSEEN] += 1
