"""Whether the source shows that two calls stand in for each other.

A rank with a bad batch commonly joins a call with a placeholder, from an `else` or an `except`.
"""

from __future__ import annotations

import ast
import itertools
import operator
from collections.abc import Iterable, Sequence

from rankguard._report.source import own_nodes, statements_around

_BRANCHES = ast.If, ast.For, ast.While, ast.ExceptHandler, ast.match_case


def are_in_other_branches(lines: Iterable[str], others: Iterable[str]) -> bool:
    """Whether some function may run one of `lines` without one of `others`, or the reverse."""
    first, second = set(lines), set(others)
    pairs = itertools.product(first - second, second - first)
    return any(itertools.starmap(_are_alternatives, pairs))


def part_in_a_conditional(stack: Sequence[str], other: Sequence[str]) -> bool:
    """Whether two stacks, innermost first, part at a line like `f() if ready else g()`."""
    # A long stack has lost its outermost lines, so the two cannot be lined up from that end.
    for at, other_at in itertools.product(range(len(stack)), range(len(other))):
        if all(map(operator.eq, stack[at:], other[other_at:])):
            if at and other_at and _is_one_callee(stack[at - 1], other[other_at - 1]):
                return False
            return any(map(_chooses_a_call, own_nodes(_statements(stack[at])[-1:])))
    return False


def _is_one_callee(first: str, second: str) -> bool:
    """A lambda's line is also a line of the function that defines it."""
    nodes = own_nodes([*_statements(first)[-1:], *_statements(second)[-1:]])
    return _share_a_function(first, second) and not any(isinstance(n, ast.Lambda) for n in nodes)


def _chooses_a_call(node: ast.AST) -> bool:
    if isinstance(node, ast.IfExp):
        parts = itertools.chain(ast.walk(node.body), ast.walk(node.orelse))
        return any(isinstance(part, ast.Call) for part in parts)
    return isinstance(node, ast.Call) and isinstance(node.func, ast.IfExp)


def _are_alternatives(first: str, second: str) -> bool:
    one, other = _statements(first), _statements(second)
    return _share_a_function(first, second) and set(_branches(one)) != set(_branches(other))


def _share_a_function(first: str, second: str) -> bool:
    one, other = _statements(first), _statements(second)
    is_one_file = first.rpartition(":")[0] == second.rpartition(":")[0]
    return is_one_file and bool(one and other) and _place(one[0]) == _place(other[0])


def _statements(line: str) -> list[ast.AST]:
    path, _, number = line.rpartition(":")
    return list(statements_around(path, int(number))) if number.isdecimal() else []


def _branches(chain: list[ast.AST]) -> Iterable[tuple[object, bool]]:
    for node, inner in itertools.pairwise(chain):
        if isinstance(node, _BRANCHES):
            yield _place(node), inner in node.body


def _place(node: ast.AST) -> object:
    return getattr(getattr(node, "pattern", node), "lineno", 0)
