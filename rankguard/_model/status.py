"""What a rank says of itself to a process outside the job, and keeps under its key in the store."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any

BUSY, WAITING, EXITED, NO_ANSWER = "busy", "waiting", "exited", "no answer"


@dataclass
class RankStatus:
    rank: int
    host: str | None = None
    pid: int | None = None
    state: str = NO_ANSWER
    detail: str = ""  # More about the state, as in "in all_reduce (group 0, call 7)".
    site: str | None = None
    source: str = ""  # The text of that line.
    step: int | None = None
    seconds_per_step: float | None = None
    findings: list[dict[str, Any]] = field(default_factory=list)
    notices: list[dict[str, Any]] = field(default_factory=list)
    question: int = 0  # The number of the latest question that it answers.
    ending: list[Any] | None = None  # An `Ending`, if its launcher has seen it fail.

    def encode(self) -> bytes:
        return json.dumps(dataclasses.asdict(self)).encode()


def decode_status(data: bytes) -> RankStatus:
    return RankStatus(**json.loads(data))
