"""Runs trials of a command, and collects what its ranks saw."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from rankguard._base.text import plural
from rankguard._gradients.gradients import Gradients
from rankguard._gradients.reading import is_over, load_readings
from rankguard._gradients.trial import Trial
from rankguard._model.settings import GRADIENTS_VARIABLE
from rankguard._runs.numbered import Runs
from rankguard._runs.runner import NoVerdict


class Trials:
    def __init__(self, runs: Runs, folder: str) -> None:
        """`folder` keeps the first run's batches, beside a folder for each run."""
        self._runs, self._folder = runs, folder

    def require(self, ranks: int, name: str, trial: Trial) -> Gradients:
        with self._folder_for(trial) as folder:
            run = self._runs.run(ranks, name, _variables(folder), True, partial(is_over, folder))
            readings = load_readings(folder)
        which = f"the run on {plural(ranks, 'rank')}"
        why = next((each.why_stopped for each in readings if each.why_stopped), "")
        if not readings or len(readings) < readings[0].world_size or not Gradients(readings).rounds:
            why = why or "it ended first, or its Python does not have rankguard installed"
            raise NoVerdict(f"{which} took no step of a torch optimizer: {why}", run.stderr)
        return Gradients(readings)

    def attempt(self, ranks: int, name: str, trial: Trial, round: int) -> Gradients | None:
        """None if the run fails, as when the program can take only batches of its own size."""
        with self._folder_for(trial) as folder:
            self._runs.run(ranks, name, _variables(folder), False, partial(is_over, folder))
            readings = load_readings(folder)
        if not readings or len(readings) < readings[0].world_size:
            return None
        run = Gradients(readings, round)
        if run.rounds <= round:
            return None
        copies = (copy for copies in run.sketches.values() for copy in copies)
        return run if all(copy.isfinite().all() for copy in copies) else None

    @contextmanager
    def _folder_for(self, trial: Trial) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self._folder) as folder:
            trial.save(Path(folder))
            yield Path(folder)


def _variables(folder: Path) -> dict[str, str]:
    return {"RANKGUARD_DEEP": "0", GRADIENTS_VARIABLE: str(folder)}
