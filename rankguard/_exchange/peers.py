"""The other processes as this one knows them, and the messages that wait to be sent to them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Protocol

from rankguard._base.text import short_list
from rankguard._exchange.check import Skip
from rankguard._exchange.messages import Leaving, Message, pieces_of
from rankguard._model import reasons
from rankguard._model.status import RankStatus

_RANKS_TO_SEARCH = 64
_RANKS_TO_NAME = 8


class Mailbox(Protocol):
    """All that the protocol needs of the store. Ranks are global, and messages keep their order."""

    def find(self, rank: int) -> bool:
        """Whether `rank` has announced a guard like ours. If it has left, `Leaving` follows."""

    def send(self, messages: Iterable[tuple[int, bytes]]) -> None:
        """Send each message to its rank, if that can be found."""

    def leave(self, last_message: bytes) -> None:
        """Send it to each rank that knows this one, and to any that looks for this one later."""

    def is_first_to(self, act: str) -> bool:
        """True for exactly one of the ranks that ask."""

    def publish(self, status: RankStatus) -> None:
        """Keep this rank's status where any process can read it."""

    def status_of(self, rank: int) -> RankStatus | None:
        """The last that was published. Each rank has one from its announcement on."""

    def note_all_started(self) -> None:
        """Every rank of the job has announced itself, if it ever will."""


class Peers:
    """Messages to one rank arrive in the order in which they were posted."""

    def __init__(self, mailbox: Mailbox, rank: int, world_size: int) -> None:
        self.mailbox, self.rank, self.world_size = mailbox, rank, world_size
        self.departed: dict[int, Leaving] = {}
        self.last_positions: dict[int, bytes] = {}  # Of the ranks whose job has ended.
        self._outbox: dict[int, list[Message]] = {}

    def post(self, rank: int, message: Message) -> None:
        self._outbox.setdefault(rank, []).append(message)

    @property
    def has_own_mail(self) -> bool:
        return self.rank in self._outbox

    def take_own(self) -> list[Message]:
        """What this process has posted to itself."""
        return self._outbox.pop(self.rank, [])

    def flush(self) -> None:
        if self._outbox:
            outbox, self._outbox = self._outbox.items(), {}
            self.mailbox.send((rank, piece) for rank, mail in outbox for piece in pieces_of(mail))

    def is_reachable(self, rank: int) -> bool:
        return rank == self.rank or (rank not in self.departed and self.mailbox.find(rank))

    def why_unreachable(self, rank: int, among: Sequence[int], all_started: bool) -> Skip | None:
        """For a rank that was not reachable after `all_started` was read. None if it may yet be."""
        if rank in self.departed and not self.departed[rank].job_goes_on:
            return Skip(reasons.TAGS_LOST, is_final=True)
        if not all_started and rank not in self.departed:
            return None
        absent = {rank, *filter(self._has_no_guard, among[:_RANKS_TO_SEARCH])}
        names = short_list(sorted(absent)[:_RANKS_TO_NAME])
        explanation = (
            f"some ranks run no guard, or another version (among them global ranks {names})"
        )
        return Skip(reasons.INACTIVE, explanation, is_final=True)

    def _has_no_guard(self, rank: int) -> bool:
        if rank in self.departed:
            return self.departed[rank].job_goes_on
        return not self.is_reachable(rank)
