"""The calls that deep checks follow, and what ends them.

Any sign that the program could take for completion ends a call, lest a correct one be blamed.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from typing import Any

import torch

from rankguard._deep.watched import Ending, Watched
from rankguard._hooks.backward import program_thread
from rankguard._hooks.devices import capturing_anywhere
from rankguard._hooks.runtime import no_torch_modes
from rankguard._hooks.tensors import place_of
from rankguard._hooks.tripwire import is_plain
from rankguard._hooks.work import kept_works, references_to_kept
from rankguard._logging.internal_errors import log_internal_errors
from rankguard._model.call import BARRIER, MONITORED_BARRIER, RECEIVE, SEND, Unreadable
from rankguard._model.description import ANY_SOURCE

_MOST_CALLS = 1024
# With its handle dropped, a call keeps memory that the program may count on having back.
_MOST_FORGOTTEN, _MOST_FORGOTTEN_BYTES = 16, 64 << 20
_CHEAP_TO_SWEEP = 64


class PendingCalls:
    def __init__(self) -> None:
        self._by_work: dict[int, Watched] = {}  # Oldest first.
        self._functional: dict[object, Watched] = {}  # By their output's place.
        self._sweep_at = 0

    def __bool__(self) -> bool:
        return bool(self._by_work or self._functional)

    def all(self) -> list[Watched]:
        return list(self._by_work.values())

    def add(self, watched: Watched, work: Any) -> None:
        """Take in a call that has just been launched."""
        call, is_queued = watched.call, watched.state.on_device
        if work is None:  # It is on the current stream, or has blocked the host.
            self._end_implied(watched, self.all())
            _end(watched, Ending.AWAITED)
        elif watched.has_handle:
            if watched.checks or (self._by_work and (is_queued or _tells_of_others(watched))):
                kept_works[id(work)], self._by_work[id(work)] = work, watched
        else:
            if is_queued:  # Its wait, which may be in C++, will complete the earlier calls too.
                self.end_where(lambda other: other.state is watched.state, Ending.IMPLIED)
            if watched.checks and call.site.functional and len(watched.outputs) == 1:
                place, watched.inputs, watched.outputs = place_of(watched.outputs[0]), (), ()
                self._functional[place] = watched
            else:
                _end(watched, Ending.UNSEEN)
        if len(self._by_work) > _MOST_CALLS:
            self.end_where(self.all()[: _MOST_CALLS // 8].__contains__, Ending.UNSEEN)
        if len(self._functional) > _MOST_CALLS:
            _end(self._functional.pop(next(iter(self._functional))), Ending.UNSEEN)

    def end(self, work: Any, ending: Ending) -> None:
        calls = self.all() if id(work) in self._by_work else []
        if calls and (watched := self._take(id(work))) is not None:
            self._end_implied(watched, calls[: calls.index(watched)], min(ending, Ending.IMPLIED))
            _end(watched, ending)

    def tensors_waited(self, tensors: Sequence[torch.Tensor]) -> None:
        places = {place_of(tensor): tensor for tensor in tensors if is_plain(tensor)}
        for place, tensor in places.items():
            if (watched := self._functional.pop(place, None)) is not None:
                watched.outputs = [tensor]
                _end(watched, Ending.AWAITED)
        storages = {place[0] for place in places}  # Torch can be told to wait for an eager call so.
        self.end_where(
            lambda other: any(place_of(t)[0] in storages for t in other.outputs), Ending.UNSEEN
        )

    def end_where(self, condition: Callable[[Watched], bool], ending: Ending) -> None:
        for key, watched in list(self._by_work.items()):
            if condition(watched) and self._take(key) is not None:
                _end(watched, ending)

    def forget(self, condition: Callable[[Watched], bool]) -> None:
        """Like `end_where`, but also for functional calls."""
        self.end_where(condition, Ending.UNSEEN)
        for place, watched in list(self._functional.items()):
            if condition(watched) and self._functional.pop(place, None) is not None:
                _end(watched, Ending.UNSEEN)

    def sweep(self, also_kept: Container[int]) -> None:
        """Let go of all but the latest calls whose handles the program has dropped.

        `also_kept` has the ids of the Works that the rest of the guard holds.
        """
        self._sweep_at = min(self._sweep_at, 2 * len(self._by_work))
        if _CHEAP_TO_SWEEP < len(self._by_work) < self._sweep_at:
            return
        count = nbytes = 0
        thread = program_thread()  # Another thread may be about to receive its handle.
        for key, watched in reversed(list(self._by_work.items())):
            if watched.call.thread == thread and references_to_kept(key) <= (key in also_kept):
                count += 1
                nbytes += sum(t.nbytes for t in (*watched.inputs, *watched.outputs))
                if (count > _MOST_FORGOTTEN or nbytes > _MOST_FORGOTTEN_BYTES) and self._take(key):
                    _end(watched, Ending.UNSEEN)
        self._sweep_at = 2 * len(self._by_work)

    def _take(self, key: int) -> Watched | None:
        kept_works.pop(key, None)
        return self._by_work.pop(key, None)

    def _end_implied(
        self, watched: Watched, earlier: list[Watched], ending: Ending = Ending.IMPLIED
    ) -> None:
        route, state = watched.call.route, watched.state
        if route.pattern in (BARRIER, MONITORED_BARRIER):
            self.end_where(set(earlier).__contains__, ending)
        elif state.on_device:  # A communicator runs its calls in order.
            self.end_where({e for e in earlier if e.state is state}.__contains__, ending)
        elif route.pattern is RECEIVE:  # It may be the reply to a send, and prove that done.
            sends = {e for e in earlier if e.call.route.pattern is SEND}
            answered = {e for e in sends if route.root in (e.call.route.root, ANY_SOURCE)}
            self.end_where(answered.__contains__, Ending.UNSEEN)


def _tells_of_others(watched: Watched) -> bool:
    return watched.call.route.pattern in (BARRIER, RECEIVE)


def _end(watched: Watched, ending: Ending) -> None:
    if watched.wire is not None:
        watched.wire.remove()
    if watched.call.on_device and capturing_anywhere(watched.call.device_type):
        ending = Ending.UNSEEN
    checks, watched.checks = watched.checks, []
    with no_torch_modes():
        for check in checks:
            with log_internal_errors:
                try:
                    check.send(ending)
                except (StopIteration, Unreadable):
                    continue
    watched.inputs = watched.outputs = ()
    watched.wire = None
