"""One backend of one group. A group may have two, used from different threads."""

from __future__ import annotations

import math
import threading
from collections import deque
from typing import Any

from rankguard import _reasons as reasons
from rankguard._call import Group
from rankguard._checks.crossing import CrossingWatch
from rankguard._deep.evidence import Evidence
from rankguard._finding import RankGuardError
from rankguard._intercept.launch import Launch
from rankguard._intercept.rules import aborts_at_timeout, rules_for, waits_block_the_host
from rankguard._journal.plan import Plans
from rankguard._journal.record import Download, Record
from rankguard._journal.steps import Step
from rankguard._journal.trace import Trace
from rankguard._reporting.last_calls import LastCalls
from rankguard._reporting.reporter import reporter

_CALLS_TO_CONFIRM = 3
_MOST_EVIDENCE = 1 << 16


class GroupState:
    """The group's journal, and what the program's threads and the audit tell each other."""

    def __init__(self, group: Group, kind: str = "", key: str = "") -> None:
        self.group = group
        self.kind = kind  # Of its backend, as in "gloo".
        self.rules = rules_for(kind)
        self.key = key  # Its name in messages, which is the same on all members.
        self.backend: Any = None
        self.on_device = False  # Whether its calls run in order on a stream, behind the host.
        # The backend's own count of calls when ours began, which is not 0 after a late `enable()`.
        self.origin = 0
        # While the numbering is unsure, the peers' call of the same number may be another call.
        # Then a match still proves a call right, but a difference proves nothing.
        self.is_unsure = self._has_graphs = False
        self._confirmed: set[bytes] = set()
        self._slipped_at: float = math.inf

        self.timeout = math.inf
        # The program may add to it, until a call that it launches from then on has completed.
        self.extension, self.extended_after = 0.0, -1
        self.aborts_at_timeout = aborts_at_timeout(kind)
        self.waits_block_the_host = waits_block_the_host(kind)

        self.trace = Trace(group, key, self.rules, None)  # All its calls. The rest is about slots.
        self.plans = Plans(group, self.rules)
        self.lock = threading.RLock()  # Held around a launch, so that numbers follow its order.
        self.launched = 0
        self.journal: deque[Record] = deque()  # The records that the audit has not yet taken.
        self.batch_end = 0  # The last call of the last full batch.
        # Of a call on a GPU's tensors, by a backend that blocks the host, as gloo does.
        self.last_download: Download | None = None
        self.crossings = CrossingWatch()
        self.evidence: deque[Evidence] = deque(maxlen=_MOST_EVIDENCE)  # Deep mode's, for the audit.
        self.has_evidence = False

        self.refusal: str | None = None  # Why its calls are no longer recorded, as a reason.
        self.explanation = ""  # For a `guard_inactive` finding.
        self.all_arrived = False  # Each member has announced itself, if it ever will.
        self.launch_awaited = False  # A peer has asked for a call that is not yet launched.
        self.stalled = False  # A wait for a verdict ran out, and none has come since.
        self.awaited_in_vain = -1  # Its count of calls when a last wait for late ranks ran out.
        self.has_failed = False
        self._launching = False

    def watch(self, last_calls: LastCalls) -> None:
        """Before its first call, once its origin is known."""
        self.trace = Trace(self.group, f"{self.key}@{self.origin}", self.rules, last_calls)
        # Gloo's count includes sends and receives, so equal origins may be a coincidence.
        self.is_unsure = bool(self.origin) and not self.rules.on_stream
        self.trace.steps.set_unsure(self.is_unsure)

    def refuse(self, reason: str, explanation: str = "") -> None:
        self.trace.refuse(reason)
        if self.refusal is None:
            self.explanation, self.refusal = explanation, reason

    def slip_at(self, number: int) -> None:
        """The ranks' calls of this number are not one call, so later ones may not be either."""
        self._slipped_at = min(self._slipped_at, number)
        self.refusal = self.refusal or reasons.OUT_OF_STEP  # Pairing goes on, and may say why.

    def note_graph(self) -> None:
        """A graph may hold calls of this group. One rank may replay what another makes anew."""
        self.is_unsure = self._has_graphs = True
        self.trace.refuse(reasons.GRAPH_CAPTURE)

    def origin_for(self, number: int) -> int | None:
        """None if the call may be compared with another on the peers, whatever their origin."""
        return None if self.is_unsure or number >= self._slipped_at else self.origin

    def confirm_numbering(self, held: bytes, is_verified: bool) -> None:
        """Take in a verdict, after a late start.

        If the ranks' numbers were offset, a run of calls with different data would not verify.
        """
        self._confirmed = self._confirmed | {held} if is_verified else set()
        if len(self._confirmed) == _CALLS_TO_CONFIRM:
            self.origin, self._confirmed, self.is_unsure = 0, set(), self._has_graphs
            self.trace.steps.set_unsure(False)

    def launch(
        self,
        launch: Launch,
        steps: tuple[Step, ...],
        stream: int = 0,
        record: Record | None = None,
        doubt: str | None = None,
    ) -> Any:
        """Launch a call with slots, number it, and return its Work. The caller holds `lock`.

        A call that torch rejects takes no number. After any other exception it is unknown whether
        the peers count the call, so the group is not checked again. With a `doubt`, this rank
        cannot judge the call, and the record only serves its peers. The call takes a number for
        each of its `steps`, since a peer may make those one by one.
        """
        number = self.launched + 1
        if self._launching or (record is not None and record.number != number):
            self.refuse(reasons.OUT_OF_STEP)  # A signal handler has cut into a launch.
        try:
            self._launching = True
            context = ""
            if steps:
                context = self.trace.launch(launch, steps, stream)
            else:
                launch()
            work = launch.work()
            if record is not None:
                record.context = context
                if self.refusal == reasons.OUT_OF_STEP:
                    record.sent, doubt = None, self.refusal
                if doubt is not None:
                    record.give_up(doubt)
                self.journal.append(record)  # First, so that the audit never misses a counted call.
            self.launched, self._launching = self.launched + len(steps), False
        except BaseException:
            if not launch.was_rejected:
                self.refuse(reasons.OUT_OF_STEP)
            self._launching = False
            raise
        return work

    def submit(self, evidence: Evidence) -> None:
        self.evidence.append(evidence)
        self.has_evidence = True

    def raise_later(self, error: RankGuardError) -> None:
        """Keep the group's first error until the program can be stopped, or else for its exit."""
        reporter.unraised.setdefault(self, error)

    def raise_if_due(self) -> None:
        reporter.raise_if_due(self)
