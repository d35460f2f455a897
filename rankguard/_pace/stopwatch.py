"""Adds up the time for which the program's thread, or its device, waits for calls."""

from __future__ import annotations

import threading
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

import torch

from rankguard._hooks.devices import capturing_anywhere
from rankguard._pace.device_clock import DeviceClock, Span
from rankguard._pace.profile import Profile

_MOST_SPANS = 4096  # In one step. An evaluation between two steps may have any number.


@dataclass(slots=True)
class Lap:
    """The waits of one step."""

    waited: float = 0.0
    on_device: list[Span] = field(default_factory=list)  # These are added once they can be read.
    seconds: float = 0.0  # The step's length.


class Stopwatch:
    """A wait that has been started and not stopped counts for nothing."""

    def __init__(self, profile: Profile) -> None:
        self.thread = threading.main_thread().ident or 0  # Only this one's waits are timed.
        self.lap = Lap()
        self.clock: DeviceClock | None = None  # Of the one device whose waits are timed.
        self._device: torch.device | None = None
        self._uses_clock = False  # For the latest call, and so for a wait that follows it.
        self._since: float | None = None
        self._event: Any = None
        self._profile = profile

    def expect(self, device: torch.device | None) -> None:
        """The next waits are on this device, or on the host."""
        if device is not None and self._device is None:
            self._device = device
            self.clock = DeviceClock(device) if DeviceClock.exists_on(device) else None
        self._uses_clock = self.clock is not None and device == self._device

    def start(self) -> None:
        self._since = monotonic()
        self._event = self._device_time() if self._uses_clock else None

    def stop(self) -> None:
        if (since := self._since) is None:
            return
        self._since = None
        if self._event is not None and (end := self._device_time()) is not None:
            self.lap.on_device.append((self._event, end))
        self.add_wait(since)

    def add_wait(self, since: float) -> None:
        """The host has waited from then until now. That counts unless a device is timed."""
        if not self._uses_clock:
            self.lap.waited += monotonic() - since
        if self._profile.fresh:
            self._profile.drop_since(since)

    def _device_time(self) -> Any:
        assert self.clock is not None
        assert self._device is not None
        if len(self.lap.on_device) >= _MOST_SPANS or capturing_anywhere(self._device.type):
            return None
        return self.clock.now()
