"""The easy way to write a check: a function that compares, and evidence that explains itself."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rankguard._checks.outcomes import Outcomes
from rankguard._exchange.budget import MOST_WAITING_EVIDENCE, FindingAllowance
from rankguard._exchange.channel import Channel
from rankguard._exchange.check import LATER, Check, Later, Skip, Value, Values, value_of
from rankguard._hooks.backward import context_of_call
from rankguard._model import reasons
from rankguard._model.finding import Problem
from rankguard._model.site import Site
from rankguard._record.group import GroupState
from rankguard._report.ledger import Tally
from rankguard._report.reporter import reporter


class Comparison(NamedTuple):
    """A check's part on the collector."""

    name: str  # Its key in `stats().compared`.
    # From the values by global rank: a result or a `Skip` for some ranks. The other ranks pass.
    compare: Callable[[Mapping[int, Any]], Mapping[int, Any]]
    needs_all_ranks: bool = True


@dataclass(slots=True, eq=False)
class Evidence:
    """One rank's value. The audit's thread calls both functions, so they may hold no tensor."""

    comparison: Comparison
    read: Callable[[], Any]  # Gives plain data, `LATER`, or None if there will be no value.
    explain: Callable[[Any], Problem | None]  # Takes this rank's result.
    op: str
    site: Site
    sequence: int | None = None  # The number of its collective, if it is about one.
    is_coming: bool = True  # Its value does not wait for the program.
    context: str = field(default_factory=context_of_call)
    expires: bool = False  # It is skipped if the other ranks' values are long overdue.
    tally: Tally = field(init=False)

    def submit(self, channel: Channel, number: int) -> None:
        """Queue it. It is compared once the channel has reached `number`."""
        self.tally = reporter.ledger.tally_of_check(self.comparison.name)
        self.tally.seen += 1
        if self.tally.pending <= MOST_WAITING_EVIDENCE:
            channel.queue.append((self.comparison.name, number, self))
        else:
            self.tally.skipped[reasons.OVER_BUDGET] += 1


class EvidenceCheck(Check[Evidence]):
    """It counts each piece of evidence, and has the lowest rank with a result log the finding."""

    def __init__(self, comparison: Comparison, state: GroupState, outcomes: Outcomes) -> None:
        self.name, self._compare, self.needs_all_ranks = comparison
        self._state, self._outcomes = state, outcomes
        self._allowance = FindingAllowance(state.group.size)

    def read(self, event: Evidence, in_full: bool) -> Value | Skip | Later:
        if (plain := event.read()) is None:
            return Skip(reasons.NO_VALUE)
        return LATER if plain is LATER else value_of(plain)

    def is_coming(self, event: Evidence) -> bool:
        return event.is_coming

    def expires(self, event: Evidence) -> bool:
        return event.expires

    def compare(self, values: Values) -> Mapping[int, Any]:
        given = values.by_rank()
        if len(given) == 1 and values.missing:
            results: Mapping[int, Any] = dict.fromkeys(given, Skip(reasons.PEER_HAS_NO_VALUE))
        else:
            results = self._compare(given)
        skips = {rank: result for rank, result in results.items() if isinstance(result, Skip)}
        concerned = sorted(results.keys() - skips.keys() - set(values.told))
        if concerned and not self._allowance.spend(values.round):
            found: dict[int, Any] = dict.fromkeys(concerned, Skip(reasons.DISAGREEMENT))
        else:
            found = {r: (results[r], r == concerned[0] and not values.told) for r in concerned}
        return found | skips if values.is_complete else found

    def on_pass(self, number: int, event: Evidence) -> None:
        self._count(event)

    def on_result(self, number: int, event: Evidence, result: Any) -> None:
        result, logs = result
        if event.sequence is not None and self._state.origin_for(event.sequence) is None:
            event.tally.skipped[reasons.UNSURE_NUMBERS] += 1
        elif self._count(event) and (problem := event.explain(result)) is not None:
            place = event.op, event.site, self._state, event.sequence, event.context
            self._outcomes.report(problem, *place, logs)

    def on_skip(self, number: int, event: Evidence, skip: Skip) -> None:
        event.tally.skipped[skip.reason] += 1

    def _count(self, event: Evidence) -> bool:
        """Returns whether the ranks' values were of one call, as far as pairing has shown."""
        doubt = self._state.trace.paired_until
        if doubt is not None and event.sequence is not None and event.sequence > doubt[0]:
            event.tally.skipped[doubt[1].reason] += 1
            return False
        event.tally.verified += 1
        return True


def count_skip(check: str, reason: str) -> None:
    """Count a value that is never handed to the exchange."""
    tally = reporter.ledger.tally_of_check(check)
    tally.seen += 1
    tally.skipped[reason] += 1
