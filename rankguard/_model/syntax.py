"""How a setting's value is written, in a variable, a keyword, an option or a file."""

from __future__ import annotations

import contextlib
import datetime
import math
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import field, fields
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

TRUE = ("1", "true", "yes", "on")
FALSE = ("0", "false", "no", "off")

_SECONDS_IN = {
    **dict.fromkeys(("ms", "millisecond", "milliseconds"), 1e-3),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600.0),
}
_AMOUNT = r"(\d+(?:\.\d+)?|\.\d+) *([a-z]+) *"
# A file's name or a line's, and then more that no comma sets apart.
_RUNS_ON = re.compile(r"\.py(:\d+)?[\s;]", re.IGNORECASE)


class SettingsError(ValueError):
    """A setting has a value that it cannot take."""


class Syntax(NamedTuple):
    """Without `help`, a setting has no option and no key in `pyproject.toml`."""

    parse: Callable[[Any], object]  # Its `ValueError` says what it takes.
    metavar: str = ""
    help: str = ""


def setting(default: T, parse: Callable[[Any], T], metavar: str = "", help: str = "") -> T:
    return field(default=default, metadata={"syntax": Syntax(parse, metavar, help)})


def syntax_of(settings: type) -> dict[str, Syntax]:
    return {each.name: each.metadata["syntax"] for each in fields(settings)}


def parse(source: str, value: object, parser: Callable[[Any], object]) -> Any:
    """None for a value that is unset or empty."""
    if value is None or not str(value).strip():
        return None
    try:
        return parser(value)
    except ValueError as expected:
        raise SettingsError(f"{source} is {value!r}, but takes {expected}") from None


def is_off(value: object) -> bool:
    return str(value).strip().lower() in FALSE


def choice(value: object, choices: tuple[str, ...], wording: str = "one of") -> str:
    word = str(value).strip().lower()
    if word not in choices:
        raise ValueError(f"{wording}: {', '.join(choices)}")
    return word


def boolean(value: object) -> bool:
    return choice(value, TRUE + FALSE) in TRUE


def integer(value: object) -> int:
    try:
        return int(str(value))
    except ValueError:
        raise ValueError("an integer") from None


def count(value: object) -> int:
    with contextlib.suppress(ValueError):
        if (number := int(str(value))) >= 0:
            return number
    raise ValueError("an integer of 0 or more")


def items(value: object) -> tuple[str, ...]:
    if isinstance(value, str) or not isinstance(value, Iterable):
        value = str(value).split(",")
    return tuple(filter(None, (str(item).strip() for item in value)))


def globs(value: object) -> tuple[str, ...]:
    """A path may have spaces in it, so only a comma can end a glob."""
    if any(map(_RUNS_ON.search, found := items(value))):
        raise ValueError("a list with commas between its items")
    return found


def seconds(value: object) -> float:
    if isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    text = str(value).strip().lower()
    with contextlib.suppress(KeyError, ValueError):
        if re.fullmatch(f"(?:{_AMOUNT})+", text):
            return sum(float(n) * _SECONDS_IN[unit] for n, unit in re.findall(_AMOUNT, text))
        if 0 <= (number := float(text)) < math.inf:
            return number
    raise ValueError("a number of seconds, or a time such as 30s, 5m or 1h30m")


def path(value: object) -> str | None:
    text = str(value).strip()
    if text.lower() in TRUE and not isinstance(value, os.PathLike):
        raise ValueError(f"a path, and is no switch: write ./{text} if that is the name")
    return None if is_off(text) else os.path.abspath(os.path.expanduser(text))
