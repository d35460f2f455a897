"""From the ranks' positions to what they are told: a mismatch, or who waits where and for whom."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from rankguard._checks.misfits import misfit_of, misfit_problem
from rankguard._checks.mismatches import Mismatch, compare_calls, mismatch_problem
from rankguard._checks.parting import Partings
from rankguard._hangs.last_calls_grid import WAITING, last_calls_grid
from rankguard._hangs.waits import Wait, WaitGraph
from rankguard._model.call import RECEIVE
from rankguard._model.description import (
    KILLED,
    LEFT,
    RUNNING,
    SILENT,
    UNASKED,
    CallsByRank,
    Description,
    Position,
    Positions,
)
from rankguard._model.finding import Problem
from rankguard._report.call_table import (
    JOIN_ADVICE,
    MOST_ROWS,
    Row,
    call_text,
    rank_list,
    table,
)

_FATES = {LEFT: "has exited", KILLED: "was killed, or crashed", SILENT: "does not answer"}
_ADVICE = {
    LEFT: "A rank ended before it made this call. Look for an early return, a shorter loop or an"
    " exception on that rank.",
    KILLED: "Look in that rank's own output and in its host's system log for why it died, as for"
    " lack of memory.",
    SILENT: "A rank that does not answer is dead, frozen or cut off, or holds the GIL in one long"
    " call. Look at its host.",
}
_CYCLE_ADVICE = (
    "Make these calls in one order on all ranks. For an exchange, let one side send first, or use"
    " batch_isend_irecv."
)
_SLOW_ADVICE = (
    "If those ranks are only slow, the job will go on. If not, their lines show where they left"
    " the others."
)
_LONGEST_CYCLE = 4


Concerned = Mapping[int, tuple[int, Description]]  # By rank: its call's number, and the call.


class Explanation(NamedTuple):
    problem: Problem  # A mismatch, or else the `hang` that the stall may become.
    calls: Concerned
    speaker: int | None = None  # The rank that gives notice of the stall, if one is due.
    mismatch: Mismatch | None = None
    hopeless: frozenset[int] = frozenset()
    awaits_the_dead: bool = False
    times_out: bool = False  # A backend is about to end some waiting rank's process.
    # If the ranks that are waited for are all busy, so that the wait may be routine: their lines.
    busy_at: tuple[str, ...] = ()


def explain(positions: Positions) -> Explanation | None:
    """None if no rank has waited long for another, as far as `positions` show."""
    calls = _calls_by_number(positions)
    mismatch = _explain_mismatch(positions, calls) or _explain_aborted_receive(positions)
    return mismatch or _explain_waits(WaitGraph(positions), calls)


def find_mismatch(positions: Positions) -> Explanation | None:
    calls = _calls_by_number(positions)
    return _explain_mismatch(positions, calls) or _explain_aborted_receive(positions)


Calls = Mapping[str, Mapping[int, CallsByRank]]  # By group and number.


def _calls_by_number(positions: Positions) -> Calls:
    calls: dict[str, dict[int, dict[Description, list[int]]]] = {}
    for rank, position in positions.items():
        for number, call, _, _ in position.calls:
            if not call.is_message and call.key in position.counts:
                made = calls.setdefault(call.key, {}).setdefault(number, {})
                made.setdefault(call, []).append(rank)
    return calls


def _explain_mismatch(positions: Positions, calls: Calls) -> Explanation | None:
    found = [
        (mismatch, key, number)
        for key, by_number in calls.items()
        for number, made in sorted(by_number.items())
        if (mismatch := _unreported_mismatch(key, number, made, positions))
    ]
    if not found:
        return None
    mismatch, key, number = next((each for each in found if each[0].ends_pairing), found[-1])
    made = calls[key][number]
    problem = mismatch_problem(mismatch, made, parting=_parting(positions, calls, key, number))
    concerned = {rank: (number, call) for call, ranks in made.items() for rank in ranks}
    return Explanation(problem, concerned, mismatch=mismatch)


def _explain_aborted_receive(positions: Positions) -> Explanation | None:
    """Gloo aborts a rank whose receive is too small, before the ranks can compare the calls."""
    for rank in (rank for rank, position in positions.items() if position.state == KILLED):
        for number, receive, _, _ in positions[rank].calls:
            sender, channel = receive.root, receive.channel(rank)
            if receive.pattern != RECEIVE.name or receive.is_unsure:
                continue
            if sender is None or sender not in positions:
                continue
            for at, send, _, _ in positions[sender].calls:
                if (at, send.channel(sender)) != (number, channel) or send.is_unsure:
                    continue
                if (misfit := misfit_of(send, receive, may_be_larger=True)) and misfit.blocks:
                    problem = misfit_problem(misfit, {sender: send, rank: receive})
                    calls = {sender: (number, send), rank: (number, receive)}
                    return Explanation(problem, calls, mismatch=misfit)
    return None


def _unreported_mismatch(
    key: str, number: int, made: CallsByRank, positions: Positions
) -> Mismatch | None:
    """One that may have stopped the job, and that neither pairing nor the tags have dealt with."""
    mismatch = compare_calls(made, has_stopped=True)
    if mismatch is None or not mismatch.blocks:
        return None
    makers = [positions[rank] for ranks in made.values() for rank in ranks]
    if any(call.is_unsure for call in made):  # Ranks that are only numbered apart would go on.
        stuck = (p.state == UNASKED or _may_be_stuck_at(key, number, p) for p in makers)
        return mismatch if all(stuck) else None
    if mismatch == compare_calls(made):
        return mismatch if all(p.paired.get(key, 0) < number for p in makers) else None
    return mismatch if any(_may_be_stuck_at(key, number, p) for p in makers) else None


def _may_be_stuck_at(key: str, number: int, position: Position) -> bool:
    if key in position.on_device:
        return True
    if not (position.threads.waiting or position.has_failed or position.state == KILLED):
        return False
    places = [(launched.call.key, launched.number) for launched in position.calls]
    return not any(
        later.call.blocking for later in position.calls[places.index((key, number)) + 1 :]
    )


def _parting(positions: Positions, calls: Calls, key: str, number: int) -> str:
    """The group's collector remembers further back than any rank's last calls."""
    remembered = (p.partings[key] for p in positions.values() if p.partings.get(key))
    partings = Partings()
    for at, made in sorted(calls.get(key, {}).items()):
        if len(made) > 1 or len(next(iter(made.values()))) > 1:
            partings.see(at, made)
    return next(remembered, None) or partings.describe(before=number)


def _explain_waits(graph: WaitGraph, calls: Calls) -> Explanation | None:
    positions = graph.positions
    stalled = [
        rank
        for rank, (wait, *_) in graph.waits.items()
        if wait.calls[rank].key in positions[rank].stalled
        or positions[rank].has_failed
        or graph.is_timing_out(rank, wait)
    ]
    waits = _chain(graph, sorted(stalled))
    if not waits:
        return None
    concerned = {
        rank: (wait.number, call)
        for wait in waits
        for rank, call in wait.calls.items()
        if graph.waits[rank][0] is wait
    }
    culprits = sorted({rank for wait in waits for rank in wait.missing} - concerned.keys())
    hopeless = frozenset(graph.hopeless & concerned.keys())
    lines = table(_waiter_rows(waits, concerned, positions), _culprit_rows(culprits, positions))
    cycle = graph.cycle()
    if cycle := cycle if concerned.keys() >= set(cycle) else []:
        lines.append(_cycle_text(cycle, is_proved=hopeless.issuperset(cycle)))
    places = {call.key: number for number, call in concerned.values() if not call.is_message}
    partings = (_parting(positions, calls, *place) for place in list(places.items())[:MOST_ROWS])
    lines += itertools.islice(filter(None, partings), 1)
    states = {positions[rank].state for rank in culprits}
    advice = [text for state, text in _ADVICE.items() if state in states]
    if cycle or RUNNING in states:
        advice.append(_CYCLE_ADVICE if cycle else _SLOW_ADVICE)
    if states & {RUNNING, LEFT} and any(call.by_ddp for _, call in concerned.values()):
        advice.append(JOIN_ADVICE)
    detail = "\n".join(["ranks wait for a call that others have not made:", *lines])
    fates = {rank: _FATES.get(positions[rank].state, "busy") for rank in culprits}
    grid = last_calls_grid(dict.fromkeys(concerned, WAITING) | fates, waits, positions)
    problem = Problem("hang", "error", detail, "\n".join(advice), last_calls=grid)
    times_out = any(graph.is_timing_out(rank, graph.waits[rank][0]) for rank in concerned)
    speaker = _speaker(waits, concerned, hopeless, positions)
    if times_out and not any(positions[rank].knows_of_abort for rank in concerned):
        speaker = min(concerned)
    has_ended = any(positions[r].state in (LEFT, KILLED) for wait in waits for r in wait.behind)
    busy_at = {line for rank in culprits for line in positions[rank].threads.lines[:1]}
    if cycle or hopeless or states != {RUNNING}:
        busy_at.clear()
    facts = hopeless, has_ended, times_out, tuple(sorted(busy_at))[:MOST_ROWS]
    return Explanation(problem, concerned, speaker, None, *facts)


def _chain(graph: WaitGraph, ranks: Iterable[int]) -> list[Wait]:
    """The waits of `ranks`, and all that hold those up or that they hold up."""
    links: dict[Wait, dict[Wait, None]] = defaultdict(dict)
    for wait in dict.fromkeys(waits[0] for waits in graph.waits.values()):
        for other in [graph.waits[rank][0] for rank in wait.missing if rank in graph.waits]:
            links[wait][other] = links[other][wait] = None
    chain = list(dict.fromkeys(graph.waits[rank][0] for rank in ranks))
    seen = set(chain)
    for wait in chain:
        chain += [other for other in links[wait] if other not in seen]
        seen.update(links[wait])
    return chain


def _waiter_rows(
    waits: Sequence[Wait], concerned: Concerned, positions: Positions
) -> dict[Row, list[int]]:
    """If there are many waits, those at one line share a row, whatever their groups."""
    rows: dict[Row, list[int]] = defaultdict(list)
    for wait in sorted(waits, key=lambda wait: min(wait.calls)):
        lacks = f" for {rank_list(wait.missing)}"
        for rank, call in wait.calls.items():
            if concerned.get(rank) != (wait.number, call):
                continue
            what = _numbered(wait.number, call) + ("" if call.is_message else lacks)
            # On a GPU, backward runs on a thread that has none of the program's lines.
            lines = call.lines if call.stack else positions[rank].threads.lines
            rows[f"waiting in {what if len(waits) <= MOST_ROWS else call.op}", lines].append(rank)
    return rows


def _culprit_rows(culprits: Sequence[int], positions: Positions) -> dict[Row, list[int]]:
    places: dict[Row, list[int]] = defaultdict(list)
    last_calls: dict[Row, list[int]] = defaultdict(list)
    for rank in culprits:
        position = positions[rank]
        inside = f" in {position.threads.inside}" if position.threads.inside else ""
        places[_FATES.get(position.state, f"busy{inside}"), position.threads.lines].append(rank)
        if position.calls:
            number, call, _, _ = position.calls[-1]
            last_calls[f"last made {_numbered(number, call)}", call.lines].append(rank)
    # The last calls give way, if there are too many rows for both.
    return places | last_calls if len(places) + len(last_calls) <= MOST_ROWS else places


def _numbered(number: int, call: Description) -> str:
    place = f"group {call.group}" if call.is_message else f"group {call.group}, call {number}"
    return f"{call_text(call._replace(nbytes=None, dtype=''))} ({place})"


def _cycle_text(cycle: Sequence[int], is_proved: bool) -> str:
    steps = [f"rank {rank}" for rank in cycle[1:_LONGEST_CYCLE]]
    if len(cycle) > _LONGEST_CYCLE:
        steps.append(f"{len(cycle) - _LONGEST_CYCLE:,} more in turn")
    path = ", which waits for ".join([*steps, f"rank {cycle[0]}"])
    ending = "" if is_proved else ". Another thread, stream or timeout may yet break it"
    return f"a cycle: rank {cycle[0]} waits for {path}{ending}"


def _speaker(
    waits: Sequence[Wait], concerned: Concerned, hopeless: frozenset[int], positions: Positions
) -> int | None:
    """The lowest rank with news: a wait that is now hopeless, or one that has a new cause."""
    if any(positions[rank].has_failed for rank in concerned):
        return None  # That rank logs the finding.
    if hopeless and not any(positions[rank].is_hopeless for rank in hopeless):
        return min(hopeless)
    told = {r for r, (n, call) in concerned.items() if positions[r].notice == (call.channel(r), n)}
    if not any(positions[rank].has_spoken for rank in told):
        told.clear()  # The rank that gave notice has moved on, and has withdrawn it.
    news = list(waits)
    while old := [w for w in news if not (told.isdisjoint(w.calls) and told.isdisjoint(w.missing))]:
        told.update(rank for wait in old for rank in (*wait.calls, *wait.missing))
        news = list(set(news).difference(old))
    return min({rank for wait in news for rank in wait.calls}.intersection(concerned), default=None)
