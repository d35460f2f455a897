"""What a program's ranks produce, written down for `rankguard chaos` to compare."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import sys
from collections import deque
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from rankguard._settings import OBSERVE_VARIABLE

STDOUT_FILE = "stdout"

# The process that started a job, and its rank there. A forked child is not that rank.
_rank_of: dict[int, int] = {}


def observe(name: str, value: object) -> None:
    """Give `rankguard chaos` a result to compare between runs. It does nothing at other times.

    `value` is a tensor, array, number or string, or any nesting of them in lists, tuples, sets,
    dicts and dataclasses.
    """
    if os.environ.get(OBSERVE_VARIABLE):
        _write({"name": str(name), "value": _encode(value)})


def start_observing(rank: int) -> None:
    """Also keep what this rank prints, because a shared stdout does not say who printed what."""
    if not os.environ.get(OBSERVE_VARIABLE):
        return
    import wrapt

    class Recorder(wrapt.ObjectProxy):  # type: ignore[type-arg]
        def write(self, text: str) -> Any:
            if os.getpid() not in _rank_of:
                return self.__wrapped__.write(text)
            _write({"printed": text})
            # In the search's own file, this would only interleave with the other ranks' text.
            return len(text) if _is_the_searchs(self.__wrapped__) else self.__wrapped__.write(text)

    if not _rank_of:
        with contextlib.suppress(AttributeError):
            # Whole lines, so that the ranks' output interleaves only between lines.
            sys.stdout.reconfigure(line_buffering=True, write_through=False)  # type: ignore[union-attr]
        sys.stdout = Recorder(sys.stdout)
    _rank_of[os.getpid()] = rank


def _is_the_searchs(stream: Any) -> bool:
    with contextlib.suppress(AttributeError, KeyError, OSError):
        kept = os.stat(os.path.join(os.environ[OBSERVE_VARIABLE], STDOUT_FILE))
        return os.path.samestat(os.fstat(stream.fileno()), kept)
    return False


def _write(record: dict[str, Any]) -> None:
    rank = _rank_of.get(os.getpid(), os.environ.get("RANK", "none"))
    path = os.path.join(os.environ[OBSERVE_VARIABLE], f"{rank}.observed")
    with open(path, "a") as file:
        file.write(json.dumps(record) + "\n")


def _encode(value: Any) -> Any:
    """As JSON. Every container becomes a dict with one key, which says how to compare it."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, complex):
        return {"items": [value.real, value.imag]}
    if hasattr(value, "dtype") and hasattr(value, "tolist"):
        local = value.to_local() if hasattr(value, "to_local") else value
        local = local.to_dense() if hasattr(local, "to_dense") else local
        flat = local.reshape(-1).tolist()
        if flat and isinstance(flat[0], complex):
            flat = [part for number in flat for part in (number.real, number.imag)]
        dtype = str(value.dtype).removeprefix("torch.")
        return {"array": {"dtype": dtype, "shape": list(local.shape), "values": flat}}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, SimpleNamespace):
        value = vars(value)
    if isinstance(value, Mapping):
        value = sorted(((repr(key), item) for key, item in value.items()), key=lambda kv: kv[0])
    elif isinstance(value, set | frozenset):
        value = sorted(value, key=repr)
    if isinstance(value, list | tuple | deque):
        return {"items": [_encode(item) for item in value]}
    text = repr(value)
    if not isinstance(value, bytes) and ("..." in text or " at 0x" in text):
        raise TypeError(
            f"rankguard.observe cannot compare a {type(value).__name__}, whose repr does not show"
            " its contents: pass its tensors, numbers and strings"
        )
    return text
