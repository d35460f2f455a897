"""The member that pairs a group's calls for the rest.

It keeps one sequence of fingerprints, from whichever member is furthest ahead. A member that
agrees with it costs one comparison of bytes. Only where one differs are descriptions read.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache

from rankguard import _reasons as reasons
from rankguard._audit import budget, messages
from rankguard._audit.answers import Failure
from rankguard._audit.messages import Row, decode
from rankguard._audit.peers import Peers
from rankguard._checks.pairing import Mismatch, compare_calls, mismatch_problem
from rankguard._checks.parting import Partings
from rankguard._description import Description, decode_description
from rankguard._journal.group import GroupState

_WIDTH = 8  # Of a fingerprint.
_SECONDS_PER_MEMBER = 1e-4  # Between passes over all members, unless one is waiting.


class PairingCollector:
    """Members are known by their global ranks."""

    def __init__(self, state: GroupState, peers: Peers) -> None:
        self._state, self._peers, self._ranks = state, peers, state.group.global_ranks
        self._reached = dict.fromkeys(self._ranks, 0)  # How many calls each has posted.
        self._told = dict.fromkeys(self._ranks, 0)
        self._told_lately: set[int] = set()  # In this round.
        self._paired, self._at_paired = 0, len(self._ranks)  # And how many are no further.
        # The calls after `_paired`, and the members whose calls are not those.
        self._fingerprints = bytearray()
        self._calls: list[Description] = []
        self._others: dict[int, dict[Description, list[int]]] = {}
        self._partings = Partings()

        self._disputed: int | None = None  # A call on which the job will stop.
        self._explained_early = 0  # One that did not wait for all members.
        self._notes: dict[int, Row] = {}  # For all members, about the calls that are not sound.
        self._explained = 0  # Findings in this round.
        self._end: tuple[int, Failure] | None = None  # The last call that can be paired, and why.
        self._ended: set[int] = set()  # Members that will post no more, or have let a poll pass.

        self._wanted: dict[int, int] = {}  # Through which call a member is waiting for an answer.
        self._requests: dict[int, int] = {}  # Those that the next poll will serve, by member.
        self._polled_for: dict[int, int] | None = None  # Those of the poll that is under way.
        self._unheard: set[int] = set()
        self._poll_through = 0  # Up to which call a poll is due, though no member has asked.
        self._poll_ends = self._next_round = self._next_pairing = 0.0

    @property
    def parting(self) -> str:
        return self._partings.describe(before=self._paired + 1)

    def on_calls(self, sender: int, rows: list[Row]) -> None:
        for first, key, fingerprints, table, is_reply, wanted, request, end in rows:
            self._ended.discard(sender)
            if key != self._state.trace.key:  # The members began to count at different calls.
                self._end_after(0, Failure(reasons.OUT_OF_STEP))
            elif first <= self._reached[sender] + 1:
                repeated = (self._reached[sender] + 1 - first) * _WIDTH
                self._take(sender, decode(fingerprints)[repeated:], table)
            else:  # Its earlier calls went to an inbox that a dead process had left.
                self._poll_through = max(self._poll_through, first)
                end = None
            if is_reply:
                self._unheard.discard(sender)
            if wanted:
                self._wanted[sender], self._requests[sender] = wanted, request
            if end is not None:
                self._on_end(sender, Failure(*end))
            if self._end is not None and max(first, self._reached[sender]) > self._end[0]:
                self._tell(sender)

    def on_departure(self, rank: int) -> None:
        self._note_absence(rank)

    def advance(self, now: float) -> bool:
        """Judge what has come in, and answer those who wait. Returns whether more is to do soon."""
        if self._wanted or now >= self._next_pairing:
            self._next_pairing = now + len(self._ranks) * _SECONDS_PER_MEMBER
            self._pair()
        if self._polled_for is not None and (not self._unheard or now >= self._poll_ends):
            self._finish_poll()
        if self._polled_for is None and (self._requests or self._poll_through):
            self._start_poll(now)
            if not self._unheard:
                self._finish_poll()
        return self._polled_for is not None or not self._at_paired

    def tick(self, now: float) -> None:
        if now < self._next_round:
            return
        self._next_round = now + budget.interval_after(3, 0, self._peers.world_size)
        self._explained = 0
        behind = [rank for rank, told in self._told.items() if told < self._paired]
        self._tell_each([rank for rank in behind if rank not in self._told_lately])
        self._told_lately.clear()
        if self._calls and self._end is None and self._state.all_arrived and not self._paired:
            for rank in [rank for rank, reached in self._reached.items() if not reached]:
                if self._end is None and not self._peers.is_reachable(rank):
                    self._note_absence(rank)

    def close(self) -> None:
        """Give the last answers."""
        self._pair()
        if self._disputed is not None:
            self._judge(self._disputed)
        self._tell_each([rank for rank in self._ranks if self._told[rank] < self._paired])

    def _take(self, sender: int, fingerprints: bytes, table: bytes) -> None:
        first, count = self._reached[sender] + 1, len(fingerprints) // _WIDTH
        self._at_paired -= count > 0 and self._reached[sender] == self._paired
        self._reached[sender] += count
        if self._end is not None:
            fingerprints = fingerprints[: max(self._end[0] + 1 - first, 0) * _WIDTH]
        start = (first - 1 - self._paired) * _WIDTH
        known = bytes(self._fingerprints[start : start + len(fingerprints)])
        if known == fingerprints:
            return
        calls = {key: decode_description(text) for key, text in decode(table).items()}
        theirs = [fingerprints[at : at + _WIDTH] for at in range(0, len(fingerprints), _WIDTH)]
        shared = len(known) // _WIDTH
        self._fingerprints += fingerprints[len(known) :]
        self._calls += map(calls.__getitem__, theirs[shared:])
        if not fingerprints.startswith(known):
            for index, fingerprint in enumerate(theirs[:shared]):
                if not known.startswith(fingerprint, index * _WIDTH):
                    self._note_difference(first + index, sender, calls[fingerprint])

    def _note_difference(self, number: int, sender: int, call: Description) -> None:
        if number == self._explained_early:
            return
        others = self._others.setdefault(number, defaultdict(list))
        others[call].append(sender)
        mismatch = _compare(frozenset([self._calls[number - self._paired - 1], call]))
        if mismatch and mismatch.ends_pairing and number < (self._disputed or number + 1):
            self._disputed, self._poll_through = number, max(self._poll_through, number)

    def _calls_at(self, number: int) -> dict[Description, list[int]]:
        others = self._others.get(number, {})
        apart = {rank for ranks in others.values() for rank in ranks}
        rest = [r for r, reached in self._reached.items() if reached >= number and r not in apart]
        return {self._calls[number - self._paired - 1]: rest, **others}

    def _pair(self) -> None:
        """Judge the calls that every member has now posted."""
        if self._at_paired:
            return
        last = min(self._reached.values())
        for number in range(self._paired + 1, last + 1):
            if self._end is not None and number > self._end[0]:
                break
            call = self._calls[number - self._paired - 1]
            if number in self._others:
                self._judge(number)
            elif call.pattern:
                self._partings.see_agreement(call.stack)
        last = min(last, self._end[0]) if self._end else last
        del self._calls[: last - self._paired], self._fingerprints[: (last - self._paired) * _WIDTH]
        self._paired = last
        self._at_paired = list(self._reached.values()).count(last) or len(self._ranks)
        # A member that is further ahead can wait for the round.
        due = [
            r for r, n in self._reached.items() if self._told[r] < self._wanted.get(r, n) <= last
        ]
        self._tell_each(due)

    def _judge(self, number: int) -> None:
        calls = self._calls_at(number)
        del self._others[number]
        if number == self._disputed:
            self._disputed = None
        mismatch = _compare(frozenset(calls))
        if mismatch is None or not mismatch.ends_pairing:
            self._partings.see(number, calls)
        if mismatch is None:
            if not all(call.pattern for call in calls):
                self._notes[number] = (reasons.PEER_UNKNOWN,)
        elif any(call.is_unsure for call in calls):  # If the ranks are stuck, an inquiry will tell.
            self._notes[number] = (reasons.UNSURE_NUMBERS,)
            if mismatch.ends_pairing:
                self._stop_at(number, reasons.UNSURE_NUMBERS)
        elif mismatch.ends_pairing or self._explained < budget.most_findings(len(self._ranks)):
            self._explained += 1
            self._explain(number, mismatch, calls)
        else:
            self._notes[number] = (reasons.DISAGREEMENT,)

    def _explain(
        self, number: int, mismatch: Mismatch, calls: dict[Description, list[int]]
    ) -> None:
        absent = [rank for rank, reached in self._reached.items() if reached < number]
        parting = self._partings.describe(before=number) if mismatch.ends_pairing else ""
        problem = mismatch_problem(mismatch, calls, absent, parting)
        speaker = min(min(ranks) for ranks in calls.values())
        self._notes[number] = tuple(mismatch), dataclasses.astuple(problem), speaker
        if mismatch.ends_pairing:
            self._stop_at(number, reasons.AFTER_MISMATCH)

    def _stop_at(self, number: int, reason: str) -> None:
        self._explained_early = number
        self._end_after(number, Failure(reason))
        self._tell_each(())

    def _start_poll(self, now: float) -> None:
        through = max([self._poll_through, *self._wanted.values()])
        self._polled_for, self._requests, self._poll_through = self._requests, {}, 0
        self._poll_ends = now + budget.longest_silence(self._peers.world_size)
        for rank in [r for r, reached in self._reached.items() if reached < through]:
            if rank in self._ended or (self._end and self._reached[rank] >= self._end[0]):
                continue
            if self._peers.is_reachable(rank):
                self._unheard.add(rank)
                self._peers.post(rank, messages.POLL, self._state.key, (self._reached[rank],))
            else:
                self._note_absence(rank)

    def _finish_poll(self) -> None:
        served, self._polled_for = self._polled_for or {}, None
        self._ended |= self._unheard
        self._unheard = set()
        self._pair()
        if self._disputed is not None and not self._poll_through:
            self._judge(self._disputed)
        self._tell_each(())
        for rank, request in served.items():
            if rank in self._wanted:
                self._tell(rank, request)

    def _note_absence(self, rank: int) -> None:
        failure = None
        if self._end is None or self._reached[rank] < self._end[0]:
            group, has_started = self._state.group, self._state.all_arrived
            failure = self._peers.why_unreachable(group, rank, has_started)
        self._unheard.discard(rank)
        if failure is not None:
            self._on_end(rank, failure)

    def _on_end(self, rank: int, failure: Failure) -> None:
        self._ended.add(rank)
        self._unheard.discard(rank)
        self._end_after(self._reached[rank], failure)

    def _end_after(self, number: int, failure: Failure) -> None:
        if self._end is None or number < self._end[0]:
            self._end = max(number, self._paired), failure
            if self._disputed is not None and self._disputed > number:
                self._judge(self._disputed)
            self._tell_each([r for r, reached in self._reached.items() if reached > number])

    def _tell_each(self, ranks: Iterable[int]) -> None:
        """Notes go to every member, so they go with the first answer that is due."""
        for rank in self._ranks if self._notes else ranks:
            self._tell(rank)
        self._notes = {}

    def _tell(self, rank: int, served: int = 0) -> None:
        self._told[rank] = self._paired
        self._told_lately.add(rank)
        if self._wanted.get(rank, 0) <= self._paired:
            self._wanted.pop(rank, None)
        end = self._end and (self._end[0], *self._end[1])
        row = self._paired, served, self._notes, end
        self._peers.post(rank, messages.PAIRED, self._state.key, row)


@lru_cache(maxsize=1024)
def _compare(calls: frozenset[Description]) -> Mismatch | None:
    return compare_calls(calls)
