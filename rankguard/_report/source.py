"""The program's source, as trees. Code that has none, or that cannot be parsed, has no nodes."""

from __future__ import annotations

import ast
import linecache
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

from rankguard._base.muting import muted
from rankguard._base.text import printable, short_site
from rankguard._model.site import Site
from rankguard._report.call_table import source_of

SCOPES = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Module
_BLOCKS = ast.stmt, ast.ExceptHandler, ast.match_case


def quoted(site: Site) -> str:
    return printable(f"{short_site(site.where)}  {source_of(site.where)}".rstrip())


@lru_cache(maxsize=4096)
def statements_around(path: str, line: int) -> Sequence[ast.AST]:
    """The function, class or module that runs a line, and its statements down to that line's."""
    chain: list[ast.AST] = []
    node: ast.AST | None = _parse(path)
    while node is not None:
        inner = [c for c in ast.iter_child_nodes(node) if isinstance(c, _BLOCKS) and spans(c, line)]
        if isinstance(node, SCOPES) and inner:
            chain.clear()
        chain.append(node)
        node = inner[-1] if inner else None
    return chain


def spans(node: ast.AST, line: int) -> bool:
    first, last = (
        (node.pattern, node.body[-1]) if isinstance(node, ast.match_case) else (node, node)
    )
    return getattr(first, "lineno", 0) <= line <= (getattr(last, "end_lineno", None) or 0)


def own_nodes(statements: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """The expressions of each statement, outermost first, without those of its inner blocks."""
    for statement in statements:
        for child in ast.iter_child_nodes(statement):
            if not isinstance(child, _BLOCKS):
                yield from ast.walk(child)


def names_in(nodes: Iterable[ast.AST]) -> set[str]:
    return {part.id for node in nodes for part in ast.walk(node) if isinstance(part, ast.Name)}


def called_name(node: ast.AST) -> str:
    """As `items` for `totals.items()`, and "" for anything but a call."""
    function = node.func if isinstance(node, ast.Call) else None
    return str(getattr(function, "attr", None) or getattr(function, "id", ""))


@lru_cache(maxsize=32)
def _parse(path: str) -> ast.Module | None:
    with muted(SyntaxWarning), muted(DeprecationWarning):  # The program has had them already.
        try:
            return ast.parse("".join(linecache.getlines(path)))
        except (SyntaxError, ValueError, RecursionError):
            return None
