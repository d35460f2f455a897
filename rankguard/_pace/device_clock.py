"""Times waits on a device, whose host runs ahead. Only the program's threads may use it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

Span = tuple[Any, Any]  # Two events.


class DeviceClock:
    def __init__(self, device: torch.device) -> None:
        self.device, self._module = device, torch.get_device_module(device)
        self._spare: list[Any] = []

    @staticmethod
    def exists_on(device: torch.device) -> bool:
        return hasattr(getattr(torch.get_device_module(device), "Event", None), "elapsed_time")

    def now(self) -> Any:
        """An event, which takes the time once the current stream gets there."""
        event = self._spare.pop() if self._spare else self._module.Event(enable_timing=True)
        event.record(self._module.current_stream(self.device))
        return event

    def seconds_in(self, spans: Sequence[Span]) -> float | None:
        """None if the device is not that far yet. It never waits for the device."""
        if not all(end.query() and start.query() for start, end in reversed(spans)):
            return None
        seconds = sum(max(start.elapsed_time(end), 0.0) for start, end in spans) / 1e3
        self._spare += (event for span in spans for event in span)
        return float(seconds)
