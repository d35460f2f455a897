"""What a program's processes put out, written down for the command that started it."""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from rankguard._model.context import order_declared
from rankguard._model.settings import COMPARE_VARIABLE, OBSERVE_VARIABLE
from rankguard._model.site import UNKNOWN_SITE, Site
from rankguard._runs.callers import find_caller
from rankguard._runs.values import TOO_LARGE, Budget, encode

STDOUT_FILE = "stdout"
NO_RANK = "none"
OBSERVED, PRINTED, GATHERED, STARTED = "observed", "printed", "gathered", "started"

# Under `rankguard compare`, the numbers that rank 0 may record. Its peers share as many again.
_MOST_VALUES = 1 << 24
_VALUES_IN_AN_OBSERVATION = 16

# The process that started a job, and its rank there. A forked child is not that rank.
_rank_of: dict[int, int] = {}
_world_size = int(os.environ["WORLD_SIZE"]) if os.getenv("WORLD_SIZE", "").isdecimal() else 1
_cut_short: set[tuple[object, ...]] = set()


@dataclass(frozen=True)
class Observation:
    verb: str
    name: str
    value: Any  # As `encode` gives it.
    site: Site = UNKNOWN_SITE
    declared: bool = False  # It was made inside `order_matters`.
    rank: str = NO_RANK
    process: int = 0


def observe(name: str, value: object) -> None:
    """Give `rankguard chaos` or `rankguard compare` a result. It does nothing at other times.

    `value` is a tensor, array, number or string, or any nesting of them in lists, tuples, sets,
    dicts and dataclasses.
    """
    if os.environ.get(OBSERVE_VARIABLE):
        record(OBSERVED, str(name), value, find_caller() or UNKNOWN_SITE, strict=True)


def record(verb: str, name: str, value: object, site: Site, strict: bool = False) -> None:
    rank = current_rank()
    budget = _budget(os.getpid(), rank, verb == GATHERED)
    if budget.take(_VALUES_IN_AN_OBSERVATION):
        _write(verb, name, encode(value, budget, strict), site)
    elif (key := (verb, site.lines)) not in _cut_short:
        _cut_short.add(key)
        _write(verb, name, TOO_LARGE, site)


def current_rank() -> str:
    return str(_rank_of.get(os.getpid(), os.environ.get("RANK", NO_RANK)))


def start_observing(rank: int, world_size: int) -> None:
    """Called as a job starts."""
    global _world_size
    if not os.environ.get(OBSERVE_VARIABLE):
        return
    if not (_rank_of or os.environ.get(COMPARE_VARIABLE)):
        _keep_what_is_printed()
    _rank_of[os.getpid()], _world_size = rank, world_size
    _write(STARTED, "", world_size, UNKNOWN_SITE)


def read_observations(folder: str) -> Iterator[Observation]:
    """Those of rank 0 in their order, then the other ranks', and last those of no rank."""
    paths = Path(folder).glob("*.observed")
    for path in sorted(paths, key=lambda path: (not path.stem.isdecimal(), path.stem.zfill(9))):
        with path.open("rb") as file, contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:  # The last may be torn by a kill.
                yield pickle.load(file)


@cache
def _budget(process: int, rank: str, is_for_gathers: bool) -> Budget:
    if not os.environ.get(COMPARE_VARIABLE):
        return Budget()
    return Budget(_MOST_VALUES / (1 if rank in ("0", NO_RANK) else max(1, _world_size - 1)))


def _keep_what_is_printed() -> None:
    """A shared stdout does not say who printed what."""
    import wrapt

    class Recorder(wrapt.ObjectProxy):  # type: ignore[type-arg]
        def write(self, text: str) -> Any:
            if os.getpid() not in _rank_of:
                return self.__wrapped__.write(text)
            record(PRINTED, "", text, UNKNOWN_SITE)
            # In the runner's own file, this would only interleave with the other ranks' text.
            return len(text) if _is_the_runners(self.__wrapped__) else self.__wrapped__.write(text)

    with contextlib.suppress(AttributeError):
        # Whole lines, so that the ranks' output interleaves only between lines.
        sys.stdout.reconfigure(line_buffering=True, write_through=False)  # type: ignore[union-attr]
    sys.stdout = Recorder(sys.stdout)


def _is_the_runners(stream: Any) -> bool:
    with contextlib.suppress(AttributeError, KeyError, OSError):
        kept = os.stat(os.path.join(os.environ[OBSERVE_VARIABLE], STDOUT_FILE))
        return os.path.samestat(os.fstat(stream.fileno()), kept)
    return False


def _write(verb: str, name: str, value: Any, site: Site) -> None:
    rank = current_rank()
    observation = Observation(verb, name, value, site, order_declared.get(), rank, os.getpid())
    path = os.path.join(os.environ[OBSERVE_VARIABLE], f"{rank}.observed")
    with open(path, "ab", buffering=0) as file:  # One write, since processes may share the file.
        file.write(pickle.dumps(observation))
