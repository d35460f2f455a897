"""Which jobs there are: on this host, or in one store."""

from __future__ import annotations

import contextlib
import json

from rankguard._hooks.store_visits import visit
from rankguard._model.address import JOBS_KEY, JobAddress
from rankguard._report import local_files

_LATEST_JOBS = 4  # A store outlives restarts, and the earlier jobs in it are long over.


def jobs_on_this_host() -> list[JobAddress]:
    """This user's that have a live rank here."""
    jobs = (file.label.job for file in local_files.all_files() if not file.has_died)
    return list({job.name: job for job in jobs}.values())


def jobs_in(store: str) -> list[JobAddress]:
    """The latest few, oldest first. Some may have ended."""
    with contextlib.closing(visit(store)) as visited:
        count = int(visited.read_all([JOBS_KEY])[0] or 0)
        numbers = range(max(count - _LATEST_JOBS, 0) + 1, count + 1)
        listed = visited.read_all([f"{JOBS_KEY}/{number}" for number in numbers])
    return [JobAddress(*json.loads(job))._replace(store=store) for job in filter(None, listed)]
