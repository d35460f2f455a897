"""Whether the process behind a report with no summary is still running."""

from __future__ import annotations

import time

from rankguard._report import local_files
from rankguard._report.report_file import REFRESH_SECONDS, Record


def is_running(header: Record) -> bool | None:
    """None if it is on another host, and has written its report so lately that it may be."""
    path = header.get("last_calls")
    if path and local_files.is_of_this_host(path):
        file = local_files.read_file(path)
        return file is not None and not file.has_died
    is_fresh = abs(time.time() - (header.get("saved") or 0)) < 2 * REFRESH_SECONDS
    return None if is_fresh else False
