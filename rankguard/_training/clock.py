"""Numbers the moments of a training loop, so that a number is the same moment on all ranks.

A count of steps would not do: it slips for good when one rank skips a step, or runs out of batches
under `Join`. The group's count of collectives does not slip, so the numbers come from that.
"""

from __future__ import annotations

from typing import NamedTuple

_MOMENTS_TO_FORGET = 16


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
    """A moment with no collective before it, as in local SGD, takes the next number by itself.

    If only some ranks have such moments, as when rank 0 looks for a learning rate, their numbers
    run ahead. A clock that `forgets` takes them back once each moment has a collective again.
    """

    def __init__(self, forgets: bool = True) -> None:
        self._forgets = forgets
        self._last = Moment(0, 0, -1)
        self._highest = self._without_collective = self._with_collective_in_a_row = 0

    def has_moved(self, collectives: int) -> bool:
        return collectives != self._last.collectives

    def tick(self, collectives: int) -> Moment | None:
        """`collectives` is how many the group has made. None for a number that has been used."""
        if self.has_moved(collectives):
            self._with_collective_in_a_row += 1
        else:
            self._without_collective += 1
            self._with_collective_in_a_row = 0
        previous = self._last.number
        if self._forgets and self._with_collective_in_a_row == _MOMENTS_TO_FORGET:
            previous, self._without_collective = previous - self._without_collective, 0
        self._last = Moment(collectives + self._without_collective + 1, previous, collectives)
        if self._last.number <= self._highest:
            return None
        self._highest = self._last.number
        return self._last
