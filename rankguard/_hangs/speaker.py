"""Turns a diagnosis into this rank's finding, and elects the one process that logs it."""

from __future__ import annotations

from dataclasses import replace

from xxhash import xxh3_64_hexdigest

from rankguard._checks.mismatches import act_of_explaining
from rankguard._exchange.peers import Peers
from rankguard._hangs.failure import ACT, Failure
from rankguard._hangs.group import WatchedGroup
from rankguard._hangs.inquiry import Diagnosis
from rankguard._hangs.program import Program, StallOutcomes
from rankguard._hangs.stall_clock import StallClock


class Speaker:
    """Without a store, one process on each host is elected."""

    def __init__(
        self, peers: Peers, program: Program, outcomes: StallOutcomes, clock: StallClock
    ) -> None:
        self._peers, self._program, self._outcomes, self._clock = peers, program, outcomes, clock

    @property
    def has_mismatch(self) -> bool:
        """Whether this rank has reported one that may stop the job."""
        return any(group.pairing.mismatched for group in self._clock.groups)

    def report(
        self, diagnosis: Diagnosis, group: WatchedGroup, has_store: bool, was_logged: bool
    ) -> None:
        """A hang starts as a warning. The reporter makes it an error if the process then fails."""
        number, call = diagnosis.launched[:2]
        problem, mismatch = diagnosis.problem, diagnosis.mismatch
        if diagnosis.failure is not None:
            self.report_failure(diagnosis.failure, has_store)
        elif diagnosis.is_a_hang:
            speaks = not was_logged and self.speaks(diagnosis, has_store)
            group.pairing.report(number, call, replace(problem, severity="warning"), speaks)
        elif mismatch is not None:
            speaks = self.speaks(diagnosis, has_store)
            if call.is_message:
                group.pairing.report(number, call, problem, speaks)
            else:
                group.pairing.on_mismatch(number, call, mismatch, problem, speaks)
            self._outcomes.excuse_the_dead()

    def report_failure(self, failure: Failure, has_store: bool) -> bool:
        """Returns whether it stands. A rank that gloo has aborted over a mismatch is no failure."""
        return not self.has_mismatch and self._outcomes.report_failure(
            failure, lambda: not failure.is_told and self._is_first_to(ACT, has_store)
        )

    def speaks(self, diagnosis: Diagnosis, has_store: bool) -> bool:
        """True on exactly one of the ranks with this diagnosis."""
        number, call = diagnosis.launched[:2]
        act = act_of_explaining(call.channel(self._peers.rank), number)
        if has_store and diagnosis.mismatch is None:
            # The ranks of a cycle wait in different calls, and have one explanation.
            words = xxh3_64_hexdigest(ascii(diagnosis.problem.detail).encode())
            return all(map(self._peers.mailbox.is_first_to, (act, f"explain/{words}")))
        return self._is_first_to(act, has_store)

    def _is_first_to(self, act: str, has_store: bool) -> bool:
        """For what a launcher may tell too, which may find no store."""
        if not self._program.is_first_on_host(act):
            return False
        try:
            return not has_store or self._peers.mailbox.is_first_to(act)
        except OSError:  # The store has just gone, and the rest of this host has left it to us.
            return True
