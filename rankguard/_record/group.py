"""One backend of one group. A group may have two, used from different threads."""

from __future__ import annotations

import math
import threading
from collections import deque
from typing import Any

from rankguard._exchange.channel import Channels
from rankguard._hooks.rules import aborts_at_timeout, rules_for, waits_block_the_host
from rankguard._model import reasons
from rankguard._model.call import Group
from rankguard._model.description import Description
from rankguard._model.finding import RankGuardError
from rankguard._model.site import Site
from rankguard._record.record import Download
from rankguard._record.trace import Trace
from rankguard._report.last_calls import MOST_CALLS, LastCalls
from rankguard._report.reporter import reporter

_CALLS_TO_CONFIRM = 3


class GroupState:
    """What the program's threads and the audit know of the group."""

    def __init__(self, group: Group, kind: str = "", key: str = "") -> None:
        self.group = group
        self.kind = kind  # Of its backend, as in "gloo".
        self.rules = rules_for(kind)
        self.key = key  # Its name in messages, which is the same on all members.
        self.channels = Channels(key, group.global_ranks)
        self.backend: Any = None
        self.on_device = False  # Whether its calls run in order on a stream, behind the host.
        # The backend's own count of calls when ours began, which is not 0 after a late `enable()`.
        self.origin = 0
        # While the numbering is unsure, the peers' call of the same number may be another call.
        # Then a match still proves a call right, but a difference proves nothing.
        self.is_unsure = self._has_graphs = False
        self._confirmed: set[bytes] = set()
        self._slipped_at: float = math.inf
        self.unlike_calls: deque[int] = deque(maxlen=MOST_CALLS)  # Other calls met there.

        self.timeout = math.inf
        # The program may add to it, until a call that it launches from then on has completed.
        self.extension, self.extended_after = 0.0, -1
        self.aborts_at_timeout = aborts_at_timeout(kind)
        self.waits_block_the_host = waits_block_the_host(kind)

        self.trace = Trace(group, key, self.rules, self.channels.calls, None)
        self.lock = threading.RLock()  # Held around a launch, so that numbers follow its order.
        self.batch_end = 0  # The last call of the last full batch.
        self.calls_in_batch = 0  # Those with slots that have completed since.
        # Of a call on a GPU's tensors, by a backend that blocks the host, as gloo does.
        self.last_download: Download | None = None
        self.counts_all_messages = True  # No send or receive can have passed it by.

        self.explanation = ""  # For a `guard_inactive` finding.
        self.parted_at_batch = ""  # A line for a `call_mismatch` or a `hang`, if ranks skipped any.
        self.awaited_in_vain = -1  # Its count of calls when a last wait for late ranks ran out.
        self.has_failed = False

    @property
    def refusal(self) -> str | None:
        """Why the slots of its calls are no longer checked, as a reason."""
        if (end := self.channels.calls.end) is not None:
            return end[1].reason
        return None if self._slipped_at == math.inf else reasons.OUT_OF_STEP

    def watch(self, last_calls: LastCalls) -> None:
        """Before its first call, once its origin is known."""
        key = f"{self.key}@{self.origin}"
        self.trace = Trace(self.group, key, self.rules, self.channels.calls, last_calls)
        # Gloo's count includes sends and receives, so equal origins may be a coincidence.
        self.is_unsure = bool(self.origin) and not self.rules.on_stream
        self.trace.templates.set_unsure(self.is_unsure)

    def refuse(self, reason: str, explanation: str = "") -> None:
        """Check nothing more."""
        self.explanation = explanation or self.explanation
        self.channels.calls.stop(reason, explanation)
        self.trace.refuse(reason)

    def slip_at(self, number: int) -> None:
        """The ranks' calls of this number are not one call, so later ones may not be either.

        Pairing goes on, and may say why.
        """
        self._slipped_at = min(self._slipped_at, number)

    def note_unknown_graph(self) -> None:
        """A graph whose replays we cannot count may hold calls of this group."""
        self.is_unsure = self._has_graphs = True
        self.trace.refuse(reasons.GRAPH_CAPTURE)

    def origin_for(self, number: int) -> int | None:
        """None if the call may be compared with another on the peers, whatever their origin."""
        has_slipped = number >= self._slipped_at or number in self.unlike_calls
        return None if self.is_unsure or has_slipped else self.origin

    def source_of(self, number: int, call: Description) -> tuple[Site, int | None, str]:
        """For a finding about one of this rank's calls: its site, `sequence` and log context."""
        trace, rank = self.trace, self.group.global_ranks[self.group.rank]
        sequence = None if call.is_message or not number else number
        return (
            trace.templates.site_of(call),
            sequence,
            trace.contexts.of(call.channel(rank), number),
        )

    def confirm_numbering(self, held: bytes, is_verified: bool) -> None:
        """Take in a verdict, after a late start.

        If the ranks' numbers were offset, calls with different data would not verify.
        """
        self._confirmed = self._confirmed | {held} if is_verified else set()
        if len(self._confirmed) == _CALLS_TO_CONFIRM:
            self.origin, self._confirmed, self.is_unsure = 0, set(), self._has_graphs
            self.trace.templates.set_unsure(False)

    def end_batch(self, last: int) -> None:
        self.batch_end, self.calls_in_batch = max(self.batch_end, last), 0

    def raise_later(self, error: RankGuardError) -> None:
        """Keep the group's first error until the program can be stopped, or else for its exit."""
        reporter.unraised.setdefault(self, error)

    def raise_if_due(self) -> None:
        reporter.raise_if_due(self)
