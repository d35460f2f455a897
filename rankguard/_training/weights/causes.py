"""Why replicas differ, as far as the ranks' facts about the step before can show."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from rankguard._base.teams import ranks_by_value
from rankguard._base.text import first_few, printable, short_site
from rankguard._report.call_table import rank_list
from rankguard._training.weights.sample import Facts

SKIPPED, SETTINGS, LOADED, ALL_LOADED = "skipped", "settings", "loaded", "all loaded"
# With any of these three, no gradient was reduced.
BYPASSED, NO_SYNC, DETACHED = "bypassed", "no_sync", "detached"
UNREDUCED = BYPASSED, NO_SYNC, DETACHED


class Cause(NamedTuple):
    kind: str
    text: str = ""
    ranks: tuple[int, ...] = ()  # Those that it blames.
    step: int = 0  # Of a load.


def causes_in(facts: Mapping[int, Facts]) -> list[Cause]:
    """The likeliest comes first."""
    found = _unreduced(facts), _skipped(facts), _settings(facts), _loaded(facts)
    return [cause for cause in found if cause is not None]


def _unreduced(facts: Mapping[int, Facts]) -> Cause | None:
    if any(each.was_averaged is not False for each in facts.values()):
        return None
    if any(each.reducing_forwards for each in facts.values()):
        return Cause(DETACHED)
    return Cause(NO_SYNC if any(each.forwards for each in facts.values()) else BYPASSED)


def _skipped(facts: Mapping[int, Facts]) -> Cause | None:
    steps = {rank: (each.previous, len(each.settings)) for rank, each in facts.items()}
    most = max(steps.values())
    behind = tuple(rank for rank in sorted(steps) if steps[rank] != most)
    if not behind:
        return None
    text = f"An optimizer step was skipped on {rank_list(behind)}, and taken on the others."
    return Cause(SKIPPED, text, behind)


def _settings(facts: Mapping[int, Facts]) -> Cause | None:
    tables = {rank: _table_of(each) for rank, each in facts.items()}
    first = next(iter(tables.values()))
    for key in first:
        given = {rank: table[key] for rank, table in tables.items() if key in table}
        if all(_is_close(value, first[key]) for value in given.values()):
            continue
        teams = sorted(ranks_by_value(given).items(), key=lambda team: len(team[1]))
        values = first_few(teams, lambda team: f"{_text_of(team[0])} on {rank_list(team[1])}", ", ")
        what = "learning rates differ" if key[0] == "lr" else f"optimizers differ in {key[0]}"
        has_majority = 2 * len(teams[-1][1]) > len(facts)
        odd = sorted(rank for _, ranks in teams[:-1] for rank in ranks) if has_majority else []
        return Cause(SETTINGS, printable(f"The {what}: {values}."), tuple(odd))
    return None


def _table_of(facts: Facts) -> dict[tuple[Any, ...], Any]:
    return {
        (name, optimizer, group): value
        for optimizer, groups in enumerate(facts.settings)
        for group, settings in enumerate(groups)
        for name, value in settings.items()
    }


def _is_close(value: Any, other: Any) -> bool:
    are_floats = isinstance(value, float) and isinstance(other, float)
    return repr(value) == repr(other) or (are_floats and math.isclose(value, other))


def _text_of(value: Any) -> str:
    return f"{value:.10g}" if isinstance(value, float) else str(value)


def _loaded(facts: Mapping[int, Facts]) -> Cause | None:
    loads = {rank: each.load for rank, each in facts.items() if each.load is not None}
    if not loads:
        return None
    step, line = max(loads.values())
    ranks = tuple(sorted(rank for rank, load in loads.items() if load[0] == step))
    where = f"`load_state_dict` at {printable(short_site(line))}"
    if len(ranks) == len(facts):
        return Cause(ALL_LOADED, f"The ranks loaded checkpoints that differ, by {where}.", (), step)
    text = f"A checkpoint was loaded on {rank_list(ranks)} only, by {where}."
    return Cause(LOADED, text, ranks if 2 * len(ranks) <= len(facts) else (), step)
