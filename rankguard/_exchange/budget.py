"""What the audit may take of the store's server, of memory, and of the program's time."""

from __future__ import annotations

from rankguard._base.token_bucket import TokenBucket

# The server's one thread spends this on a message, from push to pop. `scripts/benchmark.py store`
# measures both.
SECONDS_PER_MESSAGE = 60e-6
SECONDS_PER_BYTE = 2e-9
# The parts of that thread's time for the regular rounds, for those of sends and receives, and for
# fetches after summaries fail.
ROUNDS_SHARE = 0.035
PAIR_ROUNDS_SHARE = 0.01
FETCH_SHARE = 0.01

# From this many ranks, a verdict on every call takes the server milliseconds.
LARGE_JOB = 64

TICK_SECONDS = 1.0
# How long a call waits for its device under `raise`. The device may be waiting for a late rank.
LONGEST_DEVICE_WAIT = 30.0
POSITION_BYTES = 4096  # A rank's answer in an inquiry, and the diagnosis that it gets.
JOURNAL_BYTES = 64 << 20
COLLECTION_BYTES = 64 << 20  # For a collector's copy of the values in one channel.
MOST_WAITING_EVENTS = 1 << 17  # On a member, in one channel.
MOST_WAITING_EVIDENCE = 1 << 15  # In a process, for one check that hands in evidence.
MOST_OPEN_NUMBERS = 1 << 20  # How far a collector lets one member run ahead of another.

_MESSAGES_PER_ROUND = 3  # A post, and up to two answers.


def interval_after(
    collectors: int, nbytes: int, world_size: int, share: float = ROUNDS_SHARE
) -> float:
    """How long a rank pauses after it has posted so much to so many, if all ranks do as it does."""
    seconds = collectors * _MESSAGES_PER_ROUND * SECONDS_PER_MESSAGE + nbytes * SECONDS_PER_BYTE
    return max(TICK_SECONDS, seconds * world_size / share)


def shortest_interval(world_size: int) -> float:
    return interval_after(1, 0, world_size)


def overdue_after(interval: float) -> float:
    """When a collector stops waiting for the ranks whose values are missing."""
    return 2 * interval


def lost_after(interval: float) -> float:
    """When a member stops expecting an answer."""
    return 30 + 5 * interval


def longest_wait(world_size: int) -> float:
    """How long the program waits for the verdict on a call whose bytes have arrived."""
    return 5 + world_size * 1e-3


def longest_grace(world_size: int) -> float:
    """How long it waits, in `flush()` or at the end, for ranks that may not have come."""
    return 2 + world_size * 1e-3


def longest_silence(world_size: int) -> float:
    """After this long, a rank that has been asked where it is does not answer."""
    return 1.5 + world_size * 1e-3


def longest_start(world_size: int) -> float:
    """After this long in `init_process_group`, the audit connects although the ranks have not."""
    return 1 + min(world_size * 1e-2, 40)


def longest_status_wait(world_size: int) -> float:
    """How long `rankguard status` waits for the ranks' answers."""
    return 1 + world_size * 1e-3


def pause_after_reads(count: int) -> float:
    """How long it leaves the store alone after it has looked for so many answers."""
    return count * 2 * SECONDS_PER_MESSAGE


def status_interval(world_size: int) -> float:
    """How often `rankguard status --watch` asks. Each rank costs a message and three reads."""
    return max(2.0, world_size * 3 * SECONDS_PER_MESSAGE / ROUNDS_SHARE)


def notice_before_abort(timeout: float, world_size: int) -> float:
    """How long before a backend's timeout a hang is told. A launch is seen up to a tick late."""
    return min(10 + world_size * 2e-3, timeout / 4) + min(TICK_SECONDS, timeout / 2)


def usual_lag(size: int) -> float:
    """Within this long of each other, a group's members see a call complete."""
    return 5e-3 + size * 1e-4


def fetch_allowance(size: int, world_size: int) -> TokenBucket:
    """One group's part of `FETCH_SHARE`, in bytes."""
    return TokenBucket(FETCH_SHARE * size / world_size / SECONDS_PER_BYTE, burst_seconds=30)


class FindingAllowance:
    """How many numbers a check explains to a group in one round. It skips the rest."""

    def __init__(self, size: int) -> None:
        self._most, self._round, self._spent = max(4096 // size, 16), 0, 0

    def spend(self, round: int) -> bool:
        self._round, self._spent = round, 1 + (self._spent if round == self._round else 0)
        return self._spent <= self._most
