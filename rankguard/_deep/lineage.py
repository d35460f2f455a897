"""Which tensors the program's current call was given, or made its arguments from."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from functools import lru_cache

import torch

from rankguard._deep.variables import evaluate, variables_of
from rankguard._hooks.sites import program_frames
from rankguard._hooks.tensors import unwrapped
from rankguard._hooks.tripwire import is_plain
from rankguard._report.source import called_name, names_in, statements_around

_MOST_FRAMES = 6
# Each gives the values of its object, or else of its first argument.
_COPYING_METHODS = (
    *("clone", "contiguous", "cpu", "cuda", "detach", "flatten", "item", "reshape", "to"),
    *("tolist", "view", "wait"),
)
_COPYING_FUNCTIONS = ("as_tensor", "clone", "deepcopy", "float", "int", "tensor")


def tensors_behind_the_call() -> list[torch.Tensor]:
    """Those that are still in the variables from which the source copies the arguments."""
    found = []
    for frame in program_frames()[:_MOST_FRAMES]:
        origins = _origins(frame.f_code.co_filename, frame.f_lineno or 0)
        variables = variables_of(frame) if origins else {}
        found += [unwrapped(evaluate(origin, variables)) for origin in origins]
    return list(filter(is_plain, found))


@lru_cache(maxsize=1024)
def _origins(path: str, line: int) -> list[ast.expr]:
    chain = statements_around(path, line)
    if not chain or hasattr(chain[-1], "body"):
        return []
    # In `print(total, reduce(count))`, only the inner call's arguments count.
    calls = [node for node in ast.walk(chain[-1]) if _is_more_than_a_copy(node)]
    innermost = [c for c in calls if not any(map(_is_more_than_a_copy, list(ast.walk(c))[1:]))]
    origins = [origin for call in innermost for origin in _copied(_arguments(call))]
    earlier = [n for n in ast.walk(chain[0]) if isinstance(n, ast.Assign) and n.lineno < line]
    wanted = names_in(origins)
    for assignment in sorted(earlier, key=lambda node: -node.lineno):
        if assigned := wanted & names_in(assignment.targets):
            sources = list(_copied([assignment.value]))
            origins, wanted = origins + sources, (wanted - assigned) | names_in(sources)
    return origins


def _arguments(call: ast.AST) -> list[ast.expr]:
    assert isinstance(call, ast.Call)
    return [*call.args, *(keyword.value for keyword in call.keywords)]


def _is_more_than_a_copy(node: ast.AST) -> bool:
    is_copy = called_name(node) in (*_COPYING_METHODS, *_COPYING_FUNCTIONS)
    return isinstance(node, ast.Call) and not is_copy


def _copied(expressions: Iterable[ast.expr]) -> Iterator[ast.expr]:
    """The variables whose values the expressions have."""
    for node in expressions:
        match node:
            case ast.Name() | ast.Attribute() | ast.Subscript():
                yield node
            case ast.NamedExpr(value=inner) | ast.List(elts=[inner]):
                yield from _copied([inner])
            case ast.Call(args=[inner, *_]) if called_name(node) in _COPYING_FUNCTIONS:
                yield from _copied([inner])
            case ast.Call(func=ast.Attribute(value=inner, attr=name)) if name in _COPYING_METHODS:
                yield from _copied([inner])
