"""Changes to torch, each kept with its inverse."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import wrapt

from rankguard._intercept.runtime import untraced
from rankguard._reporting.faults import contained

Wrapper = Callable[[Callable[..., Any], Any, tuple[Any, ...], dict[str, Any]], Any]


class Patches:
    def __init__(self) -> None:
        self.active = True
        self._inverses: list[Callable[[], object]] = []

    def on_undo(self, inverse: Callable[[], object]) -> None:
        self._inverses.append(inverse)

    def undo(self) -> None:
        self.active = False
        while self._inverses:
            self._inverses.pop()()

    def wrap(self, owner: Any, name: str, wrapper: Wrapper) -> None:
        """Wrap a Python function or method."""

        def while_active(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
            # The program may keep a reference to the wrapper, or wrap it in turn.
            if self.active:
                return wrapper(wrapped, instance, args, kwargs)
            return wrapped(*args, **kwargs)

        handle = wrapt.wrap_function_wrapper(owner, name, untraced(while_active))
        self.on_undo(partial(_unwrap, owner, name, handle))

    def replace(self, owner: Any, name: str, method: Any) -> None:
        """Put a plain function on a pybind class or module, where wrapt crashes compiled code."""
        original = vars(owner).get(name)
        setattr(owner, name, method)

        def restore() -> None:
            if vars(owner).get(name) is not method:
                return  # Someone has wrapped ours, and theirs must stay.
            if original is None:
                delattr(owner, name)
            else:
                setattr(owner, name, original)

        self.on_undo(restore)

    def when_imported(self, module: str, patch: Callable[[Any], None]) -> None:
        """A `patch` that fails must not break the program's import."""

        def while_active(imported: Any) -> None:
            if self.active:
                with contained:
                    patch(imported)

        wrapt.register_post_import_hook(while_active, module)


def _unwrap(owner: Any, name: str, handle: Any) -> None:
    # Beneath someone else's plain wrapper ours must stay. It does nothing from now on.
    with contextlib.suppress(wrapt.WrapperNotOutermostError):
        wrapt.unwrap_object(owner, name, handle, missing_ok=True)
