"""Ranks loop over the same keys in different orders, with a collective inside.

Each rank sums a hash of the keys that its loop has come to so far. Equal sums with different
current keys prove another order. Ranks that loop over keys of their own never have equal sums.

It reads keys that are strings, numbers, bytes, enums, paths, dtypes and tuples of them. It misses a
loop straight over a function's result, whose type is unknown, a loop over a list unless the call's
result is kept under its variable, and a loop in which `backward()` runs. Before Python 3.13 it
leaves out functions that use `locals()`, `vars()`, `eval` or `exec`.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any

from xxhash import xxh3_64_intdigest

from rankguard._base.cache import BoundedCache
from rankguard._base.teams import ranks_by_value
from rankguard._base.text import printable
from rankguard._checks.evidence import Comparison
from rankguard._deep.loops import Loop, loops_around
from rankguard._deep.variables import Variables, variables_of
from rankguard._deep.watched import Check, Watched
from rankguard._hooks import backward
from rankguard._hooks.sites import program_frames
from rankguard._model.call import ALL_TO_ALL
from rankguard._model.context import current_label
from rankguard._model.finding import Problem
from rankguard._model.site import Site
from rankguard._report.call_table import MOST_ROWS, rank_list
from rankguard._report.source import quoted

_MOST_KEYS, _MOST_LOOPS = 1 << 16, 1024
_KEYS_SHOWN, _LONGEST_KEY = 4, 60
_REMEDY = (
    "Each call met another key's data. Loop over `sorted(keys)`: a dict is in the order of its"
    " insertions, and a set's order differs between processes."
)


@dataclass
class _Run:
    """One pass through a loop."""

    context: object  # What stays the same until the loop ends.
    backward_passes: int
    keys: dict[str, None] = field(default_factory=dict)
    total: int = 0

    def latest(self) -> str:
        keys = [key[:_LONGEST_KEY] for key in itertools.islice(reversed(self.keys), _KEYS_SHOWN)]
        if len(self.keys) > _KEYS_SHOWN:
            keys.append("...")
        return ", ".join(reversed(keys))


class LoopOrder:
    def __init__(self) -> None:
        self._runs = BoundedCache[_Run](_MOST_LOOPS)  # By loop and depth, since it may recurse.

    def check(self, watched: Watched) -> Check:
        site = watched.call.site
        # Under data parallelism each rank takes its own data, in any order.
        if site.by_ddp or site.shadows or site.owner in ("DDP", "FSDP"):
            return
        runs = self._runs_around(watched)
        value = tuple(
            (loop.name, run.total, _hash(next(reversed(run.keys))), run.latest())
            for loop, run in runs
        )
        if value:
            yield
            places = {loop.name: loop.where for loop, _ in runs}
            watched.submit(COMPARISON, lambda: value, partial(_problem, places))

    def _runs_around(self, watched: Watched) -> list[tuple[Loop, _Run]]:
        """Those of the loops around this call that have come to two keys or more."""
        runs = []
        outer: list[tuple[FrameType, Loop | None, Variables]] = []
        for frame in reversed(program_frames()):
            loops = loops_around(frame)
            variables = variables_of(frame) if loops else {}
            for loop in loops:
                if (key := _key_of(loop, variables, watched)) is not None:
                    context = [id(frame), *(_context(*level) for level in outer)]
                    run = self._advance((loop.name, len(outer)), key, context)
                    # A training loop may take its tasks or files in any order.
                    if len(run.keys) > 1 and run.backward_passes == backward.passes:
                        runs.append((loop, run))
                outer.append((frame, loop, variables))
            outer.append((frame, None, {}))
        return runs

    def _advance(self, name: tuple[str, int], key: str, context: object) -> _Run:
        run = self._runs.get(name)
        if run is not None and run.context == context and next(reversed(run.keys)) == key:
            return run
        if run is None or run.context != context or key in run.keys or len(run.keys) > _MOST_KEYS:
            run = self._runs.keep(name, _Run(context, backward.passes))
        run.keys[key] = None
        run.total = (run.total + _hash(key)) % (1 << 64)
        return run


def _key_of(loop: Loop, variables: Variables, watched: Watched) -> str | None:
    """None if the loop has no key, or if the program has made it the call's label."""
    key = loop.key_in_dict_or_set(variables)
    # In a ring, each rank files what it receives under another peer.
    if key is None and watched.call.route.pattern is not ALL_TO_ALL:
        key = loop.key_of_result(variables, [*watched.outputs, *watched.inputs])
    return None if key is None or key.strip("'") in current_label.get().split("/") else key


def _context(frame: FrameType, loop: Loop | None, variables: Variables) -> object:
    return (id(frame.f_code), frame.f_lineno) if loop is None else loop.turn(variables)


def _hash(key: str) -> int:
    return xxh3_64_intdigest(key.encode(errors="surrogatepass"))


def _compare(values: Mapping[int, Any]) -> dict[int, Any]:
    alike: dict[tuple[str, int], dict[int, tuple[int, str]]] = {}
    for rank, runs in values.items():
        for loop, total, key, latest in runs:
            alike.setdefault((loop, total), {})[rank] = key, latest
    for (loop, _), keys in alike.items():
        if len({key for key, _ in keys.values()}) > 1:
            orders = itertools.islice(ranks_by_value(keys).items(), MOST_ROWS)
            rows = [(rank_list(ranks), latest) for (_, latest), ranks in orders]
            return dict.fromkeys(keys, (loop, rows))
    return {}


def _problem(places: Mapping[str, str], result: tuple[str, list[tuple[str, str]]]) -> Problem:
    loop, rows = result
    width = max(len(ranks) for ranks, _ in rows)
    lines = [
        "the ranks come to the same keys in different orders, in this loop:",
        f"  {quoted(Site(places[loop]))}",
        *(printable(f"  {ranks:<{width}}  {keys}") for ranks, keys in rows),
    ]
    return Problem("label_mismatch", "warning", "\n".join(lines), _REMEDY)


COMPARISON = Comparison("loops", _compare, needs_all_ranks=False)
