"""Whether the program goes on to divide its current call's result by the number of ranks."""

from __future__ import annotations

import ast
import itertools
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache

from rankguard._deep.variables import MISSING, Variables, evaluate, variables_of
from rankguard._hooks.sites import program_frames
from rankguard._report.source import called_name, names_in, statements_around

_MOST_FRAMES = 6
_DIVIDING = ("div", "div_", "divide", "divide_", "true_divide")
# For a divisor that has no value yet.
_NUMBER_OF_RANKS = re.compile(r"world|(num|n)_?(proc|rank|replica|gpu|device)|\.size\(\)", re.I)

_Division = tuple[ast.expr, Sequence[tuple[ast.expr, bool]]]  # Its divisor, and its conditions.


def result_is_averaged(size: int) -> bool:
    for frame in program_frames()[:_MOST_FRAMES]:
        divisions = _divisions_of_result(frame.f_code.co_filename, frame.f_lineno or 0)
        variables = variables_of(frame) if divisions else {}
        for divisor, conditions in divisions:
            is_reached = all(
                _truth(test, variables) in (None, wanted) for test, wanted in conditions
            )
            if is_reached and _is_size(divisor, size, variables):
                return True
    return False


def _is_size(divisor: ast.expr, size: int, variables: Variables) -> bool:
    if called_name(divisor) in ("float", "int") and (inner := getattr(divisor, "args", [])):
        divisor = inner[0]
    if type(value := evaluate(divisor, variables)) in (int, float):
        return bool(value == size)
    return bool(_NUMBER_OF_RANKS.search(ast.unparse(divisor)))


def _truth(test: ast.expr, variables: Variables) -> bool | None:
    """Of `flag` or `mode == "mean"`. None for any other test."""
    match test:
        case ast.Compare(left=left, ops=[ast.Eq()], comparators=[ast.Constant(value=constant)]):
            value = evaluate(left, variables)
            return value == constant if type(value) is str else None
    value = evaluate(test, variables)
    return value if value is not MISSING and type(value) is bool else None


@lru_cache(maxsize=1024)
def _divisions_of_result(path: str, line: int) -> list[_Division]:
    """Those from this line on, of a name that the line uses or of one assigned from such."""
    chain = statements_around(path, line)
    if len(chain) < 2:
        return []
    names = names_in(chain[-1:])
    found: list[_Division] = []
    nodes = [node for node in ast.walk(chain[0]) if getattr(node, "end_lineno", 0) >= line]
    for node in sorted(nodes, key=lambda node: getattr(node, "lineno", 0)):
        if isinstance(node, ast.Assign) and names & names_in([node.value]):
            names |= names_in(node.targets)
        elif isinstance(node, ast.For) and names & names_in([node.iter]):
            names |= names_in([node.target])
        for dividend, divisor in _division(node):
            if names & names_in([dividend]):
                found.append((divisor, _conditions(path, divisor.lineno)))
    return found


def _division(node: ast.AST) -> Iterator[tuple[ast.expr, ast.expr]]:
    match node:
        case (
            ast.BinOp(left=dividend, op=ast.Div() | ast.FloorDiv(), right=divisor)
            | ast.AugAssign(target=dividend, op=ast.Div() | ast.FloorDiv(), value=divisor)
            | ast.BinOp(left=dividend, op=ast.Mult(), right=ast.BinOp(op=ast.Div(), right=divisor))
            | ast.Call(
                func=ast.Attribute(value=dividend, attr="mul" | "mul_"),
                args=[ast.BinOp(op=ast.Div(), right=divisor)],
            )
        ):
            yield dividend, divisor
        case ast.Call(func=ast.Attribute(value=owner, attr=name), args=[*first, divisor]):
            if name in _DIVIDING:
                yield (*first, owner)[0], divisor


def _conditions(path: str, line: int) -> list[tuple[ast.expr, bool]]:
    chain = statements_around(path, line)
    branches = itertools.pairwise(chain)
    return [(node.test, inner in node.body) for node, inner in branches if isinstance(node, ast.If)]
