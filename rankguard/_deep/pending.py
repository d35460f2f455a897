"""When the deep checks stop following a call.

Any sign that the program could take for completion ends a call, lest a correct one be blamed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from rankguard._deep.watched import Ending, Watched
from rankguard._hooks.backward import program_thread
from rankguard._hooks.devices import capturing_anywhere
from rankguard._hooks.runtime import no_torch_modes
from rankguard._hooks.tensors import place_of
from rankguard._hooks.tripwire import is_plain
from rankguard._logging.internal_errors import log_internal_errors
from rankguard._model.call import BARRIER, MONITORED_BARRIER, RECEIVE, SEND, Unreadable
from rankguard._model.description import ANY_SOURCE
from rankguard._record.in_flight import CallsInFlight, InFlight

_MOST_CALLS = 1024
# With its handle dropped, a call keeps memory that the program may count on having back.
_MOST_FORGOTTEN, _MOST_FORGOTTEN_BYTES = 16, 64 << 20
_CHEAP_TO_SWEEP = 64


class PendingCalls:
    """The watched calls among those in flight."""

    def __init__(self, in_flight: CallsInFlight) -> None:
        self._in_flight = in_flight
        # The program never sees a functional call's Work, so those go by their output's place.
        self._functional: dict[object, Watched] = {}
        self._sweep_at = 0

    @property
    def has_functional_calls(self) -> bool:
        return bool(self._functional)

    def all(self) -> list[Watched]:
        return [each for entry in self._in_flight.all_watched() if (each := entry.watched)]

    def add(self, watched: Watched, work: Any) -> None:
        """Take in a call that has just been launched."""
        call, state, earlier = watched.call, watched.state, self._in_flight.all_watched()
        if work is None:  # It is on the current stream, or has blocked the host.
            self._end_implied(watched, earlier, Ending.IMPLIED)
            _end(watched, Ending.AWAITED)
        elif watched.has_handle:
            tells_of_others = state.on_device or call.route.pattern in (BARRIER, RECEIVE)
            if watched.checks or (earlier and tells_of_others):
                self._in_flight.watch(state, call, work, watched)
        else:
            if state.on_device:  # Its wait, which may be in C++, completes the earlier calls too.
                self._end_all([each for each in earlier if each.state is state], Ending.IMPLIED)
            if watched.checks and call.site.functional and len(watched.outputs) == 1:
                place, watched.inputs, watched.outputs = place_of(watched.outputs[0]), (), ()
                self._functional[place] = watched
            else:
                _end(watched, Ending.UNSEEN)
        if len(earlier) >= _MOST_CALLS:
            self._end_all(earlier[: _MOST_CALLS // 8], Ending.UNSEEN)
        if len(self._functional) > _MOST_CALLS:
            _end(self._functional.pop(next(iter(self._functional))), Ending.UNSEEN)

    def end(self, work: Any, ending: Ending) -> None:
        entry = self._in_flight.by_work.get(id(work))
        if entry is not None and (watched := self._in_flight.unwatch(entry)) is not None:
            earlier = [each for each in self._in_flight.all_watched() if each.serial < entry.serial]
            self._end_implied(watched, earlier, min(ending, Ending.IMPLIED))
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
        entries = self._in_flight.all_watched()
        self._end_all([e for e in entries if (each := e.watched) and condition(each)], ending)

    def forget(self, condition: Callable[[Watched], bool]) -> None:
        """Like `end_where`, but also for functional calls."""
        self.end_where(condition, Ending.UNSEEN)
        for place, watched in list(self._functional.items()):
            if condition(watched) and self._functional.pop(place, None) is not None:
                _end(watched, Ending.UNSEEN)

    def sweep(self) -> None:
        """Let go of all but the latest calls whose handles the program has dropped."""
        self._sweep_at = min(self._sweep_at, 2 * len(self._in_flight.by_work))
        if _CHEAP_TO_SWEEP < len(self._in_flight.by_work) < self._sweep_at:
            return
        count = nbytes = 0
        thread = program_thread()  # Another thread may be about to receive its handle.
        for entry in reversed(self._in_flight.all_watched()):
            if entry.call.thread == thread and not entry.handle_is_held and (kept := entry.watched):
                count += 1
                nbytes += sum(tensor.nbytes for tensor in (*kept.inputs, *kept.outputs))
                if count > _MOST_FORGOTTEN or nbytes > _MOST_FORGOTTEN_BYTES:
                    self._end_all([entry], Ending.UNSEEN)
        self._sweep_at = 2 * len(self._in_flight.by_work)

    def _end_all(self, entries: Iterable[InFlight], ending: Ending) -> None:
        for watched in filter(None, map(self._in_flight.unwatch, entries)):
            _end(watched, ending)

    def _end_implied(self, watched: Watched, earlier: list[InFlight], ending: Ending) -> None:
        route, state = watched.call.route, watched.state
        if route.pattern in (BARRIER, MONITORED_BARRIER):
            self._end_all(earlier, ending)
        elif state.on_device:  # A communicator runs its calls in order.
            self._end_all([each for each in earlier if each.state is state], ending)
        elif route.pattern is RECEIVE:  # It may be the reply to a send, and prove that done.
            sends = [each for each in earlier if each.call.route.pattern is SEND]
            answered = [each for each in sends if route.root in (each.call.route.root, ANY_SOURCE)]
            self._end_all(answered, Ending.UNSEEN)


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
