"""All of this process's channels. It has no thread, clock or store, so it can be simulated."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from rankguard._exchange import budget
from rankguard._exchange.channel import Channel, ChannelKey, Channels
from rankguard._exchange.check import Check, Skip
from rankguard._exchange.collector import Collector
from rankguard._exchange.member import Member
from rankguard._exchange.messages import Answer, ChannelMessage, Fetch, Poll, Post
from rankguard._exchange.peers import Peers
from rankguard._model import reasons

_MOST_HELD_MESSAGES = 1 << 14
_MOST_CLOSED_GROUPS = 1024
_LOST = Skip(reasons.TAGS_LOST, is_final=True)


class Roles:
    """This process's roles in one group: a member of each channel, and the collector of some."""

    def __init__(self, group: Channels, checks: Iterable[Check[Any]], peers: Peers) -> None:
        """The checks of one number are compared in this order."""
        self.group, self._peers = group, peers
        self._checks: Mapping[str, Check[Any]] = {check.name: check for check in checks}
        self._members: dict[Channel, Member] = {}
        self.collectors: dict[Channel, Collector] = {}
        self.calls = self.member(group.calls)

    def member(self, channel: Channel) -> Member:
        if channel not in self._members:
            self._members[channel] = Member(channel, self.group, self._checks, self._peers)
        return self._members[channel]

    def members(self) -> list[Member]:
        return list(map(self.member, self.group.all()))

    def collector(self, channel: Channel, now: float) -> Collector:
        if channel not in self.collectors:
            collector = Collector(channel, self.group, self._checks, self._peers)
            self.collectors[channel] = collector
            for rank in self._peers.departed:
                collector.on_departure(rank, now)
        return self.collectors[channel]


class _Rounds:
    """When some of this process's channels next post their values unasked."""

    def __init__(self, share: float, world_size: int) -> None:
        self._share, self._world_size = share, world_size
        self._next: float | None = None
        self.interval = budget.TICK_SECONDS

    def tick(self, members: list[Member], now: float) -> None:
        if self._next is None:
            self._next = now
        elif now >= self._next and (costs := {m: cost for m in members if (cost := m.post())}):
            collectors, nbytes = len({m.channel.collector for m in costs}), sum(costs.values())
            self.interval = budget.interval_after(collectors, nbytes, self._world_size, self._share)
            self._next = now + self.interval
        for member in members:
            member.tick(now, budget.lost_after(self.interval))


class Exchange:
    """Its methods only post messages to `Peers`. The caller delivers them."""

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._groups: dict[str, Roles] = {}
        # Messages about groups that this rank has not made yet, with their senders.
        self._held: deque[tuple[int, ChannelMessage]] = deque(maxlen=_MOST_HELD_MESSAGES)
        self._closed: deque[str] = deque(maxlen=_MOST_CLOSED_GROUPS)
        # The roles that have work to do. Each collector has the time at which it is next due.
        self._busy_members: dict[Member, None] = {}
        self._busy_collectors: dict[Collector, float] = {}
        # A rank that receives from all others has as many channels of two. They have rounds of
        # their own, or the long pause after theirs would hold up the checks of its collectives.
        self.rounds = _Rounds(budget.ROUNDS_SHARE, peers.world_size)
        self._pair_rounds = _Rounds(budget.PAIR_ROUNDS_SHARE, peers.world_size)

    @property
    def awaits_values(self) -> bool:
        """Whether a value is wanted that may come at any moment, with nothing to announce it."""
        return bool(self._busy_members)

    def open(self, roles: Roles, now: float) -> None:
        self._groups[roles.group.key] = roles
        held, self._held = self._held, deque(maxlen=_MOST_HELD_MESSAGES)
        for sender, message in held:
            self.receive(sender, message, now)

    def forget(self, roles: Roles) -> None:
        """From now on, a peer that writes about the group is told so."""
        for member in roles.members():
            self._busy_members.pop(member, None)
        for collector in roles.collectors.values():
            self._busy_collectors.pop(collector, None)
        del self._groups[roles.group.key]
        self._closed.append(roles.group.key)

    def hurry(self, member: Member, now: float) -> None:
        """Have it post at once, because a program is about to wait for the answer."""
        member.post(is_waiting=True)
        if member.has_unsent_values or member.channel.is_awaited:
            self.keep_looking(member, now)

    def keep_looking(self, member: Member, now: float) -> None:
        """For a while, have it post each urgent value as soon as that can be read."""
        member.hurried_at = now
        self._busy_members[member] = None

    def receive(self, sender: int, message: ChannelMessage, now: float) -> None:
        key, name, ranks = message.channel
        if (roles := self._groups.get(key)) is None:
            self._on_unknown_group(sender, message)
        elif isinstance(message, Post):
            collector = roles.collector(roles.group.get(name, ranks), now)
            collector.on_post(sender, message, now)
            self._busy_collectors[collector] = now
        elif isinstance(message, Answer):
            roles.member(roles.group.get(name, ranks)).on_answer(message)
        else:
            self.keep_looking(member := roles.member(roles.group.get(name, ranks)), now)
            if isinstance(message, Fetch):
                member.want_in_full(message.check, [message.number])
            else:
                member.on_poll(message, now)

    def on_departure(self, rank: int, now: float) -> None:
        for roles in self._groups.values():
            for member in roles.members():
                member.on_departure(rank)
        for collector in self._collectors():
            collector.on_departure(rank, now)
            self._busy_collectors[collector] = now

    def advance(self, now: float) -> float:
        """Do what is due. Returns when more will be, unless mail or a tick comes first."""
        if self._busy_members:
            self._busy_members = {each: None for each in self._busy_members if each.advance(now)}
        for collector, due in list(self._busy_collectors.items()):
            if due <= now:
                self._busy_collectors[collector] = due = collector.advance(now)
            if due == math.inf:
                del self._busy_collectors[collector]
        return min(self._busy_collectors.values(), default=math.inf)

    def tick(self, now: float) -> None:
        """For about once a second."""
        members = [member for roles in self._groups.values() for member in roles.members()]
        self.rounds.tick([each for each in members if not each.channel.is_pair], now)
        self._pair_rounds.tick([each for each in members if each.channel.is_pair], now)
        for roles in self._groups.values():
            for channel, collector in roles.collectors.items():
                rounds = self._pair_rounds if channel.is_pair else self.rounds
                collector.tick(now, rounds.interval)
                self._busy_collectors[collector] = now

    def collected(self) -> dict[ChannelKey, int]:
        """This rank's last number in each group whose calls it collects."""
        calls = (roles.group.calls for roles in self._groups.values())
        return {each.key: each.reached for each in calls if each.collector == self._peers.rank}

    def _collectors(self) -> Iterator[Collector]:
        return (each for roles in self._groups.values() for each in roles.collectors.values())

    def _on_unknown_group(self, sender: int, message: ChannelMessage) -> None:
        if message.channel[0] not in self._closed:
            self._held.append((sender, message))
        elif isinstance(message, Post):
            served = message.request[0] if message.request else 0
            answer = Answer(message.channel, skipped_after=(0, _LOST[:]), served=served)
            self._peers.post(sender, answer)
        elif isinstance(message, Poll):
            self._peers.post(sender, Post(message.channel, 0, 0, {}, end=_LOST[:]))
