"""Shows each use of a tensor, by giving it for a while a subclass with a `__torch_function__`.

Torch's function and dispatch modes would show more, but they crash real programs.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
from torch.nn import Parameter
from torch.utils._pytree import tree_leaves

from rankguard._hooks.backward import is_running_backward
from rankguard._hooks.patches import Patches
from rankguard._hooks.runtime import hide_from_dynamo, no_torch_modes, untraced
from rankguard._hooks.uses import Use, name_of, use_of
from rankguard._logging.internal_errors import log_internal_errors
from rankguard._memory.overlap import is_within, spans_meet
from rankguard._model.call import Span, span_of

_MOST_VIEWS = 4096

_wires: dict[int, list[Tripwire]] = {}  # By the tensor's id.
_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


class Tripwire:
    """It holds its tensors, and the views that are taken of them, until it is removed."""

    def __init__(self, trip: Callable[[Use, str], None], spared: Sequence[Span]) -> None:
        """`trip` gets the first use, and the function's name. Views within `spared` stay free."""
        self._trip, self._spared = trip, spared
        self._tensors: dict[int, tuple[torch.Tensor, Span]] = {}
        self._is_removed = False

    def attach(self, tensor: torch.Tensor) -> None:
        span = span_of(tensor)
        if not is_plain(tensor) or any(is_within(span, spared) for spared in self._spared):
            return
        with _lock:
            is_new = id(tensor) not in self._tensors
            if is_new and not self._is_removed and len(self._tensors) < _MOST_VIEWS:
                self._tensors[id(tensor)] = tensor, span
                _wires.setdefault(id(tensor), []).append(self)
                _set_class(tensor)

    def remove(self) -> bool:
        """Returns whether it was still in place."""
        with _lock:
            was_in_place, self._is_removed = not self._is_removed, True
            while self._tensors:
                key, (tensor, _) = self._tensors.popitem()
                _wires[key].remove(self)
                if not _wires[key]:
                    del _wires[key]
                _set_class(tensor)
        return was_in_place

    def trip(self, use: Use, name: str) -> None:
        if self.remove():
            self._trip(use, name)

    def covers(self, tensor: torch.Tensor) -> bool:
        """False once `tensor` has been pointed at other memory, as by `.data =`."""
        wired = self._tensors.get(id(tensor))
        return wired is not None and is_within(span_of(tensor), wired[1])

    def spares_some_of(self, tensor: torch.Tensor) -> bool:
        return any(spans_meet(span_of(tensor), spared) for spared in self._spared)


def wires_on(tensor: torch.Tensor) -> list[Tripwire]:
    return [wire for wire in _wires.get(id(tensor), ())[:] if wire.covers(tensor)]


def is_plain(tensor: Any) -> bool:
    """Whether it is no subclass of the program's, and its elements lie in memory as they read."""
    if type(tensor) not in _PLAIN_CLASS:  # Even `isinstance` could run the program's code.
        return False
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        return False
    if tensor.is_meta or tensor.is_conj() or tensor.is_neg() or not torch._C._has_storage(tensor):
        return False
    return tensor.numel() > 0 and not torch._is_functional_tensor(tensor)


def install_tripwire_hooks(patches: Patches) -> None:
    """Take the wires off where a subclass would change what torch does."""

    def patch_dynamo(module: Any) -> None:
        inner = module._maybe_set_eval_frame

        def set_tracer(tracer: Any) -> Any:
            if _wires and tracer is not None:
                _remove(*_wires)
            return inner(tracer)

        patches.replace(module, "_maybe_set_eval_frame", hide_from_dynamo(set_tracer))

    make_parameter = vars(Parameter)["__new__"]

    @wraps(make_parameter.__func__)
    def new_parameter(cls: type, *args: Any, **kwargs: Any) -> Any:
        if _wires:
            _remove(id(args[0] if args else kwargs.get("data")))
        return make_parameter.__func__(cls, *args, **kwargs)

    setattr(Parameter, "__new__", staticmethod(new_parameter))  # noqa: B010
    patches.on_undo(lambda: setattr(Parameter, "__new__", make_parameter))
    patches.when_imported("torch._dynamo.eval_frame", patch_dynamo)
    patches.on_undo(lambda: _remove(*_wires))


def _remove(*keys: int) -> None:
    for key in keys:
        for wire in _wires.get(key, ())[:]:
            wire.remove()


def _on_function(cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    kwargs = kwargs or {}
    wired = {id(leaf): leaf for leaf in tree_leaves((args, kwargs)) if type(leaf) in _WIRED}
    if not wired:  # It lies where we do not look, as in a slice.
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)
    watched = [(tensor, _wires.get(key, [])[:]) for key, tensor in wired.items()]
    try:
        for tensor in wired.values():  # So the call is the very one that the program would make.
            tensor.__class__ = _PLAIN_CLASS[type(tensor)]
        result = function(*args, **kwargs)
    finally:
        with _lock:
            for tensor in wired.values():
                _set_class(tensor)
    with log_internal_errors, no_torch_modes():
        for tensor, wires in watched:
            _note_use(
                tensor, [w for w in wires if w.covers(tensor)], function, args, kwargs, result
            )
    return result


def _note_use(
    tensor: torch.Tensor, wires: list[Tripwire], function: Any, args: Any, kwargs: Any, result: Any
) -> None:
    results = result if isinstance(result, (list, tuple)) else [result]
    span = span_of(tensor)
    views = [view for view in results if is_plain(view) and spans_meet(span_of(view), span)]
    use = use_of(tensor, function, args, kwargs, results, bool(views))
    for wire in wires:
        if use is Use.NONE:
            # A view that we held could become a gradient, which autograd would then have to copy.
            for view in () if is_running_backward() else views:
                if is_within(span_of(view), span):
                    wire.attach(view)
        elif not (use.is_partial and wire.spares_some_of(tensor)):
            wire.trip(use, name_of(function))


def _set_class(tensor: torch.Tensor) -> None:
    if (plain := _PLAIN_CLASS.get(type(tensor))) is not None:
        tensor.__class__ = _WIRED_CLASS[plain] if id(tensor) in _wires else plain


def _wired_class(plain: type) -> Any:
    """It has the plain class's name, which torch prints in messages."""
    handler: Any = classmethod(untraced(_on_function))
    members = {"__module__": plain.__module__, "__torch_function__": handler}
    members["__new__"] = lambda cls, *args, **kwargs: plain(*args, **kwargs)  # For `type(t)(...)`.
    return type(plain.__name__, (plain,), members)


_WIRED_CLASS: dict[type, Any] = {plain: _wired_class(plain) for plain in (torch.Tensor, Parameter)}
_WIRED = frozenset(_WIRED_CLASS.values())
_PLAIN_CLASS: dict[type, Any] = {
    cls: plain for plain, wired in _WIRED_CLASS.items() for cls in (plain, wired)
}
