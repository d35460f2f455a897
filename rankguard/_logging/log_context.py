"""The training step and the program's structlog context variables, copied at the moment of a call.

A copy is text: it cannot change, holds none of the program's objects, and shows its size. It has
the step if there is one, and then the variables as a JSON object if there are any.
"""

from __future__ import annotations

import datetime
import decimal
import enum
import importlib
import itertools
import json
import math
import numbers
import pathlib
import uuid
from collections.abc import Callable, Mapping
from contextvars import Context, copy_context
from functools import cache
from types import ModuleType
from typing import Any

from rankguard._base.signals import is_interruption

_MOST_VARIABLES = 32
_MOST_ITEMS = 16  # In one variable, however they are nested.
_LONGEST_TEXT = 200
_MOST_CHARACTERS = 2000
_CUT = "..."
_SCALARS = {str, int, float, bool, type(None)}
_WORDS = pathlib.PurePath, uuid.UUID, datetime.date, datetime.timedelta, decimal.Decimal

_last: tuple[dict[str, object], str] = {}, ""  # Most calls have the context of the one before.
_step = ""


def set_step(step: int | None) -> None:
    """From now on, copies have this step."""
    global _step
    _step = "" if step is None else str(step)


def current_step() -> int | None:
    return int(_step) if _step else None


def copy_log_context(outer: Context | None = None) -> str:
    """The step, and this thread's variables over those in `outer`."""
    global _last
    if outer is None and not copy_context():  # No variable of any kind is set.
        return _step
    read = load_structlog().contextvars.get_contextvars
    variables = read() if outer is None else outer.copy().run(read) | read()
    if not variables:
        return _step
    last, text = _last
    if variables.keys() != last.keys() or any(variables[name] is not last[name] for name in last):
        text = _encode(variables)
        if _SCALARS.issuperset(map(type, variables.values())) and _CUT not in text:
            _last = variables, text
    return _step + text


def decode_log_context(text: str) -> tuple[int | None, dict[str, Any]]:
    """The step and the variables in a copy."""
    step, brace, variables = text.partition("{")
    return int(step) if step else None, json.loads(brace + variables) if brace else {}


def in_log_context(
    variables: Mapping[str, object], function: Callable[..., object], *args: object
) -> None:
    """Call it with these variables bound and no others, for the host's processors."""
    context, structlog = copy_context(), load_structlog()
    context.run(structlog.contextvars.clear_contextvars)
    context.run(structlog.contextvars.bind_contextvars, **variables)
    context.run(function, *args)


@cache
def load_structlog() -> ModuleType:
    """The guard calls this when it hooks torch.

    Any sooner, and every process that inherits `RANKGUARD=1` would pay for the import. Any later,
    and it could delay an alert, or hang a worker that is forked meanwhile.
    """
    return importlib.import_module("structlog")


def _encode(variables: Mapping[str, object]) -> str:
    """Where there is too much, the longest give way: a step must not be lost to a config."""
    plain = {_cut(name): _plain(value, [_MOST_ITEMS]) for name, value in variables.items()}
    names = sorted(plain)
    if len(plain) > _MOST_VARIABLES or len(json.dumps(plain)) > _MOST_CHARACTERS:
        sizes = {name: len(json.dumps({name: value})) for name, value in plain.items()}
        shortest = sorted(names, key=sizes.__getitem__)[:_MOST_VARIABLES]
        room, names = _MOST_CHARACTERS, []
        for name in shortest:
            if sizes[name] > room:
                plain[name] = _CUT
            if (room := room - len(json.dumps({name: plain[name]}))) < 0:
                break
            names.append(name)
    left_out = {_CUT: f"{len(plain) - len(names)} more"} if len(names) < len(plain) else {}
    return json.dumps({name: plain[name] for name in sorted(names)} | left_out)


def _plain(value: Any, room: list[int]) -> Any:
    """Any other object is only named: its `repr` may wait for a GPU, or make a collective."""
    kind = type(value)  # A proxy answers `isinstance` with code of its own.
    try:
        if value is None or kind is bool:
            return value
        if issubclass(kind, enum.Enum):
            return _cut(str(value.name))
        if issubclass(kind, str):
            return _cut(value)
        if issubclass(kind, numbers.Integral):
            return int(value) if int(value).bit_length() <= 128 else "<int>"
        if issubclass(kind, numbers.Real):
            return float(value) if math.isfinite(value) else str(float(value))
        if issubclass(kind, _WORDS):
            return _cut(str(value))
        if issubclass(kind, dict):
            pairs = _first(value.items(), room)
            items = {str(_plain(key, room)): _plain(item, room) for key, item in pairs}
            return items | ({_CUT: _CUT} if len(pairs) < len(value) else {})
        if issubclass(kind, list | tuple | set | frozenset):
            first = _first(value, room)
            return [_plain(item, room) for item in first] + (
                [_CUT] if len(first) < len(value) else []
            )
    except Exception as error:  # A subclass's code, or another thread's change.
        if is_interruption(error):
            raise
    return f"<{_cut(kind.__name__)}>"


def _first(items: Any, room: list[int]) -> list[Any]:
    first = list(itertools.islice(items, room[0]))
    room[0] -= len(first)
    return first


def _cut(text: str) -> str:
    return text[:_LONGEST_TEXT] + (_CUT if len(text) > _LONGEST_TEXT else "")
