"""Tells whether the ranks of a `torch.distributed` job agree, and where they parted.

Importing this package switches the guard on. It never imports torch itself.
"""

from rankguard._doctor import doctor
from rankguard._doctor.results import DoctorReport
from rankguard._model.context import label, order_matters
from rankguard._model.finding import Finding, RankGuardError, RankOrderError
from rankguard._report.ledger import Stats
from rankguard._runs.observations import observe
from rankguard._switch import disable, enable, findings, flush, is_enabled, on_finding, stats
from rankguard._switch import start_on_import as _start_on_import
from rankguard._version import VERSION as __version__
from rankguard._with_rank import (
    Gathered,
    gather_by_index,
    gather_objects_with_rank,
    gather_with_rank,
)

__all__ = [
    "DoctorReport",
    "Finding",
    "Gathered",
    "RankGuardError",
    "RankOrderError",
    "Stats",
    "__version__",
    "disable",
    "doctor",
    "enable",
    "findings",
    "flush",
    "gather_by_index",
    "gather_objects_with_rank",
    "gather_with_rank",
    "is_enabled",
    "label",
    "observe",
    "on_finding",
    "order_matters",
    "stats",
]

_start_on_import()
