"""Pairing: whether the ranks' calls of one number are one call. It reads no data.

Of a call with slots, pairing leaves to the tags what they will show when it completes: its dtype,
shape and label, and the sizes of a gather, scatter or all-to-all. Those sizes are compared here
only once the job has stopped. A call that blocks inside its launch is compared only once it is a
stall, but for NCCL's barrier.
"""

from __future__ import annotations

import dataclasses
import marshal
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from rankguard._checks.crossing import CrossingWatch, crossing_problem, sites_of
from rankguard._checks.mismatches import (
    OTHER_CALLS,
    Mismatch,
    act_of_explaining,
    compare_calls,
    mismatch_problem,
)
from rankguard._checks.outcomes import Outcomes
from rankguard._checks.parting import Partings
from rankguard._exchange.budget import FindingAllowance
from rankguard._exchange.check import Check, Skip, Value, Values
from rankguard._model import reasons
from rankguard._model.call import ALL_PATTERNS
from rankguard._model.description import CallsByRank, Description, Launched, decode_description
from rankguard._model.finding import Problem
from rankguard._record.group import GroupState
from rankguard._record.templates import Template
from rankguard._record.trace import PAIRING

_AFTER_MISMATCH = Skip(reasons.AFTER_MISMATCH, is_final=True)


class Pairing(Check[Template]):
    """A result is a mismatch or None, and the ranks' lines if those differ."""

    name = PAIRING
    needs_all_ranks = False  # Two ranks' calls can show a mismatch.

    def __init__(self, state: GroupState, outcomes: Outcomes) -> None:
        self._state, self._outcomes = state, outcomes
        self._crossings = CrossingWatch()
        self._has_parted = False
        self.reported = 0  # The last call that has had a finding which blocks it.
        # A call that the program may be stuck in, and whether it is sure not to complete.
        self.mismatched: tuple[Launched, bool] | None = None
        # These serve on the collector.
        self.partings = Partings()
        self._allowance = FindingAllowance(state.group.size)
        self._description_in = lru_cache(maxsize=256)(_description_in)
        self._last_verdict: tuple[int, Any, Skip] | None = None  # A number, its result, the rest's.

    def read(self, event: Template, in_full: bool) -> Value:
        return event.value

    def is_urgent(self, data: bytes, other: bytes) -> bool:
        calls = frozenset(map(_description_in, (data, other)))
        return self._last_verdict is None and _ends_pairing(calls)

    def compare(self, values: Values) -> Mapping[int, Any]:
        if len(values.distinct) == 1 and not (values.missing or self._last_verdict):
            if (call := self._description_in(values.distinct[0][0])).pattern:
                self.partings.see_agreement(call.stack)
            return {}
        calls = {self._description_in(data): ranks for data, ranks in values.distinct}
        result = self._result_for(values, calls)
        return {} if result is None else {r: result for ranks in calls.values() for r in ranks}

    def on_pass(self, number: int, event: Template) -> None:
        if event.tally is not None:
            event.tally.verified += 1

    def on_result(self, number: int, event: Template, result: Any) -> None:
        found, sites = result
        self.on_pass(number, event)
        if found is not None:
            mismatch, problem, speaker = found
            group = self._state.group
            logs = speaker == group.global_ranks[group.rank]
            if logs and Mismatch(*mismatch).blocks:  # Gloo may abort, and then a launcher speaks.
                act = act_of_explaining(event.channel, number)
                logs = self._outcomes.is_first_on_host(act) and self._outcomes.is_first_to(act)
            self.on_mismatch(number, event.call, Mismatch(*mismatch), Problem(*problem), logs)
        if sites and event.call.may_cross and self._state.origin_for(number) is not None:
            self._look_for_a_crossing(number, event, sites)

    def on_skip(self, number: int, event: Template, skip: Skip) -> None:
        state = self._state
        if event.tally is not None:
            event.tally.skipped[skip.reason] += 1
        if skip.reason == reasons.INACTIVE:
            # A call with slots has its own warning, and rankguard's functions need no guard.
            if event.tally is not None and state.refusal != skip.reason:
                state.explanation = skip.explanation
                self._outcomes.warn_inactive(event.call.op, event.site, state)
                state.refuse(skip.reason, skip.explanation)
        elif skip.is_final:
            self._stop_after(number - 1, skip)

    def on_mismatch(
        self, number: int, call: Description, mismatch: Mismatch, problem: Problem, logs: bool
    ) -> None:
        """Report it, unless that has been done: the collector and an inquiry may both find it."""
        if mismatch.blocks:
            if number == self.reported or self._has_parted:
                return
            self.reported = number
        stands = self.report(number, call, problem, logs)
        if mismatch == OTHER_CALLS:  # Its tags would only say that the dtypes differ.
            self._state.unlike_calls.append(number)
        if stands and mismatch.blocks:
            self.mismatched = Launched(number, call), mismatch.cannot_complete
        if mismatch.ends_pairing:
            self._stop_after(number, _AFTER_MISMATCH)
            self._state.slip_at(number + 1)
            if stands:  # Any hang from here on has been explained.
                self._has_parted, self._state.trace.last_calls = True, None

    def report(self, number: int, call: Description, problem: Problem, logs: bool) -> bool:
        """Make a finding about one of this rank's calls. Returns whether it stands."""
        site, sequence, context = self._state.source_of(number, call)
        return self._outcomes.report(problem, call.op, site, self._state, sequence, context, logs)

    def _stop_after(self, number: int, skip: Skip) -> None:
        if self.end is None or number < self.end[0]:
            self.end = self._state.trace.paired_until = number, skip
            self._state.trace.refuse(skip.reason)

    def _result_for(self, values: Values, calls: CallsByRank) -> Any:
        """The same for all ranks. None passes the call, or if ranks are missing, waits for them."""
        number = values.number
        if self._last_verdict is not None and number >= self._last_verdict[0]:
            return self._last_verdict[1 if number == self._last_verdict[0] else 2]
        if _ends_pairing(frozenset(calls)):
            self._last_verdict = number, *self._verdict_that_ends_pairing(values, calls)
            return self._last_verdict[1]
        if not values.is_complete:
            return None
        self.partings.see(number, calls)
        sites = sites_of(calls, self._state.group)
        if (mismatch := _mismatch_in(frozenset(calls))) is None:
            if values.missing:
                return Skip(reasons.PEER_HAS_NO_VALUE)
            if not all(call.pattern for call in calls):
                return Skip(reasons.PEER_UNKNOWN)
            return (None, sites) if sites else None
        if any(call.is_unsure for call in calls):
            return Skip(reasons.UNSURE_NUMBERS)
        if not self._allowance.spend(values.round):
            return Skip(reasons.DISAGREEMENT)
        return _as_plain(mismatch, mismatch_problem(mismatch, calls), calls), sites

    def _verdict_that_ends_pairing(self, values: Values, calls: CallsByRank) -> tuple[Any, Skip]:
        if len({call.key for call in calls}) > 1:  # The ranks began to count at different calls.
            return (skip := Skip(reasons.OUT_OF_STEP, is_final=True)), skip
        if any(call.is_unsure for call in calls):  # If the ranks are stuck, an inquiry will tell.
            return (skip := Skip(reasons.UNSURE_NUMBERS, is_final=True)), skip
        mismatch = _mismatch_in(frozenset(calls))
        assert mismatch is not None
        parting = self.partings.describe(before=values.number)
        problem = mismatch_problem(mismatch, calls, values.missing, parting)
        return (_as_plain(mismatch, problem, calls), {}), _AFTER_MISMATCH

    def _look_for_a_crossing(self, number: int, event: Template, sites: dict[int, bytes]) -> None:
        if event.plan is not None and not event.plan.senders:  # This rank receives nothing.
            return
        pattern = ALL_PATTERNS[event.call.pattern]
        if crossing := self._crossings.see(pattern, event.site, number, sites):
            problem = crossing_problem(self._state.group, crossing)
            self.report(number, event.call, problem, logs=True)


def _as_plain(mismatch: Mismatch, problem: Problem, calls: CallsByRank) -> tuple[Any, ...]:
    """With the rank that logs it."""
    return tuple(mismatch), dataclasses.astuple(problem), min(map(min, calls.values()))


def _ends_pairing(calls: frozenset[Description]) -> bool:
    mismatch = _mismatch_in(calls)
    return len({call.key for call in calls}) > 1 or bool(mismatch and mismatch.ends_pairing)


def _description_in(data: bytes) -> Description:
    return decode_description(marshal.loads(data))


_mismatch_in = lru_cache(maxsize=256)(compare_calls)
