"""Waits for an import, without causing it."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec


def when_imported(module: str, callback: Callable[[], None]) -> None:
    if module in sys.modules:
        callback()
    else:
        sys.meta_path.insert(0, _HandOverToWrapt(module, callback))


class _HandOverToWrapt:
    """Puts off importing wrapt. While .pth files run, its folder may not be on the path yet."""

    def __init__(self, module: str, callback: Callable[[], None]) -> None:
        self._module, self._callback = module, callback

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._module:
            return None
        import wrapt

        sys.meta_path.remove(self)
        wrapt.register_post_import_hook(lambda _: self._callback(), name)
        return importlib.util.find_spec(name)
