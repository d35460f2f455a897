"""On a collector: decides each number of a channel, once its members' values allow it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from rankguard._exchange import budget
from rankguard._exchange.channel import Channel
from rankguard._exchange.check import ABSENT, MODULUS, PENDING, Check, Skip, Values
from rankguard._exchange.messages import Fetch, Run, decode
from rankguard._exchange.peers import Peers
from rankguard._exchange.table import Row, Table
from rankguard._model import reasons


class Comparer:
    def __init__(self, channel: Channel, checks: Mapping[str, Check[Any]], peers: Peers) -> None:
        self._key, self._ranks = channel.key, channel.ranks
        self._checks, self._peers = checks, peers
        self._places = {rank: place for place, rank in enumerate(self._ranks)}
        self._tables: dict[str, Table] = {}
        self._allowance = budget.fetch_allowance(len(self._ranks), peers.world_size)
        self.reached = dict.fromkeys(self._ranks, 0)  # The last number that each has posted.
        self.compared = self.furthest = 0  # The last number that all have posted, and that any has.
        self.gone: set[int] = set()  # The members from which nothing more can be fetched.
        self.round = 0
        self.decisions = 0  # It changes whenever there is news for the members.
        self.results: dict[int, list[tuple[str, int, Any]]] = defaultdict(list)  # Untold, by rank.

    @property
    def nbytes(self) -> int:
        return sum(table.nbytes for table in self._tables.values())

    @property
    def has_changed_rows(self) -> bool:
        return any(table.changed for table in self._tables.values())

    @property
    def members_may_lag_for_good(self) -> bool:
        return any(table.check.members_may_lag_for_good for table in self._tables.values())

    def undecided(self) -> list[tuple[str, int]]:
        """The checks and numbers that all members have reached, and that still lack a value."""
        tables = self._tables.items()
        return [(name, n) for name, table in tables for n in table.rows if n <= self.compared]

    def add(self, rank: int, through: int, runs: Mapping[str, bytes]) -> int:
        """Take in a member's values. Returns the last number on which they urgently differ."""
        if new := runs.keys() - self._tables.keys():
            size = len(self._ranks)
            for name in new:
                self._tables[name] = Table(self._checks[name], size, self.compared, self.furthest)
            # The checks are compared in the order in which the group lists them.
            self._tables = {n: self._tables[n] for n in self._checks if n in self._tables}
        after, urgent = self.reached[rank], 0
        for name, table in self._tables.items():
            run = Run(*decode(runs[name])) if name in runs else None
            table.add(self._places[rank], after, through, run)
            urgent, table.urgent_through = max(urgent, table.urgent_through), 0
        self.reached[rank], self.furthest = max(after, through), max(self.furthest, through)
        return urgent

    def compare(self, now: float) -> None:
        """Decide what can be decided."""
        last = max(min(self.reached.values()), self.compared)
        if has_moved := last > self.compared:
            self.compared, self.decisions = last, self.decisions + 1
        for table in self._tables.values():
            if not (has_moved or table.changed):
                continue
            agreed = dict(table.take_agreed(last))
            changed = [n for n in table.changed if n <= last or table.rows[n].is_due]
            for number in sorted([*agreed, *changed]):
                if number in agreed:
                    values = Values(number, [(agreed[number], self._ranks)], round=self.round)
                    self._keep(table, number, table.check.compare(values))
                else:
                    self._look_at(table, number, now)

    def make_due(self, through: int) -> None:
        """Wait no longer for the members that lack a number up to `through`."""
        for table in self._tables.values():
            for number, row in table.rows.items():
                if number <= through and row.has_a_value:
                    row.is_due = True
                    table.changed.add(number)

    def make_overdue(self, now: float, overdue_after: float) -> bool:
        """Like `make_due`, for the rows that have long had a value. Returns whether any has."""
        found = False
        for table in self._tables.values():
            for number, row in table.rows.items():
                if row.ready_since is None:
                    row.ready_since = now if row.has_a_value else None
                elif not row.is_due and now > row.ready_since + overdue_after:
                    found = row.is_due = True
                    table.changed.add(number)
        return found

    def lose(self, rank: int) -> None:
        self.gone.add(rank)
        for table in self._tables.values():
            table.changed.update(table.rows)

    def drop_through(self, last: int) -> None:
        """Let go of the numbers up to `last` without a decision. The caller tells the members."""
        self.compared = max(self.compared, last)
        self.furthest = max(self.furthest, last)
        self.decisions += 1
        for table in self._tables.values():
            list(table.take_agreed(self.compared))
            for number in [number for number in table.rows if number <= last]:
                table.drop(number)

    def _look_at(self, table: Table, number: int, now: float) -> None:
        row, has_all = table.rows[number], number <= self.compared
        table.changed.discard(number)
        if has_all and not row.data and row.skip is None and _summaries_pass(row):
            is_decided = True
        else:
            is_decided = self._decide(table, number, row, now)
        if is_decided and has_all:
            table.drop(number)
            self.decisions += 1

    def _decide(self, table: Table, number: int, row: Row, now: float) -> bool:
        """Give the results that can be given. Returns False if some value is still to come."""
        check = table.check
        by_fingerprint: dict[int, list[int]] = defaultdict(list)
        unreached = []
        for rank, fingerprint in zip(self._ranks, row.fingerprints, strict=True):
            if self.reached[rank] < number:
                unreached.append(rank)
            else:
                by_fingerprint[fingerprint].append(rank)
        absent, pending = by_fingerprint.pop(ABSENT, []), by_fingerprint.pop(PENDING, [])
        present = [rank for ranks in by_fingerprint.values() for rank in ranks]
        summarised = [r for f, ranks in by_fingerprint.items() if f not in row.data for r in ranks]
        must_fetch = bool(row.data) or not (pending or unreached) or (bool(pending) and row.is_due)
        lost = self.gone.intersection([*pending, *summarised] if must_fetch else pending)
        if check.needs_all_ranks and (absent or lost) and row.skip is None:
            row.skip = Skip(check.reason_if_absent if absent else reasons.TAGS_LOST)
        wanted = {*summarised, *(pending if row.is_due else ())} - lost if must_fetch else set()
        if row.skip is None and wanted - row.fetched:
            if summarised and not row.fetched and not self._may_fetch(check, now):
                row.skip = Skip(reasons.DISAGREEMENT)
            else:
                for rank in wanted - row.fetched:
                    self._peers.post(rank, Fetch(self._key, check.name, number))
                row.fetched |= wanted
        if row.skip is not None:
            self._keep(table, number, dict.fromkeys([*present, *pending], row.skip))
            return True
        is_complete = not (unreached or {*pending, *summarised} - lost)
        distinct = [(row.data[f], ranks) for f, ranks in by_fingerprint.items() if f in row.data]
        if distinct and (is_complete or (row.is_due and not check.needs_all_ranks)):
            missing = sorted([*unreached, *absent, *pending, *summarised])
            values = Values(number, distinct, missing, is_complete, row.told, self.round)
            self._keep(table, number, check.compare(values))
        return is_complete

    def _may_fetch(self, check: Check[Any], now: float) -> bool:
        nbytes = check.bytes_to_fetch(len(self._ranks))
        if nbytes == math.inf or self._allowance.is_empty(now):
            return False
        self._allowance.take(nbytes, now)
        return True

    def _keep(self, table: Table, number: int, results: Mapping[int, Any]) -> None:
        row = table.rows.get(number)
        for rank in results.keys() - row.told if row else results:
            self.results[rank].append((table.check.name, number, results[rank]))
        if row:
            row.told.update(results)


def _summaries_pass(row: Row) -> bool:
    fingerprints = row.fingerprints
    if min(fingerprints) <= PENDING:
        return False
    return (
        fingerprints.count(fingerprints[0]) == len(fingerprints) or not sum(fingerprints) % MODULUS
    )
