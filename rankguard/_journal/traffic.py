"""Whether a call may be running on a device.

CUDA may wait for all running kernels before it loads a new one, or allocates pinned memory. One of
those could be a receive whose sender waits for this host's next call, and the job would hang.
"""

from __future__ import annotations

import os
from typing import Any, Protocol

import torch

from rankguard._intercept.backward import is_any_backward_running
from rankguard._intercept.work import raw_is_completed


class _Call(Protocol):
    work: Any


class Traffic:
    """An asynchronous call is in `calls` until it is waited for, and then on one of `streams`."""

    def __init__(self) -> None:
        self.calls: set[_Call] = set()
        self.streams: set[Any] = set()
        self.has_unseen_calls = False  # Until the program next waits for its device.

    def is_quiet(self) -> bool:
        """Only for the program's threads, and not during a graph capture."""
        return (
            not (self.has_unseen_calls or is_any_backward_running())
            and all(raw_is_completed(call.work) for call in list(self.calls))
            and all(stream.query() for stream in list(self.streams))
        )


def loading_may_wait(device: torch.device) -> bool:
    return device.type == "cuda"


traffic = Traffic()
os.register_at_fork(after_in_child=lambda: Traffic.__init__(traffic))
