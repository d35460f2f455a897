"""What the exchange asks of a check."""

from __future__ import annotations

import enum
import marshal
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from xxhash import xxh3_64_intdigest

from rankguard._model import reasons

Event = TypeVar("Event")

# No value has one of these fingerprints. They say that a rank has no value, or has none yet.
ABSENT, PENDING = 0, 1
MODULUS = 1 << 64


class Later(enum.Enum):
    LATER = enum.auto()


LATER = Later.LATER


class Value(NamedTuple):
    """A value whose fingerprint is another rank's too is taken for that rank's value."""

    fingerprint: int
    data: bytes | None  # None for a summary, whose data stays on its rank unless it is fetched.


def value_of(plain: Any, compared: bytes | None = None) -> Value:
    """From what `marshal` can write. The fingerprint is of `compared`, or else of all of it."""
    data = marshal.dumps(plain, 4)
    return Value(max(xxh3_64_intdigest(compared or data), PENDING + 1), data)


def summary_of(number: int) -> Value:
    """The ranks' summaries pass, with no `compare`, if they are equal or add up to zero."""
    return Value(max(number % MODULUS, PENDING + 1), None)


class Skip(NamedTuple):
    """Why a value was not compared."""

    reason: str  # From `_model/reasons.py`.
    explanation: str = ""
    is_final: bool = False  # No later value will be compared either.


@dataclass(slots=True)
class Values:
    """The ranks' values of one number. All ranks are global."""

    number: int
    # Each value's data, and the ranks that have it.
    distinct: Sequence[tuple[bytes, Sequence[int]]]
    missing: Sequence[int] = ()  # The members that have given no value.
    is_complete: bool = True  # If not, some of those may yet give one.
    told: Collection[int] = ()  # The ranks that an earlier `compare` gave a result.
    round: int = 0  # It counts the collector's rounds.

    def by_rank(self) -> dict[int, Any]:
        """What each rank gave to `value_of`."""
        found: dict[int, Any] = {}
        for data, ranks in self.distinct:
            found |= dict.fromkeys(ranks, marshal.loads(data))
        return found


class Check(ABC, Generic[Event]):
    """One group's instance of a check. All its methods run on the audit's thread.

    The program's thread puts an event into a `Channel`, and the exchange reads a value from it.
    Exactly one of `on_pass`, `on_result` and `on_skip` is then called for that event.
    """

    name: str  # Values travel under it.
    # If False, `compare` is also given the values of only some ranks: when the others have none,
    # and before they have come, if a rank is waiting.
    needs_all_ranks = True
    # Some may never get to a number, as with other roles. Then the collector lets go of it in time.
    members_may_lag_for_good = False
    reason_if_absent = reasons.PEER_HAS_NO_VALUE
    traffic = 1  # The bytes that the store carries for each byte of a value, results included.
    end: tuple[int, Skip] | None = None  # A check sets this to skip its events after a number.

    @abstractmethod
    def read(self, event: Event, in_full: bool) -> Value | Skip | Later:
        """The event's value. It may be a summary, unless it is wanted `in_full`."""

    @abstractmethod
    def compare(self, values: Values) -> Mapping[int, Any]:
        """On the collector: a result or a `Skip` for some ranks. The other ranks pass.

        A result is anything that `marshal` can write.
        """

    @abstractmethod
    def on_pass(self, number: int, event: Event) -> None: ...

    @abstractmethod
    def on_result(self, number: int, event: Event, result: Any) -> None: ...

    @abstractmethod
    def on_skip(self, number: int, event: Event, skip: Skip) -> None: ...

    def is_coming(self, event: Event) -> bool:
        """Whether a value that is `LATER` will soon come without the program's help."""
        return False

    def expires(self, event: Event) -> bool:
        """Whether to give up on an answer that is long overdue. If not, a rank may be late."""
        return False

    def is_urgent(self, data: bytes, other: bytes) -> bool:
        """Whether two ranks' values differ so gravely that the others are asked at once."""
        return False

    def bytes_to_fetch(self, size: int) -> float:
        """What the store carries if summaries do not pass in a group of this size."""
        return 0
