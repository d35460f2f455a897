"""On the collector: from the ranks' windows to the ranks that are late again and again.

A rank is late if it was last by at least 15 ms in 54 steps, and in at least 3 of every 16 on the
way, if that cost at least 5% of the time, and if it was kept waiting itself at most a sixth as
often. The first 16 steps do not count.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from rankguard._pace.window import STEPS, Window

# Less than this in a step is the operating system's doing as often as the program's.
_LEAST_SECONDS, _LEAST_SECONDS_PER_CALL = 0.015, 0.00025
_LEAST_SHARE = 0.05  # Of a window's time.
_LEAST_TIMES_IN_A_WINDOW = 3
# Ranks that are late by chance, or in turn, do not get this far with so few steps against them.
_TIMES_FOR_A_NOTICE, _TIMES_FOR_EACH_AGAINST = 54, 6
_MOST_WINDOWS = 64


@dataclass(frozen=True)
class Lateness:
    """One rank's, in some steps."""

    steps: int = 0
    times: int = 0  # The steps in which it kept all the punctual ranks waiting.
    times_against: int = 0  # Those in which it was kept waiting itself.
    seconds_lost: float = 0.0
    seconds: float = 0.0  # That the steps took.

    def __add__(self, other: Lateness) -> Lateness:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Lateness(*(mine + theirs for mine, theirs in pairs))

    @property
    def is_persistent(self) -> bool:
        return self.times >= max(_TIMES_FOR_A_NOTICE, _TIMES_FOR_EACH_AGAINST * self.times_against)


class Suspect(NamedTuple):
    lateness: Lateness
    punctual: list[int]  # The ranks that do the same work in time.


def teams_in(windows: Mapping[int, Window]) -> list[list[int]]:
    """The sets of ranks that are meant to take equally long.

    Collectives join ranks into a team. But the stages of a pipeline differ by design, so a group
    counts only if none of its members are linked by sends.
    """
    sends = ([rank, *window.partners] for rank, window in windows.items() if window.partners)
    pipelines = {rank: index for index, ranks in enumerate(_joined(sends)) for rank in ranks}
    members: dict[str, list[int]] = defaultdict(list)
    for rank, window in windows.items():
        for group in window.groups:
            members[group].append(rank)

    def spans_stages(ranks: list[int]) -> bool:
        linked = [pipelines[rank] for rank in ranks if rank in pipelines]
        return len(set(linked)) < len(linked)

    teams = _joined(ranks for ranks in members.values() if not spans_stages(ranks))
    return [team for team in teams if len(team) > 1]


def suspects_in(team: list[int], windows: Mapping[int, Window]) -> dict[int, Suspect]:
    """The ranks that were late in this window."""
    waited = {rank: sum(windows[rank].waits) for rank in team}
    usual = sorted(waited.values())[len(team) // 2]
    early = {r for r in team if usual - waited[r] < _LEAST_SHARE * windows[r].seconds}
    if len(early) == len(team):
        return {}
    punctual = sorted(early)
    # What even the last of the punctual ranks waited, the job would gain without the late ones.
    least = list(map(min, zip(*(windows[rank].waits for rank in punctual), strict=True)))
    found = {rank: _lateness(windows[rank], least) for rank in waited.keys() - early}
    return {rank: Suspect(lateness, punctual) for rank, lateness in found.items() if lateness}


class Streaks:
    """The latest windows' suspects. A window may be seen again, with more ranks in it."""

    def __init__(self) -> None:
        self._windows: dict[int, dict[int, Lateness]] = {}

    def see(self, number: int, suspects: Mapping[int, Suspect]) -> None:
        self._windows[number] = {rank: suspect.lateness for rank, suspect in suspects.items()}
        for old in [old for old in self._windows if old <= number - _MOST_WINDOWS]:
            del self._windows[old]

    def of(self, rank: int, number: int) -> Lateness:
        """Over the unbroken run of windows, up to this one, in which the rank was late."""
        return sum(self._run(rank, number), Lateness())

    def _run(self, rank: int, number: int) -> Iterator[Lateness]:
        while lateness := self._windows.get(number, {}).get(rank):
            yield lateness
            number -= 1


def _lateness(window: Window, others_waits: list[float]) -> Lateness | None:
    floor = max(_LEAST_SECONDS, _LEAST_SECONDS_PER_CALL * window.calls_per_step)
    gaps = [theirs - own for theirs, own in zip(others_waits, window.waits, strict=True)]
    late = [gap for gap in gaps if gap >= floor]
    if window.leads or len(late) < _LEAST_TIMES_IN_A_WINDOW:
        return None
    typical = median(late)  # Not the sum, in which one long evaluation would count.
    if typical * len(late) < _LEAST_SHARE * window.seconds:
        return None
    against = sum(gap <= -max(floor, typical / 2) for gap in gaps)
    return Lateness(STEPS, len(late), against, typical * len(late), window.seconds)


def _joined(sets: Iterable[list[int]]) -> list[list[int]]:
    """Merge the sets that share a rank."""
    owners: dict[int, set[int]] = {}
    for ranks in sets:
        parts = {id(part): part for part in [owners.get(rank) or {rank} for rank in ranks]}
        largest = max(parts.values(), key=len)
        for part in parts.values():
            if part is not largest:
                largest |= part
                owners |= dict.fromkeys(part, largest)
        owners |= dict.fromkeys(ranks, largest)
    return [sorted(part) for part in {id(part): part for part in owners.values()}.values()]
