"""The elected rank asks every rank where it is, and tells each what follows for it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from rankguard._checks.mismatches import Mismatch
from rankguard._exchange import budget
from rankguard._exchange.messages import Explained, Where
from rankguard._exchange.peers import Peers
from rankguard._hangs.positions import decode_position
from rankguard._hangs.stall import Explanation, explain
from rankguard._model.description import (
    KILLED,
    SILENT,
    Launched,
    Position,
    decode_description,
)
from rankguard._model.finding import Problem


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

    def as_plain(self) -> tuple[Any, ...]:
        number, call = self.launched[:2]
        mismatch = self.mismatch and tuple(self.mismatch)
        return dataclasses.astuple(self.problem), number, call.encode(), mismatch, *self[3:]


def diagnosis_from(plain: tuple[Any, ...]) -> Diagnosis:
    problem, number, text, mismatch, *rest = plain
    launched = Launched(number, decode_description(text))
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
    def __init__(self, peers: Peers, turn: int, now: float) -> None:
        self._peers, self.turn = peers, turn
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
        positions = {
            rank: dataclasses.replace(neighbours.get(rank, Position(SILENT)), state=SILENT)
            for rank in self._unheard - peers.departed.keys()
        }
        # These count as departed once they are found, and have left no last words.
        positions |= {rank: known for rank, known in neighbours.items() if known.state == KILLED}
        positions |= self._dead | last_positions(peers) | self._answers
        if peers.rank in positions:  # It alone lists all its groups.
            positions[peers.rank].members = own.members
        explanation = explain(positions)
        for rank in self._answers:
            diagnosis = diagnosis_for(rank, explanation)
            # A mismatch is dealt with first, and says nothing about the other ranks' waits.
            is_whole = explanation is None or explanation.mismatch is None
            peers.post(rank, Explained(is_whole, diagnosis and diagnosis.as_plain()))


def last_positions(peers: Peers) -> dict[int, Position]:
    """Of the ranks that have left at the end of their job."""
    return {rank: decode_position(data) for rank, data in peers.last_positions.items()}
