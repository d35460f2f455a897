"""Which parameters are replicas, where no framework has declared it.

"It was equal and now differs" is not enough: an ensemble's members, or a model's shards, may all
start from one seed.
"""

from __future__ import annotations

from collections.abc import Callable, Collection

from rankguard._record.values import RUN_BYTES
from rankguard._training.weights.check import Sample
from rankguard._training.weights.sample import GRADIENT, RUNS_IN_A_SWEEP


class Trust:
    """This one takes every parameter for a replica, as its framework has declared."""

    is_hopeless = False  # No parameter is a replica, and none will turn out to be.

    def learn(self, sample: Sample, differing: Collection[str], is_swept: bool) -> None:
        pass

    def is_replica(self, name: str) -> bool:
        return True


class LearnedTrust(Trust):
    """A replica stayed equal while gradients moved it, or began equal beside such parameters."""

    def __init__(self, may_follow: Callable[[str], bool], has_declared_siblings: bool) -> None:
        """`may_follow` says if a parameter is to be judged by the optimizer's other parameters."""
        self._may_follow, self._has_declared_siblings = may_follow, has_declared_siblings
        self._began_equal: set[str] = set()
        self._has_differed: set[str] = set()
        self._learned: set[str] = set()
        self._digests: dict[str, bytes] = {}  # The latest, of those that had a gradient then.

    def learn(self, sample: Sample, differing: Collection[str], is_swept: bool) -> None:
        self._has_differed.update(differing)
        part = sample.sweep.part() if sample.sweep and is_swept else None
        if part is None or sample.sweep is None:
            return
        for index, name in enumerate(sample.sweep.names):
            if name in self._has_differed:
                continue
            self._began_equal.add(name)
            digest = part.digests[8 * index : 8 * index + 8]
            if self._digests.get(name, digest) != digest and sample.facts.was_averaged:
                self._learned.add(name)
            # Weight decay alone moves an unused expert alike on all ranks.
            start = (index * RUNS_IN_A_SWEEP + GRADIENT) * RUN_BYTES
            if any(part.runs[start : start + RUN_BYTES]):
                self._digests[name] = digest
        is_decided = len(self._has_differed) >= sample.total
        self.is_hopeless = is_decided and not any(map(self.is_replica, self._has_differed))

    def is_replica(self, name: str) -> bool:
        has_siblings = self._has_declared_siblings or bool(self._learned)
        return name in self._learned or (
            has_siblings and name in self._began_equal and self._may_follow(name)
        )
