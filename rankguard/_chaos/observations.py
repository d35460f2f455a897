"""What a program's ranks produce, written down for `rankguard chaos` to compare."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import sys
from collections.abc import Mapping
from typing import Any

from rankguard._settings import OBSERVE_VARIABLE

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
            _write({"printed": text})
            return self.__wrapped__.write(text)

    if not _rank_of:
        with contextlib.suppress(AttributeError):
            # Whole lines, so that the ranks' output interleaves only between lines.
            sys.stdout.reconfigure(line_buffering=True, write_through=False)  # type: ignore[union-attr]
        sys.stdout = Recorder(sys.stdout)
    _rank_of[os.getpid()] = rank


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
        flat = local.reshape(-1).tolist()
        if flat and isinstance(flat[0], complex):
            flat = [part for number in flat for part in (number.real, number.imag)]
        dtype = str(value.dtype).removeprefix("torch.")
        return {"array": {"dtype": dtype, "shape": list(local.shape), "values": flat}}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        value = sorted(((repr(key), item) for key, item in value.items()), key=lambda kv: kv[0])
    elif isinstance(value, set | frozenset):
        value = sorted(value, key=repr)
    if isinstance(value, list | tuple):
        return {"items": [_encode(item) for item in value]}
    return repr(value)
