"""Tests a backend with known data, byte for byte, independently of the guard."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rankguard._doctor.results import DoctorReport

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

DEFAULT_MAX_BYTES = 64 << 20


def doctor(group: ProcessGroup | None = None, max_bytes: int = DEFAULT_MAX_BYTES) -> DoctorReport:
    """Test each order-sensitive collective on `group`, at sizes up to `max_bytes` in total.

    All members call it, and all get the same report. It makes no other group. Print the report
    for a table, and read `.ok` for the verdict.
    """
    from rankguard._doctor.examination import examine_group, report_on

    return report_on(examine_group("world" if group is None else "group", group, max_bytes))
