"""Ranks that have the same value."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any


def ranks_by_value(values: Mapping[int, Any]) -> dict[Any, list[int]]:
    """In the order of their lowest ranks."""
    ranks: dict[Any, list[int]] = {}
    for rank in sorted(values):
        ranks.setdefault(values[rank], []).append(rank)
    return ranks


def minority_of(teams: Collection[list[int]]) -> tuple[int, ...]:
    """The ranks outside the largest team, in order. None of them unless it is a majority."""
    largest = max(teams, key=len)
    others = sorted(rank for team in teams if team is not largest for rank in team)
    return tuple(others) if len(others) < len(largest) else ()
