"""Numbers the moments of a training loop, so that a number is the same moment on all ranks.

A count of steps would not do: it slips for good when one rank skips a step, or runs out of batches
under `Join`. The group's count of collectives does not slip, so the numbers come from that.
"""

from __future__ import annotations

from typing import NamedTuple


class Moment(NamedTuple):
    number: int
    previous: int  # The number of this rank's moment before it, or 0.
    collectives: int  # If this differs, two ranks' moments of one number are not one moment.

    def turn(self, period: int) -> int | None:
        """At one in every `period / 2` to `period` moments, a number that counts those moments.

        It needs no memory, so ranks that disagreed after a skipped step soon agree again.
        """
        stride = period << (self.number - self.previous).bit_length() - 1
        turn = self.number // stride
        return None if turn == self.previous // stride else turn


class Clock:
    def __init__(self) -> None:
        self._last = Moment(0, 0, -1)
        self._without_collective = 0  # Moments, as when each rank takes steps of its own.

    def has_moved(self, collectives: int) -> bool:
        return collectives != self._last.collectives

    def tick(self, collectives: int) -> Moment:
        """`collectives` is how many the group has made."""
        if not self.has_moved(collectives):
            self._without_collective += 1
        number = collectives + self._without_collective + 1
        self._last = Moment(number, self._last.number, collectives)
        return self._last
