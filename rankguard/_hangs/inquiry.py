"""The elected rank asks every rank where it is, and tells each what follows for it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rankguard._checks.mismatches import Mismatch
from rankguard._exchange import budget
from rankguard._exchange.messages import Explained, Where
from rankguard._exchange.peers import Peers
from rankguard._hangs.failure import Failure, failure_from, find_failure
from rankguard._hangs.positions import decode_position
from rankguard._hangs.stall import Explanation, explain
from rankguard._hangs.waits import WaitGraph
from rankguard._model.description import (
    ABSENT,
    KILLED,
    SILENT,
    UNASKED,
    Launched,
    Position,
    Positions,
    decode_description,
)
from rankguard._model.ending import ending_from
from rankguard._model.finding import Problem

_MOST_LOOKUPS = 64  # Of the statuses of ranks that do not answer.


class Diagnosis(NamedTuple):
    """An explanation, as it concerns one rank."""

    problem: Problem
    launched: Launched
    mismatch: Mismatch | None
    speaks: bool
    is_hopeless: bool
    awaits_the_dead: bool
    times_out: bool
    busy_at: tuple[str, ...]
    has_everyone: bool
    is_aftermath: bool
    failure: Failure | None

    @property
    def is_a_hang(self) -> bool:
        """If not, the wait is a consequence of something that has a finding of its own."""
        return not (self.mismatch or self.failure or self.is_aftermath)

    def as_plain(self) -> tuple[Any, ...]:
        number, call = self.launched[:2]
        mismatch, failure = self.mismatch and tuple(self.mismatch), self.failure
        head = dataclasses.astuple(self.problem), number, call.encode(), mismatch
        return *head, *self[3:-1], failure and failure.as_plain()


def diagnosis_from(plain: tuple[Any, ...]) -> Diagnosis:
    problem, number, text, mismatch, *rest = plain
    launched, rest[-1] = Launched(number, decode_description(text)), failure_from(rest[-1])
    return Diagnosis(Problem(*problem), launched, mismatch and Mismatch(*mismatch), *rest)


def diagnosis_for(rank: int, explanation: Explanation | None) -> Diagnosis | None:
    if explanation is None or rank not in explanation.calls:
        return None
    problem, calls, speaker, mismatch, hopeless = explanation[:5]
    launched = Launched(*calls[rank])
    return Diagnosis(
        problem, launched, mismatch, rank == speaker, rank in hopeless, *explanation[5:]
    )


class Inquiry:
    def __init__(self, peers: Peers, turn: int, absent: Sequence[int], now: float) -> None:
        self._peers, self.turn, self._absent = peers, turn, absent
        self.deadline = now + budget.longest_silence(peers.world_size)
        self._answers: dict[int, Position] = {}
        self._dead: dict[int, Position] = {}
        self._unheard = set(filter(peers.is_reachable, range(peers.world_size)))
        for rank in self._unheard:
            peers.post(rank, Where(turn))

    def on_answer(self, sender: int, position: bytes, dead: Mapping[int, bytes]) -> None:
        """`dead` are the positions of the ranks on the sender's host that have died."""
        self._answers[sender] = decode_position(position)
        self._dead |= {r: decode_position(data) for r, data in dead.items() if r not in self._dead}
        self._unheard.difference_update(dead, [sender])

    def is_complete(self, now: float) -> bool:
        return now >= self.deadline or all(rank in self._peers.departed for rank in self._unheard)

    def conclude(self, own: Position, neighbours: dict[int, Position]) -> None:
        """`neighbours` are the ranks on this host, as their files show them."""
        peers = self._peers
        silent = sorted(self._unheard - peers.departed.keys())
        positions = {
            rank: dataclasses.replace(neighbours.get(rank, Position(SILENT)), state=SILENT)
            for rank in silent
        }
        for rank in silent[:_MOST_LOOKUPS]:
            self._look_up(rank, positions[rank])
        positions |= {rank: Position(ABSENT) for rank in self._absent if rank not in positions}
        # These count as departed once they are found, and have left no last words.
        positions |= {rank: known for rank, known in neighbours.items() if known.state != UNASKED}
        positions |= self._dead | last_positions(peers) | self._answers
        if peers.rank in positions:  # It alone lists all its groups.
            positions[peers.rank].members = own.members
        explanation = explain(positions, peers.world_size)
        # A mismatch is dealt with first, and says nothing about the other ranks' waits.
        is_whole = explanation is None or explanation.mismatch is None
        failure = _failure_of_the_living(positions, peers.world_size) if is_whole else None
        for rank, position in self._answers.items():
            diagnosis = diagnosis_for(rank, explanation)
            own_failure = failure if position.ending else None
            peers.post(rank, Explained(is_whole, diagnosis and diagnosis.as_plain(), own_failure))

    def _look_up(self, rank: int, position: Position) -> None:
        """Add what the store has on a rank that does not answer."""
        if (status := self._peers.mailbox.status_of(rank)) is not None:
            position.host, position.pid = status.host or "", status.pid or 0
            if status.ending is not None:
                position.state, position.ending = KILLED, ending_from(status.ending)
                position.step = status.step


def _failure_of_the_living(positions: Positions, size: int) -> tuple[Any, ...] | None:
    """For the ranks that are failing now: their `Failure`, and whether a peer waits for one."""
    if (failure := find_failure(positions, size)) is None:
        return None
    missing = {r for waits in WaitGraph(positions).waits.values() for r in waits[0].missing}
    return failure.as_plain(), any(positions[rank].ending for rank in missing)


def last_positions(peers: Peers) -> dict[int, Position]:
    """Of the ranks that have left at the end of their job."""
    return {rank: decode_position(data) for rank, data in peers.last_positions.items()}
