"""Whether a call may be running on a device.

CUDA may wait for all running kernels before it loads a new one, or allocates pinned memory. One of
those could be a receive whose sender waits for this host's next call, and the job would hang.
"""

from __future__ import annotations

import os
from typing import Any, Protocol

import torch

from rankguard._hooks.backward import is_any_backward_running
from rankguard._hooks.devices import is_external
from rankguard._hooks.work import raw_is_completed


class _Call(Protocol):
    work: Any


class Traffic:
    """An asynchronous call is in `calls` until it is waited for. Then a stream waits for it."""

    def __init__(self) -> None:
        self.calls: set[_Call] = set()
        self.has_unseen_calls = False  # Until the program next waits for its device.
        self._streams: set[Any] = set()
        self._uses = self._uses_when_quiet = 0

    def note_stream(self, stream: Any) -> None:
        """A call is about to be launched from it, or has been waited for on it."""
        self._uses += 1
        if is_external(stream):  # The program may destroy it before we ask.
            self.has_unseen_calls = True
        else:
            self._streams.add(stream)

    def is_quiet(self) -> bool:
        """Only for the program's threads, and not during a graph capture."""
        if self.has_unseen_calls:
            return False
        uses = self._uses
        if uses == self._uses_when_quiet or (
            not is_any_backward_running()
            and all(raw_is_completed(call.work) for call in list(self.calls))
            and all(stream.query() for stream in list(self._streams))
        ):
            self._uses_when_quiet = uses
            return True
        return False


def loading_may_wait(device: torch.device) -> bool:
    return device.type == "cuda"


traffic = Traffic()
os.register_at_fork(after_in_child=lambda: Traffic.__init__(traffic))
