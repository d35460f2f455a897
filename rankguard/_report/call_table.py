"""Ranks, their calls and their lines, as rows of a message that is short at any scale."""

from __future__ import annotations

import linecache
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from rankguard._base.text import (
    byte_size,
    first_few,
    plural,
    printable,
    ranges,
    short_frame,
    short_site,
    shortened,
)
from rankguard._model.call import ALL_REDUCE, BROADCAST, RECEIVE, SCATTER
from rankguard._model.description import ANY_SOURCE, MEETING, CallsByRank, Description

MOST_ROWS = 6
_MOST_RUNS = 4
_LONGEST_SOURCE = 72

Lines = tuple[str, ...]
# What some ranks do, the program's lines there, and the library's, as in `Site`.
Row = tuple[str, Lines, Lines]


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


def ranks_with_hosts(processes: Mapping[int, tuple[str, int]]) -> str:
    """From each rank's host and pid, as in `rank 5 (node-2, pid 8650)` or `ranks 8-15 (node-2)`."""
    known = [processes[rank] for rank in sorted(processes) if processes[rank][0]]
    if len(processes) > 2:
        places = first_few(list(dict.fromkeys(host for host, _ in known)), separator=", ", limit=3)
    else:
        places = "; ".join(f"{host}, pid {pid}" for host, pid in known)
    return rank_list(processes) + (f" ({places})" if places else "")


def call_text(call: Description, with_shape: bool = False) -> str:
    """As in `reduce MAX to rank 0, 4 B float32`."""
    in_backward = call.by_ddp and call.pattern == ALL_REDUCE.name
    head = [
        call.purpose or (f"backward()'s {call.op}" if in_backward else call.op),
        "" if call.reduce_op == "SUM" or call.purpose else call.reduce_op,
    ]
    if call.root is not None and not call.purpose.startswith("DDP"):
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


def numbered_call(number: int, call: Description) -> str:
    """As in `all_reduce (group 0, call 7)`."""
    if call.pattern == MEETING:
        return call.purpose
    place = f"group {call.group}" if call.is_message else f"group {call.group}, call {number}"
    return f"{call_text(call._replace(nbytes=None, dtype=''))} ({place})"


def call_rows(calls: CallsByRank, absent: Sequence[int] = ()) -> list[str]:
    with_shape = len({(call.pattern, call.shape) for call in calls}) > len(
        {call.pattern for call in calls}
    )
    rows: dict[Row, list[int]] = defaultdict(list)
    for call, ranks in sorted(calls.items(), key=lambda item: min(item[1])):
        rows[call_text(call, with_shape), call.lines, call.library_lines] += ranks
    if absent:
        rows["not there yet", (), ()] += absent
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
    stacks = {row[1:] for row in shown}
    cells = [(rank_list(rows[row]), printable(row[0]), _place(*row[1:], stacks)) for row in shown]
    others = sum(len(ranks) for row, ranks in rows.items() if row not in shown)
    if others:
        cells.append((f"and {plural(others, 'more rank')}", "", ""))
    return cells


def _place(lines: Lines, library: Lines, stacks: Collection[tuple[Lines, Lines]]) -> str:
    """The program's line and its text. If other rows share that line, also where they part."""
    if not lines:
        return ""
    place, shown = short_site(lines[0]), lines[0]
    if caller := _first_apart(lines, [other for other, _ in stacks if other[:1] == lines[:1]]):
        place, shown = f"{place}, called from {short_site(caller)}", caller
    elif inner := _first_apart(library, [other for own, other in stacks if own == lines]):
        place, shown = f"{place}, in {short_frame(inner)}", inner
    return printable(f"{place}  {shortened(source_of(shown), _LONGEST_SOURCE)}")


def _first_apart(lines: Lines, others: Sequence[Lines]) -> str | None:
    apart = (n for at, n in enumerate(lines) if any(o[at : at + 1] != (n,) for o in others))
    return next(apart, None)
