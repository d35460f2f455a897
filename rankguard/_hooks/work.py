"""Hooks on `Work`, where a program learns that its call is complete."""

from __future__ import annotations

from threading import get_ident
from time import monotonic
from typing import Any

import torch
from torch.distributed import Work

from rankguard._base.signals import is_interruption
from rankguard._hooks.backward import callers, program_thread
from rankguard._hooks.listener import CallListener
from rankguard._hooks.patches import Patches
from rankguard._hooks.runtime import hide_from_dynamo, set_eval_frame, untraced
from rankguard._hooks.threads import means_lost_contact, polls, waits
from rankguard._logging.internal_errors import log_internal_error, log_internal_errors, reason_for
from rankguard._model import reasons

_c10d: Any = torch._C._distributed_c10d

# Torch's own methods, for our own use.
raw_wait: Any = Work.wait
raw_is_completed: Any = Work.is_completed
raw_get_future: Any = Work.get_future

# What `Work.wait(timeout)` itself says. A backend that gives a call up has other words.
_WAIT_TIMED_OUT = "Operation timed out!"

# After one of these the program can learn of completion without our seeing it.
_SIDE_DOORS = ("get_future", "get_future_result", "result", "synchronize", "block_current_stream")


def install_work_hooks(patches: Patches, listener: CallListener) -> None:
    inner_wait: Any = Work.wait
    inner_is_completed: Any = Work.is_completed

    def completed(work: Any, waited: bool) -> None:
        try:
            listener.completed(work, waited)
        except BaseException as error:
            cut_short(work, error)

    def cut_short(work: Any, error: BaseException) -> None:
        listener.lost(work, reason_for(error))
        log_internal_error(error)

    def escaped(work: Any) -> None:
        polls.has_futures = True
        with log_internal_errors:
            listener.lost(work, reasons.FUTURE)

    # pybind tells a subclass's `super().wait()` from a fresh call by the name of the calling
    # frame and its `self`, so these two cannot go through `untraced`.
    def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
        tracer, waited, thread = set_eval_frame(None), False, 0
        try:
            thread = program_thread() if callers else get_ident()
            since, has_timeout = waits[thread] = monotonic(), bool(args or kwargs)
            listener.wait_starting(thread)
            result = inner_wait(self, *args, **kwargs)
            waited = True
            waits.pop(thread, None)
            listener.wait_ended(thread, since)
            listener.completed(self, True, has_timeout)
        except BaseException as error:
            if waited or is_interruption(error):  # The program may now reuse the output unseen.
                cut_short(self, error)
            else:
                with log_internal_errors:
                    # Otherwise only this wait timed out, though the call may have ended since.
                    if _WAIT_TIMED_OUT not in str(error) and inner_is_completed(self):
                        listener.lost(self, reasons.FAILED)
                        if means_lost_contact(error):
                            listener.lost_contact()
                raise
        finally:
            set_eval_frame(tracer)
            waits.pop(thread, None)
        return result

    def is_completed(self: Any) -> Any:
        done = inner_is_completed(self)
        if done:
            seen_complete(self, waited=False)
        else:
            seen_poll()
        return done

    def side_door(inner: Any) -> Any:
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            result = inner(self, *args, **kwargs)
            seen_escape(self)
            return result

        method.__code__ = method.__code__.replace(co_name=inner.__name__)
        return hide_from_dynamo(method)

    seen_complete, seen_escape = untraced(completed), untraced(escaped)
    seen_poll = untraced(polls.note)
    patches.replace(Work, "wait", hide_from_dynamo(wait))
    patches.replace(Work, "is_completed", hide_from_dynamo(is_completed))
    for name in _SIDE_DOORS:
        if hasattr(Work, name):
            patches.replace(Work, name, side_door(getattr(Work, name)))


def has_succeeded(work: Any) -> bool:
    """For a backend whose wait does nothing once the call is complete."""
    try:
        return bool(raw_is_completed(work) and raw_wait(work))
    except RuntimeError as error:
        if is_interruption(error):
            raise
        return False


def finished_work() -> Any:
    """A Work that is complete, and holds no tensor."""
    future: torch.futures.Future[None] = torch.futures.Future()
    future.set_result(None)
    return _c10d._create_work_from_future(future)


def functional_calls_in_flight() -> int:
    """How many Works are parked in C++, waiting for their `wait_tensor`."""
    return int(_c10d._get_work_registry_size())
