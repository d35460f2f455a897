"""What a collector can tell a member about one call."""

from __future__ import annotations

from typing import NamedTuple

from rankguard._journal.meta import TensorMeta


class Balanced(NamedTuple):
    """The members' summaries add up to zero, which proves every slot on every rank."""

    sites: dict[int, bytes]  # Where they differ: each signature, by the first rank that has it.


class Tags(NamedTuple):
    """The senders' tags as they concern one receiver, by field, in slot order."""

    origin: int | None  # None if the senders' differ, or if one is unsure of its numbers.
    on_device: bool | None  # Which digest they took. None if they differ.
    sites: tuple[bytes, ...]
    labels: tuple[str | None, ...]
    modules: tuple[str, ...]
    metas: tuple[TensorMeta, ...]
    strided: tuple[bool, ...]
    digests: bytes  # Eight bytes for each sender.
    # The rest is about a run of neighbouring receivers, so that a stray chunk can be traced.
    first_receiver: int
    windows: tuple[bytes, ...]  # For a dealt call: each sender's digests for those receivers.
    reduced: tuple[bytes, ...]  # For a reduce-scatter: their samples' values and magnitudes.


class Failure(NamedTuple):
    reason: str
    explanation: str = ""


Answer = Balanced | Tags | Failure
