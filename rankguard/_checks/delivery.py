"""Whether each slot of a call holds what its sender sent.

An all-gather or all-to-all gives a summary. Its tags are fetched only if the summaries fail. The
other patterns give their tags at once. `verdict.py` judges a call by the answer.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from rankguard._checks.outcomes import Outcomes
from rankguard._checks.summaries import can_summarise, summarise
from rankguard._checks.tags import WINDOW, Tags, deal, make_tag
from rankguard._checks.verdict import PASSED, Answer
from rankguard._exchange import budget
from rankguard._exchange.check import (
    LATER,
    Check,
    Later,
    Skip,
    Value,
    Values,
    summary_of,
    value_of,
)
from rankguard._exchange.messages import decode, encode
from rankguard._model import reasons
from rankguard._model.call import SCATTER, Pattern, Route
from rankguard._record.group import GroupState
from rankguard._record.record import Record, State, peek

_UNREADABLE = Skip(reasons.PEER_UNREADABLE)


class Delivery(Check[Record]):
    """For one pattern. A full value is the call's form, whether it wants an answer, and its tag."""

    reason_if_absent = reasons.PEER_UNREADABLE

    def __init__(
        self, pattern: Pattern, state: GroupState, outcomes: Outcomes, world_size: int
    ) -> None:
        self.name, self.needs_all_ranks = pattern.name, pattern is not SCATTER
        self.traffic = 3 if pattern.reduces or pattern.rooted else 1
        self._pattern, self._state, self._outcomes = pattern, state, outcomes
        self._world_size = world_size
        self.answered: dict[Record, None] = {}  # They have an answer, but no verdict yet.

    def read(self, event: Record, in_full: bool) -> Value | Skip | Later:
        plan, state = event.plan, self._state
        sent, held = peek(event.sent), peek(event.held)
        if sent is None and event.sent is not None:
            return LATER
        # A rank that waits for each verdict sends its tag while the call still runs.
        if not in_full and event.waiter is None and event.state is not State.CLOSED:
            if held is None or event.state is State.IN_FLIGHT:
                return LATER if can_summarise(plan) else self._full_value(event, sent)
            if sent and (summary := summarise(plan, state.origin, sent, held)) is not None:
                return summary_of(summary)
        return self._full_value(event, sent)

    def is_coming(self, event: Record) -> bool:
        return event.waiter is not None

    def expires(self, event: Record) -> bool:
        """A device may wait for a late rank for as long as it likes."""
        return event.state is not State.IN_FLIGHT and not event.awaits_download

    def bytes_to_fetch(self, size: int) -> float:
        """Each member sends a tag, and is told about each sender."""
        if self._pattern.rooted or self._pattern.reduces:
            return 0
        if not self._pattern.dealt:
            return size * (200 + 16 * size)
        if 8 * size * size > budget.COLLECTION_BYTES:
            return math.inf
        return size * (200 + size * (8 * min(size, WINDOW) + 24))

    def compare(self, values: Values) -> Mapping[int, Any]:
        given, ranks = values.by_rank(), self._state.group.global_ranks
        forms = {form for form, _, _ in given.values()}
        if len(forms) > 1:
            return dict.fromkeys(given, Skip(reasons.OUT_OF_STEP, is_final=True))
        route = Route(self._pattern, forms.pop()[0])
        senders = [ranks[sender] for sender in route.senders(route.root, len(ranks))]
        if not all(sender in given for sender in senders):
            return dict.fromkeys(given, _UNREADABLE) if values.is_complete else {}
        tags = [given[sender][2] for sender in senders]
        receivers = [at for at, rank in enumerate(ranks) if rank in given and given[rank][1]]
        results: dict[int, bytes] = {}
        for members, told in deal(self._pattern, values.number, tags, receivers, self._world_size):
            results |= dict.fromkeys(map(ranks.__getitem__, members), encode(told[:]))
        return results

    def on_pass(self, number: int, event: Record) -> None:
        self._deliver(event, PASSED)

    def on_result(self, number: int, event: Record, result: bytes) -> None:
        self._deliver(event, Tags(*decode(result)))

    def on_skip(self, number: int, event: Record, skip: Skip) -> None:
        state = self._state
        if skip.reason == reasons.INACTIVE:
            state.explanation = skip.explanation or state.explanation
            self._outcomes.warn_inactive(event.plan.op.name, event.plan.site, state)
            state.refuse(skip.reason, skip.explanation)
        elif skip.reason == reasons.OUT_OF_STEP:
            state.slip_at(number)
        self._deliver(event, skip)

    def conclude_ready(self) -> None:
        """Judge the calls whose output has been read since their answer came."""
        self.answered = {record: None for record in self.answered if not self._conclude(record)}

    def abandon(self, reason: str) -> None:
        """Count the calls whose device has never delivered."""
        self.conclude_ready()
        for record in self.answered:
            if record.state is State.MEASURED and record.waiter is None:
                record.give_up(reason)
        self.conclude_ready()

    def _full_value(self, record: Record, sent: bytes | None) -> Value | Skip:
        plan, tag = record.plan, None
        if plan.route.sends(plan.group.rank):
            if not sent:
                return _UNREADABLE
            tag = make_tag(plan, self._state.origin_for(record.number), sent)
        return value_of((plan.form, record.state is not State.CLOSED, tag))

    def _deliver(self, record: Record, answer: Answer) -> None:
        record.answer = answer
        if (waiter := record.waiter) is not None:
            waiter.ring()
        if not self._conclude(record):
            self.answered[record] = None

    def _conclude(self, record: Record) -> bool:
        """Returns whether the record has been counted, by us or by the program's thread."""
        # The program sets the waiter before this state and clears it after the next, so the state
        # is read on both sides of it.
        is_ours = record.state is State.MEASURED and record.waiter is None
        if is_ours and record.state is State.MEASURED and peek(record.held) is not None:
            self._outcomes.conclude(record, self._state)
        if record.state is not State.CLOSED:
            return False
        self._outcomes.release(record)
        return True
