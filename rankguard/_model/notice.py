"""What the guard tells without calling it a mistake. A notice fails no gate."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import Any

from rankguard._base.text import indented, printable

STALL, STRAGGLER, SETTINGS_DIFFER, WEIGHTS_APART = (
    "stall",
    "straggler",
    "settings_differ",
    "weights_apart",
)
# The other two are ignored as the findings that they may become.
IGNORABLE = STRAGGLER, SETTINGS_DIFFER


@dataclass
class Notice:
    kind: str
    headline: str
    detail: str = ""
    facts: dict[str, Any] = field(default_factory=dict)  # For machines. JSON can write them.
    site: str = ""  # For the rules of RANKGUARD_IGNORE.
    time: float = field(default_factory=time.time)
    withdrawal: str = ""  # Why it no longer holds, once that is so.

    def __str__(self) -> str:
        lines = [f"rankguard: {self.headline}", *(indented(self.detail) if self.detail else ())]
        return "\n".join(map(printable, lines))
