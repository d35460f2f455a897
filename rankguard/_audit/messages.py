"""What ranks write to each other. A message is a list of sections: a kind, a group's key, rows."""

from __future__ import annotations

import enum
import marshal
import zlib
from collections.abc import Iterator
from typing import Any

# Raise this with any change to the messages, the tags, the summaries or the digests.
WIRE_VERSION = 7

# From a member to the call's collector. Each row starts with the call's number.
SUMMARY = 0  # Its form, its summary, and its site's signature.
TAG = 1  # Its form, whether the member wants an answer, and its tag or None.
BLANK = 2  # Nothing more: the member was asked about a call of which it has no record.
WANT = 3  # Its form, how much is `Known`, and whether someone is waiting.
# From the collector to a member, likewise.
ASK = 4  # Whether only a tag will do, and whether someone is waiting.
BALANCED = 5  # The fields of `Balanced`.
TAGS = 6  # The fields of `Tags`, encoded once for all who get the same.
FAILED = 7  # The fields of `Failure`.
# For pairing, from a member to the group's collector: the first call's number, the key of its
# trace, fingerprints, and their descriptions; whether it answers a poll; through which call it
# wants an answer, and that request's serial number; and why it will post no more, if so.
CALLS = 8
POLL = 9  # From the collector: post at once the calls after this one.
PAIRED = 10  # The last call paired, the request served, notes by call, and any end with its reason.
# Between processes, with no group. The first says whether the job goes on without this rank's
# guard, gives its position if it has ended, and counts its calls on each group that it has paired.
LEAVING = 11
STORE_CLOSING = 12  # That position. Its farewell may come too late.
SETTLED = 13  # The reply: this rank needs the store no longer.
WHERE = 14  # An inquiry's turn.
HERE = 15  # That turn, the rank's position, and those of the dead on its host.
RULING = 16  # Whether all waits were looked at, and any `Ruling` for this rank.
# For deep checks, from a member to the collector of its group's pairing: evidence, any request
# with its serial number and last call, and the poll that it answers.
EVIDENCE = 17
SHOW = 18  # From the collector: a poll's serial number, and the last call that it asks about.
FOUND = 19  # Results for this member, and the request served.


class Known(enum.IntEnum):
    """What a member knows of a call's senders. It travels as a plain integer."""

    NOTHING = 0
    STARTED = 1  # They have announced themselves, if they ever will.
    LAUNCHED = 2  # Their bytes have arrived.


Row = tuple[Any, ...]
Section = tuple[int, str, list[Row]]

# A TCPStore's work on a message grows with the square of its size, and at 8 MiB it hangs up.
_LARGEST, _LARGEST_ROW = 128 << 10, 4 << 20
_WORTH_COMPRESSING = 1024


def encode(value: Any, compress: bool = True) -> bytes:
    # Marshal is quick, runs no code when it loads, and writes a repeated object once.
    data = marshal.dumps(value, 4)
    if compress and len(data) > _WORTH_COMPRESSING:
        return b"z" + zlib.compress(data, 1)
    return b"m" + data


def decode(data: bytes) -> Any:
    return marshal.loads(zlib.decompress(data[1:]) if data[0] == ord("z") else data[1:])


def farewell(
    job_goes_on: bool, position: bytes | None = None, calls: dict[str, int] | None = None
) -> bytes:
    """A guard's last word."""
    return encode([(LEAVING, "", [(job_goes_on, position, calls or {})])])


def encode_sections(sections: list[Section]) -> Iterator[bytes]:
    """One message, or several if it is too large. A row that no message can hold is dropped."""
    data = encode(sections, compress=sections[0][0] != TAGS)
    is_one_row = len(sections) == len(sections[0][2]) == 1
    if len(data) <= (_LARGEST_ROW if is_one_row else _LARGEST):
        yield data
    elif not is_one_row:
        for kind, key, rows in sections:
            for half in filter(None, (rows[: len(rows) // 2], rows[len(rows) // 2 :])):
                yield from encode_sections([(kind, key, half)])
