"""Groups what a run put out by where it came from, and finds each group's like in another run."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from rankguard._compare.outputs import DUMPED, SAVED
from rankguard._compare.printed import Line, read_lines
from rankguard._model.site import Site
from rankguard._runs.observations import OBSERVED, PRINTED, Observation
from rankguard._runs.values import TOO_LARGE

# With this many lines from one `print`, each is taken for a row, and its words for a column.
_LINES_OF_A_TABLE = 16
_WORDS_IN_A_NAME = 5


class Key(NamedTuple):
    verb: str
    lines: tuple[str, ...]
    name: Hashable


@dataclass
class Series:
    """The values that one process put out from one place, in order."""

    verb: str
    name: str
    site: Site
    declared: bool
    values: list[Any] = field(default_factory=list)
    differs_by_rank: bool = False  # Another process put out other values from there.


def series_of(observations: Sequence[Observation]) -> dict[Key, Series]:
    """Where several processes put out a series, that of the lowest rank stands for them."""
    by_process = defaultdict(list)
    for observation in observations:
        by_process[observation.rank, observation.process].append(observation)
    found: dict[Key, Series] = {}
    for own in by_process.values():
        series: dict[Key, Series] = {}
        for key, one in (*_handed_over(own), *_printed(own)):
            series.setdefault(key, Series(one.verb, one.name, one.site, one.declared))
            series[key].values.append(one.value)
        # The ranks may come to one line by different ways, as when rank 0 starts the others.
        for key, like in counterparts(found, series).items():
            is_one_place = (key.name, key.lines[:1]) == (like.name, like.lines[:1])
            if is_one_place and found[like].values != series[key].values:
                found[like].differs_by_rank = series[key].differs_by_rank = True
        found |= {key: each for key, each in series.items() if key not in found}
    return found


def counterparts(old: Iterable[Key], new: Iterable[Key]) -> dict[Key, Key]:
    """For each of `new`, its like in `old`, if it has one.

    A file may be named after the number of ranks, and one rank may take a branch of its own.
    """
    likenesses: tuple[Callable[[Key], Hashable], ...] = (
        lambda key: key,
        lambda key: (key.verb, key.name),
        lambda key: (key.verb, key.lines) if key.verb == SAVED else key,
        lambda key: key.verb if key.verb in (SAVED, DUMPED) else key,
    )
    found: dict[Key, Key] = {}
    for likeness in likenesses:
        taken = set(found.values())
        groups: dict[Hashable, tuple[list[Key], list[Key]]] = defaultdict(lambda: ([], []))
        for key in (key for key in new if key not in found):
            groups[likeness(key)][0].append(key)
        for key in (key for key in old if key not in taken):
            groups[likeness(key)][1].append(key)
        for ours, theirs in groups.values():
            if len(ours) == len(theirs):
                found |= zip(ours, theirs, strict=True)
    return found


def _handed_over(observations: Sequence[Observation]) -> Iterator[tuple[Key, Observation]]:
    for one in observations:
        if one.verb == OBSERVED:
            yield Key(one.verb, (), one.name), one
        elif one.verb in (SAVED, DUMPED):
            yield Key(one.verb, one.site.lines, re.sub(r"\d+", "", one.name)), one


def _printed(observations: Sequence[Observation]) -> Iterator[tuple[Key, Observation]]:
    groups: dict[tuple[tuple[str, ...], int], list[tuple[Observation, Line]]] = defaultdict(list)
    cut_short = {
        o.site.lines: o for o in observations if o.verb == PRINTED and o.value == TOO_LARGE
    }
    for first, message in _messages(observations):
        for line in read_lines(message) if first.site.lines not in cut_short else ():
            groups[first.site.lines, len(line.fields)].append((first, line))
    for lines, first in cut_short.items():
        yield Key(PRINTED, lines, ""), replace(first, name="")
    for (lines, count), group in groups.items():
        is_table = len(group) >= _LINES_OF_A_TABLE and len({line.words for _, line in group}) > 1
        for first, line in group:
            if is_table:
                row = dict(enumerate(line.fields)) | {"text": " ".join(line.words)}
                yield Key(PRINTED, lines, count), replace(first, name="", value=row)
            elif count:
                fields = _fields_by_name(line)
                yield Key(PRINTED, lines, line.words), replace(first, name="", value=fields)


def _messages(observations: Sequence[Observation]) -> Iterator[tuple[Observation, str]]:
    """Each stream's writes, joined up to the end of a line, with the first of them."""
    pending: dict[str, list[Observation]] = defaultdict(list)
    for one in observations:
        if one.verb == PRINTED and isinstance(one.value, str) and one.value:
            pending[one.name].append(one)
            if one.value.endswith("\n"):
                writes = pending.pop(one.name)
                yield writes[0], "".join(write.value for write in writes)
    for writes in pending.values():
        yield writes[0], "".join(write.value for write in writes)


def _fields_by_name(line: Line) -> dict[str, Any]:
    """Each field under the words before it, back to the start of their clause."""
    named: dict[str, Any] = {}
    before = ""
    for number, (words, value) in enumerate(zip(line.words, line.fields, strict=False), 1):
        before = re.split(r"[,;|]", f"{before} {words}")[-1]
        tokens = re.findall(r"#|\w(?:[\w@/.'-]*\w)?", re.sub(r"(tensor|array)\($", "", before))
        name = " ".join(tokens[-_WORDS_IN_A_NAME:])
        named[name if name and name not in named else f"{name} number {number}".strip()] = value
        before = " ".join([*tokens[-_WORDS_IN_A_NAME:], "#"])
    return named
