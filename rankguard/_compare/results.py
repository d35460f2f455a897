"""The results that two runs have in common, each as a pair of arrays."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from rankguard._compare.pairs import ALONE, FEW, Pair, Path, align
from rankguard._compare.series import Key, Series, counterparts
from rankguard._runs.observations import OBSERVED
from rankguard._runs.values import TOO_LARGE, Omitted


class ResultId(NamedTuple):
    series: Key
    call: int | None  # Which of the series' values, unless it has one or is taken as a whole.
    path: Path


@dataclass(frozen=True, eq=False)
class Result:
    id: ResultId
    series: Series
    pair: Pair

    @property
    def name(self) -> str:
        return name_of(self.id, self.series)


def name_of(result: ResultId, series: Series) -> str:
    """By the keys that lead to it, and where they say too little by its file."""
    parts = list(result.path)
    if series.verb == OBSERVED or not (parts and isinstance(parts[0], str)):
        parts.insert(0, series.name or "values")
    name = "".join(f".{part}" if isinstance(part, str) else f"[{part}]" for part in parts)[1:]
    return name if result.call is None else f"{name} (call {result.call + 1})"


def pair_up(
    old: Mapping[Key, Series], new: Mapping[Key, Series]
) -> Iterator[tuple[ResultId, Series, Pair | Omitted]]:
    likes = counterparts(old, new)
    for key, series in new.items():
        if key not in likes:
            yield ResultId(key, None, ()), series, ALONE
            continue
        before, after = old[likes[key]].values, series.values
        if TOO_LARGE in (before[-1], after[-1]):
            yield ResultId(key, None, ()), series, TOO_LARGE
            continue
        is_call_by_call = len(before) == len(after) <= FEW
        for call, values in enumerate(
            zip(before, after, strict=True) if is_call_by_call else [(before, after)]
        ):
            number = call if is_call_by_call and len(after) > 1 else None
            for path, pair in align(*values):
                yield ResultId(key, number, path), series, pair
    taken = set(likes.values())
    yield from ((ResultId(key, None, ()), old[key], ALONE) for key in old if key not in taken)


def shared_pairs(old: Mapping[Key, Series], new: Mapping[Key, Series]) -> dict[ResultId, Pair]:
    """Only the results that can be compared."""
    return {id: pair for id, _, pair in pair_up(old, new) if isinstance(pair, Pair)}
