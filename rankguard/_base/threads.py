"""Our threads are not `threading.Thread`s: some programs join or count all of those."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, cast

_listed: dict[int, threading.Thread] = cast(Any, threading)._active


class _Joined(threading._DummyThread):
    def join(self, timeout: float | None = None) -> None:
        pass


@contextlib.contextmanager
def passed_over_by_joins() -> Iterator[None]:
    """To log from one of ours lists it in `threading`, as a thread whose `join` raises."""
    if threading.get_ident() in _listed:
        yield
        return
    _Joined()
    try:
        yield
    finally:
        stay_unlisted()


def stay_unlisted() -> None:
    _listed.pop(threading.get_ident(), None)
