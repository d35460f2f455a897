"""What a command's plain runs agree on, and how another run departs from that."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rankguard._chaos.noise import Noise
from rankguard._chaos.sameness import is_same, is_same_line
from rankguard._runs.observations import OBSERVED, PRINTED
from rankguard._runs.runner import Run
from rankguard._runs.values import Array

_GLOO_GREETING = re.compile(r"\[Gloo\] Rank|connected peer ranks")
_STDOUT = "stdout"
_MOST_LINES, _LONGEST_LINE = 4, 240

Key = tuple[str, str]  # A rank, and an observed value's name with the dict keys that lead into it.


class Change(NamedTuple):
    what: str
    lines: tuple[str, ...]  # Each starts with `-` for the baseline's, or `+` for the other run's.


class Baseline:
    """Observed values are compared if there are any, and otherwise what was printed."""

    def __init__(self, runs: Sequence[Run], tolerance: float | None) -> None:
        self.runs, self._tolerance = runs, tolerance
        observed = list(map(_observed, runs))
        self._observed = observed[0]
        self._unsteady = [
            key
            for key in sorted({key for values in observed for key in values})
            if not all(is_same(observed[0].get(key), run.get(key), tolerance) for run in observed)
        ]
        printed = [{} if any(observed) else _printed(run) for run in runs]
        self._printed = printed[0]
        streams = dict.fromkeys(stream for run in printed for stream in run)
        self._noise = {
            name: Noise([run.get(name, []) for run in printed], tolerance, name == _STDOUT)
            for name in streams
        }

    @property
    def left_out(self) -> list[str]:
        """What differs between the plain runs."""
        names = [f"the observed value {name}" for _, name in self._unsteady]
        lines = [_excerpt(line, 0) for noise in self._noise.values() for line in noise.examples]
        return list(dict.fromkeys(names + lines))

    @property
    def leaves_a_result(self) -> bool:
        """If not, a run that does not differ has shown nothing."""
        if self._observed or self._unsteady:
            return not self._observed.keys() <= set(self._unsteady)
        noises = self._noise.values()
        if any(noise.hides_a_result for noise in noises):
            return False
        return any(n.leaves_a_result for n in noises) or all(n.is_only_time for n in noises)

    def change_in(self, run: Run) -> Change | None:
        """The first thing that differs."""
        observed = _observed(run)
        for key in sorted((self._observed.keys() | observed.keys()) - set(self._unsteady)):
            old, new = self._observed.get(key, []), observed.get(key, [])
            if not is_same(old, new, self._tolerance):
                pairs = itertools.zip_longest(old, new)
                pair = next((p for p in pairs if not is_same(*p, self._tolerance)), (old, new))
                what = f"the observed value {key[1]} changed on rank {key[0]}"
                return Change(what, tuple(_shown(*map(_text_of, pair))))
        if self._observed or self._unsteady:
            return None
        printed = _printed(run)
        for stream in sorted(self._printed.keys() | printed.keys(), key=lambda s: s == _STDOUT):
            changes = self._changed_lines(stream, printed.get(stream, []))
            if lines := [line for pair in changes[:_MOST_LINES] for line in _shown(*pair)]:
                rest = len(changes) - _MOST_LINES
                more = [f"  and {rest:,} more"] if rest > 0 else []
                return Change(f"{stream} changed", (*lines, *more))
        return None

    def _changed_lines(self, stream: str, lines: list[str]) -> list[tuple[str | None, str | None]]:
        noise = self._noise.get(stream) or Noise([], None)
        old, new = (list(noise.without(side)) for side in (self._printed.get(stream, []), lines))
        if stream == _STDOUT:  # Many processes share it.
            old, new = sorted(old), sorted(new)

        def differ(a: tuple[str, str] | None, b: tuple[str, str] | None) -> bool:
            return not (a and b and is_same_line(a[0], b[0], self._tolerance))

        # So that one more line does not show as a change to all that follow it.
        while old and new and not differ(old[-1], new[-1]):
            del old[-1], new[-1]
        pairs = itertools.zip_longest(old, new)
        return [(a and a[1], b and b[1]) for a, b in pairs if differ(a, b)]


def _observed(run: Run) -> dict[Key, list[Any]]:
    values = defaultdict(list)
    for observation in run.observations:
        if observation.verb == OBSERVED:
            for name, value in _entries(repr(observation.name), observation.value):
                values[observation.rank, name].append(value)
    return values


def _entries(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A dict of metrics often has a timing among its results."""
    if not (isinstance(value, dict) and value):
        yield name, value
        return
    for key, item in value.items():
        yield from _entries(f"{name}[{key!r}]", item)


def _printed(run: Run) -> dict[str, list[str]]:
    writes = defaultdict(list)
    for observation in run.observations:
        if observation.verb == PRINTED:
            writes[f"what rank {observation.rank} printed"].append(observation.value)
    texts = {name: "".join(parts) for name, parts in writes.items()}
    streams = {name: _lines(text) for name, text in texts.items()}
    return streams | {_STDOUT: _lines(run.stdout)}


def _lines(text: str) -> list[str]:
    # Some versions of gloo write a greeting in pieces, which interleave.
    return [line for line in text.splitlines() if line.strip() and not _GLOO_GREETING.search(line)]


def _text_of(value: Any) -> str:
    return repr(list(value.values)) + f" {value.shape}" if isinstance(value, Array) else repr(value)


def _shown(old: str | None, new: str | None) -> list[str]:
    pairs = enumerate(itertools.zip_longest(old or "", new or ""))
    at = next((at for at, (a, b) in pairs if a != b), 0)
    return [f"{sign} {_excerpt(text, at)}" for sign, text in (("-", old), ("+", new)) if text]


def _excerpt(line: str, at: int) -> str:
    start = 0 if len(line) <= _LONGEST_LINE else max(at - _LONGEST_LINE // 2, 0)
    end = start + _LONGEST_LINE
    return ("..." if start > 0 else "") + line[start:end] + ("..." if end < len(line) else "")
