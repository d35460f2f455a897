"""Ranks, their calls and their lines, as rows of a message that is short at any scale."""

from __future__ import annotations

import linecache
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from rankguard._base.text import byte_size, plural, printable, ranges, short_site
from rankguard._model.call import ALL_REDUCE, BROADCAST, RECEIVE, SCATTER
from rankguard._model.description import ANY_SOURCE, CallsByRank, Description

JOIN_ADVICE = (
    "Under DDP each backward() all-reduces, so all ranks must run equally many batches: even them"
    " out, or wrap the loop in `with torch.distributed.algorithms.Join([model]):`."
)

MOST_ROWS = 6
_MOST_RUNS = 4
_LONGEST_SOURCE = 72

# What some ranks do, and the program's lines there, innermost first.
Row = tuple[str, tuple[str, ...]]


def source_of(site: str) -> str:
    path, _, line = site.rpartition(":")
    return linecache.getline(path, int(line)).strip()[:200] if line.isdecimal() else ""


def rank_list(ranks: Iterable[int]) -> str:
    """As in `rank 7`, `ranks 0-6` and `ranks 0,2,4,6 and 60 more`."""
    distinct = set(ranks)
    runs = ranges(distinct).split(",")
    text = f"{'rank' if len(distinct) == 1 else 'ranks'} {','.join(runs[:_MOST_RUNS])}"
    if len(runs) <= _MOST_RUNS:
        return text
    first_left_out = int(runs[_MOST_RUNS].partition("-")[0])
    return f"{text} and {sum(rank >= first_left_out for rank in distinct):,} more"


def call_text(call: Description, with_shape: bool = False) -> str:
    """As in `reduce MAX to rank 0, 4 B float32`."""
    in_backward = call.by_ddp and call.pattern == ALL_REDUCE.name
    head = [
        f"backward()'s {call.op}" if in_backward else call.op,
        "" if call.reduce_op == "SUM" else call.reduce_op,
    ]
    if call.root is not None:
        sends = call.pattern in (BROADCAST.name, SCATTER.name, RECEIVE.name)
        end = "any rank" if call.root == ANY_SOURCE else f"rank {call.root}"
        head.append(f"{'from' if sends else 'to'} {end}")
    data = ["" if call.nbytes is None else byte_size(call.nbytes), call.dtype]
    if with_shape and call.shape:
        data.append(f"[{call.shape}]")
    parts = [
        " ".join(filter(None, head)),
        " ".join(filter(None, data)),
        f"label {call.label!r}" if call.label else "",
        f"FSDP module {call.module!r}" if call.module else "",
    ]
    return ", ".join(filter(None, parts))


def call_rows(calls: CallsByRank, absent: Sequence[int] = ()) -> list[str]:
    with_shape = len({(call.pattern, call.shape) for call in calls}) > len(
        {call.pattern for call in calls}
    )
    rows: dict[Row, list[int]] = defaultdict(list)
    for call, ranks in sorted(calls.items(), key=lambda item: min(item[1])):
        rows[call_text(call, with_shape), call.lines] += ranks
    if absent:
        rows["not there yet", ()] += absent
    return table(rows)


def table(*sections: Mapping[Row, Sequence[int]]) -> list[str]:
    """Each row with its ranks, aligned."""
    cells = [cell for rows in sections for cell in _cells(rows)]
    first, second = (max((len(row[at]) for row in cells if row[1]), default=0) for at in (0, 1))
    return [f"  {who:<{first}}  {what:<{second}}  {where}".rstrip() for who, what, where in cells]


def _cells(rows: Mapping[Row, Sequence[int]]) -> list[tuple[str, str, str]]:
    """Of too many rows, the first and the most populous are shown."""
    shown = list(rows)[:MOST_ROWS]
    if rows and (largest := max(rows, key=lambda row: len(rows[row]))) not in shown:
        shown[-1] = largest
    stacks = {lines for _, lines in shown}
    cells = [(rank_list(rows[row]), printable(row[0]), _place(row[1], stacks)) for row in shown]
    others = sum(len(ranks) for row, ranks in rows.items() if row not in shown)
    if others:
        cells.append((f"and {plural(others, 'more rank')}", "", ""))
    return cells


def _place(lines: tuple[str, ...], stacks: Iterable[tuple[str, ...]]) -> str:
    """The innermost line and its text. In a helper that other rows share, also its caller."""
    if not lines:
        return ""
    twins = [other for other in stacks if other != lines and other[:1] == lines[:1]]
    apart = (
        at for at in range(len(lines)) if any(t[at : at + 1] != lines[at : at + 1] for t in twins)
    )
    depth = next(apart, 0)
    source = source_of(lines[depth])
    if len(source) > _LONGEST_SOURCE:
        source = source[: _LONGEST_SOURCE - 3] + "..."
    caller = f", called from {short_site(lines[depth])}" if depth else ""
    return printable(f"{short_site(lines[0])}{caller}  {source}")
