"""The settings. Each field of `Settings` is a variable, a keyword of `enable()` and an option."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from rankguard._model import notice
from rankguard._model.finding import GRADIENT_KINDS, KINDS, RESULT_KINDS
from rankguard._model.site import Site
from rankguard._model.syntax import (
    FALSE,
    TRUE,
    SettingsError,
    boolean,
    choice,
    count,
    globs,
    integer,
    is_off,
    items,
    parse,
    path,
    seconds,
    setting,
    syntax_of,
)

ACTIONS = ("log", "raise", "repair")
FAMILIES = ("gather", "scatter", "all_to_all", "reduce_scatter")
LOG_FORMATS = ("text", "json")
CHAOS_MODES = ("off", "fuzz", "drill")
MAX_BATCH = 100_000
# `rankguard chaos` and `rankguard compare` name a folder here for what the command puts out.
OBSERVE_VARIABLE = "RANKGUARD_OBSERVE"
# `rankguard compare` says here what to change in this run, if anything.
COMPARE_VARIABLE = "RANKGUARD_COMPARE"
# With `--gradients` it names a folder here instead, for this run's trial and readings.
GRADIENTS_VARIABLE = "RANKGUARD_GRADIENTS"
_FROM_COMMANDS = OBSERVE_VARIABLE, COMPARE_VARIABLE, GRADIENTS_VARIABLE

_IGNORABLE = KINDS + notice.IGNORABLE + RESULT_KINDS + GRADIENT_KINDS
# A second rule, where a space or a semicolon stands in place of the comma.
_LATER_KIND = re.compile(rf"[^:\s][\s;]+({'|'.join(_IGNORABLE)})(?![^:\s;])", re.I)


def _ops(value: object) -> tuple[str, ...]:
    chosen = {choice(item, FAMILIES, "any of") for item in items(value) or [""]}
    return tuple(family for family in FAMILIES if family in chosen)


def _ignore(value: object) -> tuple[str, ...]:
    wording = "KIND or KIND:SITE_GLOB, where KIND is one of"
    if any(map(_LATER_KIND.search, rules := globs(value))):
        raise ValueError("a list with commas between its items")
    return tuple(
        choice(kind, _IGNORABLE, wording) + colon + glob.strip()
        for kind, colon, glob in (rule.partition(":") for rule in rules)
    )


def _batch(value: object) -> int:
    text = str(value).strip()
    if not (text.isdecimal() and 1 <= int(text) <= MAX_BATCH):
        raise ValueError(f"an integer from 1 to {MAX_BATCH}")
    return int(text)


def _chaos(value: object) -> str:
    aliases = dict.fromkeys(TRUE, "fuzz") | dict.fromkeys(FALSE, "off")
    return aliases.get(str(value).strip().lower()) or choice(value, CHAOS_MODES)


@dataclass(frozen=True)
class Settings:
    action: str = setting(
        "log",
        partial(choice, choices=ACTIONS),
        "ACTION",
        "on an error: log (the default), raise or repair",
    )
    ops: tuple[str, ...] = setting(
        FAMILIES, _ops, "LIST", f"the families to check, of {', '.join(FAMILIES)} (default: all)"
    )
    ignore: tuple[str, ...] = setting(
        (), _ignore, "LIST", "findings to count but not report, each KIND or KIND:SITE_GLOB"
    )
    log_format: str = setting(
        "text", partial(choice, choices=LOG_FORMATS), "FORMAT", "text (the default) or json"
    )
    report: str | None = setting(None, path, "DIR", "keep the report files in this folder")
    batch: int = setting(1, _batch, "N", "wait for verdicts once in N calls (default: 1)")
    stall: float | None = setting(
        None, seconds, "SECONDS", "explain a wait after this long, or 0 for never (default: 60)"
    )
    on_hang: str = setting(
        "log",
        partial(choice, choices=("log", "exit")),
        "ACTION",
        "once a wait is hopeless: exit (the default here) or log",
    )
    deep: bool = setting(False, boolean, "BOOL", "also look for silent mistakes, at some cost")
    store: str | None = setting(
        None, path, "DIR", "for MPI, which has no store: a shared folder for this job alone"
    )
    chaos: str = setting("off", _chaos, "MODE", "off (the default), fuzz or drill")
    chaos_seed: int | None = setting(None, integer, "N", "the seed for chaos (default: random)")
    chaos_sites: tuple[str, ...] = setting(
        (), globs, "GLOBS", "the sites for chaos; !GLOB excludes"
    )
    accelerator_path: bool = setting(False, boolean)

    @cached_property
    def waits_at_each_call(self) -> bool:
        return self.action != "log" and self.batch == 1

    @property
    def chaos_plan(self) -> tuple[object, ...]:
        return self.chaos, self.chaos_seed, self.chaos_sites

    def ignores(self, kind: str, site: Site) -> bool:
        return is_ignored(kind, site, self.ignore)


@dataclass(frozen=True)
class Gate:
    """What a merged report must show to pass, and its form. A job never reads these."""

    strict: bool = setting(False, boolean, "BOOL", "exit 1 for a warning too")
    require_complete: bool = setting(
        False, boolean, "BOOL", "exit 2 if a rank is missing or unfinished, or its file is damaged"
    )
    min_verified: int = setting(0, count, "N", "exit 2 if fewer calls were verified or paired")
    format: str = setting(
        "text",
        partial(choice, choices=("text", "json", "github", "junit")),
        "FORMAT",
        "text (the default), json, junit, or github for workflow annotations",
    )
    html: str | None = setting(None, path, "FILE", "also write the report as one page")


def is_ignored(kind: str, site: Site, rules: Iterable[str]) -> bool:
    parts = (rule.partition(":") for rule in rules)
    return any(name == kind and (not glob or site.matches(glob)) for name, _, glob in parts)


SYNTAX, GATE_SYNTAX = syntax_of(Settings), syntax_of(Gate)


def variable_for(name: str) -> str:
    return f"RANKGUARD_{name.upper()}"


def option_for(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def load_setting(name: str, given: Mapping[str, object], called: str | None = None) -> Any:
    """One setting's value, or None. What is `given` beats its variable."""
    variable, parser = variable_for(name), (SYNTAX | GATE_SYNTAX)[name].parse
    if given.get(name) is None:
        return parse(variable, os.environ.get(variable), parser)
    return parse(f"{called or name} ({variable})", given[name], parser)


def load_gate(options: Mapping[str, object]) -> Gate:
    for name, value in options.items():
        if value == "":  # As from a variable that CI forgot to set. It must not open the gate.
            raise SettingsError(f"{option_for(name)} is empty")
    values = {name: load_setting(name, options, option_for(name)) for name in GATE_SYNTAX}
    return Gate(**{name: value for name, value in values.items() if value is not None})


def load_settings(keywords: Mapping[str, object]) -> Settings:
    """Read the environment, with `keywords` taking precedence."""
    parse("RANKGUARD", os.environ.get("RANKGUARD"), boolean)
    values = {name: load_setting(name, keywords) for name in SYNTAX}
    settings = Settings(**{name: value for name, value in values.items() if value is not None})
    if settings.batch > 1 and settings.action == "repair":
        raise SettingsError(
            f"RANKGUARD_BATCH={settings.batch} excludes RANKGUARD_ACTION=repair, because the"
            " verdict comes after the data is used: choose a batch of 1, or log or raise"
        )
    return settings


def switched_off() -> bool:
    return is_off(os.environ.get("RANKGUARD", ""))


def unknown_variable_warnings() -> list[str]:
    known = [*map(variable_for, SYNTAX | GATE_SYNTAX), *_FROM_COMMANDS]
    return [
        f"{name} is not a setting and has no effect. Did you mean"
        f" {difflib.get_close_matches(name.upper(), known, 1, cutoff=0)[0]}?"
        for name in sorted(os.environ)
        if name.startswith("RANKGUARD_") and name not in known
    ]
