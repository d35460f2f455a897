"""The settings. Each field of `Settings` is a variable, a keyword of `enable()` and an option."""

from __future__ import annotations

import contextlib
import difflib
import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

from rankguard._finding import KINDS, RESULT_KINDS
from rankguard._site import Site

T = TypeVar("T")

ACTIONS = ("log", "raise", "repair")
FAMILIES = ("gather", "scatter", "all_to_all", "reduce_scatter")
LOG_FORMATS = ("text", "json")
CHAOS_MODES = ("off", "fuzz", "drill")
MAX_BATCH = 100_000
# `rankguard chaos` and `rankguard compare` name a folder here for what the command puts out.
OBSERVE_VARIABLE = "RANKGUARD_OBSERVE"
# `rankguard compare` says here what to change in this run, if anything.
COMPARE_VARIABLE = "RANKGUARD_COMPARE"

_TRUE = ("1", "true", "yes", "on")
_FALSE = ("0", "false", "no", "off")


class SettingsError(ValueError):
    """A setting has a value that it cannot take."""


def _choice(value: object, choices: tuple[str, ...], wording: str = "one of") -> str:
    word = str(value).strip().lower()
    if word not in choices:
        raise ValueError(f"{wording}: {', '.join(choices)}")
    return word


def _boolean(value: object) -> bool:
    return _choice(value, _TRUE + _FALSE) in _TRUE


def _integer(value: object) -> int:
    try:
        return int(str(value))
    except ValueError:
        raise ValueError("an integer") from None


def _items(value: object) -> tuple[str, ...]:
    if isinstance(value, str) or not isinstance(value, Iterable):
        value = str(value).split(",")
    return tuple(filter(None, (str(item).strip() for item in value)))


def _ops(value: object) -> tuple[str, ...]:
    chosen = {_choice(item, FAMILIES, "any of") for item in _items(value) or [""]}
    return tuple(family for family in FAMILIES if family in chosen)


def _ignore(value: object) -> tuple[str, ...]:
    wording = "KIND or KIND:SITE_GLOB, where KIND is one of"
    rules = (item.partition(":") for item in _items(value))
    return tuple(
        _choice(kind, KINDS + RESULT_KINDS, wording) + colon + glob.strip()
        for kind, colon, glob in rules
    )


def _batch(value: object) -> int:
    text = str(value).strip()
    if not (text.isdecimal() and 1 <= int(text) <= MAX_BATCH):
        raise ValueError(f"an integer from 1 to {MAX_BATCH}")
    return int(text)


def _seconds(value: object) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (seconds := float(str(value))) < math.inf:
            return seconds
    raise ValueError("a number of seconds, or 0 for never")


def _chaos(value: object) -> str:
    aliases = dict.fromkeys(_TRUE, "fuzz") | dict.fromkeys(_FALSE, "off")
    return aliases.get(str(value).strip().lower()) or _choice(value, CHAOS_MODES)


def _folder(value: object) -> str | None:
    text = str(value).strip()
    return None if text.lower() in _FALSE else os.path.abspath(os.path.expanduser(text))


class Syntax(NamedTuple):
    """How a setting is written. Without `help`, `rankguard run` has no option for it."""

    parse: Callable[[Any], object]
    metavar: str = ""
    help: str = ""


def _setting(default: T, parse: Callable[[Any], T], metavar: str = "", help: str = "") -> T:
    return field(default=default, metadata={"syntax": Syntax(parse, metavar, help)})


@dataclass(frozen=True)
class Settings:
    action: str = _setting(
        "log",
        partial(_choice, choices=ACTIONS),
        "ACTION",
        "on an error: log (the default), raise or repair",
    )
    ops: tuple[str, ...] = _setting(
        FAMILIES, _ops, "LIST", f"the families to check, of {', '.join(FAMILIES)} (default: all)"
    )
    ignore: tuple[str, ...] = _setting(
        (), _ignore, "LIST", "findings to count but not report, each KIND or KIND:SITE_GLOB"
    )
    log_format: str = _setting(
        "text", partial(_choice, choices=LOG_FORMATS), "FORMAT", "text (the default) or json"
    )
    report: str | None = _setting(None, _folder, "DIR", "keep the report files in this folder")
    batch: int = _setting(1, _batch, "N", "wait for verdicts once in N calls (default: 1)")
    stall: float | None = _setting(
        None, _seconds, "SECONDS", "explain a wait after this long, or 0 for never (default: 60)"
    )
    on_hang: str = _setting(
        "log",
        partial(_choice, choices=("log", "exit")),
        "ACTION",
        "once a wait is hopeless: log (the default) or exit",
    )
    deep: bool = _setting(False, _boolean, "BOOL", "also look for silent mistakes, at some cost")
    store: str | None = _setting(
        None, _folder, "DIR", "for MPI, which has no store: a shared folder for this job alone"
    )
    chaos: str = _setting("off", _chaos, "MODE", "off (the default), fuzz or drill")
    chaos_seed: int | None = _setting(None, _integer, "N", "the seed for chaos (default: random)")
    chaos_sites: tuple[str, ...] = _setting(
        (), _items, "GLOBS", "the sites for chaos; !GLOB excludes"
    )
    accelerator_path: bool = _setting(False, _boolean)

    @cached_property
    def waits_at_each_call(self) -> bool:
        return self.action != "log" and self.batch == 1

    @property
    def chaos_plan(self) -> tuple[object, ...]:
        return self.chaos, self.chaos_seed, self.chaos_sites

    def ignores(self, kind: str, site: Site) -> bool:
        return is_ignored(kind, site, self.ignore)


def is_ignored(kind: str, site: Site, rules: Iterable[str]) -> bool:
    parts = (rule.partition(":") for rule in rules)
    return any(name == kind and (not glob or site.matches(glob)) for name, _, glob in parts)


SYNTAX: dict[str, Syntax] = {f.name: f.metadata["syntax"] for f in fields(Settings)}


def variable_for(name: str) -> str:
    return f"RANKGUARD_{name.upper()}"


def load_settings(keywords: Mapping[str, object]) -> Settings:
    """Read the environment, with `keywords` taking precedence."""
    _parse("RANKGUARD", os.environ.get("RANKGUARD"), _boolean)
    values = {}
    for name, (parser, _, _) in SYNTAX.items():
        source = variable_for(name)
        if name in keywords:
            value = _parse(f"{name} ({source})", keywords[name], parser)
        else:
            value = _parse(source, os.environ.get(source), parser)
        if value is not None:
            values[name] = value
    settings = Settings(**values)
    if settings.batch > 1 and settings.action == "repair":
        raise SettingsError(
            f"RANKGUARD_BATCH={settings.batch} excludes RANKGUARD_ACTION=repair, because the"
            " verdict comes after the data is used: choose a batch of 1, or log or raise"
        )
    return settings


def switched_off() -> bool:
    return os.environ.get("RANKGUARD", "").strip().lower() in _FALSE


def unknown_variable_warnings() -> list[str]:
    known = [*map(variable_for, SYNTAX), OBSERVE_VARIABLE, COMPARE_VARIABLE]
    return [
        f"{name} is not a setting and has no effect. Did you mean"
        f" {difflib.get_close_matches(name.upper(), known, 1, cutoff=0)[0]}?"
        for name in sorted(os.environ)
        if name.startswith("RANKGUARD_") and name not in known
    ]


def _parse(source: str, value: object, parser: Callable[[Any], object]) -> Any:
    if value is None or not str(value).strip():
        return None
    try:
        return parser(value)
    except ValueError as expected:
        raise SettingsError(f"{source} is {value!r}, but takes {expected}") from None
