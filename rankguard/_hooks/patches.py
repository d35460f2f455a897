"""Changes to torch, each kept with its inverse."""

from __future__ import annotations

import contextlib
import copy
import pkgutil
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
import wrapt

from rankguard._hooks.runtime import never_compile, untraced
from rankguard._logging.internal_errors import log_internal_errors

Wrapper = Callable[[Callable[..., Any], Any, tuple[Any, ...], dict[str, Any]], Any]


class _BoundWrapper(wrapt.BoundFunctionWrapper):  # type: ignore[type-arg]
    def __reduce_ex__(self, protocol: object) -> Any:
        if self._self_instance is None:
            return self._self_parent.__reduce_ex__(protocol)
        return getattr, (self._self_instance, self.__name__)

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: Any) -> Any:
        if self._self_instance is None:
            return self
        return getattr(copy.deepcopy(self._self_instance, memo), self.__name__)


class _Wrapper(wrapt.FunctionWrapper):  # type: ignore[type-arg]
    """A wrapper that is pickled by name and never copied, like the function that it wraps."""

    __bound_function_wrapper__ = _BoundWrapper

    def __reduce_ex__(self, protocol: object) -> Any:
        return pkgutil.resolve_name, (f"{self.__module__}:{self.__qualname__}",)

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: Any) -> Any:
        return self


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
        """Wrap a Python function or method, in the module or class that defines it."""
        handle = wrapt.wrap_object(owner, name, _Wrapper, (self._while_active(wrapper),))
        self.on_undo(partial(_unwrap, owner, name, handle))

    def wrap_export(self, module: Any, name: str, wrapper: Wrapper) -> None:
        """Wrap a function under the name by which `module` exports it, and under no other.

        Pickle refuses a function that its own module no longer holds, and the program may have
        imported this one before us.
        """
        wrapped, while_active = getattr(module, name), self._while_active(wrapper)

        @wraps(wrapped)
        def export(*args: Any, **kwargs: Any) -> Any:
            return while_active(wrapped, None, args, kwargs)

        self.replace(module, name, export)

    def observe(self, owner: Any, name: str, observer: Callable[..., object]) -> None:
        """After each call of a Python function, call `observer(result, *args, **kwargs)`.

        Unlike `wrap`, this never breaks a compiled graph: a call that Dynamo traces is not
        observed. A bug in `observer` is logged, and does not reach the program.
        """
        observed = getattr(owner, name)

        @untraced
        def tell(result: Any, args: Any, kwargs: Any) -> None:
            if self.active:
                with log_internal_errors:
                    observer(result, *args, **kwargs)

        @wraps(observed)
        def function(*args: Any, **kwargs: Any) -> Any:
            result = observed(*args, **kwargs)
            if not torch.compiler.is_compiling():
                tell(result, args, kwargs)
            return result

        is_static = isinstance(vars(owner).get(name), staticmethod)
        never_compile(function)
        self.replace(owner, name, staticmethod(function) if is_static else function)

    def replace(self, owner: Any, name: str, method: Any) -> None:
        """Put a plain function on a pybind class or module, where wrapt crashes compiled code."""
        is_class = isinstance(owner, type)
        method.__module__ = owner.__module__ if is_class else owner.__name__
        method.__qualname__ = f"{owner.__qualname__}.{name}" if is_class else name
        method.__name__ = name  # With these three, pickle finds it under its new name.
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
                with log_internal_errors:
                    patch(imported)

        wrapt.register_post_import_hook(while_active, module)

    def _while_active(self, wrapper: Wrapper) -> Wrapper:
        def while_active(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
            # The program may keep a reference to the wrapper, or wrap it in turn.
            if self.active:
                return wrapper(wrapped, instance, args, kwargs)
            return wrapped(*args, **kwargs)

        return untraced(while_active)


def _unwrap(owner: Any, name: str, handle: Any) -> None:
    # Beneath someone else's plain wrapper ours must stay. It does nothing from now on.
    with contextlib.suppress(wrapt.WrapperNotOutermostError):
        wrapt.unwrap_object(owner, name, handle, missing_ok=True)
