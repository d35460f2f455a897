"""Has a rank that fails speak for itself, at its exit or as it leaves its job."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import replace

from rankguard._base.exit import final_error, final_status
from rankguard._hangs.failure import ACT, Failure
from rankguard._model.ending import CLEAN, Ending, ending_with_status
from rankguard._model.site import Site
from rankguard._report.local_files import is_first_on_host
from rankguard._report.reporter import reporter
from rankguard._runtime.endings import ending_by_exception, ending_by_exit_call, is_consequence
from rankguard._runtime.job import Job

ReadEnding = Callable[[], Ending | None]


class Failing:
    def __init__(self) -> None:
        self._has_called_exit = False
        self._exit_call: Ending | None = None  # What the latest would mean, if it is not caught.
        # Of a job that the rank left with an exception in flight, and the path of its local file.
        self._untold: tuple[Failure, str | None] | None = None

    def exit_called(self, job: Job, status: int, is_final: bool) -> None:
        if job.audit is None:
            return
        self._has_called_exit = True
        self._exit_call = ending_by_exit_call(status) if status else None
        if is_final and (ending := self._exit_call if status else CLEAN):
            job.last_calls.note_ending(ending)  # A neighbour or the launcher will read it.
        elif is_final:
            job.last_calls.note_excuse(True)

    def ending_at_exit(self) -> Ending | None:
        status = final_status()
        return self._ending_by(final_error(), status) if status else None

    def ending_at_destroy(self) -> Ending | None:
        """As in a `finally`, or in the program's own exit handler."""
        if final_status() and sys.exc_info()[1] is None:
            return self.ending_at_exit()
        error = sys.exc_info()[1]
        is_exit = isinstance(error, SystemExit) and error.code
        if not (is_exit or isinstance(error, Exception | KeyboardInterrupt)):
            return None
        ending = self._ending_by(error, 1)
        return ending and ending._replace(is_sure=False)

    def job_ending(self, job: Job, read_ending: ReadEnding) -> None:
        audit = job.audit
        if audit is None or job.world_size == 1 or audit.process.is_excused:
            return
        if audit.process.ending is not None or (ending := read_ending()) is None:
            return
        audit.process.note_ending(ending)
        # Its peers may have the same signal, and cannot show that while they wait in a call.
        if not ending.is_stop and (failure := audit.tell_of_own_failure(ending.is_sure)):
            self._untold = failure, job.last_calls.path

    def process_exiting(self) -> None:
        if self._untold is not None and final_status():
            (failure, path), self._untold = self._untold, None
            finding = replace(failure.finding, severity="error")
            speaks = not failure.is_told and (path is None or is_first_on_host(path, ACT))
            reporter.report(finding, Site(finding.site, finding.via), speaks)

    def _ending_by(self, error: BaseException | None, status: int) -> Ending | None:
        if is_consequence(error):
            return None
        if error is not None and not isinstance(error, SystemExit):
            return ending_by_exception(error)
        if self._has_called_exit:
            return self._exit_call
        return ending_with_status(status) if error is None else ending_by_exception(error)
