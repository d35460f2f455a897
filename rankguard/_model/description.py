"""A call as ranks compare it and messages show it, and where a rank stands among its calls."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from rankguard._model.call import ALL_PATTERNS, RECEIVE, SEND
from rankguard._model.ending import Ending
from rankguard._model.site import UNKNOWN_SITE, Site

ANY_SOURCE = -1
UNKNOWN_THREAD = 0


class Description(NamedTuple):
    """All that is known of a call without reading its data. None and "" stand for unknown."""

    key: str  # Its group's. Two ranks' numbers can be compared only under equal keys.
    group: str
    op: str
    pattern: str = ""
    lines: tuple[str, ...] = (UNKNOWN_SITE.where,)  # The program's line, and then its callers'.
    via: str | None = None
    stack: str = ""  # A hash of all its lines, which does not depend on install paths.
    blocking: bool = False
    by_ddp: bool = False
    root: int | None = None  # A global rank. For a message, the other end.
    tag: int = 0
    reduce_op: str = ""
    nbytes: int | None = None
    elements: int | None = None
    dtype: str = ""
    shape: str = ""
    label: str | None = None  # None if the thread or code that made it cannot know the label.
    module: str = ""
    # For an all-to-all in a small group: this rank's place, and the bytes for and from each rank.
    splits: tuple[int, tuple[int, ...], tuple[int, ...]] | None = None
    runs_as_sum: bool = False  # It is a barrier, which its backend runs as a sum of one float.
    is_unsure: bool = False  # The ranks may have begun to count at different calls.
    in_destructor: bool = False  # A peer may make it as Python shuts down, after its last message.
    may_cross: bool = False  # If the ranks' lines differ, each is to learn the others'.
    library_lines: tuple[str, ...] = ()  # As in `Site`.
    purpose: str = ""  # Likewise.
    handling: str = ""  # As in `Call`.

    @property
    def site(self) -> Site:
        return Site(self.lines[0], self.via)

    @property
    def is_message(self) -> bool:
        return self.pattern in (SEND.name, RECEIVE.name)

    @property
    def needs_everyone(self) -> bool:
        """Whether it cannot complete on any rank before all have launched it."""
        pattern = ALL_PATTERNS.get(self.pattern)
        is_partial = pattern is None or pattern.rooted or pattern.dealt or self.is_message
        return not is_partial and self.nbytes != 0

    @property
    def sizes_are_tagged(self) -> bool:
        """Whether it can complete with unequal sizes, which its tags will then show."""
        pattern = ALL_PATTERNS[self.pattern]
        return pattern.has_slots and (pattern.rooted or pattern.dealt)

    def channel(self, rank: int) -> str:
        """The sequence in which `rank` numbers it: its group's, or that of its two ends and tag."""
        if not self.is_message:
            return self.key
        assert self.root is not None
        ends = (rank, self.root) if self.pattern == SEND.name else (self.root, rank)
        return message_channel(self.key, *ends, self.tag)

    def encode(self) -> bytes:
        return json.dumps(self, ensure_ascii=False).encode(errors="surrogatepass")


def message_channel(key: str, sender: int, receiver: int, tag: int) -> str:
    return f"{key} {sender}>{receiver} {tag}"


def key_of(channel: str) -> str:
    """For the channel of a message."""
    return channel.rsplit(" ", 2)[0]


def ends_of(channel: str) -> tuple[int, ...]:
    """The sender and the receiver, or nothing for a group's own channel."""
    return tuple(
        int(end) for ends in channel.split(" ")[-2:-1] for end in ends.split(">") if ">" in ends
    )


@lru_cache(maxsize=4096)
def decode_description(text: bytes) -> Description:
    def frozen(value: object) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    return Description(*map(frozen, json.loads(text.decode(errors="surrogatepass"))))


class Launched(NamedTuple):
    number: int  # In its channel, from 1.
    call: Description
    thread: int = UNKNOWN_THREAD
    stream: int = 0


class DeviceWait(NamedTuple):
    """The first thing that a rank's host has asked of its device, and that is not done."""

    launched: Launched
    is_before: bool  # The device has not reached the call. If not, it waits in it.
    is_exact: bool  # If not, the device may be anywhere since its last mark, some calls earlier.
    serial: int  # It stays the same until the device moves on.


# The calls of one number, each with the global ranks that made it.
CallsByRank = Mapping[Description, Sequence[int]]

# What has become of a rank.
RUNNING, LEFT, KILLED, SILENT, UNASKED = "running", "left", "killed", "silent", "unasked"
ABSENT = "absent"  # It has not announced a guard, and not all ranks are known to have started.
# The pattern of `init_process_group` and `new_group`, where a group's members wait for each other.
MEETING = "meeting"


class Threads(NamedTuple):
    """What a process's Python threads are doing."""

    lines: tuple[str, ...] = ()  # The program's, on the thread that matters.
    inside: str = ""  # The library function that this thread is in, if any.
    waiting: tuple[int, ...] = ()  # The threads that wait for a call.
    may_go_on: bool = True  # One of them has a timeout, or some other thread may make a call.
    may_be_waiting: bool = False  # One may wait for an asynchronous call where we cannot see it.
    is_single: bool = True  # Only one thread may make a call, and it is not in `backward()`.
    library_lines: tuple[str, ...] = ()  # Beneath `lines`, as in `Site`.
    # Of the waiting threads, those whose wait is for their last call, as far as can be seen.
    in_last_call: tuple[int, ...] = ()
    handling: str = ""  # The type of the exception that the thread that matters is handling.


@dataclass
class Position:
    """Where one rank stands. A rank that is not running may be known by its last calls alone."""

    state: str
    calls: Sequence[Launched] = ()  # Its latest, oldest first.
    counts: dict[str, int] = field(default_factory=dict)  # Of its launches, by channel.
    is_whole: bool = False  # Whether `counts` has every channel that it has used.
    paired: Mapping[str, int] = field(default_factory=dict)  # The last call judged, by key.
    threads: Threads = field(default_factory=Threads)
    members: Mapping[str, Sequence[int]] = field(default_factory=dict)  # Of some groups, by key.
    on_device: Sequence[str] = ()  # The keys of the groups whose calls run behind the host.
    partings: Mapping[str, str] = field(default_factory=dict)  # In words, for groups it collects.
    stalled: Sequence[str] = ()  # The keys of the groups that have stood still for long enough.
    moving: Sequence[str] = ()  # The keys of the groups on which it keeps making calls.
    # On a device an asynchronous call counts as a blocking one, unless it is among these, which
    # the program has not waited for. Each is a channel and a number.
    posted: Collection[tuple[str, int]] = ()
    is_busy: bool = False  # It is seen not to be waiting for a call that it has only posted.
    has_one_queue: bool = True  # Its next call on a device will be queued behind its earlier ones.
    timing_out: Mapping[str, int] = field(default_factory=dict)  # By channel: up to which call.
    has_failed: bool = False  # A call has just failed, for lack of a peer or of time.
    notice: tuple[str, int] | None = None  # The channel and number of a stall that is open.
    has_spoken: bool = False  # It is the rank that gave notice of that stall.
    is_hopeless: bool = False  # It has been told that its wait is hopeless.
    knows_of_abort: bool = False  # It has been told that its backend is about to end the process.
    still: Sequence[str] = ()  # The keys of the groups on which it has long made no call.
    device: DeviceWait | None = None  # If its device has long stood still.
    host: str = ""
    pid: int = 0
    step: int | None = None
    ending: Ending | None = None  # If its process has failed, or is failing now.
    # If it ends now, it is not to blame: a finding has explained why, or its launcher stops it.
    is_excused: bool = False

    def is_timing_out(self, channel: str, number: int) -> bool:
        return number <= self.timing_out.get(channel, 0)


Positions = Mapping[int, Position]  # By global rank.


def position_from(state: str, calls: Sequence[Launched], rank: int, is_whole: bool) -> Position:
    counts = {launched.call.channel(rank): launched.number for launched in calls}
    return Position(state, calls, counts, is_whole)
