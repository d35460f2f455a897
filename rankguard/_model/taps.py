"""Where the layers above the hooks listen to a job."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from rankguard._model.call import Call
from rankguard._model.site import Site

# Each takes a completed gather's site and slots, and may change the slots in place.
gather_taps: list[Callable[[Site, Sequence[Any]], None]] = []
# Each is called as a backward pass starts.
backward_taps: list[Callable[[], None]] = []
# Each takes a collective that is about to be launched, and its input tensors.
call_taps: list[Callable[[Call, Sequence[Any]], None]] = []
