"""Numbered runs of one command, each on one rank or on several."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from rankguard._base.text import plural
from rankguard._merged.merge import MergedFinding
from rankguard._runs.runner import LEAST_TIMEOUT, Run, run_once

PLACEHOLDER = "{ranks}"


@dataclass
class Runs:
    command: Sequence[str]  # With `PLACEHOLDER` for the number of ranks.
    ranks: int  # How many are to be compared with one.
    timeout: float | None  # The user's. Without it, the runs so far set the limit.
    progress: Callable[[str], None]
    errors: list[MergedFinding] = field(default_factory=list)  # The guard's, in a required run.
    _count: int = 0
    _seconds: dict[int, float] = field(default_factory=dict)  # The longest, by number of ranks.

    def run(
        self,
        ranks: int,
        name: str,
        variables: Mapping[str, str],
        is_required: bool = False,
        is_over: Callable[[], bool] = lambda: False,
    ) -> Run:
        """If a run that `is_required` fails, there is `NoVerdict`."""
        self._count += 1
        self.progress(f"run {self._count}: {plural(ranks, 'rank')}{name and ', '}{name}")
        command = [word.replace(PLACEHOLDER, str(ranks)) for word in self.command]
        variables = {"RANKGUARD_CHAOS": "off", "RANKGUARD_OPS": "", **variables}
        run = run_once(command, variables, self._limit_for(ranks), False, is_over)
        if is_required and not (self.errors or is_over()):
            self.errors = [finding for finding in run.report.findings if finding.is_error]
        if is_required:
            run.require_success(f"the run on {plural(ranks, 'rank')}")
        if run.status == 0:
            self._seconds[ranks] = max(self._seconds.get(ranks, 0), run.seconds)
        else:
            self.progress("    it failed" if run.status else "    it did not finish in time")
        return run

    def _limit_for(self, ranks: int) -> float | None:
        if self.timeout or not self._seconds:
            return self.timeout
        # One rank has all the ranks' work to do, and several may have to share a core.
        expected = max(self._seconds.values()) * (1 if ranks in self._seconds else self.ranks)
        return max(LEAST_TIMEOUT, 4 * expected)
