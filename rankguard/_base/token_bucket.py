"""A limit on how fast something may be spent."""

from __future__ import annotations

import math


class TokenBucket:
    """It fills at `rate` tokens a second, and holds those of `burst_seconds`."""

    def __init__(self, rate: float, burst_seconds: float) -> None:
        self._rate, self._burst_seconds = rate, burst_seconds
        self._empty_at = -math.inf

    def is_empty(self, now: float) -> bool:
        return self._empty_at > now

    def take(self, tokens: float, now: float) -> None:
        """It may be overdrawn, and then stays empty until the debt is paid."""
        self._empty_at = max(self._empty_at, now - self._burst_seconds) + tokens / self._rate
