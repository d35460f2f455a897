"""`settings_differ`: whether the ranks run the same versions, with the same flags."""

from __future__ import annotations

import dataclasses
import os
import socket
from collections.abc import Mapping
from typing import Any

from rankguard._base.teams import minority_of, ranks_by_value
from rankguard._base.text import first_few, plural
from rankguard._checks.outcomes import Outcomes
from rankguard._exchange.check import Check, Skip, Value, Values, value_of
from rankguard._hooks.environment import read_environment
from rankguard._model.notice import SETTINGS_DIFFER, Notice
from rankguard._record.group import GroupState
from rankguard._report.call_table import MOST_ROWS, rank_list, ranks_with_hosts

# Programs set their flags before or after `init_process_group`, so these are the moments to look.
AT_FIRST_CALL, AT_FIRST_STEP = 1, 2
_UNSET = "unset"


def submit_settings(world: GroupState, moment: int) -> None:
    channel = world.channels.get(SettingsCheck.name)
    if channel.reached < moment:
        channel.add(SettingsCheck.name, moment, read_environment())


class SettingsCheck(Check[dict[str, str]]):
    name = "settings"
    needs_all_ranks = False  # Some may never make a call.

    def __init__(self, outcomes: Outcomes) -> None:
        self._outcomes = outcomes
        self._has_told = False  # On the collector.

    def read(self, event: dict[str, str], in_full: bool) -> Value:
        # Marshal may write equal values differently, so the fingerprint is of their text.
        return value_of(event, compared=ascii(event).encode())

    def expires(self, event: dict[str, str]) -> bool:
        return True

    def compare(self, values: Values) -> Mapping[int, Any]:
        if len(values.distinct) == 1 or self._has_told:
            return {}
        self._has_told = True
        given: Mapping[int, dict[str, str]] = values.by_rank()
        names = dict.fromkeys(name for settings in given.values() for name in settings)
        teams = {n: ranks_by_value({r: s.get(n, _UNSET) for r, s in given.items()}) for n in names}
        differing = {name: by_value for name, by_value in teams.items() if len(by_value) > 1}
        odd = sorted({rank for each in differing.values() for rank in minority_of(each.values())})
        # An odd rank speaks, since it knows its host.
        return {min(odd or given): dataclasses.astuple(_notice(differing, odd))}

    def on_pass(self, number: int, event: dict[str, str]) -> None:
        pass

    def on_result(self, number: int, event: dict[str, str], result: Any) -> None:
        notice = Notice(*result)
        for rank in notice.facts["culprits"][:1]:
            where = ranks_with_hosts({rank: (socket.gethostname(), os.getpid())})
            notice.detail += f"\nLook at how {where} is installed and started."
        self._outcomes.give_notice(notice)

    def on_skip(self, number: int, event: dict[str, str], skip: Skip) -> None:
        pass


def _notice(differing: Mapping[str, Mapping[str, list[int]]], odd: list[int]) -> Notice:
    def values_of(name: str) -> str:
        teams = sorted(differing[name].items(), key=lambda pair: -len(pair[1]))
        return first_few(teams, lambda pair: f"{pair[0]} on {rank_list(pair[1])}", limit=3)

    lines = [f"{name}: {values_of(name)}" for name in list(differing)[:MOST_ROWS]]
    if len(differing) > MOST_ROWS:
        lines.append(f"and {first_few(list(differing)[MOST_ROWS:], separator=', ')}")
    headline = f"{SETTINGS_DIFFER}: the ranks differ in {plural(len(differing), 'setting')}"
    facts = {"settings": list(differing), "culprits": odd}
    return Notice(SETTINGS_DIFFER, headline, "\n".join(lines), facts)
