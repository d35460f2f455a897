"""What is known of one spell in which replicas differ."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from rankguard._training.weights import causes
from rankguard._training.weights.causes import Cause
from rankguard._training.weights.check import Sample
from rankguard._training.weights.compare import Difference, Gap

_MOST_STRAY_PARAMETERS = 2
# Local SGD may reduce the gradients at the step at which it averages, but not for this long.
_AVERAGED_STEPS_OF_A_MISTAKE = 16


class Parting:
    def __init__(self, first: Sample, equal_at: int | None) -> None:
        self.first, self.equal_at = first, equal_at
        self.since: Sample | None = None  # The first at which the difference mattered.
        self.causes: dict[str, Cause] = {}  # By kind, the likeliest first.
        # These are from the best evidence so far: the first sweep from `since` on, or else probes.
        self.gaps: Mapping[str, Gap] = {}
        self.difference = Difference()
        self.notes: Mapping[str, str] = {}
        self.compared = 0  # How many parameters.
        self.is_swept = False

        self.is_reported = False
        self._in_probes: set[str] = set()
        self._names: set[str] = set()
        self._strays: set[str] | None = set()  # None once the difference is more than a few bits.
        self._averaged_steps = 0
        self._harmless_at = equal_at  # The latest step at which they were equal, but for rounding.

    @property
    def may_be_local_sgd(self) -> bool:
        is_unreduced = causes.BYPASSED in self.causes or causes.NO_SYNC in self.causes
        return is_unreduced and self._averaged_steps < _AVERAGED_STEPS_OF_A_MISTAKE

    def would_show_in(self, covered: Collection[str], has_digests: bool) -> bool:
        return not (self._names if has_digests else self._in_probes).isdisjoint(covered)

    def see(
        self, sample: Sample, difference: Difference, gaps: Mapping[str, Gap], covered: list[str]
    ) -> None:
        """Take in a sample in which these replicas differ."""
        self._averaged_steps = self._averaged_steps + 1 if sample.facts.was_averaged else 0
        self._names.update(gaps)
        self._in_probes.update(sample.probes.names[gap[0]] for gap in difference.probes)
        self._in_probes &= self._names
        is_swept = sample.sweep is not None and difference.sweep is not None
        if not self.is_swept or self.since is None:
            self.gaps, self.difference, self.notes = gaps, difference, sample.notes
            self.compared, self.is_swept = len(set(covered)), is_swept
        found = [cause for cause in map(Cause._make, difference.causes) if self._fits(cause)]
        if self.since is None:
            self._weigh(sample, difference, gaps, found, is_swept)
            self._harmless_at = sample.step
        elif self.since.facts.was_averaged is None and not self.causes:
            # Nothing is known of the step before the guard's first, so the next must speak for it.
            self.causes = {each.kind: each for each in found if each.kind in causes.UNREDUCED}

    def accept_stray_values(self) -> None:
        """For when no later sweep will confirm them."""
        if self._strays:
            self.since = self.first

    def _fits(self, cause: Cause) -> bool:
        """A load explains nothing if the weights were equal after it."""
        is_load = cause.kind in (causes.LOADED, causes.ALL_LOADED)
        return not is_load or self._harmless_at is None or cause.step > self._harmless_at

    def _weigh(
        self,
        sample: Sample,
        difference: Difference,
        gaps: Mapping[str, Gap],
        found: list[Cause],
        is_swept: bool,
    ) -> None:
        is_first = sample is self.first
        has_cause = any(
            # After weeks of rounding, a load or a skipped step may be a coincidence.
            cause.kind != causes.ALL_LOADED and (is_first or cause.kind == causes.SETTINGS)
            for cause in found
        )
        has_note = any(name in sample.notes for name in gaps)
        has_own_state = any(g.state_differs and not g.gradient_differs for g in gaps.values())
        if has_cause or has_note or any(gap.is_beyond_rounding for gap in gaps.values()):
            self.since, self.causes = sample, {cause.kind: cause for cause in found}
        elif has_own_state and sample.is_exact and self._has_equal_gradients(difference, gaps):
            self.since = self.first
        elif is_swept and self._strays is not None:
            self._look_for_strays(sample, difference, gaps)

    def _look_for_strays(
        self, sample: Sample, difference: Difference, gaps: Mapping[str, Gap]
    ) -> None:
        """Rounding touches ever more values. A flipped bit is the same one at the next sweep."""
        assert self._strays is not None
        is_few = len(self._names) <= _MOST_STRAY_PARAMETERS
        is_few &= sum(gap.values for gap in gaps.values()) <= 1
        if not (is_few and sample.is_exact and self._has_equal_gradients(difference, gaps)):
            self._strays = None
        elif self._strays.issuperset(gaps):
            self.since = self.first
        else:
            self._strays.update(gaps)

    def _has_equal_gradients(self, difference: Difference, gaps: Mapping[str, Gap]) -> bool:
        return not (
            difference.has_noisy_gradients or any(g.gradient_differs for g in gaps.values())
        )
