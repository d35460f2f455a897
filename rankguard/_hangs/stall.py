"""From the ranks' positions to what they are told: a mismatch, or who waits where and for whom."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from rankguard._checks.misfits import misfit_of, misfit_problem
from rankguard._checks.mismatches import Mismatch, compare_calls, mismatch_problem
from rankguard._checks.parting import Partings
from rankguard._hangs.failure import Failure, find_failure
from rankguard._hangs.stall_message import Concerned, cycle_text, hang_problem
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
    MOST_ROWS,
)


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
    has_everyone: bool = False  # All ranks have made the call.
    # The ranks that are waited for have ended over an earlier finding, or were stopped.
    is_aftermath: bool = False
    failure: Failure | None = None  # If that is the cause, it takes the place of `problem`.


def explain(positions: Positions, size: int) -> Explanation | None:
    """None if no rank has waited long for another, as far as `positions` show."""
    calls = _calls_by_number(positions)
    mismatch = _explain_mismatch(positions, calls) or _explain_aborted_receive(positions)
    return mismatch or _explain_waits(WaitGraph(positions), calls, size)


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


def _explain_waits(graph: WaitGraph, calls: Calls, size: int) -> Explanation | None:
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
    cycle = graph.cycle()
    cycle = cycle if concerned.keys() >= set(cycle) else []
    notes = [cycle_text(cycle, is_proved=hopeless.issuperset(cycle))] if cycle else []
    has_everyone = all(wait.has_everyone for wait in waits)
    places = {call.key: number for number, call in concerned.values() if not call.is_message}
    partings = (_parting(positions, calls, *place) for place in list(places.items())[:MOST_ROWS])
    notes += itertools.islice(filter(None, partings), 1)
    problem = hang_problem(waits, concerned, culprits, positions, cycle, notes)
    times_out = any(graph.is_timing_out(rank, graph.waits[rank][0]) for rank in concerned)
    speaker = _speaker(waits, concerned, hopeless, positions)
    if times_out and not any(positions[rank].knows_of_abort for rank in concerned):
        speaker = min(concerned)
    has_ended = any(positions[r].state in (LEFT, KILLED) for wait in waits for r in wait.behind)
    busy_at = {line for rank in culprits for line in positions[rank].threads.lines[:1]}
    if cycle or hopeless or any(positions[rank].state != RUNNING for rank in culprits):
        busy_at.clear()
    elif has_everyone:  # A huge transfer may always take this long.
        busy_at = {"the call itself"}
    facts = hopeless, has_ended, times_out, tuple(sorted(busy_at))[:MOST_ROWS], has_everyone
    gone = [rank for rank in culprits if _is_gone(positions[rank])]
    failure = find_failure(positions, size, awaited=gone) if gone else None
    is_aftermath = bool(gone) and all(_is_blameless(positions[rank]) for rank in gone)
    return Explanation(problem, concerned, speaker, None, *facts, is_aftermath, failure)


def _is_gone(position: Position) -> bool:
    """A thread may keep a process alive that has told of its failure."""
    has_told = position.ending is not None and position.ending.is_told
    return has_told or position.state in (LEFT, KILLED, SILENT)


def _is_blameless(position: Position) -> bool:
    """A rank that alone was stopped has a `Failure`, which comes before this."""
    return position.is_excused or (position.ending is not None and position.ending.is_stop)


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
