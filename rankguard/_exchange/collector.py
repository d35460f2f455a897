"""The rank that compares a channel's values: when it asks the members, and when it answers."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

from rankguard._exchange import budget
from rankguard._exchange.channel import Channel, Channels
from rankguard._exchange.check import Check, Skip
from rankguard._exchange.comparer import Comparer
from rankguard._exchange.messages import Answer, Poll, Post
from rankguard._exchange.peers import Peers
from rankguard._model import reasons

# A pass over all members takes time, so there is this much of a pause after it, for each member.
_PAUSE_PER_MEMBER = 1e-4


class Collector:
    """Members are known by their global ranks."""

    def __init__(
        self, channel: Channel, group: Channels, checks: Mapping[str, Check[Any]], peers: Peers
    ) -> None:
        self._key, self._ranks, self._group, self._peers = channel.key, channel.ranks, group, peers
        self._is_pair = channel.is_pair
        self._comparer = Comparer(channel, checks, peers)
        self._oldest_pending: dict[int, int] = {}
        self._resending: set[int] = set()
        self._skipped_through: tuple[int, Skip] | None = None
        self._skipped_after: tuple[int, Skip] | None = None
        self._has_news = False
        self._laggards = len(self._ranks)  # The members that have posted nothing after `compared`.

        self._told = dict.fromkeys(self._ranks, 0)  # The comparer's `decisions` at the last answer.
        self._told_all = 0
        self._waiting: dict[int, tuple[int, float]] = {}  # For which number, and until when.
        self._next_pass = self._next_answers = self._next_round = 0.0
        self._expiry = 0, math.inf  # A number, and when it is given up.

        self._requests: dict[int, int] = {}  # The serial numbers that the next poll will serve.
        self._next_poll_through = 0
        self._poll: tuple[int, dict[int, int]] | None = None  # Its last number, and its requests.
        self._poll_ends = 0.0
        self._unheard: set[int] = set()
        self._silent: set[int] = set()  # They have let a poll pass, and are not waited for again.

    def on_post(self, sender: int, post: Post, now: float) -> None:
        comparer = self._comparer
        self._silent.discard(sender)
        self._group.all_started |= post.all_started
        if post.request is not None:
            self._requests[sender] = post.request[0]
            self._next_poll_through = max(self._next_poll_through, post.request[1])
        if post.is_waiting:
            self._waiting[sender] = post.through, now + budget.longest_wait(self._peers.world_size)
        if post.after > comparer.reached[sender] and self._skipped_after is None:
            # Its earlier posts went to an inbox that a dead process had left.
            if sender not in self._resending:
                self._resending.add(sender)
                self._peers.post(sender, Poll(self._key, post.through, comparer.reached[sender]))
            return
        self._resending.discard(sender)
        self._oldest_pending[sender] = post.oldest_pending
        self._add(sender, post)
        is_untold = post.is_waiting and self._told[sender] < comparer.decisions
        self._has_news |= is_untold or not self._laggards or comparer.has_changed_rows
        polled = self._poll[0] if self._poll else 0
        if post.reply_through >= polled or not self._is_behind(sender, polled):
            self._unheard.discard(sender)
        if post.end is not None:
            self._end_at(sender, Skip(*post.end), now)
        if self._skipped_after is not None and post.through > self._skipped_after[0]:
            self._answer([sender])

    def on_departure(self, rank: int, now: float) -> None:
        if rank in self._told:
            self._note_absence(rank, now)

    def advance(self, now: float) -> float:
        """Compare, poll and answer, as far as that is due. Returns when to come back."""
        if self._poll is not None and (not self._unheard or now >= self._poll_ends):
            self._finish_poll(now)
        if self._poll is None and self._next_poll_through:
            self._start_poll(now)
            if not self._unheard:
                self._finish_poll(now)
        if self._has_news and (now >= self._next_pass or (self._waiting and not self._laggards)):
            self._compare(now)
        if self._told_all < self._comparer.decisions and now >= self._next_answers:
            self._answer_all(now)
        return min(
            self._poll_ends if self._poll is not None else math.inf,
            self._next_pass if self._has_news else math.inf,
            self._next_answers if self._told_all < self._comparer.decisions else math.inf,
        )

    def tick(self, now: float, interval: float) -> None:
        """`interval` is the time between this rank's own rounds."""
        if now < self._next_round:
            return
        comparer = self._comparer
        self._next_round = now + budget.shortest_interval(self._peers.world_size)
        comparer.round += 1
        self._has_news |= comparer.make_overdue(now, budget.overdue_after(interval))
        if comparer.nbytes > budget.COLLECTION_BYTES:
            self._skip_through(comparer.furthest, reasons.OVER_BUDGET)
        # A send may never meet a receive that is numbered, so its value is not kept for good.
        expires = self._is_pair or comparer.members_may_lag_for_good
        if expires and (now >= self._expiry[1] or self._expiry[0] <= comparer.compared):
            if self._expiry[0] > comparer.compared:
                self._skip_through(self._expiry[0], reasons.PEER_HAS_NO_VALUE)
            self._expiry = comparer.furthest, now + budget.lost_after(interval)
        if comparer.furthest and not comparer.compared and self._group.all_started:
            for rank in [rank for rank, reached in comparer.reached.items() if not reached]:
                if self._skipped_after is None and not self._peers.is_reachable(rank):
                    self._note_absence(rank, now)

    def close(self, skip: Skip | None, now: float) -> None:
        """Give the last answers. With `skip`, the members are told to expect no more."""
        comparer = self._comparer
        comparer.make_due(comparer.furthest)
        self._compare(now)
        if skip is not None and (comparer.furthest > comparer.compared or comparer.undecided()):
            self._skipped_after = 0, skip
            comparer.decisions += 1
        self._answer_all(now)
        served = (self._poll[1] if self._poll else {}) | self._requests
        self._answer(served, served)

    def _add(self, sender: int, post: Post) -> None:
        comparer = self._comparer
        through = min(post.through, self._skipped_after[0]) if self._skipped_after else post.through
        if through - comparer.compared > budget.MOST_OPEN_NUMBERS:
            self._skip_through(through - budget.MOST_OPEN_NUMBERS // 2, reasons.OVER_BUDGET)
        if comparer.reached[sender] <= comparer.compared < through:
            self._laggards -= 1
        urgent_through = comparer.add(sender, through, post.runs)
        self._next_poll_through = max(self._next_poll_through, urgent_through)

    def _compare(self, now: float) -> None:
        """Results go out at once, and so does any news for a member that is waiting."""
        comparer = self._comparer
        self._has_news, self._next_pass = False, now + len(self._ranks) * _PAUSE_PER_MEMBER
        comparer.compare(now)
        self._count_laggards()
        waiting = [rank for rank in self._waiting if self._told[rank] < comparer.decisions]
        self._answer(dict.fromkeys([*comparer.results, *waiting]))
        if self._waiting:
            oldest = min((n for _, n in comparer.undecided()), default=comparer.compared + 1)
            self._waiting = {
                rank: (number, until)
                for rank, (number, until) in self._waiting.items()
                if number >= oldest and now < until
            }

    def _count_laggards(self) -> None:
        compared = self._comparer.compared
        self._laggards = sum(map(compared.__ge__, self._comparer.reached.values()))

    def _answer_all(self, now: float) -> None:
        """It is paced. If the members post at different moments, each post brings news for all."""
        self._told_all = decisions = self._comparer.decisions
        self._next_answers = now + budget.shortest_interval(self._peers.world_size) / 2
        self._answer([rank for rank, told in self._told.items() if told < decisions])

    def _answer(self, ranks: Iterable[int], served: Mapping[int, int] | None = None) -> None:
        comparer, undecided = self._comparer, None
        ranges = [
            each and (each[0], each[1][:]) for each in (self._skipped_through, self._skipped_after)
        ]
        for rank in ranks:
            undecided = comparer.undecided() if undecided is None else undecided
            outcomes = comparer.results.pop(rank, ())
            results = [each for each in outcomes if not isinstance(each[2], Skip)]
            skips = [(name, n, skip[:]) for name, n, skip in outcomes if isinstance(skip, Skip)]
            request = served.get(rank, 0) if served else 0
            self._told[rank] = comparer.decisions
            if rank not in self._peers.departed:
                fields = comparer.compared, undecided, results, skips, ranges[0], ranges[1], request
                self._peers.post(rank, Answer(self._key, *fields))

    def _is_behind(self, rank: int, through: int) -> bool:
        has_pending = 0 < self._oldest_pending.get(rank, 0) <= through
        return has_pending or self._comparer.reached[rank] < through

    def _start_poll(self, now: float) -> None:
        through, self._next_poll_through = self._next_poll_through, 0
        if self._skipped_after is not None:
            through = min(through, self._skipped_after[0])
        self._poll, self._requests = (through, self._requests), {}
        self._poll_ends = now + budget.longest_silence(self._peers.world_size)
        for rank in [rank for rank in self._ranks if self._is_behind(rank, through)]:
            if rank in self._silent or rank in self._comparer.gone:
                continue
            if self._peers.is_reachable(rank):
                self._unheard.add(rank)
                self._peers.post(rank, Poll(self._key, through))
            else:
                self._note_absence(rank, now)
                if self._skipped_after is not None and self._skipped_after[0] == 0:
                    break  # To look for each of many unguarded ranks would take the store's time.

    def _finish_poll(self, now: float) -> None:
        (through, served), self._poll = self._poll or (0, {}), None
        self._silent |= self._unheard
        self._unheard = set()
        self._comparer.make_due(through)
        self._comparer.compare(now)
        self._answer(served, served)
        self._compare(now)

    def _note_absence(self, rank: int, now: float) -> None:
        self._unheard.discard(rank)
        skip = self._peers.why_unreachable(rank, self._ranks, self._group.all_started)
        if skip is not None:
            self._comparer.lose(rank)
            self._end_at(rank, skip, now)

    def _end_at(self, rank: int, skip: Skip, now: float) -> None:
        """That member will post no further numbers, so those cannot be compared for anyone."""
        comparer = self._comparer
        self._unheard.discard(rank)
        self._has_news = True
        last = max(comparer.reached[rank], comparer.compared)
        if self._skipped_after is not None and self._skipped_after[0] <= last:
            return
        if comparer.furthest > last:  # The members that did come may yet be seen to differ.
            comparer.make_due(comparer.furthest)
            comparer.compare(now)
        self._skipped_after = last, skip
        self._answer([rank for rank, reached in comparer.reached.items() if reached > last])

    def _skip_through(self, number: int, reason: str) -> None:
        """Memory is short, so the same numbers are skipped on all members."""
        self._skipped_through = number, Skip(reason)
        self._comparer.drop_through(number)
        self._count_laggards()
