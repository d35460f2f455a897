"""The loops around a line of the program, and the key that each has come to."""

from __future__ import annotations

import ast
import enum
import os
import sys
from collections.abc import Iterator, Mapping, Sequence, Set, ValuesView
from dataclasses import dataclass
from functools import lru_cache
from pathlib import PurePath
from types import FrameType
from typing import Any, TypeGuard

import torch

from rankguard._deep.variables import MISSING, Variables, evaluate, is_comprehension
from rankguard._report.source import called_name, names_in, own_nodes, spans, statements_around

_MOST_VALUES = 4096
_KEEP_ORDER = ("iter", "list", "reversed", "sorted", "tqdm", "tuple")
_PAIRS = ("items", "named_buffers", "named_children", "named_modules", "named_parameters")
_KEYS = (
    "keys",
    "dict",
    "fromkeys",
    "vars",
    "set",
    "frozenset",
    "union",
    "intersection",
    "difference",
)
_DISPLAYS = ast.Dict, ast.DictComp, ast.Set, ast.SetComp
_SET_OPERATORS = ast.BitOr, ast.BitAnd, ast.BitXor, ast.Sub
_COMPREHENSIONS = ast.DictComp, ast.ListComp, ast.SetComp, ast.GeneratorExp
_ITEMS: type = type({}.items())


@dataclass(frozen=True, eq=False)
class Loop:
    where: str
    name: str  # The same on every rank, wherever the program is installed.
    header: ast.expr  # A `for` loop's target, or a `while` loop's test.
    sources: Sequence[tuple[ast.expr, ast.expr]] = ()  # Each iterable, with its part of the target.
    body: Sequence[ast.AST] = ()
    statement: ast.AST | None = None  # The one in the body that is running.

    def turn(self, variables: Variables) -> tuple[object, ...]:
        """It changes from one turn of the loop to the next, as far as its variables show that."""
        values = [variables.get(name) for name in _names_of(self.header)]
        return tuple(key_text(value) or id(value) for value in values)

    def key_in_dict_or_set(self, variables: Variables) -> str | None:
        for iterable, target in self.sources:
            if (key := _key(iterable, evaluate(target, variables), variables)) is not MISSING:
                return key_text(key)
        return None

    def key_of_result(self, variables: Variables, outputs: Sequence[torch.Tensor]) -> str | None:
        """In a loop over anything else: its variable, if the call's result is kept under it."""
        for name, is_stored, entries in _filing(self):
            is_entry = (any(evaluate(e, variables) is t for t in outputs) for e in entries)
            if is_stored or any(is_entry):
                return key_text(variables.get(name, MISSING))
        return None


def key_text(key: object) -> str | None:
    """For the kinds of key whose text is the same in every process."""
    if type(key) is tuple:
        parts = list(map(key_text, key[:16]))
        return None if None in parts else f"({', '.join(map(str, parts))})"
    if type(key) in (str, int, bytes, float, bool, torch.dtype):
        return repr(key)
    if issubclass(type(key), enum.Enum):
        return str(vars(key)["_name_"])
    return repr(str(key)) if issubclass(type(key), PurePath) else None


def loops_around(frame: FrameType) -> Sequence[Loop]:
    """Outermost first."""
    code = frame.f_code
    if code.co_name == "<lambda>" or frame.f_lineno is None:
        return ()
    return _loops(code.co_filename, frame.f_lineno, is_comprehension(frame))


@lru_cache(maxsize=4096)
def _loops(path: str, line: int, in_comprehension: bool) -> list[Loop]:
    def loop(node: ast.expr | ast.stmt, header: ast.expr, *rest: Any) -> Loop:
        name = f"{os.path.basename(path)}:{node.lineno}:{node.col_offset}"
        return Loop(f"{os.path.abspath(path)}:{node.lineno}", name, header, *rest)

    chain, found = statements_around(path, line), []
    for node in () if in_comprehension else chain:
        if isinstance(node, (ast.For, ast.While)) and any(spans(s, line) for s in node.body):
            if isinstance(node, ast.While):
                found.append(loop(node, node.test))
            else:
                sources = list(_sources(node.iter, node.target))
                found.append(loop(node, node.target, sources, node.body, chain[-1]))
    for node in own_nodes(chain[-1:]):
        if isinstance(node, _COMPREHENSIONS) and spans(node, line):
            has_a_frame = sys.version_info < (3, 12) or isinstance(node, ast.GeneratorExp)
            for part in node.generators if has_a_frame == in_comprehension else ():
                sources = list(_sources(part.iter, part.target))
                found.append(loop(part.target, part.target, sources, [node], node))
    return found


def _sources(iterable: ast.expr, target: ast.expr) -> Iterator[tuple[ast.expr, ast.expr]]:
    name, arguments = called_name(iterable), getattr(iterable, "args", [])
    parts = target.elts if isinstance(target, ast.Tuple) else []
    if isinstance(iterable, ast.IfExp):
        inner = [(iterable.body, target), (iterable.orelse, target)]
    elif name in _KEEP_ORDER and arguments:
        inner = [(arguments[0], target)]
    elif name == "enumerate" and arguments and len(parts) == 2:
        inner = [(arguments[0], parts[1])]
    elif name == "zip" and len(parts) == len(arguments):
        inner = list(zip(arguments, parts, strict=True))
    else:
        yield iterable, target
        return
    for pair in inner:
        yield from _sources(*pair)


def _key(iterable: ast.expr, item: Any, variables: Variables) -> Any:
    """`MISSING` unless the iterable is a dict, a view of one, or a set."""
    name, kind = called_name(iterable), type(evaluate(iterable, variables))
    if name in _PAIRS or issubclass(kind, _ITEMS):
        return item[0] if type(item) is tuple and item else MISSING
    if name == "values" and isinstance(method := getattr(iterable, "func", None), ast.Attribute):
        return _key_for_value(evaluate(method.value, variables), item)
    is_of_sets = isinstance(iterable, ast.BinOp) and isinstance(iterable.op, _SET_OPERATORS)
    is_spelt_out = name in _KEYS or is_of_sets or isinstance(iterable, _DISPLAYS)
    has_keys = issubclass(kind, (Mapping, Set)) and not issubclass(kind, ValuesView)
    return item if is_spelt_out or has_keys else MISSING


def _key_for_value(owner: Any, value: object) -> Any:
    if not issubclass(type(owner), dict) or dict.__len__(owner) > _MOST_VALUES:
        return MISSING
    keys = [key for key, other in list(dict.items(owner)) if other is value]
    return keys[0] if len(keys) == 1 else MISSING


@lru_cache(maxsize=1024)
def _names_of(header: ast.expr) -> list[str]:
    return sorted(names_in([header]))


@lru_cache(maxsize=1024)
def _filing(loop: Loop) -> list[tuple[str, bool, list[ast.expr]]]:
    """For each variable that could be a key: whether the result is stored under it, as in
    `merged[key] = slots`, and the tensors that may be kept under it already, as `totals[key]`."""
    nodes = [node for statement in loop.body for node in ast.walk(statement)]
    found = []
    for _, target in loop.sources:
        key, *beside = target.elts if isinstance(target, ast.Tuple) and target.elts else [target]
        if isinstance(key, ast.Name):
            entries = [node for node in nodes if _is_under(node, key.id)]
            is_stored = any(_stores_result(node, key.id, loop) for node in nodes)
            found.append((key.id, is_stored, [*beside, *entries]))
    return found


def _is_under(node: ast.AST, key: str) -> TypeGuard[ast.Subscript]:
    return isinstance(node, ast.Subscript) and getattr(node.slice, "id", None) == key


def _stores_result(node: ast.AST, key: str, loop: Loop) -> bool:
    if isinstance(node, ast.DictComp):
        return node is loop.statement and getattr(node.key, "id", None) == key
    if not isinstance(node, ast.Assign) or not any(_is_under(t, key) for t in node.targets):
        return False
    # The result is what the running statement assigns, or else the first argument of its call.
    running = loop.statement
    results = getattr(running, "targets", None) or getattr(
        getattr(running, "value", None), "args", []
    )
    return node is running or bool((names_in(results[:1]) - {key}) & names_in([node.value]))
