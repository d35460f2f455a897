"""Follows the outcomes of one set of replicas' samples, and decides when they are a finding.

Every rank gets the same outcomes, so every rank comes to the same decision. The rules:

1. A difference matters if it is beyond rounding, or has a known cause, or is a few stray values
   where not a bit may differ.
2. If gradients were reduced in the step that caused it, it is a finding at the next sweep.
3. If none were, it may be local SGD. It is a finding only if the ranks never meet again: they
   neither agree, nor exchange enough numbers to have averaged their weights in part.
"""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Mapping

from rankguard._checks.outcomes import Outcomes
from rankguard._exchange.channel import Channel
from rankguard._exchange.check import Skip
from rankguard._model import reasons
from rankguard._model.notice import WEIGHTS_APART, Notice
from rankguard._record.group import GroupState
from rankguard._report.ledger import WEIGHT_SAMPLES, WEIGHTS
from rankguard._report.reporter import reporter
from rankguard._training.weights import message
from rankguard._training.weights.check import Exchange, Sample, WeightsCheck
from rankguard._training.weights.compare import Difference, Gap
from rankguard._training.weights.parting import Parting
from rankguard._training.weights.trust import Trust

LONGEST_LOCAL_PHASE = 1000  # Steps.
_STEPS_BEFORE_NOTICE = 16
_LONGEST_WAIT_FOR_A_SWEEP = 24
_NARROWER = 0.7  # A gap that falls to this part of itself in one step has been averaged away.
_LOCK_SECONDS = 1.0


class Drift:
    """The program's thread adds the samples, and the audit's thread brings their outcomes."""

    def __init__(
        self, owner: str | None, state: GroupState, channel: Channel, trust: Trust, out: Outcomes
    ) -> None:
        """`owner` is the framework that declared the replicas."""
        self._owner, self._state, self._channel = owner, state, channel
        self._trust, self._outcomes = trust, out
        self._lock = threading.RLock()
        self._open: deque[Sample] = deque()
        self._parting: Parting | None = None
        # By name: the latest step at which a parameter's sampled values were equal, and all were.
        self._sampled_equal_at: dict[str, int] = {}
        self._equal_at: dict[str, int] = {}
        self._widths: dict[str, float] = {}  # The probes' gaps, at the latest sample.
        self._met_at = 0  # The step at which the ranks last met, in the sense of rule 3.
        self._longest_local_phase = 0  # Of those that have ended.
        self._has_given_notice = self._notice_stands = False

    def add(self, number: int, sample: Sample) -> None:
        reporter.ledger.tally_of_check(_tally_name(sample)).seen += 1
        self._open.append(sample)
        self._channel.add(WeightsCheck.name, number, sample)

    def on_outcome(self) -> None:
        """Outcomes come in any order, and are taken in the order of their steps."""
        with self._lock:
            while self._open and (outcome := self._open[0].outcome) is not None:
                sample = self._open.popleft()
                if self._has_averaged(sample, outcome):
                    self._meet(sample.step)
                if isinstance(outcome, Skip):
                    reason = self._take_skip(sample, outcome)
                else:
                    reason = self._take(sample, outcome)
                tally = reporter.ledger.tally_of_check(_tally_name(sample))
                if reason is None:
                    tally.verified += 1
                else:
                    tally.skipped[reason] += 1

    def conclude(self, is_the_end: bool) -> None:
        """Wait no longer for a sweep. At the end, also not for the ranks to agree again."""
        # The audit may hold the lock in a logging handler, or in a call to a frozen store.
        if not self._lock.acquire(timeout=_LOCK_SECONDS):
            return
        try:
            if self._parting is not None and not self._parting.is_reported:
                self._conclude(self._parting, is_the_end)
        finally:
            self._lock.release()

    def _conclude(self, parting: Parting, is_the_end: bool) -> None:
        if parting.since is None and is_the_end:
            parting.accept_stray_values()
        if parting.may_be_local_sgd:
            if is_the_end and not self._longest_local_phase:
                self._report(parting)
        elif parting.since is not None:
            self._report(parting)

    def _has_averaged(self, sample: Sample, outcome: Difference | Skip) -> bool:
        """Whether the ranks have just averaged their weights, if only in part."""
        before = self._widths
        gaps = [] if isinstance(outcome, Skip) else [Gap(*gap) for gap in outcome.probes]
        self._widths = {sample.probes.names[gap.index]: gap.width for gap in gaps}
        if sample.exchange is not Exchange.PERHAPS:
            return sample.exchange is Exchange.WEIGHTS
        if isinstance(outcome, Skip) or not before:
            return True  # We cannot tell.
        return any(self._widths.get(name, 0) < _NARROWER * width for name, width in before.items())

    def _take_skip(self, sample: Sample, skip: Skip) -> str | None:
        if skip.is_final:
            self._channel.stop(skip.reason)
        if self._parting is not None and skip.reason == reasons.DISAGREEMENT:
            self._report_if_due(self._parting, sample.step)  # The samples' hashes still differ.
            return self._reason_while_apart(self._parting) or skip.reason
        return skip.reason

    def _take(self, sample: Sample, difference: Difference) -> str | None:
        """Returns why the sample does not count as compared, if it does not."""
        sweep = sample.sweep if difference.sweep is not None else None
        probed = {sample.probes.names[gap[0]]: Gap(*gap) for gap in difference.probes}
        swept = {sweep.names[gap[0]]: Gap(*gap) for gap in difference.sweep or ()} if sweep else {}
        is_whole = sweep is not None and difference.has_digests and not sweep.why_no_digests
        self._trust.learn(sample, probed | swept, is_whole)
        if self._trust.is_hopeless:
            self._channel.stop(reasons.NO_REPLICAS)
        gaps = {name: gap for name, gap in (probed | swept).items() if self._trust.is_replica(name)}
        covered = [*sample.probes.names, *(sweep.names if sweep else ())]
        reason = self._follow(sample, difference, gaps, covered, is_whole)
        self._sampled_equal_at |= {name: sample.step for name in covered if name not in gaps}
        if sweep is not None and is_whole:
            self._equal_at |= {name: sample.step for name in sweep.names if name not in gaps}
        if (probed or swept) and not any(map(self._trust.is_replica, covered)):
            return reasons.NO_REPLICAS
        if sample.sweep is not None and not is_whole:
            return reason or sample.sweep.why_no_digests or reasons.PEER_HAS_NO_VALUE
        return reason

    def _follow(
        self,
        sample: Sample,
        difference: Difference,
        gaps: Mapping[str, Gap],
        covered: list[str],
        is_whole: bool,
    ) -> str | None:
        parting = self._parting
        if not gaps:
            if parting is not None and parting.would_show_in(covered, is_whole):
                self._meet(sample.step)
                if parting.causes and not (parting.may_be_local_sgd or parting.is_reported):
                    self._report(parting)  # ZeRO's next gather hides a load on one rank.
                self._parting = None
            return None
        if parting is None:
            parting = self._parting = Parting(sample, self._last_equal_step(gaps))
        if parting.is_reported:
            return reasons.ALREADY_APART
        parting.see(sample, difference, gaps, covered)
        self._report_if_due(parting, sample.step)
        return None if parting.is_reported else self._reason_while_apart(parting)

    def _report_if_due(self, parting: Parting, step: int) -> None:
        if (since := parting.since) is None or parting.is_reported:
            return
        alone = step - max(since.step, self._met_at)
        if not parting.may_be_local_sgd:
            if parting.is_swept or step - since.step >= _LONGEST_WAIT_FOR_A_SWEEP:
                self._report(parting)
        elif alone >= max(LONGEST_LOCAL_PHASE, 2 * self._longest_local_phase):
            self._report(parting)
        elif alone >= _STEPS_BEFORE_NOTICE and not self._longest_local_phase:
            self._give_notice(parting)

    def _reason_while_apart(self, parting: Parting) -> str | None:
        if parting.is_reported:
            return reasons.ALREADY_APART
        return reasons.LOCAL_STEPS if parting.may_be_local_sgd else None

    def _last_equal_step(self, gaps: Mapping[str, Gap]) -> int | None:
        sampled = [self._sampled_equal_at.get(name) for name, gap in gaps.items() if gap.values]
        known = sampled or [self._equal_at.get(name) for name in gaps]
        return max((step for step in known if step is not None), default=None)

    def _meet(self, step: int) -> None:
        parting = self._parting
        if parting is None or parting.since is None or not parting.may_be_local_sgd:
            return
        phase, self._met_at = step - max(parting.since.step, self._met_at), step
        self._longest_local_phase = max(self._longest_local_phase, phase, 1)
        if self._notice_stands and not parting.is_reported:
            reporter.withdraw(WEIGHTS_APART, "weights_averaged", message.withdrawal(step))
        self._notice_stands = False

    def _give_notice(self, parting: Parting) -> None:
        if self._has_given_notice:
            return
        self._has_given_notice = True
        assert parting.since is not None
        is_wanted = not reporter.settings.ignores(message.KIND, parting.since.site)
        if is_wanted and self._state.group.rank == 0 and self._outcomes.is_first_to("weights"):
            self._notice_stands = True
            text = message.notice(parting, self._owner, LONGEST_LOCAL_PHASE)
            reporter.give_notice(Notice(WEIGHTS_APART, text))

    def _report(self, parting: Parting) -> None:
        parting.is_reported = True
        assert parting.since is not None
        state, since = self._state, parting.since
        problem = message.problem(parting, self._owner, state.group)
        if not problem.culprits or state.group.global_ranks[state.group.rank] in problem.culprits:
            sizes = (gap.size for gap in parting.gaps.values() if math.isfinite(gap.size))
            reporter.ledger.drift = reporter.ledger.drift or (since.step, max(sizes, default=0.0))
        place = "optimizer.step", since.site, state, None, since.context
        self._outcomes.report(problem, *place, logs=state.group.rank == 0)


def _tally_name(sample: Sample) -> str:
    return WEIGHT_SAMPLES if sample.sweep is None else WEIGHTS
