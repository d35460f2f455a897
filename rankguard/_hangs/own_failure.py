"""A rank that is failing finds out whether it is ahead of its peers, before it speaks."""

from __future__ import annotations

import math
from collections.abc import Callable

from rankguard._hangs.failure import Failure

# Ranks that all fail in one way, as over a typo, do so within about this long of each other.
GRACE_SECONDS = 1.0
# A signal that is sent to a whole job reaches a host's processes within this long.
STOP_SECONDS = 0.5

# It is given the failure if there is one, and whether some peer is waiting for a failed rank.
Verdict = Callable[[Failure | None, bool], object]


class OwnFailure:
    def __init__(self) -> None:
        self.inquiry_due = math.inf
        self._verdict: Verdict | None = None

    def begin(self, verdict: Verdict, now: float) -> None:
        self._verdict, self.inquiry_due = verdict, now + GRACE_SECONDS

    def conclude(self, failure: Failure | None, is_awaited: bool) -> None:
        verdict, self._verdict, self.inquiry_due = self._verdict, None, math.inf
        if verdict is not None:
            verdict(failure, is_awaited)
