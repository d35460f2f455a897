"""Advice for ranks that wait in DDP. It is given only where the program's source bears it out."""

from __future__ import annotations

import ast
import os
from collections.abc import Iterable, Sequence

from rankguard._model.call import ALL_REDUCE
from rankguard._model.description import Description
from rankguard._model.site import BUFFER_SYNC
from rankguard._report.source import SCOPES, names_in, spans, statements_around

_JOIN = (
    "Those ranks have left the loop in which the others still train. Under DDP all ranks must run"
    " equally many batches: even them out, or wrap the loop in"
    " `with torch.distributed.algorithms.Join([model]):`."
)
_UNWRAP = (
    "Each forward pass through the DDP wrapper syncs its buffers with all ranks. To run the model"
    " on some ranks only, call `model.module`."
)
_LOOPS, _BRANCHES = (ast.For, ast.While), (ast.If, ast.match_case, ast.ExceptHandler)

Lines = Sequence[str]  # A stack of the program's lines, innermost first.


def ddp_advice(
    calls: Iterable[Description], other_calls: Iterable[Lines], busy: Iterable[Lines] = ()
) -> list[str]:
    """`calls` do not complete. The ranks that they lack are in `other_calls`, or `busy`.

    A rank that has ended its program is busy at no line.
    """
    others = {(tuple(lines), True) for lines in other_calls} | {(tuple(b), False) for b in busy}
    for call in calls if others else ():
        is_sync = call.purpose == BUFFER_SYNC
        if is_sync and all(_is_in_a_branch(call.lines, lines) for lines, _ in others):
            return [_UNWRAP]
        is_step = is_sync or (call.by_ddp and call.pattern == ALL_REDUCE.name)
        if is_step and all(_has_left_the_loop(call.lines, *other) for other in others):
            return [_JOIN]
    return []


def _has_left_the_loop(training: Lines, other: Lines, is_in_a_call: bool) -> bool:
    loops = [(path, node) for path, node in _blocks(training) if isinstance(node, _LOOPS)]
    if not loops or _is_in_a_branch(other, training) or _may_end_by_an_exception(loops[0][1]):
        return False
    is_inside = [any(_holds(path, loop, line) for line in other) for path, loop in loops]
    # Join does not help a rank that has stopped early, as on a loss of its own.
    if any(_can_be_left(loop) for at, (_, loop) in enumerate(loops) if at and not is_inside[at]):
        return False
    # A rank that is busy between two epochs may as well be slow, and the others an epoch ahead.
    # They could not have got past a call of its own.
    return not is_inside[0] and (is_in_a_call or not any(is_inside))


def _can_be_left(block: ast.AST) -> bool:
    """Whether a loop has a `break` or a `return` outside the loops and functions within it."""
    return any(
        isinstance(node, ast.Break | ast.Return) or _can_be_left(node)
        for node in ast.iter_child_nodes(block)
        if not isinstance(node, _LOOPS + SCOPES)
    )


def _may_end_by_an_exception(loop: ast.AST) -> bool:
    handlers = (node for node in ast.walk(loop) if isinstance(node, ast.ExceptHandler))
    handlers = (h for h in handlers if "StopIteration" not in names_in([h.type] if h.type else []))
    return any(isinstance(n, ast.Break | ast.Return) for h in handlers for n in ast.walk(h))


def _is_in_a_branch(lines: Lines, others: Lines) -> bool:
    """Whether a stack is under an `if` that the other stack is not under."""
    branches = [(path, node) for path, node in _blocks(lines) if isinstance(node, _BRANCHES)]
    branches = [(path, node) for path, node in branches if "__name__" not in _test_of(node)]
    return any(not any(_holds(path, node, line) for line in others) for path, node in branches)


def _test_of(node: ast.AST) -> set[str]:
    return names_in([node.test]) if isinstance(node, ast.If) else set()


def _blocks(lines: Lines) -> list[tuple[str, ast.AST]]:
    """The statements around a stack's lines, innermost first."""
    places = (line.rpartition(":") for line in lines)
    return [
        (path, node)
        for path, _, number in places
        if number.isdecimal()
        for node in reversed(statements_around(path, int(number)))
    ]


def _holds(path: str, node: ast.AST, line: str) -> bool:
    """Hosts may keep the program in different folders."""
    other, _, number = line.rpartition(":")
    is_same_file = os.path.basename(other) == os.path.basename(path)
    return is_same_file and number.isdecimal() and spans(node, int(number))
