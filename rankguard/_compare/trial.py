"""What one run changes on purpose. It reaches the command's processes in a variable."""

from __future__ import annotations

import dataclasses
import json
import os
from dataclasses import dataclass, field
from typing import NamedTuple

import xxhash

from rankguard._model.settings import COMPARE_VARIABLE
from rankguard._model.site import Site


class Redeal(NamedTuple):
    """Slots that hold a `split` of the rows get the `join` one, which the program seems to expect.

    Each is a scheme of `orders.py`.
    """

    split: str
    join: str
    axis: int


@dataclass(frozen=True)
class Trial:
    redeals: dict[str, Redeal] = field(default_factory=dict)  # By `gather_key`.
    # With this, other samples pad. It has, for each rank, how many passes over samplers to spare.
    repad_after: dict[str, int] | None = None
    only_sample: int | None = None  # Every loader gives this item of its dataset, and no other.
    seed: int = 0

    def as_variables(self) -> dict[str, str]:
        return {COMPARE_VARIABLE: json.dumps(dataclasses.asdict(self))}

    @classmethod
    def of_this_run(cls) -> Trial:
        given = json.loads(os.environ[COMPARE_VARIABLE])
        given["redeals"] = {key: Redeal(*redeal) for key, redeal in given["redeals"].items()}
        return cls(**given)


def gather_key(site: Site, contents: str) -> str:
    """The same in every run, for the gathers of one kind of value from one stack of calls."""
    return xxhash.xxh64_hexdigest(ascii((site.lines, contents)).encode())
