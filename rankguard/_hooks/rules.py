"""Which backend is which, and what is known of the way that its calls complete."""

from __future__ import annotations

import inspect
import os
from typing import Any, NamedTuple

import torch

FAKE, GLOO, RECONFIGURABLE = "fake", "gloo", "a reconfigurable "

_c10d: Any = torch._C._distributed_c10d


class Rules(NamedTuple):
    """Any backend's calls can be paired. To read their outputs takes knowing when they are done."""

    checks_slots: bool = False
    # Its asynchronous calls run in order on a stream of its own, and a wait joins that stream.
    on_stream: bool = False
    # A Work's future joins that stream too, and neither blocks the host nor frees the inputs.
    has_futures: bool = False
    matches_tags: bool = False  # A receive takes only a message with its tag.


_RULES = {
    GLOO: Rules(checks_slots=True, matches_tags=True),
    "mpi": Rules(checks_slots=True, matches_tags=True),
    "nccl": Rules(checks_slots=True, on_stream=True, has_futures=True),
    "torchcomms nccl": Rules(checks_slots=True, on_stream=True),
    "xccl": Rules(checks_slots=True, on_stream=True),
}


def rules_for(kind: str) -> Rules:
    return _RULES.get(kind, Rules())


def waits_block_the_host(kind: str) -> bool:
    """For a backend on a stream. A timeout then reaches the program as an exception."""
    return _variable(kind, "BLOCKING_WAIT") in ("1", "y", "yes", "t", "true")


def aborts_at_timeout(kind: str) -> bool:
    """Whether the backend's watchdog ends the process, with no exception and no exit handler."""
    is_handled = _variable(kind, "ASYNC_ERROR_HANDLING") not in ("0", "2")
    return rules_for(kind).on_stream and is_handled and not waits_block_the_host(kind)


def _variable(kind: str, name: str) -> str:
    """Torch still reads the older name, which has no prefix."""
    name = f"{kind.upper()}_{name}"
    return os.environ.get(f"TORCH_{name}", os.environ.get(name, "")).lower()


def kind_of(backend: Any) -> str:
    """The backend's name, in words that tell it from another implementation of that name."""
    cls = type(backend)
    if "FakeProcessGroup" in cls.__name__:
        return FAKE
    kind = str(backend.name()).lower()
    if isinstance(backend, _c10d.ProcessGroupGloo):
        kind = GLOO
    elif cls.__name__.endswith("BackendWrapper"):
        kind = f"torchcomms {kind}"
    elif inspect.isfunction(cls.__init__):  # Its Work may have a `wait` that our hook does not see.
        kind = f"{kind} in Python"
    elif kind.startswith("nccl"):  # Torch has several, and on ROCm each is RCCL.
        kind = "nccl"
    elif kind == GLOO:
        kind = "another gloo"
    # The members of such a group can change without our seeing it.
    return RECONFIGURABLE + kind if option_of(backend, "enable_reconfigure") else kind


def option_of(backend: Any, name: str) -> Any:
    """None if the backend has no such option."""
    try:
        return getattr(backend.options, name, None)
    except (AttributeError, RuntimeError):
        return None
