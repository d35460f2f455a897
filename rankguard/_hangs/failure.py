"""From the ranks' positions to a `rank_failed`: which rank failed first, and how."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Collection
from typing import Any, NamedTuple

from rankguard._base.text import short_site
from rankguard._logging.log_context import decode_log_context
from rankguard._model.description import KILLED, Position, Positions
from rankguard._model.ending import Ending
from rankguard._model.finding import Finding
from rankguard._model.site import UNKNOWN_SITE
from rankguard._report.call_table import numbered_call, ranks_with_hosts, source_of

KIND = "rank_failed"
ACT = "tell of the failure"  # A job has one such finding, and one process logs it.

_UNKNOWN = Ending("was killed, or crashed", "unknown")
_VICTIMS = "If other ranks now lose their connection or time out, that follows from this."
_CRASHES = "SIGSEGV", "SIGBUS", "SIGABRT", "SIGFPE", "SIGILL"


class Failure(NamedTuple):
    finding: Finding  # Its rank and host are the culprit's, whichever process makes it.
    is_told: bool
    is_stop: bool  # The other ranks may be about to get the same signal.

    def as_plain(self) -> tuple[Any, ...]:
        return dataclasses.astuple(self.finding), *self[1:]


def failure_from(plain: tuple[Any, ...] | None) -> Failure | None:
    return None if plain is None else Failure(Finding(*plain[0]), *plain[1:])


def find_failure(positions: Positions, size: int, awaited: Collection[int] = ()) -> Failure | None:
    """None unless some of the job's `size` ranks have failed ahead of the rest.

    A rank that is gone for an unknown reason has failed only if it is `awaited`.
    """
    endings = {
        rank: position.ending or _UNKNOWN
        for rank, position in positions.items()
        if not position.is_excused
        and (position.ending or (position.state == KILLED and rank in awaited))
    }
    if 2 * sum(ending.is_stop for ending in endings.values()) > size:  # The job was stopped.
        endings = {rank: ending for rank, ending in endings.items() if not ending.is_stop}
    if not endings:
        return None

    def precedence(rank: int) -> tuple[int, ...]:
        ending, step = endings[rank], positions[rank].step
        return not ending.is_told, ending.is_stop, ending is _UNKNOWN, step or 0, rank

    first = min(endings, key=precedence)
    ending = endings[first]
    alike = sorted(r for r, e in endings.items() if _sign_of(e) == _sign_of(ending))
    if len(alike) == size:
        return None
    return Failure(_finding(first, alike, ending, positions, size), ending.is_told, ending.is_stop)


def with_hosts(ranks: Collection[int], positions: Positions) -> str:
    return ranks_with_hosts({rank: (positions[rank].host, positions[rank].pid) for rank in ranks})


def _sign_of(ending: Ending) -> tuple[str, str]:
    """Hosts may keep the program in different folders."""
    return ending.cause, ending.where.rpartition("/")[2]


def _finding(
    first: int, alike: list[int], ending: Ending, positions: Positions, size: int
) -> Finding:
    position = positions[first]
    lines = [f"{with_hosts([first], positions)} {ending.how}"]
    where, via = ending.where, ending.via
    if source := source_of(where):
        lines.append(f"  {short_site(where)}  {source}")
    if others := [rank for rank in alike if rank != first]:
        lines.append(f"The same happened on {with_hosts(others, positions)}.")
    if position.calls and not where:
        number, call = position.calls[-1][:2]
        where, via = call.lines[0], call.via
        place = f"{short_site(where)}  {source_of(where)}".rstrip()
        lines.append(f"Its last call was {numbered_call(number, call)}, at {place}")
    return Finding(
        KIND,
        "error" if ending.is_sure else "warning",
        "",
        where or UNKNOWN_SITE.where,
        "\n".join(lines),
        f"{_advice(ending, position)} {_VICTIMS}",
        via=via,
        global_rank=first,
        host=position.host,
        time=time.time(),
        context=decode_log_context(ending.context)[1],
        stack=ending.stack,
        step=position.step,
        # What most ranks have in common is no fault of their hosts.
        culprits=tuple(alike) if 2 * len(alike) <= size else (),
    )


def _advice(ending: Ending, position: Position) -> str:
    host = position.host or "its host"
    if ending.cause == "SIGKILL" or ending is _UNKNOWN:
        return f"Look in the system log of {host}: Linux kills a process when memory runs out."
    if ending.cause in _CRASHES:
        return "Look in that rank's output. With PYTHONFAULTHANDLER=1 a crash shows its line there."
    if ending.is_stop:
        return f"The rest of the job was not stopped. Look for a preemption or a kill on {host}."
    return "Look in that rank's output."
