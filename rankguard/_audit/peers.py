"""The other processes as this one knows them, and the rows that wait to be sent to them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Protocol

from rankguard import _reasons as reasons
from rankguard._audit.answers import Failure
from rankguard._audit.messages import Row, Section, encode_sections
from rankguard._call import Group
from rankguard._text import short_list

_RANKS_TO_SEARCH = 64
_RANKS_TO_NAME = 8


class Mailbox(Protocol):
    """All that the protocol needs of the store. Ranks are global, and messages keep their order."""

    def find(self, rank: int) -> bool:
        """Whether `rank` has announced a guard like ours. If it has left, its farewell follows."""

    def send(self, messages: Iterable[tuple[int, bytes]]) -> None:
        """Send each message to its rank, if that can be found."""

    def leave(self, farewell: bytes) -> None:
        """Send `farewell` to each rank that knows this one, and to any that looks for it later."""

    def is_first_to(self, act: str) -> bool:
        """True for exactly one of the ranks that ask."""

    def note_all_started(self) -> None:
        """Every rank of the job has announced itself, if it ever will."""


class Peers:
    def __init__(self, mailbox: Mailbox, rank: int, world_size: int) -> None:
        self.mailbox, self.rank, self.world_size = mailbox, rank, world_size
        self.departed: dict[int, bool] = {}  # Whether the job goes on without that rank's guard.
        self.last_words: dict[int, bytes] = {}  # The positions of those whose job has ended.
        self.calls_made: dict[int, dict[str, int]] = {}  # By a collector that has left, per group.
        self._outbox: dict[int, dict[tuple[int, str], list[Row]]] = {}

    def post(self, rank: int, kind: int, key: str, row: Row) -> None:
        sections = self._outbox.get(rank)
        if sections is None:
            sections = self._outbox[rank] = defaultdict(list)
        sections[kind, key].append(row)

    @property
    def has_own_mail(self) -> bool:
        return self.rank in self._outbox

    def take_own(self) -> list[Section]:
        """What this process has posted to itself."""
        return _sections(self._outbox.pop(self.rank)) if self.rank in self._outbox else []

    def flush(self) -> None:
        if self._outbox:
            outbox, self._outbox = self._outbox, {}
            self.mailbox.send(_messages(outbox))

    def is_reachable(self, rank: int) -> bool:
        return rank == self.rank or (rank not in self.departed and self.mailbox.find(rank))

    def why_unreachable(self, group: Group, rank: int, has_arrived: bool) -> Failure | None:
        """For a rank that was not reachable after `has_arrived` was read. None if it may yet be."""
        if self.departed.get(rank) is False:
            return Failure(reasons.TAGS_LOST)
        if not has_arrived and rank not in self.departed:
            return None
        others = (r for r in group.global_ranks[:_RANKS_TO_SEARCH] if r != self.rank)
        absent = {rank, *(r for r in others if self.departed.get(r) or not self.mailbox.find(r))}
        names = short_list(sorted(absent)[:_RANKS_TO_NAME])
        explanation = (
            f"some ranks run no guard, or another version (among them global ranks {names})"
        )
        return Failure(reasons.INACTIVE, explanation)


def _sections(rows: dict[tuple[int, str], list[Row]]) -> list[Section]:
    return [(kind, key, section) for (kind, key), section in rows.items()]


def _messages(outbox: dict[int, dict[tuple[int, str], list[Row]]]) -> Iterator[tuple[int, bytes]]:
    for rank, rows in outbox.items():
        for message in encode_sections(_sections(rows)):
            yield rank, message
