"""The list of the checks across ranks, and each group's instances of them."""

from __future__ import annotations

from typing import Any

from rankguard._checks import sends
from rankguard._checks.delivery import Delivery
from rankguard._checks.evidence import EvidenceCheck
from rankguard._checks.outcomes import Outcomes
from rankguard._checks.pairing import Pairing
from rankguard._checks.settings import SettingsCheck
from rankguard._deep import (
    broadcasts,
    checkpoints,
    loop_order,
    reduced_twice,
    replicated,
    write_before_wait,
)
from rankguard._exchange.check import Check
from rankguard._exchange.exchange import Roles
from rankguard._exchange.peers import Peers
from rankguard._hangs.group import WatchedGroup
from rankguard._model.call import PATTERNS
from rankguard._pace.check import LatenessCheck
from rankguard._record.group import GroupState
from rankguard._record.record import Record
from rankguard._training.data import datasets, same_batch
from rankguard._training.data.positions import PositionsCheck
from rankguard._training.non_finite.check import NonFiniteCheck
from rankguard._training.weights.check import WeightsCheck

# A collector needs all of them, even if its own rank is not in deep mode.
COMPARISONS = (
    sends.COMPARISON,
    datasets.COMPARISON,
    same_batch.COMPARISON,
    broadcasts.COMPARISON,
    checkpoints.COMPARISON,
    loop_order.COMPARISON,
    reduced_twice.COMPARISON,
    replicated.COMPARISON,
    write_before_wait.COMPARISON,
)


class GroupChecks:
    def __init__(self, state: GroupState, peers: Peers, outcomes: Outcomes) -> None:
        self.state = state
        pairing = Pairing(state, outcomes)
        self.deliveries = [
            Delivery(pattern, state, outcomes, peers.world_size) for pattern in PATTERNS.values()
        ]
        others = [EvidenceCheck(comparison, state, outcomes) for comparison in COMPARISONS]
        # Pairing comes early, so that the others know if the ranks' calls are not one call. Only
        # the positions come before it, because they add to its findings.
        checks: list[Check[Any]] = [PositionsCheck(state), pairing, *self.deliveries, *others]
        of_the_world = LatenessCheck(outcomes), SettingsCheck(outcomes)
        self.roles = Roles(
            state.channels, [*checks, WeightsCheck(), NonFiniteCheck(), *of_the_world], peers
        )
        self.watched = WatchedGroup(state, pairing, self.roles.calls)

    def records(self) -> list[Record]:
        """Of the calls with slots that this rank or its peers are not done with."""
        events = self.roles.calls.events
        return [
            r for check in self.deliveries for r in (*events(check.name).values(), *check.answered)
        ]

    def note_arrivals(self) -> None:
        """Once all members have started, one that has not announced a guard never will."""
        if not self.state.channels.all_started and any(r.shows_all_came for r in self.records()):
            self.state.channels.all_started = True

    def conclude_ready(self) -> None:
        for check in self.deliveries:
            if check.answered:
                check.conclude_ready()
