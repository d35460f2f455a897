"""Counts the calls that never reach the dispatcher: on a Python group or a raw backend."""

from __future__ import annotations

import re
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch.distributed import ProcessGroup

from rankguard._hooks.backends import unwrapped
from rankguard._hooks.backward import circumstances_of_call
from rankguard._hooks.launch import Launch
from rankguard._hooks.listener import CallListener
from rankguard._hooks.ops import OPS, OPS_WITHOUT_SLOTS
from rankguard._hooks.patches import Patches
from rankguard._hooks.runtime import untraced
from rankguard._hooks.sites import find_site
from rankguard._logging.internal_errors import log_internal_errors
from rankguard._model import reasons
from rankguard._model.call import Call, Op, Route
from rankguard._model.context import holding, unguarded

_OP_OF_METHOD = {name: row.op for row in OPS.values() for name in row.methods}
_OP_OF_METHOD |= {name: op for op, name in OPS_WITHOUT_SLOTS.values() if name}

# A Python group often hands the call on to a raw backend. That is one call.
_counted = ContextVar("rankguard_bypass_counted", default=False)


def install_bypass_hooks(patches: Patches, listener: CallListener) -> None:
    def count(op: Op, inner: Any, group: Any, args: Any, kwargs: Any) -> Any:
        if not (_counted.get() or unguarded.get()):
            with log_internal_errors:
                listener.passed_through(op.name, group, find_site(), reasons.BYPASSED)
        with holding(_counted, True):
            return inner(*args, **kwargs)

    def watch_python_group(cls: Any) -> None:
        mixins = [base for base in cls.__mro__ if not issubclass(base, ProcessGroup)]
        for name, op in _OP_OF_METHOD.items():
            if any(name in vars(owner) for owner in (cls, *mixins)):
                patches.wrap(cls, name, partial(count, op))
        for subclass in cls.__subclasses__():
            watch_python_group(subclass)

    def counting(op: Op, inner: Any) -> Any:
        def numbered(*args: Any, **kwargs: Any) -> Any:
            launch = Launch(inner, args, kwargs, lambda work: work)
            try:
                call = Call(op, Route(op.pattern), None, torch.device("cpu"), "cpu", False)
                call.thread, call.label, call.context = circumstances_of_call()
                listener.raw_collective(call, unwrapped(args[0]), launch)
                return launch.results[0]
            except Exception as error:
                result = launch.finish(error)
                listener.missed_call(None)
                return result

        return untraced(lambda *args, **kwargs: count(op, numbered, args[0], args, kwargs))

    def telling(inner: Any) -> Any:
        def message(*args: Any, **kwargs: Any) -> Any:
            with log_internal_errors:
                listener.raw_message(unwrapped(args[0]))
            return inner(*args, **kwargs)

        return untraced(message)

    def init_subclass(cls: type, /, **kwargs: Any) -> None:
        super(ProcessGroup, cls).__init_subclass__(**kwargs)  # type: ignore[misc]
        watch_python_group(cls)

    for subclass in ProcessGroup.__subclasses__():
        watch_python_group(subclass)
    patches.replace(ProcessGroup, "__init_subclass__", classmethod(init_subclass))

    # A ProcessGroup calls its backend from C++, so only a direct call comes through these.
    c10d = torch._C._distributed_c10d
    for backend in (getattr(c10d, n) for n in dir(c10d) if re.match("_?ProcessGroup", n)):
        if backend is not ProcessGroup:
            for name, op in _OP_OF_METHOD.items():
                if hasattr(backend, name):
                    patches.replace(backend, name, counting(op, getattr(backend, name)))
            for name in ("send", "recv", "recv_anysource"):
                if hasattr(backend, name):
                    patches.replace(backend, name, telling(getattr(backend, name)))
