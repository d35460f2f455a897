"""What a rank says about its last few steps."""

from __future__ import annotations

from typing import NamedTuple

STEPS = 16  # In a window.


class Line(NamedTuple):
    """A line of the program, in a profile."""

    where: str
    source: str
    via: str  # The library's line beneath it, if most of its samples have the same.
    share: float  # Of all samples, with those that were taken in a wait.


class Window(NamedTuple):
    """In a job that has no optimizer, a "step" is a fixed number of calls."""

    seconds: float
    waits: tuple[float, ...]  # The seconds in each step that the rank waited for calls.
    calls_per_step: int  # 0 if the steps are an optimizer's.
    groups: tuple[str, ...]  # The keys of those on which it made collectives.
    partners: tuple[int, ...]  # The ranks that it regularly sent to, or received from.
    leads: bool  # It takes no optimizer steps, and was the root of a call.
    on_device: bool  # The waits are by a device's clock.
    host: str
    pid: int
    profile: tuple[tuple[str, str, str, float], ...] = ()  # `Line`s, if it has been asked for one.
