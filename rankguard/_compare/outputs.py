"""Records what a program saves and prints.

These hooks go in before the program's first import, and so cannot use wrapt.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from rankguard._base.signals import is_interruption
from rankguard._base.startup import when_imported
from rankguard._model.site import Site
from rankguard._runs.callers import find_caller
from rankguard._runs.observations import PRINTED, record
from rankguard._runs.values import Omitted

SAVED, DUMPED = "saved", "written as JSON"

# By module and function: from the call's arguments, the value and the file.
_SAVERS: dict[str, dict[str, Callable[..., tuple[Any, Any]]]] = {
    "json": {"dump": lambda obj, fp, **_: (obj, fp), "dumps": lambda obj, **_: (obj, None)},
    "pickle": {"dump": lambda obj, file, *_, **__: (obj, file)},
    "torch": {"save": lambda obj, f, *_, **__: (obj, f)},
    "numpy": {
        "save": lambda file, arr, *_, **__: (arr, file),
        "savetxt": lambda fname, X, *_, **__: (X, fname),
        "savez": lambda file, *arrays, **named: (dict(enumerate(arrays)) | named, file),
    },
}
_SAVERS["numpy"]["savez_compressed"] = _SAVERS["numpy"]["savez"]


def install_output_hooks() -> None:
    for module in _SAVERS:
        if module in ("json", "pickle"):
            __import__(module)
        when_imported(module, partial(_hook_savers, module))
    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) is not None:
            stream.write = _recording(stream.write, partial(_record_text, name))


def _hook_savers(module: str) -> None:
    for name, arguments in _SAVERS[module].items():
        verb = DUMPED if name == "dumps" else SAVED
        hook = _recording(getattr(sys.modules[module], name), partial(_record, verb, arguments))
        hook.__module__ = module  # So that it can still be pickled.
        setattr(sys.modules[module], name, hook)


def _recording(function: Callable[..., Any], keep: Callable[..., None]) -> Callable[..., Any]:
    is_finalizing = sys.is_finalizing  # A `__del__` may print once the modules are gone.

    @wraps(function)
    def hook(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)  # First, so that bad arguments get the usual error.
        if not is_finalizing() and (site := find_caller()) is not None:
            keep(site, *args, **kwargs)
        return result

    return hook


def _record_text(stream: str, site: Site, text: str) -> None:
    record(PRINTED, stream, text, site)


def _record(
    verb: str, arguments: Callable[..., tuple[Any, Any]], site: Site, /, *args: Any, **kwargs: Any
) -> None:
    if verb == DUMPED and site.via is not None:  # Libraries make JSON for themselves all the time.
        return
    name = ""
    try:
        value, file = arguments(*args, **kwargs)
        path = file if isinstance(file, os.PathLike) else getattr(file, "name", file)
        if isinstance(path, str | os.PathLike):
            name = os.path.splitext(os.path.basename(path))[0]
        record(verb, name, value, site)
    except Exception as error:  # As for a value that contains itself, or a tensor with no data.
        if is_interruption(error):
            raise
        record(verb, name, Omitted(f"reading it raised {type(error).__name__}"), site)
