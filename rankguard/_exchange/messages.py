"""What ranks write to each other, and how it is encoded. Fields hold only what `marshal` writes."""

from __future__ import annotations

import marshal
import struct
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from rankguard._exchange.channel import ChannelKey

# Raise this with any change to the messages, or to a check's values or results.
WIRE_VERSION = 10

# Each message starts with its sender's rank and address, so that a reply needs no search.
ADDRESS_BYTES = 8
ENVELOPE = struct.Struct(f"=I{ADDRESS_BYTES}s")
OUTSIDER = 0xFFFFFFFF  # In place of a rank, for a sender that is no part of the job.

PlainSkip = tuple[str, str, bool]  # The fields of a `Skip`.


class Run(NamedTuple):
    """One check's values in a `Post`."""

    first: int  # The number of the first fingerprint. Outside the run, the member has no value.
    fingerprints: bytes  # Eight bytes for each number.
    late: Mapping[int, int]  # By number: fingerprints that replace those of an earlier post.
    data: Mapping[int, bytes]  # By fingerprint. Summaries have none.


class Post(NamedTuple):
    """From a member to its collector: all its values for the numbers `after` to `through`."""

    channel: ChannelKey
    after: int
    through: int
    runs: Mapping[str, bytes]  # By check: a `Run`, encoded.
    oldest_pending: int = 0  # The first number whose value is still to come, if there is one.
    all_started: bool = False
    is_waiting: bool = False  # The program waits for the answer.
    request: tuple[int, int] | None = None  # Its serial number, and through which number to poll.
    reply_through: int = 0  # That of the `Poll` to which it replies.
    end: PlainSkip | None = None  # Why the member will post no further numbers.


class Poll(NamedTuple):
    """From a collector to a member: post now, and say if you have not reached `through`."""

    channel: ChannelKey
    through: int
    resend_after: int | None = None  # The posts after this number did not arrive.


class Fetch(NamedTuple):
    """From a collector to a member: post this value in full, as soon as you can."""

    channel: ChannelKey
    check: str
    number: int


class Answer(NamedTuple):
    """From a collector to a member. A value up to `through` that is not named here has passed."""

    channel: ChannelKey
    through: int = 0
    undecided: Sequence[tuple[str, int]] = ()  # Each is a check and a number.
    results: Sequence[tuple[str, int, Any]] = ()
    skips: Sequence[tuple[str, int, PlainSkip]] = ()
    skipped_through: tuple[int, PlainSkip] | None = None  # All values up to this number.
    skipped_after: tuple[int, PlainSkip] | None = None  # All values after this number.
    served: int = 0  # The serial number of the member's request, once its poll has ended.


class Leaving(NamedTuple):
    """A guard's last message."""

    job_goes_on: bool
    position: bytes | None  # Where the rank stood, if its job has ended.
    reached: Mapping[ChannelKey, int]  # Its own last number in each channel that it collected.


class StoreClosing(NamedTuple):
    """From the rank that hosts the store, whose `Leaving` may come too late."""

    position: bytes


class DoneWithStore(NamedTuple):
    """The reply to `StoreClosing`."""


class Where(NamedTuple):
    """From the rank that looks into a stall, to all ranks."""

    turn: int


class Here(NamedTuple):
    """The reply to `Where`."""

    turn: int
    position: bytes
    dead: Mapping[int, bytes]  # The positions of the ranks on the sender's host that have died.


class Explained(NamedTuple):
    """The last step after `Where`."""

    is_whole: bool  # All waits were looked at.
    diagnosis: tuple[Any, ...] | None  # What follows for the receiver, if anything does.
    failure: tuple[Any, ...] | None = None  # For a rank that is failing ahead of the others.


class Question(NamedTuple):
    """From `rankguard status`. The rank answers by writing its status under its key."""

    number: int


ChannelMessage = Post | Poll | Fetch | Answer
Message = (
    ChannelMessage | Leaving | StoreClosing | DoneWithStore | Where | Here | Explained | Question
)

_KINDS: Sequence[Any] = Message.__args__
_WORTH_COMPRESSING = 1024
# A TCPStore's work on a message grows with the square of its size, and at 8 MiB it hangs up. So
# what is longer than this travels in pieces, each of which starts with one of these marks.
_PIECE_BYTES = 128 << 10
_FIRST, _LAST = 1, 2


def encode(value: Any) -> bytes:
    # Marshal is quick, runs no code when it loads, and writes a repeated object once.
    data = marshal.dumps(value, 4)
    return b"z" + zlib.compress(data, 1) if len(data) > _WORTH_COMPRESSING else b"m" + data


def decode(data: bytes) -> Any:
    return marshal.loads(zlib.decompress(data[1:]) if data[0] == ord("z") else data[1:])


def pieces_of(messages: Iterable[Message]) -> Iterator[bytes]:
    """What to put into a rank's inbox, in this order."""
    data = encode([(_KINDS.index(type(message)), *message) for message in messages])
    for start in range(0, len(data), _PIECE_BYTES):
        end = start + _PIECE_BYTES
        marks = (0 if start else _FIRST) | (_LAST if end >= len(data) else 0)
        yield bytes([marks]) + data[start:end]


def one_piece(message: Message) -> bytes:
    """For a message that cannot travel in several, however long it is."""
    return bytes([_FIRST | _LAST]) + encode([(_KINDS.index(type(message)), *message)])


class Pieces:
    """Puts messages together again."""

    def __init__(self) -> None:
        self._begun: dict[int, list[bytes]] = {}

    def add(self, sender: int, piece: bytes) -> list[Message]:
        """The messages that `piece` completes. It is dropped if the first piece never came."""
        if piece[0] & _FIRST:
            self._begun[sender] = []
        if sender not in self._begun:
            return []
        self._begun[sender].append(piece[1:])
        if not piece[0] & _LAST:
            return []
        return [_KINDS[kind](*rest) for kind, *rest in decode(b"".join(self._begun.pop(sender)))]
