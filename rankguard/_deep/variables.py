"""Reads the variables of the program's frames, without running any code of the program's."""

from __future__ import annotations

import ast
import dis
import inspect
import sys
from collections import ChainMap
from collections.abc import Mapping
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any

MISSING = object()
_COMPREHENSIONS = ("<dictcomp>", "<listcomp>", "<setcomp>", "<genexpr>")

Variables = Mapping[str, Any]


def is_comprehension(frame: FrameType) -> bool:
    """From Python 3.12, only a generator has a frame of its own."""
    return frame.f_code.co_name in _COMPREHENSIONS


def variables_of(frame: FrameType) -> Variables:
    scopes = [locals_of(frame), frame.f_globals]
    if is_comprehension(frame) and (caller := frame.f_back) is not None:
        is_its_maker = any(constant is frame.f_code for constant in caller.f_code.co_consts)
        scopes[1:] = [variables_of(caller)] if is_its_maker else scopes[1:]
    return ChainMap(*scopes)


def evaluate(node: ast.AST, variables: Variables) -> Any:
    """The value of a name, a plain attribute, an entry of a dict or list, or a tuple of those."""
    match node:
        case ast.Name(id=name):
            return variables.get(name, MISSING)
        case ast.Constant(value=constant):
            return constant
        case ast.Tuple(elts=parts) | ast.List(elts=parts):
            return tuple(evaluate(part, variables) for part in parts)
        case ast.Attribute(value=owner, attr=name):
            return inspect.getattr_static(evaluate(owner, variables), name, MISSING)
        case ast.Subscript(value=owner, slice=index):
            return _entry(evaluate(owner, variables), evaluate(index, variables))
    return MISSING


def _entry(container: Any, key: Any) -> Any:
    if issubclass(type(container), dict) and type(key) in (str, int):
        return dict.get(container, key, MISSING)
    if type(container) in (list, tuple) and type(key) is int and 0 <= key < len(container):
        return container[key]
    return MISSING


def locals_of(frame: FrameType) -> Any:
    if sys.version_info >= (3, 13) or not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return frame.f_locals
    # Here `f_locals` fills a dict that the frame keeps, and with it every tensor. `locals()` gives
    # that same dict, and a debugger writes it back to the frame.
    if _uses_its_snapshot(frame.f_code):
        return dict.fromkeys(frame.f_code.co_varnames, MISSING)
    copy = dict(snapshot := frame.f_locals)
    if frame.f_trace is None:
        snapshot.clear()
    return copy


@lru_cache(maxsize=4096)
def _uses_its_snapshot(code: CodeType) -> bool:
    """`model.eval()` and `vars(options)` do not."""
    return any(
        load.opname == "LOAD_GLOBAL"
        and load.argval in ("locals", "vars", "eval", "exec")
        and not (load.argval == "vars" and after.opname.startswith("LOAD_"))
        for load, after in pairwise(dis.get_instructions(code))
    )
