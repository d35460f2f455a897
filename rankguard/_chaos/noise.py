"""What a program prints differently each time, such as timings, as its plain runs show.

What is left out is a number or a path in a line, with that line's other timings; a line that comes
and goes; an observed value, or one entry of an observed dict; clock times; and numbers such as
`2s`.
"""

from __future__ import annotations

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from rankguard._chaos.sameness import is_same_line

_WORD = re.compile(r"[\w./+%-][\w./:+%-]*")
_NAME = re.compile(r"[^\W\d][\w/-]*:?|\D+")  # As `top1` and `eval/loss`. Any other is a value.
_DECIMAL = re.compile(r"\d\.\d")
_CLOCK = re.compile(r"(?<![^\W_])\d+:\d\d|\d{4}-\d\d-\d\d|^[\d.]+([mnu]?s|\w+/s|s/it)\.?$")
_UNIT = re.compile(r"([mnu]?s|sec(ond)?s?|min(ute)?s?|\w+/s(ec)?|s/it)\.?")
_TIMED = re.compile(
    r"(?<![a-z])((run)?time|elapsed|duration|sec(ond)?s?|took|speed)(?![a-z])", re.I
)
_RESULT = re.compile(r"loss|acc|score|metric|err|f1|auc|bleu|rouge|ppl|perplex|reward|top", re.I)
_MOST_PATTERNS = 200

# A line's words, with None for each value. Lines from one `print` have one shape.
Shape = tuple[str | None, ...]


class Noise:
    def __init__(
        self, runs: Sequence[Sequence[str]], tolerance: float | None, is_shared: bool = False
    ) -> None:
        """`runs` are one stream's lines in each plain run. A shared one's order means nothing."""
        self._tolerance = tolerance
        self._steady: set[Shape] = set()
        self._places: dict[Shape, set[int]] = {}  # The words that vary.
        self._patterns: dict[Shape, set[int]] = {}  # In these places any word will do.
        self._strays: list[Shape] = []  # Lines that do not come equally often in each run.
        self.examples: list[str] = []
        self.is_only_time = True
        self.hides_a_result = self.leaves_a_result = False
        if is_shared and all(sorted(run) == sorted(runs[0]) for run in runs):
            runs = runs[:1]
        self._find_random_names([set(self._by_shape(run)) for run in runs])
        shapes, order = list(map(self._by_shape, runs)), sorted if is_shared else list
        for shape in dict.fromkeys(shape for run in shapes for shape in run):
            self._learn(shape, [order(run.get(shape, [])) for run in shapes])

    def without(self, lines: Sequence[str]) -> Iterator[tuple[str, str]]:
        """What is compared of each line, with the line. Some are left out whole."""
        for line, words, shape in self._read(lines):
            if places := self._places.get(shape):
                yield " ".join(word for at, word in enumerate(words) if at not in places), line
            elif shape in self._steady or not self._is_stray(shape):
                yield line, line

    def _is_stray(self, shape: Shape) -> bool:
        return any(shape == stray or _changes(shape, stray) for stray in self._strays)

    def _find_random_names(self, runs: list[set[Shape]]) -> None:
        """Two shapes are one if each is in a run of its own, and they differ in a word or two."""
        for first, second in itertools.combinations(runs, 2):
            alone = (sorted(shapes, key=repr) for shapes in (first - second, second - first))
            for one, other in itertools.product(*(shapes[:_MOST_PATTERNS] for shapes in alone)):
                if any(one[:-1]) and (places := _changes(one, other)):
                    shape = tuple(None if at in places else word for at, word in enumerate(one))
                    self._add_pattern(shape, places)

    def _learn(self, shape: Shape, runs: list[list[str]]) -> None:
        example = next(lines[0] for lines in runs if lines)
        words = _WORD.findall(example)
        values = {at for at, word in enumerate(shape) if word is None}
        times = {at for at in values if _is_time(words, at)}
        if len(set(map(len, runs))) > 1:
            if len(self._strays) < _MOST_PATTERNS:
                self._strays.append(shape)
            places = values
            self.is_only_time &= bool(times)  # Its words may have been the result.
            self.examples.append(example)
        else:
            self._steady.add(shape)
            columns = [list(zip(*map(_WORD.findall, lines), strict=True)) for lines in runs]
            places = {at for at in values if not self._agree([run[at] for run in columns])}
            # A date, or a short time, is often the same in a few runs by chance.
            times = times if places else {at for at in times if _CLOCK.search(words[at])}
            units = {at + 1 for at in times if _UNIT.fullmatch("".join(words[at + 1 : at + 2]))}
            if left_out := places | times | units:
                self._places[shape] = left_out
                self._add_pattern(shape, left_out)
                self.examples.append(_marked(example, left_out))
            kept = [words[at] for at in values - left_out]
            self.leaves_a_result |= any(map(_DECIMAL.search, kept)) if places else bool(kept)
        self.is_only_time &= places <= times
        self.hides_a_result |= any(_is_result(words, at) for at in places - times)

    def _agree(self, runs: list[tuple[str, ...]]) -> bool:
        texts = [" ".join(words) for words in runs]
        return all(is_same_line(texts[0], text, self._tolerance) for text in texts[1:])

    def _add_pattern(self, shape: Shape, places: set[int]) -> None:
        if any(shape) and len(self._patterns) < _MOST_PATTERNS:
            self._patterns.setdefault(shape, set()).update(places)

    def _by_shape(self, lines: Sequence[str]) -> dict[Shape, list[str]]:
        shapes = defaultdict(list)
        for line, _, shape in self._read(lines):
            shapes[shape].append(line)
        return shapes

    def _read(self, lines: Sequence[str]) -> Iterator[tuple[str, list[str], Shape]]:
        bare: Counter[Shape] = Counter()
        for line in lines:
            words = _WORD.findall(line)
            shape = tuple(w if _NAME.fullmatch(w) and w[0] != "/" else None for w in words)
            if not any(shape):  # Nothing says that two lines of bare numbers mean the same.
                bare[shape] += 1
                shape = (*shape, f"#{bare[shape]}")
            elif shape not in self._steady:
                fits = (p for p, places in self._patterns.items() if _fits(shape, p, places))
                shape = next(fits, shape)
            yield line, words, shape


def _fits(shape: Shape, pattern: Shape, places: set[int]) -> bool:
    pairs = enumerate(zip(shape, pattern, strict=False))
    return len(shape) == len(pattern) and all(a == b or at in places for at, (a, b) in pairs)


def _changes(shape: Shape, other: Shape) -> set[int]:
    """Where two shapes differ, if they are nearly alike."""
    places = {at for at, (a, b) in enumerate(zip(shape, other, strict=False)) if a != b}
    is_near = len(shape) == len(other) and len(places) <= max(len(shape) // 3, 1)
    return places if is_near else set()


def _is_time(words: list[str], at: int) -> bool:
    label, unit = "".join(words[at - 1 : at]), "".join(words[at + 1 : at + 2])
    is_labelled = _TIMED.search(label) and not (_UNIT.fullmatch(label.rstrip(":")) and at > 1)
    return bool(_CLOCK.search(words[at]) or is_labelled or _UNIT.fullmatch(unit))


def _is_result(words: list[str], at: int) -> bool:
    return bool(
        _DECIMAL.search(words[at]) and _RESULT.search(" ".join(words[max(at - 1, 0) : at + 1]))
    )


def _marked(line: str, places: set[int]) -> str:
    count = itertools.count()
    return _WORD.sub(lambda word: "<varies>" if next(count) in places else word[0], line)
