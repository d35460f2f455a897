"""Answers every draw from a `DataLoader` with a batch that the first run has kept."""

from __future__ import annotations

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from rankguard._gradients.reading import Reading, write_whole
from rankguard._gradients.trial import FIRST, SECOND
from rankguard._hooks.loaders import Draw, batches_drawn, unpack
from rankguard._hooks.sites import find_site


class Batches:
    """All passes get one batch, so it does not matter how many of them go into a step.

    A loader is known by the line that first draws from it, and by its number among that line's.
    It still fetches its own batches, so that an epoch ends when it would have.
    """

    def __init__(self, folder: Path, is_first_run: bool, reading: Reading) -> None:
        self._folder, self._is_first_run, self._reading = folder, is_first_run, reading
        self._datasets: dict[str, list[Any]] = defaultdict(list)  # By line.
        self._keys: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._ahead: weakref.WeakSet[Any] = weakref.WeakSet()  # They have fetched one batch early.

    def samples_for(self, draw: Draw, wanted: Sequence[int]) -> Any:
        """Those of the `wanted` batches as one, or the loader's own if none were kept."""
        key = self._key_of(draw)
        own = self._fetch(draw)
        if isinstance(own, bytes):
            self._reading.own_batch = self._reading.own_batch or xxh3_64_intdigest(own)
            if self._is_first_run and not self._path(key, FIRST).exists():
                self._keep(key, own, draw)
        if not self._path(key, FIRST).exists():
            self._reading.can_join = False
            return unpack(own)
        first, *others = (unpack(self._path(key, at).read_bytes()) for at in wanted)
        return [sample for batch in (first, *others) for sample in batch] if others else first

    def _fetch(self, draw: Draw) -> Any:
        if draw.iterator in self._ahead:
            self._ahead.discard(draw.iterator)
            return None
        try:
            own = draw.fetch()
        except StopIteration:
            self._reading.ran_out = True
            raise
        with contextlib.suppress(TypeError):  # A stream has no length.
            self._reading.ran_out |= batches_drawn(draw.iterator) >= len(draw.iterator)
        return own

    def _keep(self, key: str, first: bytes, draw: Draw) -> None:
        write_whole(self._path(key, FIRST), first)
        samples, second = unpack(first), None
        self._reading.can_join &= draw.is_batched and type(samples) is list
        with contextlib.suppress(StopIteration):
            second = draw.fetch()
            self._ahead.add(draw.iterator)
        # An epoch's last batch may be short, and the ranks' batches must be of one size.
        if (
            isinstance(second, bytes)
            and second != first
            and _size(unpack(second)) == _size(samples)
        ):
            write_whole(self._path(key, SECOND), second)
        else:
            self._reading.has_second_batch = False

    def _key_of(self, draw: Draw) -> str:
        if draw.iterator not in self._keys:
            line = find_site().where
            known = self._datasets[line]
            if not any(dataset is draw.dataset for dataset in known):
                known.append(draw.dataset)
            number = next(at for at, dataset in enumerate(known) if dataset is draw.dataset)
            self._keys[draw.iterator] = xxh3_64_hexdigest(ascii((line, number)).encode())
        return self._keys[draw.iterator]

    def _path(self, key: str, batch: int) -> Path:
        return self._folder / f"{key}-{batch}.batch"


def _size(samples: Any) -> int:
    return len(samples) if isinstance(samples, list) else 0
