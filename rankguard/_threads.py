"""Our threads are not `threading.Thread`s: some programs join or count all of those."""

from __future__ import annotations

import threading
from typing import Any, cast


def stay_unlisted() -> None:
    """`logging` enters the calling thread in the list of `threading`, which fails to join it."""
    cast(Any, threading)._active.pop(threading.get_ident(), None)
