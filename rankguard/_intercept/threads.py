"""What this process's Python threads are doing, as another thread can see it."""

from __future__ import annotations

import os
import re
import sys
import threading
from collections.abc import Sequence
from types import FrameType
from typing import Any, cast

from rankguard._description import Launched, Threads
from rankguard._intercept.backward import is_in_backward, served
from rankguard._intercept.sites import frames_from, is_within, module_of, read_site
from rankguard._site import is_installed

# For each thread in `Work.wait` or `wait_tensor`: since when, and whether it gave a timeout.
waits: dict[int, tuple[float, bool]] = {}

_WAITING_MODULES = ("rankguard._intercept.work", "rankguard._intercept.launch", "torch._ops")
# Threads that run only these serve the program, and never make a collective.
_BYSTANDERS = (
    "concurrent.futures",
    "execnet",
    "logging",
    "mlflow",
    "multiprocessing",
    "rankguard._audit",
    "rankguard._reporting.callbacks",
    "sentry_sdk",
    "tensorboard",
    "tensorboardX",
    "torch._inductor",
    "torch.utils.data",
    "tqdm",
    "wandb",
)
_LOST_CONTACT = re.compile(r"tim(ed )?out|connection|socket|transport|remote", re.IGNORECASE)

_listed: dict[int, threading.Thread] = cast(Any, threading)._active


def means_lost_contact(error: BaseException | None) -> bool:
    """Whether a call failed for lack of a peer or of time, and not over its own arguments."""
    return isinstance(error, RuntimeError) and bool(_LOST_CONTACT.search(str(error)[:1000]))


def read_threads(calls: Sequence[Launched]) -> Threads:
    """`calls` are the process's latest, oldest first."""
    last_calls = {launched.thread: launched for launched in calls}
    stacks, main = _stacks(), threading.main_thread().ident
    waiting = [ident for ident, stack in stacks.items() if _waits(ident, stack, last_calls)]
    may_go_on = any(waits.get(ident, (0, False))[1] for ident in waiting) or any(
        ident == main or ident in last_calls or not _is_bystander(stacks[ident])
        for ident in stacks.keys() - waiting
    )
    places: list[tuple[tuple[int, ...], tuple[str, ...], str]] = []
    for ident in dict.fromkeys([*[launched.thread for launched in calls[-1:]], main]):
        if ident in stacks and (site := read_site(stack := stacks[ident])).stack:
            # The thread that makes the calls matters most, unless it only serves the program.
            is_daemon = getattr(_listed.get(ident), "daemon", True)
            order = is_installed(site.where), is_daemon, len(places)
            places.append((order, site.lines, _inside(stack, site.where)))
    _, lines, inside = min(places, default=((), (), ""))
    return Threads(lines, inside, tuple(waiting), may_go_on)


def _stacks() -> dict[int, list[FrameType]]:
    """Each thread's frames, innermost first. A backward pass goes on top of its caller's."""
    stacks = {ident: frames_from(frame) for ident, frame in sys._current_frames().items()}
    for worker, caller in served.copy().items():
        if worker in stacks and caller in stacks and is_in_backward(stacks[caller][0]):
            stacks[caller] = stacks.pop(worker) + stacks[caller]
    return stacks


def _waits(ident: int, stack: list[FrameType], last_calls: dict[int, Launched]) -> bool:
    module = module_of(stack[0])
    if is_within(module, _WAITING_MODULES) and (ident in waits or module.endswith(".launch")):
        return True
    # DDP waits in C++, beneath the very line from which it has launched its call.
    if (
        ident not in last_calls
        or last_calls[ident].call.blocking
        or not module.startswith("torch.")
    ):
        return False
    return read_site(stack).signature.hex() == last_calls[ident].call.stack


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
