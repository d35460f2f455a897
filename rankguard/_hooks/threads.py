"""What this process's Python threads are doing, as another thread can see it."""

from __future__ import annotations

import math
import os
import re
import sys
import threading
from collections.abc import Sequence
from time import monotonic
from types import FrameType
from typing import Any, cast

import torch

from rankguard._base.frames import innermost_frames
from rankguard._hooks.backward import is_any_backward_running, is_in_backward, served
from rankguard._hooks.sites import frames_from, is_within, module_of, read_site
from rankguard._model.description import MEETING, UNKNOWN_THREAD, Launched, Threads
from rankguard._model.site import Site, is_installed

# For each thread in `Work.wait` or `wait_tensor`: since when, and whether it gave a timeout.
waits: dict[int, tuple[float, bool]] = {}
# For each thread that may be waiting in C++, as in DDP's `backward()`: since when, and for which
# Work. With no Work, it is sure to be waiting.
unseen_waits: dict[int, tuple[float, Any]] = {}

_WAITING_MODULES = ("rankguard._hooks.work", "rankguard._hooks.launch", "torch._ops")
# Threads that run only these serve the program, and never make a collective.
_BYSTANDERS = (
    "concurrent.futures",
    "execnet",
    "logging",
    "mlflow",
    "multiprocessing",
    "rankguard._runtime",
    "rankguard._report.callbacks",
    "sentry_sdk",
    "tensorboard",
    "tensorboardX",
    "torch._inductor",
    "torch.utils.data",
    "tqdm",
    "wandb",
)
_LOST_CONTACT = re.compile(r"time(d )?out|connection|socket|transport|remote", re.IGNORECASE)
_FROM_A_BACKEND = re.compile(r"gloo/|ProcessGroup|monitoredBarrier|NCCL|^Operation timed out!")

_is_completed = torch.distributed.Work.is_completed  # As it is before our hook.
_listed: dict[int, threading.Thread] = cast(Any, threading)._active


class Polls:
    """The ways in which a program waits for a call without `wait()`, on whichever thread."""

    _SHORTEST_SPELL, _LONGEST_PAUSE = 1.0, 30.0

    def __init__(self) -> None:
        self.has_futures = False  # It has taken a Work's future, whose waits we cannot see.
        self.synchronizing_since = math.inf
        self._first = self._last = -math.inf

    def note(self) -> None:
        """It has asked whether a call is complete, and the call is not."""
        now = monotonic()
        if now - self._last > self._LONGEST_PAUSE:
            self._first = now
        self._last = now

    def since(self) -> float:
        """When it began to poll or to wait for a device. Infinite if it seems to have stopped."""
        spell = min(max(self._SHORTEST_SPELL, self._last - self._first), self._LONGEST_PAUSE)
        is_polling = monotonic() - self._last < spell
        return min(self.synchronizing_since, self._first if is_polling else math.inf)


polls = Polls()
os.register_at_fork(after_in_child=lambda: Polls.__init__(polls))


def waiting_since() -> dict[int, float]:
    """When each thread began the wait that it is in. Polling comes under `UNKNOWN_THREAD`."""
    found = {thread: since for thread, (since, _) in waits.copy().items()}
    for thread, (since, work) in unseen_waits.copy().items():
        if work is None or not _is_completed(work):
            found.setdefault(thread, since)
    return found | {UNKNOWN_THREAD: since} if (since := polls.since()) < math.inf else found


def means_lost_contact(error: BaseException | None) -> bool:
    """Whether a call failed for lack of a peer or of time, and not over its own arguments."""
    return isinstance(error, RuntimeError) and bool(_LOST_CONTACT.search(str(error)[:1000]))


def is_from_a_lost_call(error: BaseException | None) -> bool:
    """Like `means_lost_contact`, for an error that may as well be a data loader's or a socket's."""
    is_backends = isinstance(error, torch.distributed.DistError) or (
        isinstance(error, RuntimeError) and bool(_FROM_A_BACKEND.search(str(error)[:1000]))
    )
    return is_backends and (means_lost_contact(error) or "monitoredBarrier" in str(error))


def read_threads(calls: Sequence[Launched]) -> Threads:
    """`calls` are the process's latest, oldest first."""
    last_calls = {launched.thread: launched for launched in calls}
    stacks, main = _stacks(), threading.main_thread().ident
    waiting = [ident for ident, stack in stacks.items() if _waits(ident, stack, last_calls)]
    others = [
        ident
        for ident in stacks.keys() - waiting
        if ident == main or ident in last_calls or not _is_bystander(stacks[ident])
    ]
    may_go_on = bool(others) or any(waits.get(ident, (0, False))[1] for ident in waiting)
    may_be_waiting = polls.has_futures or any(
        _is_at_its_last_call(stack, last_calls.get(ident)) for ident, stack in stacks.items()
    )
    is_single = len(others) + len(waiting) == 1 and not is_any_backward_running()
    places: list[tuple[tuple[int, ...], Site, str, int]] = []
    for ident in dict.fromkeys([*[launched.thread for launched in calls[-1:]], main]):
        if ident in stacks and (site := read_site(stack := stacks[ident])).stack:
            # The thread that makes the calls matters most, unless it only serves the program.
            is_daemon = getattr(_listed.get(ident), "daemon", True)
            order = is_installed(site.where), is_daemon, len(places)
            places.append((order, site, _inside(stack, site.where), ident))
    sure = tuple(i for i in waiting if _is_in_its_last_call(i, stacks[i], last_calls.get(i)))
    threads = Threads((), "", tuple(waiting), may_go_on, may_be_waiting, is_single, (), sure)
    if not places:
        return threads
    _, site, inside, ident = min(places, key=lambda place: place[0])
    return threads._replace(
        lines=site.lines, inside=inside, library_lines=site.library_lines, handling=_handled(ident)
    )


def _stacks() -> dict[int, list[FrameType]]:
    """Each thread's frames, innermost first. A backward pass goes on top of its caller's."""
    # Not our own two frames. To hold those is a cycle, which keeps all the program's locals alive.
    tops = innermost_frames() | {threading.get_ident(): sys._getframe(2)}
    stacks = {ident: frames_from(frame) for ident, frame in tops.items()}
    for worker, caller in served.copy().items():
        if worker in stacks and caller in stacks and is_in_backward(stacks[caller][0]):
            stacks[caller] = stacks.pop(worker) + stacks[caller]
    return stacks


def _waits(ident: int, stack: list[FrameType], last_calls: dict[int, Launched]) -> bool:
    module = module_of(stack[0])
    if ident in last_calls and last_calls[ident].call.pattern == MEETING:
        return True
    if is_within(module, _WAITING_MODULES) and (ident in waits or module.endswith(".launch")):
        return True
    # DDP waits in C++, beneath the very line from which it has launched its call.
    return module.startswith("torch.") and _is_at_its_last_call(stack, last_calls.get(ident))


def _is_at_its_last_call(stack: list[FrameType], last: Launched | None) -> bool:
    """Whether a thread is still at the line of an asynchronous call, as when C++ waits for it."""
    if last is None or last.call.blocking:
        return False
    return read_site(stack).signature.hex() == last.call.stack


def _is_in_its_last_call(ident: int, stack: list[FrameType], last: Launched | None) -> bool:
    """For a thread that waits. It may do so for a call of a group that we do not watch."""
    if last is None:
        return False
    if read_site(stack).signature.hex() != last.call.stack:
        return ident in waits and not last.call.blocking
    return last.call.blocking or ident in waiting_since()


def _handled(ident: int) -> str:
    """The type of the exception that a thread is handling, as in a `finally`."""
    handled: Any = sys._current_exceptions().get(ident)
    error = handled[1] if isinstance(handled, tuple) else handled  # A tuple before Python 3.12.
    return type(error).__name__ if isinstance(error, Exception) else ""


def _is_bystander(stack: list[FrameType]) -> bool:
    modules = [name for name in map(module_of, reversed(stack)) if name != "threading"]
    if not modules or not is_within(modules[0], _BYSTANDERS):
        return False
    # The standard library's threads also run the program's tasks.
    is_standard = [name.partition(".")[0] in sys.stdlib_module_names for name in modules]
    return all(is_standard) or not is_standard[0]


def _inside(stack: Sequence[FrameType], where: str) -> str:
    """The function that the program's line has called, if that is a library's."""
    path = os.path.basename(where.rpartition(":")[0])
    own = (at for at, f in enumerate(stack) if os.path.basename(f.f_code.co_filename) == path)
    called = stack[: next(own, 0)]
    if not called or is_within(
        module_of(called[-1]), ("rankguard", "wrapt", "torch.distributed.c10d_logger")
    ):
        return ""
    return f"{module_of(called[-1])}.{called[-1].f_code.co_name}"
