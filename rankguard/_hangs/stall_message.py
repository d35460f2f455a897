"""The words of a stall, and of the `hang` that it may become."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from rankguard._hangs.failure import with_hosts
from rankguard._hangs.last_calls_grid import WAITING, last_calls_grid
from rankguard._hangs.waits import Wait
from rankguard._model.description import (
    ABSENT,
    KILLED,
    LEFT,
    RUNNING,
    SILENT,
    Description,
    Position,
    Positions,
)
from rankguard._model.finding import Problem
from rankguard._report.advice import ddp_advice
from rankguard._report.call_table import MOST_ROWS, Row, numbered_call, rank_list, table

Concerned = Mapping[int, tuple[int, Description]]  # By rank: its call's number, and the call.

_LAGGING = "lagging"  # In place of a state, for a rank whose host has made the call.
_FATES = {
    LEFT: "has exited",
    KILLED: "was killed, or crashed",
    SILENT: "does not answer",
    ABSENT: "has not come",
    _LAGGING: "its device has not reached the call",
}
_ADVICE = {
    LEFT: "Look for an early return or a shorter loop on {}, which ended before making this call.",
    KILLED: "Look in the output and the system log for why {} died, as for lack of memory.",
    SILENT: "Look at {}. A rank that does not answer is dead, frozen or cut off, or holds the GIL"
    " in one long call.",
    ABSENT: "Look at whether {} was started, and is on its way to init_process_group. A rank that"
    " runs no guard looks the same.",
    _LAGGING: "Look at the device of {}: a kernel before the call is stuck or very slow.",
    RUNNING: "Look at {}. If it is only slow, the job will go on.",
}
_CYCLE_ADVICE = (
    "Make these calls in one order on all ranks. For an exchange, let one side send first, or use"
    " batch_isend_irecv."
)
_MEETING_ADVICE = {
    "new_group": "Every rank must call new_group for every group, even for one that it is not in,"
    " with the same members and in the same order.",
    "init_process_group": "The ranks are in different attempts to start. All must call"
    " init_process_group equally often.",
}
_NETWORK_ADVICE = (
    "The program's calls agree, so this points at the network or a device, unless the transfer is"
    " only very slow. Look at the hosts' system logs, and run `rankguard doctor` on these nodes."
)
_LONGEST_CYCLE = 4


def hang_problem(
    waits: Sequence[Wait],
    concerned: Concerned,
    culprits: Sequence[int],
    positions: Positions,
    cycle: Sequence[int],
    notes: Sequence[str],
) -> Problem:
    """`notes` are lines to put beneath the table."""
    lagging = {rank for wait in waits if wait.has_everyone for rank in wait.missing}
    states = {rank: _LAGGING if rank in lagging else positions[rank].state for rank in culprits}
    rows = table(_waiter_rows(waits, concerned, positions), _culprit_rows(states, positions))
    ranks: dict[str, list[int]] = defaultdict(list)
    for rank, state in states.items():
        ranks[state].append(rank)
    advice = [
        text.format(with_hosts(ranks[state], positions))
        for state, text in _ADVICE.items()
        if state in ranks and not (cycle and state == RUNNING)
    ]
    headline = "ranks wait for a call that others have not made:"
    if cycle:
        ops = {concerned[rank][1].op for rank in cycle}
        advice.append(
            next((_MEETING_ADVICE[op] for op in _MEETING_ADVICE if op in ops), _CYCLE_ADVICE)
        )
    elif any(wait.has_everyone for wait in waits) and ranks.keys() <= {_LAGGING}:
        headline = "all ranks have made this call, and it does not complete:"
        advice += [] if culprits else [_NETWORK_ADVICE]
    elif ranks.keys() <= {RUNNING, LEFT} and not any(map(_is_failing, map(positions.get, states))):
        calls = {call for _, call in concerned.values()}
        advice += ddp_advice(calls, (), {positions[rank].threads.lines for rank in culprits})
    fates = {rank: _FATES.get(state, "busy") for rank, state in states.items()}
    grid = last_calls_grid(dict.fromkeys(concerned, WAITING) | fates, waits, positions)
    detail, remedy = "\n".join([headline, *rows, *notes]), "\n".join(advice)
    return Problem("hang", "error", detail, remedy, last_calls=grid, culprits=tuple(culprits))


def cycle_text(cycle: Sequence[int], is_proved: bool) -> str:
    steps = [f"rank {rank}" for rank in cycle[1:_LONGEST_CYCLE]]
    if len(cycle) > _LONGEST_CYCLE:
        steps.append(f"{len(cycle) - _LONGEST_CYCLE:,} more in turn")
    path = ", which waits for ".join([*steps, f"rank {cycle[0]}"])
    ending = "" if is_proved else ". Another thread, stream or timeout may yet break it"
    return f"a cycle: rank {cycle[0]} waits for {path}{ending}"


def _is_failing(position: Position | None) -> bool:
    return position is not None and bool(position.ending or position.threads.handling)


def _waiter_rows(
    waits: Sequence[Wait], concerned: Concerned, positions: Positions
) -> dict[Row, list[int]]:
    """If there are many waits, those at one line share a row, whatever their groups."""
    rows: dict[Row, list[int]] = defaultdict(list)
    for wait in sorted(waits, key=lambda wait: min(wait.calls)):
        lacks = f" for {rank_list(wait.missing)}" if wait.missing else ""
        for rank, call in wait.calls.items():
            if concerned.get(rank) != (wait.number, call):
                continue
            what = numbered_call(wait.number, call) + ("" if call.is_message else lacks)
            what = what if len(waits) <= MOST_ROWS else call.purpose or call.op
            # On a GPU, backward runs on a thread that has none of the program's lines.
            threads = positions[rank].threads
            at = call if call.stack else threads
            rows[
                f"waiting in {what}{_handling(positions[rank])}", at.lines, at.library_lines
            ].append(rank)
    return rows


def _culprit_rows(states: Mapping[int, str], positions: Positions) -> dict[Row, list[int]]:
    places: dict[Row, list[int]] = defaultdict(list)
    last_calls: dict[Row, list[int]] = defaultdict(list)
    for rank, state in states.items():
        position, threads = positions[rank], positions[rank].threads
        if state == _LAGGING:
            places[_FATES[state], (), ()].append(rank)
            continue
        inside = f" in {threads.inside}" if threads.inside else ""
        what = _FATES.get(state, f"busy{inside}{_handling(position)}")
        places[what, threads.lines, threads.library_lines].append(rank)
        if position.calls:
            number, call, _, _ = position.calls[-1]
            what = f"last made {numbered_call(number, call)}"
            last_calls[what, call.lines, call.library_lines].append(rank)
    # The last calls give way, if there are too many rows for both.
    return places | last_calls if len(places) + len(last_calls) <= MOST_ROWS else places


def _handling(position: Position) -> str:
    """A rank whose own call has failed is handling that."""
    handled = position.threads.handling
    return f", while it handles a {handled}" if handled and not position.has_failed else ""
