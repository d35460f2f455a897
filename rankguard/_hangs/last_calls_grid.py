"""A stall as data: the ranks that stand alike, and the last calls that each such set has made."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from rankguard._hangs.waits import Wait
from rankguard._model.description import Description, Positions, ends_of
from rankguard._report.call_table import call_text, rank_list

_CALLS, _MOST_WAITING_ROWS, _MOST_OTHER_ROWS = 4, 4, 4
WAITING = "waiting"


def last_calls_grid(
    states: Mapping[int, str], waits: Sequence[Wait], positions: Positions
) -> tuple[dict[str, Any], ...]:
    """`states` are the ranks of the stall, in words. The rows are in docs/report-format.md."""
    awaited: dict[int, tuple[int, Description]] = {}
    lacked: dict[int, tuple[str, int]] = {}
    for wait in waits:
        awaited |= {rank: (wait.number, call) for rank, call in wait.calls.items()}
        rank, call = next(iter(wait.calls.items()))
        lacked |= dict.fromkeys(wait.behind, (_sequence(call, rank), wait.number))

    alike: dict[tuple[Any, ...], list[int]] = defaultdict(list)
    for rank, state in sorted(states.items()):
        calls = [launched[:2] for launched in positions[rank].calls[-_CALLS:]]
        if rank in awaited and awaited[rank] not in calls:
            calls = [awaited[rank], *calls[1 - _CALLS :]]
        sender = rank if any(call.is_message for _, call in calls) else None
        line = positions[rank].threads.lines[:1]
        alike[state, line, tuple(calls), awaited.get(rank), lacked.get(rank), sender].append(rank)

    waiting = [key for key in alike if key[0] == WAITING][:_MOST_WAITING_ROWS]
    others = [key for key in alike if key[0] != WAITING][:_MOST_OTHER_ROWS]
    rows = [_row(alike.pop(key), *key[:-1]) for key in waiting + others]
    if rest := [rank for ranks in alike.values() for rank in ranks]:
        rows.append(_row(rest, "not shown", (), (), None, None))
    return tuple(rows)


def _row(
    ranks: list[int],
    state: str,
    line: tuple[str, ...],
    calls: Sequence[tuple[int, Description]],
    awaited: tuple[int, Description] | None,
    lacked: tuple[str, int] | None,
) -> dict[str, Any]:
    cells = [
        {
            "on": _sequence(call, ranks[0]),
            "number": number,
            "status": WAITING if (number, call) == awaited else "made",
            "call": call_text(call),
            "site": call.lines[0],
        }
        for number, call in calls
    ]
    if lacked is not None:
        cells.append(
            {"on": lacked[0], "number": lacked[1], "status": "missing", "call": "", "site": ""}
        )
    return {"ranks": rank_list(ranks), "state": state, "site": "".join(line), "calls": cells}


def _sequence(call: Description, rank: int) -> str:
    """What a call is numbered within."""
    if not call.is_message:
        return f"group {call.group}"
    sender, receiver = (end if end >= 0 else "any" for end in ends_of(call.channel(rank)))
    tag = f", tag {call.tag}" if call.tag else ""
    return f"group {call.group}, rank {sender} to {receiver}{tag}"
