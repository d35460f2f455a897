"""What a program prints differently each time, such as timings, as its plain runs show."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

_WORD = re.compile(r"[\w./+%-][\w./:+%-]*")
_VALUE = re.compile(r"\d|^/")
_DECIMAL = re.compile(r"\d\.\d")
_CLOCK = re.compile(r"\d:\d\d|\d{4}-\d\d-\d\d|\d[mnu]?s\b|/s\b|s/it")
_ABOUT_TIME = re.compile(r"time|elapsed|duration|sec(ond)?s?\b|took|speed|throughput", re.I)
_MOST_STRAYS = 100

# A line's words, with None for each number or path. Lines from one `print` have one shape.
Shape = tuple[str | None, ...]


class Noise:
    def __init__(self, runs: Sequence[Sequence[str]], is_shared: bool = False) -> None:
        """`runs` are one stream's lines in each plain run. A shared one's order means nothing."""
        self._places: dict[Shape, set[int]] = {}  # The words that vary.
        self._strays: list[Shape] = []  # Lines that do not come equally often in each run.
        self._steady: set[Shape] = set()
        self.examples: list[str] = []
        self.is_only_time = True
        self.leaves_a_result = False
        if is_shared and all(sorted(run) == sorted(runs[0]) for run in runs):
            runs = runs[:1]
        shapes = list(map(_by_shape, runs))
        order = sorted if is_shared else list
        for shape in dict.fromkeys(shape for run in shapes for shape in run):
            self._learn(shape, [order(run.get(shape, [])) for run in shapes])

    def without(self, lines: Sequence[str]) -> Iterator[tuple[str, str]]:
        """What is compared of each line, with the line. Some are left out whole."""
        for line, words, shape in _read(lines):
            if places := self._places.get(shape):
                yield " ".join(word for at, word in enumerate(words) if at not in places), line
            elif shape in self._steady or not any(_is_near(shape, s) for s in self._strays):
                yield line, line

    def _learn(self, shape: Shape, runs: list[list[str]]) -> None:
        example = next(lines[0] for lines in runs if lines)
        if len(set(map(len, runs))) > 1:
            self._strays += [shape] * (len(self._strays) < _MOST_STRAYS)
            self.examples.append(example)
            self.is_only_time = False
            return
        self._steady.add(shape)
        words = _WORD.findall(example)
        columns = [list(zip(*map(_WORD.findall, lines), strict=True)) for lines in runs]
        values = {at for at, word in enumerate(shape) if word is None}
        places = {at for at in values if any(run[at] != columns[0][at] for run in columns)}
        if not places:
            self.leaves_a_result |= bool(values)
            return
        # A date, or a short time, is often the same in two runs by chance.
        times = {at for at in values if _is_time(words, at)}
        self.is_only_time &= places <= times
        self._places[shape] = places | times
        self.leaves_a_result |= any(_DECIMAL.search(words[at]) for at in values - places - times)
        self.examples.append(_marked(example, places | times))


def _by_shape(lines: Sequence[str]) -> dict[Shape, list[str]]:
    shapes = defaultdict(list)
    for line, _, shape in _read(lines):
        shapes[shape].append(line)
    return shapes


def _read(lines: Sequence[str]) -> Iterator[tuple[str, list[str], Shape]]:
    """Nothing says that two lines of bare numbers mean the same, so each has a shape of its own."""
    bare: Counter[Shape] = Counter()
    for line in lines:
        words = _WORD.findall(line)
        shape = tuple(None if _VALUE.search(word) else word for word in words)
        if not any(shape):
            bare[shape] += 1
            shape = (*shape, f"#{bare[shape]}")
        yield line, words, shape


def _is_near(shape: Shape, stray: Shape) -> bool:
    """As two lines are that differ in a random name."""
    if len(shape) != len(stray):
        return False
    return sum(a != b for a, b in zip(shape, stray, strict=True)) <= max(len(shape) // 3, 1)


def _is_time(words: list[str], at: int) -> bool:
    label = words[at - 1] if at and not _VALUE.search(words[at - 1]) else ""
    return bool(_CLOCK.search(words[at]) or _ABOUT_TIME.search(label))


def _marked(line: str, places: set[int]) -> str:
    count = iter(range(len(line)))
    return _WORD.sub(lambda word: "<varies>" if next(count) in places else word[0], line)
