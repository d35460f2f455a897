"""A collector's copy of all members' values for one check.

It keeps one fingerprint for each number, from whichever member came to that number first. A member
that agrees with those costs one comparison of bytes. Only a number on which the members differ, or
whose value is pending, gets a row with a fingerprint for each member.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from rankguard._exchange.check import ABSENT, PENDING, Check, Skip
from rankguard._exchange.messages import Run

_WIDTH = 8  # The bytes of a fingerprint.
_ENTRY_BYTES, _ROW_BYTES = 80, 800  # What Python needs, about.


@dataclass(slots=True)
class Row:
    """The values of one number. A member that has not reached it has the first member's."""

    fingerprints: array[int]  # By the member's place in the channel.
    data: dict[int, bytes]  # By fingerprint. Summaries have none.
    is_due: bool = False  # Someone waits for it, or it is overdue.
    is_urgent: bool = False
    ready_since: float | None = None  # When some member was first seen to have a value.
    skip: Skip | None = None  # For all members, whatever their values are.
    told: set[int] = field(default_factory=set)  # Global ranks, as in `fetched`.
    fetched: set[int] = field(default_factory=set)

    @property
    def has_a_value(self) -> bool:
        return max(self.fingerprints) > PENDING


class Table:
    """It holds the numbers after `start`, and the earlier rows that are still undecided."""

    def __init__(self, check: Check[Any], size: int, start: int, furthest: int) -> None:
        self.check, self._size, self._start = check, size, start
        self._usual = _absent(furthest - start)
        self._usual_data: dict[int, bytes] = {}  # By number, in order.
        self.rows: dict[int, Row] = {}
        self.changed: set[int] = set()  # The rows to look at again.
        self.urgent_through = 0

    @property
    def nbytes(self) -> int:
        """About how much memory it takes."""
        data = sum(map(len, {id(d): d for d in self._usual_data.values()}.values()))
        data += sum(sum(map(len, row.data.values())) for row in self.rows.values())
        rows = len(self.rows) * (_ROW_BYTES + _WIDTH * self._size)
        return _WIDTH * len(self._usual) + _ENTRY_BYTES * len(self._usual_data) + rows + data

    def add(self, member: int, after: int, through: int, run: Run | None) -> None:
        """Take in a member's values for the numbers `after` to `through`, and its late ones."""
        first, fingerprints, late, data = run or Run(0, b"", {}, {})
        for number, fingerprint in late.items():
            if number in self.rows or self._start < number <= self._start + len(self._usual):
                self._set(number, member, fingerprint, data.get(fingerprint))
        after = max(after, self._start)
        if through <= after:
            return
        theirs = _cut(array("Q", fingerprints), first, after, through)
        known = self._usual[after - self._start : through - self._start]
        if theirs[: len(known)] != known:
            for number, (fingerprint, usual) in enumerate(
                zip(theirs, known, strict=False), after + 1
            ):
                if fingerprint != usual:
                    self._set(number, member, fingerprint, data.get(fingerprint))
        if self.rows:
            self.changed.update(number for number in self.rows if after < number <= through)
        self._extend(theirs[len(known) :], data)

    def take_agreed(self, through: int) -> Iterator[tuple[int, bytes]]:
        """Let go of the numbers up to `through`. Yields the data of those that have no row."""
        agreed = []
        for number, data in self._usual_data.items():
            if number > through:
                break
            agreed.append((number, data))
        del self._usual[: through - self._start]
        self._start = through
        for number, data in agreed:
            del self._usual_data[number]
            if number not in self.rows:
                yield number, data

    def drop(self, number: int) -> None:
        del self.rows[number]
        self.changed.discard(number)

    def _extend(self, fingerprints: array[int], data: Any) -> None:
        first = self._start + len(self._usual) + 1
        self._usual += fingerprints
        if data or PENDING in fingerprints:
            for number, fingerprint in enumerate(fingerprints, first):
                if fingerprint in data:
                    self._usual_data[number] = data[fingerprint]
                elif fingerprint == PENDING:
                    self._row(number)

    def _row(self, number: int) -> Row:
        if (row := self.rows.get(number)) is None:
            usual, data = self._usual[number - self._start - 1], self._usual_data.get(number)
            row = Row(array("Q", [usual]) * self._size, {} if data is None else {usual: data})
            self.rows[number] = row
        self.changed.add(number)
        return row

    def _set(self, number: int, member: int, fingerprint: int, data: bytes | None) -> None:
        row = self._row(number)
        row.fingerprints[member] = fingerprint
        if data is None or fingerprint in row.data:
            return
        first = next(iter(row.data.values()), None)
        if first is not None and not row.is_urgent and self.check.is_urgent(first, data):
            row.is_urgent, self.urgent_through = True, max(self.urgent_through, number)
        row.data[fingerprint] = data


def _absent(count: int) -> array[int]:
    return array("Q", [ABSENT]) * count


def _cut(fingerprints: array[int], first: int, after: int, through: int) -> array[int]:
    """One fingerprint for each of the numbers `after` to `through`, from a run at `first`."""
    if first == after + 1 and len(fingerprints) == through - after:
        return fingerprints
    gap = min(max(first - after - 1, 0), through - after)
    part = fingerprints[max(after + 1 - first, 0) : max(through + 1 - first, 0)]
    return _absent(gap) + part + _absent(through - after - gap - len(part))
