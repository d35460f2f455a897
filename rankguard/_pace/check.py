"""The check of lateness: it has suspects profiled, and has one of them tell of a straggler."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rankguard._checks.outcomes import Outcomes
from rankguard._exchange.check import Check, Skip, Value, Values, value_of
from rankguard._model import reasons
from rankguard._model.notice import Notice
from rankguard._pace.lateness import Lateness, Streaks, Suspect, suspects_in, teams_in
from rankguard._pace.message import cause_of, notice_of
from rankguard._pace.profile import Profile
from rankguard._pace.window import Window
from rankguard._report.ledger import LATENESS, Tally
from rankguard._report.reporter import reporter

# A result is one of these, or else a notice.
_COMPARED, _SAMPLE = "compared", "sample your stack"
_MOST_PROFILES = 4
_STEPS_TO_WAIT_FOR_A_PROFILE = 160
_NO_EQUALS = Skip(reasons.NO_EQUALS)


@dataclass(slots=True, eq=False)
class Timing:
    window: Window
    profile: Profile
    ended: float
    tally: Tally = field(default_factory=lambda: reporter.ledger.tally_of_check(LATENESS))


@dataclass
class _Told:
    """A notice that has been given. Its figures grow for as long as its ranks stay late."""

    late: dict[int, Lateness]
    windows: dict[int, Window]
    cause: Any
    through: int


class LatenessCheck(Check[Timing]):
    name = LATENESS
    needs_all_ranks = False
    members_may_lag_for_good = True

    def __init__(self, outcomes: Outcomes) -> None:
        self._outcomes = outcomes
        # These serve on the collector.
        self._streaks = {True: Streaks(), False: Streaks()}  # By whether the steps are of calls.
        self._told: list[_Told] = []

    def read(self, event: Timing, in_full: bool) -> Value:
        return value_of(event.window._replace(profile=event.profile.lines(event.ended))[:])

    def expires(self, event: Timing) -> bool:
        return True

    def compare(self, values: Values) -> Mapping[int, Any]:
        windows = {rank: Window(*plain) for rank, plain in values.by_rank().items()}
        teams = teams_in(windows)
        suspects = {r: s for team in teams for r, s in suspects_in(team, windows).items()}
        streaks = self._streaks[any(window.calls_per_step for window in windows.values())]
        streaks.see(values.number, suspects)
        alone = windows.keys() - {rank for team in teams for rank in team}
        results: dict[int, Any] = dict.fromkeys(alone, _NO_EQUALS)
        if not values.is_complete:  # A pass would wait for the other ranks, who may never come.
            results = dict.fromkeys(windows.keys() - alone, _COMPARED)
        known = {rank for told in self._told for rank in told.late}
        runs = {rank: streaks.of(rank, values.number) for rank in sorted(suspects.keys() - known)}
        if runs:
            results |= self._follow(runs, suspects, windows, values.number)
        for told in self._told:
            if values.number > told.through and (again := told.late.keys() & suspects):
                told.late |= {rank: told.late[rank] + suspects[rank].lateness for rank in again}
                told.through = values.number
            if values.number == told.through:
                notice = notice_of(told.late, told.windows, told.cause)
                results[next(iter(told.late))] = dataclasses.astuple(notice)
        return results

    def on_pass(self, number: int, event: Timing) -> None:
        event.tally.verified += 1
        event.profile.note_no_interest()

    def on_result(self, number: int, event: Timing, result: Any) -> None:
        event.tally.verified += 1
        if result == _COMPARED:
            event.profile.note_no_interest()
        elif result == _SAMPLE:
            event.profile.start()
        else:
            event.profile.stop()
            self._outcomes.give_notice(Notice(*result))

    def on_skip(self, number: int, event: Timing, skip: Skip) -> None:
        event.tally.skipped[skip.reason] += 1
        event.profile.note_no_interest()

    def _follow(
        self,
        runs: Mapping[int, Lateness],
        suspects: Mapping[int, Suspect],
        windows: Mapping[int, Window],
        number: int,
    ) -> dict[int, Any]:
        """Ask for the profiles that are needed, until there is a notice to give."""
        worst = sorted(runs, key=lambda rank: (not runs[rank].is_persistent, -runs[rank].times))
        first, punctual = worst[0], suspects[worst[0]].punctual
        model = next((rank for rank in punctual if windows[rank].profile), punctual[0])
        has_profiles = windows[first].profile and windows[model].profile
        run = runs[first]
        if not (run.is_persistent and (has_profiles or run.steps >= _STEPS_TO_WAIT_FOR_A_PROFILE)):
            return dict.fromkeys([*worst[:_MOST_PROFILES], model], _SAMPLE)
        # The ranks of one slow host do not all get there in the same window.
        late = [rank for rank in worst if 4 * runs[rank].times >= 3 * run.times]
        cause = cause_of(windows[first], windows[model], run.seconds_lost / run.seconds)
        self._told.append(
            _Told({r: runs[r] for r in late}, {r: windows[r] for r in late}, cause, number)
        )
        return {}
