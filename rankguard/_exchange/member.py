"""This rank's side of one channel: it posts its values, and hands each answer to its check."""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterable, Mapping
from itertools import takewhile
from typing import Any

from rankguard._exchange import budget
from rankguard._exchange.channel import Channel, Channels
from rankguard._exchange.check import ABSENT, LATER, PENDING, Check, Skip
from rankguard._exchange.messages import Answer, Poll, Post, Run, encode
from rankguard._exchange.peers import Peers
from rankguard._model import reasons


class _Events:
    """One check's events that wait for an answer."""

    def __init__(self, check: Check[Any]) -> None:
        self.check = check
        self.open: dict[int, Any] = {}  # By number, in order.
        self.unsent: dict[int, bool] = {}  # Those to read and post: whether in full.
        self.expiring: list[int] = []  # Those that were open, and could expire, at the last look.

    def read_run(self, after: int) -> Run | None:
        """Read the unsent values. The numbers up to `after` have been posted before."""
        fresh: dict[int, int] = {}
        late: dict[int, int] = {}
        data: dict[int, bytes] = {}
        unsent, self.unsent = self.unsent, {}
        for number, in_full in unsent.items():
            if number not in self.open:
                continue
            value = self.check.read(self.open[number], in_full)
            if value is LATER:
                self.unsent[number] = in_full
                if number > after:
                    fresh[number] = PENDING
            elif isinstance(value, Skip):
                self.check.on_skip(number, self.open.pop(number), value)
                if number <= after:
                    late[number] = ABSENT
            else:
                (fresh if number > after else late)[number] = value.fingerprint
                if value.data is not None:
                    data[value.fingerprint] = value.data
        if not fresh:
            return Run(0, b"", late, data) if late else None
        first = min(fresh)
        fingerprints = array("Q", [ABSENT]) * (max(fresh) + 1 - first)
        for number, fingerprint in fresh.items():
            fingerprints[number - first] = fingerprint
        return Run(first, fingerprints.tobytes(), late, data)

    def through(self, last: int) -> list[int]:
        return list(takewhile(last.__ge__, self.open))

    def after(self, last: int) -> list[int]:
        return list(takewhile(last.__lt__, reversed(self.open)))[::-1]

    def skip(self, numbers: Iterable[int], skip: Skip) -> None:
        for number in numbers:
            self.unsent.pop(number, None)
            if number in self.open:
                self.check.on_skip(number, self.open.pop(number), skip)


class Member:
    def __init__(
        self, channel: Channel, group: Channels, checks: Mapping[str, Check[Any]], peers: Peers
    ) -> None:
        self.channel, self._group, self._checks, self._peers = channel, group, checks, peers
        self._events: dict[str, _Events] = {}  # By check.
        self._taken = self._posted = 0  # The last numbers.
        self._skipped_through: tuple[int, Skip] | None = None
        self._skipped_after: tuple[int, Skip] | None = None
        self._has_ended = False  # The collector knows that no more numbers will come.
        self._requests = self._served = 0
        self._asked_through = 0  # The collector wants the numbers up to this one without delay.
        self._polled_at: float | None = None  # Until the poll has had its reply.
        self.hurried_at = -math.inf  # When someone last began to wait for this rank's values.
        self._next_expiry = 0.0

    def events(self, check: str) -> Mapping[int, Any]:
        """Those that wait for an answer, by number and in order."""
        self._take()
        return self._events[check].open if check in self._events else {}

    @property
    def has_unsent_values(self) -> bool:
        return any(each.unsent for each in self._events.values())

    def has_open(self, through: int) -> bool:
        return any(next(iter(each.open), math.inf) <= through for each in self._events.values())

    @property
    def awaits_a_fetch(self) -> bool:
        """Whether a number that all have reached is open because its summaries did not pass."""
        size, decided = len(self.channel.ranks), self.channel.decided
        for events in self._events.values():
            oldest = next(iter(events.open), decided + 1)
            if oldest > decided or not events.check.bytes_to_fetch(size):
                continue
            # A value that this rank has yet to read is waiting for its device, and not for a fetch.
            is_sent = oldest not in events.unsent
            if is_sent or events.check.read(events.open[oldest], False) is not LATER:
                return True
        return False

    def post(self, is_waiting: bool = False, request: int = 0, reply_through: int = 0) -> int:
        """Send what the collector lacks. Returns about how many bytes that costs the store.

        With `request`, the collector polls the other members for the numbers up to that one.
        """
        channel = self.channel
        self._take()
        last, end = channel.end or (self._taken, None)
        through = max(min(last, self._taken), self._posted)
        if self._skipped_after is not None:
            through, end = min(through, max(self._skipped_after[0], self._posted)), None
        end = None if self._has_ended else end
        must_send = through > self._posted or request or reply_through or end
        if not (must_send or self.has_unsent_values):
            return 0
        if not self._can_reach_collector():
            self._served = self._requests
            return 0
        runs, nbytes = {}, 0
        for name, events in self._events.items():
            if events.unsent and (run := events.read_run(self._posted)):
                runs[name] = encode(tuple(run))
                nbytes += len(runs[name]) * events.check.traffic
        if not (must_send or runs):
            return 0
        facts = self._oldest_pending(), self._group.all_started, is_waiting or bool(request)
        asked = (self._requests, request) if request else None
        post = Post(
            channel.key, self._posted, through, runs, *facts, asked, reply_through, end and end[:]
        )
        self._peers.post(channel.collector, post)
        self._posted, self._has_ended = through, self._has_ended or end is not None
        return nbytes + 1

    def request(self, through: int) -> int:
        """Have the numbers up to `through` compared now. Returns a request, for `is_served`."""
        self._take()
        for end in filter(None, (self.channel.end, self._skipped_after)):
            through = min(through, end[0])
        if self.channel.decided < through or self.has_open(through):
            self._requests += 1
            self.post(request=through)
        return self._requests

    def is_served(self, request: int) -> bool:
        """Whether the collector has polled the members. Some may not have reached the number."""
        return self._served >= request

    def want_in_full(self, check: str, numbers: Iterable[int]) -> None:
        if (events := self._events.get(check)) is not None:
            events.unsent |= {number: True for number in numbers if number in events.open}

    def leave(self) -> None:
        """Post all that the collector may still need from this rank."""
        self._take()
        for name, events in self._events.items():
            if events.check.bytes_to_fetch(len(self.channel.ranks)):
                self.want_in_full(name, events.open)
        self.post()

    def abandon(self, skip: Skip) -> None:
        """Expect no more answers."""
        self._skipped_after, self._served = (0, skip), self._requests
        self._take()
        self._skip_ranges()

    def on_poll(self, poll: Poll, now: float) -> None:
        self._take()
        if poll.resend_after is not None:
            self._posted, self._has_ended = poll.resend_after, False
            for events in self._events.values():
                events.unsent |= dict.fromkeys(events.after(self._posted), False)
        self._asked_through = max(self._asked_through, poll.through)
        self._polled_at = self._polled_at or now

    def on_answer(self, answer: Answer) -> None:
        self._group.is_unanswered = False
        self._served = max(self._served, answer.served)
        for name, number, result in answer.results:
            if (events := self._events.get(name)) and number in events.open:
                events.check.on_result(number, events.open.pop(number), result)
        for name, number, skip in answer.skips:
            if name in self._events:
                self._events[name].skip([number], Skip(*skip))
        if answer.skipped_through is not None:
            self._skipped_through = answer.skipped_through[0], Skip(*answer.skipped_through[1])
        self._skip_ranges()
        undecided, through = set(answer.undecided), min(answer.through, self._posted)
        for name, events in self._events.items():
            for number in events.through(through):
                if not undecided or (name, number) not in undecided:
                    events.check.on_pass(number, events.open.pop(number))
        if through > self.channel.decided:
            self.channel.decided = through
            self._group.all_started |= not (answer.skipped_through or self.channel.key[2])
        if answer.skipped_after is not None:
            self._skip_after(answer.skipped_after[0], Skip(*answer.skipped_after[1]))
        self._skip_ranges()

    def on_departure(self, rank: int) -> None:
        if rank == self.channel.collector:
            self._take()
            self._can_reach_collector()

    def advance(self, now: float) -> bool:
        """Post what the collector is waiting for. Returns whether to look again soon."""
        channel = self.channel
        # Set the flag first, or a call launched in between would not wake this thread.
        channel.is_awaited = self._asked_through > self._posted
        self._take()
        if self._polled_at is not None and now >= self._polled_at + self._reply_delay():
            self._polled_at = None
            self.post(reply_through=self._asked_through)
        elif self._polled_at is None and self._has_news_for_collector():
            self.post(is_waiting=True)
        channel.is_awaited = self._asked_through > self._taken
        is_hurried = now < self.hurried_at + budget.LONGEST_DEVICE_WAIT
        return self._polled_at is not None or (is_hurried and self._has_urgent_values())

    def tick(self, now: float, lost_after: float) -> None:
        """Give up on the answers that have not come for between one and two `lost_after`."""
        self._take()
        if now >= self._next_expiry:
            self._next_expiry = now + lost_after
            for events in self._events.values():
                events.skip(events.expiring, Skip(reasons.TAGS_LOST))
                events.expiring = [n for n, e in events.open.items() if events.check.expires(e)]
            self._skip_ranges()

    def _take(self) -> None:
        channel = self.channel
        queue, reached = channel.queue, channel.reached
        if reached == self._taken and channel.end is None:
            return
        while queue and queue[0][1] <= reached:
            name, number, event = queue.popleft()
            if (events := self._events.get(name)) is None:
                events = self._events[name] = _Events(self._checks[name])
            events.open[number], events.unsent[number] = event, False
        self._taken = reached
        self._skip_ranges()

    def _skip_ranges(self) -> None:
        backlog = 0
        for events in self._events.values():
            if self._skipped_through is not None:
                events.skip(events.through(self._skipped_through[0]), self._skipped_through[1])
            for end in (events.check.end, self.channel.end, self._skipped_after):
                if end is not None:
                    events.skip(events.after(end[0]), end[1])
            backlog += len(events.open)
        self.channel.backlog = backlog

    def _skip_after(self, number: int, skip: Skip) -> None:
        if self._skipped_after is None or number < self._skipped_after[0]:
            self._skipped_after = number, skip

    def _oldest_pending(self) -> int:
        return min((min(each.unsent) for each in self._events.values() if each.unsent), default=0)

    def _reply_delay(self) -> float:
        """A value that comes in a moment saves the collector from fetching all of that number."""
        size, delay = len(self.channel.ranks), 0.0
        for events in self._events.values():
            for number, in_full in events.unsent.items():
                event = events.open.get(number)
                if number > self._asked_through or event is None:
                    continue
                if events.check.read(event, in_full) is LATER:
                    if events.check.is_coming(event):
                        return budget.longest_silence(self._peers.world_size) / 2
                    delay = budget.usual_lag(size)
        return delay

    def _has_news_for_collector(self) -> bool:
        return self._posted < min(self._asked_through, self._taken) or self._has_urgent_values()

    def _has_urgent_values(self) -> bool:
        return any(
            number in events.open and (in_full or events.check.is_coming(events.open[number]))
            for events in self._events.values()
            for number, in_full in events.unsent.items()
            if number <= self._posted
        )

    def _can_reach_collector(self) -> bool:
        """If it never can be reached, the open events are skipped."""
        channel, all_started = self.channel, self._group.all_started
        if self._peers.is_reachable(channel.collector):
            return True
        if skip := self._peers.why_unreachable(channel.collector, channel.ranks, all_started):
            # A fast host may leave before this one has launched the calls that both make.
            leaving = self._peers.departed.get(channel.collector)
            reached = leaving.reached.get(channel.key, 0) if leaving else 0
            if self._skipped_after is not None:
                reached = min(reached, self._skipped_after[0])
            self._skipped_through = reached, Skip(reasons.TAGS_LOST)
            self._skip_after(reached, skip)
            self._served = self._requests
            self._skip_ranges()
        return False
