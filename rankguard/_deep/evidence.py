"""What a rank has seen for a deep check, on its way to be compared with the other ranks'."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rankguard._finding import Problem
from rankguard._intercept.backward import context_of_call
from rankguard._site import Site

LATER = object()


class Comparison(NamedTuple):
    """A check's part on the rank that collects a group's evidence."""

    name: str
    # From the values by global rank, a result for each rank that may have a finding.
    compare: Callable[[Mapping[int, Any]], Mapping[int, Any]]
    needs_everyone: bool = True
    each_logs: bool = False  # If not, the lowest of those ranks does.


@dataclass(slots=True, eq=False)
class Evidence:
    """The audit's thread calls both functions, so they may hold no tensor."""

    comparison: Comparison | None  # With none, the rank's own value is the result.
    subject: Hashable  # Equal on the ranks whose evidence belongs together.
    read: Callable[[], Any]  # Gives plain data, `LATER`, or None if there will be no evidence.
    explain: Callable[[Any], Problem | None]  # Takes the result.
    op: str
    site: Site
    number: int = 0  # Its call's, if it has one.
    is_coming: bool = True  # Its value does not wait for the program.
    context: str = field(default_factory=context_of_call)


def ranks_by_value(values: Mapping[int, Any]) -> dict[Any, list[int]]:
    """In the order of their lowest ranks."""
    ranks: dict[Any, list[int]] = {}
    for rank in sorted(values):
        ranks.setdefault(values[rank], []).append(rank)
    return ranks
