"""Keeps the warnings of our own work from the program."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def muted(category: type[Warning]) -> Iterator[None]:
    """Unlike `catch_warnings`, it does not make Python forget which warnings it has shown."""
    filters: Any = warnings.filters
    filters.insert(0, ignore := ("ignore", None, category, None, 0))
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # Another thread may have reset the filters.
            filters.remove(ignore)
