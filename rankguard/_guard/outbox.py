"""Batches a lane's tags, sends them, and hands them to their checks when they arrive."""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rankguard import _reasons as reasons
from rankguard._call import Call, Parts, Route
from rankguard._guard.check import Check
from rankguard._guard.respond import Responder
from rankguard._reporting.internal_errors import log_internal_error
from rankguard._tags.channel import Channel, TagsLost, Transfer

_POLL_ABOVE = 32
_TURN_SECONDS = 0.1


@dataclass(slots=True, eq=False)
class Exchange:
    transfer: Transfer
    checks: list[Check]


class Outbox:
    """When tags leave depends only on the sequence of calls, which is the same on every rank."""

    def __init__(self, channel: Channel, batch: int) -> None:
        self.channel = channel
        self.responder = Responder()
        self._batch = batch
        self._queues: dict[Route, list[Check]] = {}
        self._queued = 0
        self._device: Any = None
        self._travelling: dict[Exchange, None] = {}
        self._unread: list[Check] = []  # Their tags are here; their outputs' digests are not.
        self._lock = threading.RLock()

    @property
    def busy(self) -> bool:
        return bool(self._travelling or self._unread)

    def post(self, check: Check, call: Call) -> Sequence[Exchange]:
        """Returns the exchanges that left with this call.

        Tags may make a rank wait only for ranks that the payload waits for. So a rooted call takes
        along the tags of its own route, and only a call among all ranks takes any others.
        """
        queue = self._queues.setdefault(call.route, [])
        check.index = len(queue)
        queue.append(check)
        self._queued += 1
        self._device = call.device
        if len(self._travelling) > _POLL_ABOVE:
            self.poll()  # A program that only uses futures gives us no other moment.
        if not call.route.pattern.rooted and self._queued >= self._batch:
            return self.send_all(call.stream_async)
        if len(queue) == self._batch:
            return self._send([call.route], call.stream_async)
        return ()

    def send_all(self, asynchronous: bool) -> Sequence[Exchange]:
        return self._send(list(self._queues), asynchronous)

    def follow(self, exchanges: Sequence[Exchange], block: bool, current: Check | None) -> None:
        """The call that `exchanges` left with is complete. `current` is left to the caller."""
        with self._lock:
            for exchange in exchanges:
                if exchange in self._travelling:
                    try:
                        exchange.transfer.follow_payload(block)
                    except TagsLost:
                        self._lose(exchange)
                    else:
                        self._receive(exchange, current)

    def gets_its_turn(self, exchange: Exchange) -> bool:
        """Earlier tags may fill the backend's workers for as long as some rank is late."""
        deadline = time.monotonic() + _TURN_SECONDS
        with self._lock, contextlib.suppress(TagsLost):
            ahead = list(itertools.takewhile(lambda e: e is not exchange, self._travelling))
            while not (all(e.transfer.arrived() for e in ahead) or exchange.transfer.arrived()):
                if time.monotonic() > deadline:
                    return False
                time.sleep(0.0005)
        return True

    def judge(self, check: Check, outputs: Parts, block: bool) -> None:
        """The check's outputs are measured. Judge it as far as the tags allow."""
        with self._lock:
            if check.closed or check.held is None:
                return
            if check.transfer is not None and (block or check.held.ready()):
                self._conclude(check, outputs)
                return
            if check.transfer is not None:
                self._unread.append(check)
            if self._batch > 1 and (block or check.held.ready()):
                self.responder.judge_own_slot(check)

    def poll(self) -> None:
        with self._lock:
            while self._travelling and self._receive(next(iter(self._travelling)), None):
                pass
            unread, self._unread = self._unread, []
            for check in unread:
                self._conclude_when_ready(check)

    def await_all(self, exchanges: Sequence[Exchange]) -> None:
        """Wait for `exchanges`, however late their senders, and for the verdicts on all calls
        that the program has seen complete."""
        for exchange in exchanges:
            while exchange in self._travelling:
                self.poll()
                time.sleep(0.0005)
        with self._lock:
            due = [e for e in self._travelling if any(check.awaits_tags for check in e.checks)]
            self.follow(due, block=True, current=None)
            unread, self._unread = self._unread, []
            for check in unread:
                self._conclude(check, ())

    def abandon(self) -> None:
        with self._lock:
            travelling = [exchange.checks for exchange in self._travelling]
            for checks in (*self._queues.values(), *travelling, self._unread):
                for check in checks:
                    check.give_up(reasons.TAGS_LOST)
            self._queues, self._queued, self._travelling, self._unread = {}, 0, {}, []

    def _send(self, routes: list[Route], asynchronous: bool) -> list[Exchange]:
        exchanges = []
        for route in routes:
            checks = self._queues.pop(route)
            self._queued -= len(checks)
            letters = [check.letter for check in checks]
            try:
                transfer = self.channel.send(route, letters, self._device, asynchronous)
            except Exception as error:
                lost = isinstance(error, TagsLost | RuntimeError)  # Torch's: the group is failing.
                if not lost:
                    log_internal_error(error)
                for check in checks:
                    check.give_up(reasons.TAGS_LOST if lost else reasons.INTERNAL_ERROR)
            else:
                exchanges.append(Exchange(transfer, checks))
                with self._lock:
                    self._travelling[exchanges[-1]] = None
        return exchanges

    def _receive(self, exchange: Exchange, current: Check | None) -> bool:
        """Returns whether the exchange is over."""
        try:
            if not exchange.transfer.arrived():
                return False
        except TagsLost:
            self._lose(exchange)
            return True
        del self._travelling[exchange]
        for check in exchange.checks:
            check.transfer = exchange.transfer
            if check is not current:
                self._conclude_when_ready(check)
        return True

    def _lose(self, exchange: Exchange) -> None:
        del self._travelling[exchange]
        for check in exchange.checks:
            check.give_up(reasons.TAGS_LOST)

    def _conclude_when_ready(self, check: Check) -> None:
        if check.closed or check.held is None:
            return
        if check.held.ready():
            self._conclude(check, ())
        else:
            self._unread.append(check)

    def _conclude(self, check: Check, outputs: Parts) -> None:
        try:
            self.responder.conclude(check, outputs)
        except Exception as error:
            log_internal_error(error)
            check.give_up(reasons.INTERNAL_ERROR)
