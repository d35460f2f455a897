"""In a launcher: speaks for a worker that has died, before the launcher stops the others.

They may have no time to notice, and only the launcher is sure to learn the signal.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping
from dataclasses import replace

from rankguard._checks.mismatches import act_of_explaining
from rankguard._hangs.failure import ACT, find_failure
from rankguard._hangs.own_failure import STOP_SECONDS
from rankguard._hangs.stall import find_mismatch
from rankguard._hooks.launchers import Statuses
from rankguard._hooks.store_visits import Visit, visit
from rankguard._logging import log
from rankguard._merged.post_mortem import finding_of
from rankguard._model.description import KILLED, Positions
from rankguard._model.ending import Ending, ending_with_status
from rankguard._model.finding import Finding
from rankguard._model.site import Site
from rankguard._model.status import EXITED, RankStatus
from rankguard._report import local_files
from rankguard._report.last_calls import position_in
from rankguard._report.ledger import Entry
from rankguard._report.local_files import LocalFile
from rankguard._report.report_file import append_finding
from rankguard._report.reporter import reporter

_STOPPED = Ending("was stopped by its launcher", "launcher", is_stop=True)


def before_workers_are_stopped(statuses: Statuses, is_for_a_failure: bool) -> None:
    try:
        if is_for_a_failure and any(file.has_died for file in _files_of(statuses())):
            # The whole job may be ending, or a survivor may be about to speak.
            time.sleep(STOP_SECONDS)
            _speak(_files_of(current := statuses()), len(current))
    finally:
        for file in (files := _files_of(statuses())):
            local_files.mark_as_stopped(file.path)
    if files and not is_for_a_failure and len(files) < files[0].label.job.size:
        # The launcher itself is being stopped. If the others are not, their ranks will ask why.
        positions = {file.label.rank: position_in(file) for file in files}
        with contextlib.suppress(OSError), _store_of(files[0]) as store:
            _publish(
                store, files[0], {r: replace(p, ending=_STOPPED) for r, p in positions.items()}
            )


def _files_of(statuses: Mapping[int, int | None]) -> list[LocalFile]:
    """The workers' files. Each dead worker's status is written into its file, for the survivors.

    A worker that has run its exit handlers has spoken for itself, and has no file.
    """
    found = []
    for file in local_files.all_files() if statuses else ():
        label = file.label
        pid = label.pid if label.pid in statuses else label.session
        if pid in statuses and not file.was_stopped:
            if (status := statuses[pid]) and file.has_died and label.ending is None:
                label = label._replace(ending=ending_with_status(status))
                local_files.relabel(file.path, label)
            found.append(file._replace(label=label))
    return found


def _speak(workers: list[LocalFile], count: int) -> None:
    """`count` is how many workers the launcher has, with a file or without."""
    if len({file.label.job.name for file in workers}) != 1:
        return
    files = {file.label.rank: file for file in workers}
    positions = {rank: position_in(file) for rank, file in files.items()}
    if (mismatch := find_mismatch(positions)) is not None:
        rank = min(mismatch.calls)
        number, call = mismatch.calls[rank]
        finding = finding_of(mismatch, rank, positions[rank], time.time())
        _tell(finding, act_of_explaining(call.channel(rank), number), files[rank], None)
        return
    dead = {rank: position for rank, position in positions.items() if position.state == KILLED}
    failure = find_failure(dead, workers[0].label.job.size)
    # A scheduler may have stopped each host's workers, and not their launchers.
    if failure is not None and not (failure.is_stop and len(dead) == count):
        assert failure.finding.global_rank is not None
        file = files[failure.finding.global_rank]
        _tell(failure.finding, None if failure.is_told else ACT, file, dead)


def _tell(finding: Finding, act: str | None, file: LocalFile, positions: Positions | None) -> None:
    """Log it, if no other process has taken on the `act`. `positions` are for the other hosts."""
    is_ignored = reporter.settings.ignores(finding.kind, Site(finding.site, finding.via))
    if positions is not None and file.label.report is not None:
        with contextlib.suppress(OSError):  # The dead worker writes no more there.
            append_finding(file.label.report, Entry(finding, is_ignored, count=1))
    speaks = act is not None and local_files.is_first_on_host(file.path, act)
    with contextlib.suppress(OSError), _store_of(file) as store:
        _publish(store, file, positions or {})
        speaks = speaks and store.add(file.label.job.election_key(act or ""), 1) == 1
    if speaks and not is_ignored:
        log.finding(finding)


def _store_of(file: LocalFile) -> contextlib.closing[Visit]:
    return contextlib.closing(visit(file.label.job.store))


def _publish(store: Visit, file: LocalFile, positions: Positions) -> None:
    """How ranks have ended, for those on other hosts, to which they will only seem silent."""
    for rank, position in positions.items():
        if position.ending and not position.is_excused:
            status = RankStatus(rank, position.host, position.pid, EXITED, position.ending.how)
            status.step, status.ending = position.step, list(position.ending)
            store.write(file.label.job.status_key(rank), status.encode())
