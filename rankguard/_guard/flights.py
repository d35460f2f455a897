"""Calls that have been launched, and whose completion the program has not yet seen."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from rankguard import _reasons as reasons
from rankguard._call import BARRIER, Call, Span, span_of
from rankguard._chaos import selection
from rankguard._guard.check import Check
from rankguard._guard.lane import Lane
from rankguard._guard.outbox import Exchange
from rankguard._intercept.work import functional_calls_in_flight, raw_is_completed
from rankguard._overlap import find_overlap
from rankguard._reporting.ledger import Tally

_MOST_FLIGHTS = 1024


@dataclass(slots=True, eq=False)
class Flight:
    lane: Lane
    call: Call | None = None  # None for a collective that we only know to write memory.
    written: Sequence[torch.Tensor] = ()
    work: Any = None
    check: Check | None = None
    exchanges: Sequence[Exchange] = ()
    fuzz_tally: Tally | None = None  # Set when fuzz has a say in this call.
    spared: str | None = None
    stream: Any = None
    thread: int = field(default_factory=threading.get_ident)
    _spans: list[Span] | None = None

    @property
    def spans(self) -> list[Span]:
        if self._spans is None:
            self._spans = spans_of(self.written)
        return self._spans

    @property
    def is_barrier(self) -> bool:
        return self.call is not None and self.call.op is BARRIER

    @property
    def handle_is_held(self) -> bool:
        return sys.getrefcount(self.work) > _OUR_REFERENCES

    @property
    def belongs_to_python(self) -> bool:
        """If not, C++ may have waited unseen, and the outputs may have changed since."""
        return self.handle_is_held or (self.call is not None and self.call.site.returns_handle)

    def drop_outputs(self, reason: str) -> None:
        if self.check is not None:
            self.check.give_up(reason)
        if self.fuzz_tally is not None:
            self.fuzz_tally.chaos[self.spared or selection.UNSEEN] += 1
        self.check = self.fuzz_tally = None


def _count_our_references() -> int:
    flight = Flight(None, work=object())  # type: ignore[arg-type]
    return sys.getrefcount(flight.work)


_OUR_REFERENCES = _count_our_references()


class Flights:
    """Holding a Work keeps its Python object, so the caller's `wait()` comes on that same one."""

    def __init__(self) -> None:
        self.by_work: dict[int, Flight] = {}

    def add(self, flight: Flight) -> None:
        self.by_work[id(flight.work)] = flight
        if len(self.by_work) > _MOST_FLIGHTS:
            self.abandon(self.all()[0], reasons.NEVER_WAITED)

    def all(self) -> list[Flight]:
        return list(self.by_work.values())

    def take(self, work: Any) -> Flight | None:
        return self.by_work.pop(id(work), None)

    def abandon(self, flight: Flight, reason: str) -> None:
        if self.take(flight.work) is not None:
            flight.drop_outputs(reason)

    def writing(self, tensors: Sequence[torch.Tensor]) -> list[Flight]:
        spans = spans_of(tensors)
        near = (flight for flight in self.all() if _meet(flight.spans, spans))
        return [flight for flight in near if find_overlap([*flight.written, *tensors])]

    def sweep(self) -> None:
        """Let go of the outputs of calls for which no wait can come any more."""
        thread = threading.get_ident()  # Another thread may be about to receive its handle.
        for flight in self.all():
            if flight.thread != thread or flight.handle_is_held:
                continue
            if not flight.belongs_to_python and functional_calls_in_flight():
                continue
            # Gloo's reduce-scatter does its last step in `wait()`, and is never complete before.
            reduces = flight.call is not None and flight.call.route.pattern.reduces
            if raw_is_completed(flight.work) or (reduces and flight.lane.kind == "gloo"):
                self.abandon(flight, reasons.NEVER_WAITED)


def spans_of(tensors: Iterable[torch.Tensor]) -> list[Span]:
    return sorted(span_of(t) for t in tensors if t.layout is torch.strided and t.numel())


def _meet(left: list[Span], right: list[Span]) -> bool:
    i = j = 0
    while i < len(left) and j < len(right):
        if left[i][1] <= right[j][0]:
            i += 1
        elif right[j][1] <= left[i][0]:
            j += 1
        else:
            return True
    return False
