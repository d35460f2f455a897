"""When the completion of one call shows that of an earlier one, which was not waited for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

from rankguard._base.signals import is_interruption
from rankguard._hooks.rules import GLOO
from rankguard._hooks.work import raw_get_future, raw_is_completed, raw_wait
from rankguard._model import reasons
from rankguard._record.in_flight import InFlight

Join = Callable[[Any], object]  # Takes a Work.


def is_implied(earlier: InFlight, entry: InFlight) -> bool:
    """Whether the completion of `entry` tells the program that `earlier` is complete too."""
    # A blocking call's own thread is about to wait for it, or was interrupted.
    if not earlier.belongs_to_python or earlier.call.blocking:
        return False
    if earlier.is_queued:
        return True  # A communicator runs its calls in order.
    if not entry.is_barrier:
        return False
    if earlier.state.kind == GLOO and earlier.call.route.pattern.reduces:
        return not earlier.call.op.ends_in_wait  # Gloo never calls these complete before a wait.
    return bool(raw_is_completed(earlier.work))


def way_to_join(earlier: InFlight, entry: InFlight) -> Join | None:
    """How to put our digest after a call whose end that of `entry` implies, if there is a way."""
    if not earlier.is_on_its_own_stream:
        return None
    if not earlier.state.rules.on_stream or raw_is_completed(earlier.work):
        return cast(Join, raw_wait)
    # A wait would also release the inputs, which only the program's own wait may do.
    if not entry.call.blocking:
        return lambda work: None  # The stream that ran both has been joined.
    return _join_future if earlier.has_future else None


def _join_future(work: Any) -> None:
    raw_get_future(work).wait()


def succeeds(entry: InFlight, join: Join) -> bool:
    """`join` cannot delay the program here. It shows how the call ended."""
    try:
        join(entry.work)
    except Exception as error:
        if is_interruption(error):
            raise
        entry.drop_outputs(reasons.FAILED)
        return False
    return True
