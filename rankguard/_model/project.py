"""`[tool.rankguard]` in `pyproject.toml`: defaults for the commands and the pytest plugin."""

from __future__ import annotations

import difflib
import math
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rankguard._model.settings import GATE_SYNTAX, SYNTAX, variable_for
from rankguard._model.syntax import SettingsError, Syntax, parse, seconds

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_SETTINGS = {name: syntax for name, syntax in (SYNTAX | GATE_SYNTAX).items() if syntax.help}
_ALIASES = {"seed": "chaos_seed", "sites": "chaos_sites"}  # As `rankguard chaos` names them.
_OPTIONS = "ranks", "timeout", "tolerance"  # These have no variable.
_NAMES = {name.replace("_", "-"): name for name in (*_SETTINGS, *_OPTIONS)} | _ALIASES
_PATHS = "DIR", "FILE"
# By metavar. Any other takes a string.
_TYPES: dict[str, tuple[tuple[type, ...], str]] = {
    "BOOL": ((bool,), "true or false"),
    "N": ((int,), "an integer"),
    "SECONDS": ((int, float, str), 'a number, or a time such as "30s"'),
    "LIST": ((list, str), "a list of strings"),
    "GLOBS": ((list, str), "a list of strings"),
}


@dataclass
class Defaults:
    variables: dict[str, str] = field(default_factory=dict)  # Only those that are not set.
    options: dict[str, float] = field(default_factory=dict)


def project_defaults(folder: Path) -> Defaults:
    """From the nearest file with such a table, up to the checkout's root. May raise."""
    for parent in (folder, *folder.parents):
        if (table := _table_in(path := parent / "pyproject.toml")) is not None:
            return _defaults_from(table, path)
        if os.path.exists(parent / ".git"):
            break
    return Defaults()


def _table_in(path: Path) -> dict[str, Any] | None:
    data = path.read_bytes() if os.path.isfile(path) else b""
    if b"rankguard" not in data.replace(b"\0", b""):  # Whatever is wrong with it is not ours.
        return None
    try:
        tools = tomllib.loads(data.decode("utf-8-sig")).get("tool")
    except UnicodeDecodeError:
        raise SettingsError(f"{path} is not UTF-8, as TOML must be") from None
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"{path} is not valid TOML: {error}") from None
    table = tools.get("rankguard") if isinstance(tools, dict) else None
    if not isinstance(table, dict | None):
        raise SettingsError(f"{path}: tool.rankguard is {table!r}, but must be a table")
    return table


def _defaults_from(table: dict[str, Any], path: Path) -> Defaults:
    defaults = Defaults()
    for key, value in table.items():
        if key not in _NAMES:
            nearest = difflib.get_close_matches(key.lower(), _NAMES, 1, cutoff=0)[0]
            raise SettingsError(
                f"{path}: [tool.rankguard] has no key {key!r}. Did you mean {nearest}?"
            )
        name, source = _NAMES[key], f"{path}: [tool.rankguard] {key}"
        if name == "timeout" and isinstance(value, str):
            value = parse(source, value, seconds)
        if name in _OPTIONS:
            defaults.options[name] = _number(source, value, is_ranks=name == "ranks")
            continue
        text = _as_variable(source, value, _SETTINGS[name], path.parent)
        if not os.environ.get(variable_for(name), "").strip():
            defaults.variables[variable_for(name)] = text
    return defaults


def _as_variable(source: str, value: Any, syntax: Syntax, folder: Path) -> str:
    types, wording = _TYPES.get(syntax.metavar, ((str,), "a string"))
    if syntax.metavar == "MODE" or (syntax.metavar in _PATHS and value is False):
        types += (bool,)
    items = value if isinstance(value, list) else []
    if type(value) not in types or not all(type(item) is str for item in items):
        raise SettingsError(f"{source} is {value!r}, but takes {wording}")
    text = ",".join(items) if isinstance(value, list) else str(value).strip()
    if parse(source, text, syntax.parse) is not None and syntax.metavar in _PATHS:
        return str(folder / os.path.expanduser(text))
    return text


def _number(source: str, value: Any, is_ranks: bool) -> float:
    if is_ranks and not (type(value) is int and value > 1):
        raise SettingsError(f"{source} is {value!r}, but takes an integer of 2 or more")
    if not (type(value) in (int, float) and 0 < value < math.inf):
        raise SettingsError(f"{source} is {value!r}, but takes a positive number")
    return value  # type: ignore[no-any-return]
