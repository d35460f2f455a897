"""Where the program's threads leave events for the exchange."""

from __future__ import annotations

from collections import deque
from typing import Any

from xxhash import xxh3_64_intdigest

from rankguard._exchange import budget
from rankguard._exchange.check import Skip

# The group's key, the channel's name, and its members if they are not all of the group's.
ChannelKey = tuple[str, str, tuple[int, ...]]


class Channel:
    """Numbers that mean the same on all members, with at most one event per check and number.

    The program first queues all the events of a number, and then raises `reached` to it. So a
    number up to `reached` that has no event will never have one.
    """

    def __init__(self, key: ChannelKey, ranks: tuple[int, ...], collector: int) -> None:
        self.key, self.ranks, self.collector = key, ranks, collector
        self.is_pair = len(key[2]) == 2  # It has only a sender and a receiver.
        # The program's threads write these.
        self.queue: deque[tuple[str, int, Any]] = deque()  # A check's name, a number and an event.
        self.reached = 0
        self.end: tuple[int, Skip] | None = None  # The last number that is known to be right.
        # The audit's thread writes these.
        self.decided = 0  # Every member has reached this number.
        self.backlog = 0  # The events that it has taken, and that wait for an answer.
        self.is_awaited = False  # A peer is waiting for a number that this rank has not reached.

    @property
    def has_room(self) -> bool:
        """If not, the program counts a skip and queues no event, but goes on numbering."""
        return len(self.queue) + self.backlog < budget.MOST_WAITING_EVENTS

    def add(self, check: str, number: int, event: object) -> None:
        """For a channel with one event to a number."""
        self.queue.append((check, number, event))
        self.reached = number

    def stop(self, reason: str, explanation: str = "") -> None:
        """Nothing after the numbers so far is compared, on any member."""
        if self.end is None:
            self.end = self.reached, Skip(reason, explanation, is_final=True)


class Channels:
    """One group's channels. Any thread may open one."""

    def __init__(self, key: str, ranks: tuple[int, ...]) -> None:
        self.key, self.ranks = key, ranks
        # A hash picks the collector, so that the groups spread that work over the ranks.
        self._collector = ranks[xxh3_64_intdigest(key.encode()) % len(ranks)]
        self._channels: dict[tuple[str, tuple[int, ...]], Channel] = {}
        self.calls = self.get("")  # It numbers the group's collectives.
        self.all_started = False  # Each member has announced its guard, if it ever will.
        self.is_unanswered = False  # A wait for an answer ran out, and none has come since.

    def get(self, name: str, ranks: tuple[int, ...] = ()) -> Channel:
        """A channel of the whole group, or only of some global `ranks`, whose first collects."""
        if (channel := self._channels.get((name, ranks))) is None:
            collector = ranks[0] if ranks else self._collector
            channel = Channel((self.key, name, ranks), ranks or self.ranks, collector)
            channel = self._channels.setdefault((name, ranks), channel)
        return channel

    def all(self) -> list[Channel]:
        return list(self._channels.values())
