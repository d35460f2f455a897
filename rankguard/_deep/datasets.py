"""Ranks shard datasets that differ, so that an index names another item on each."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any, NamedTuple

from torch.utils.data import DistributedSampler
from torch.utils.weak import WeakIdKeyDictionary

from rankguard._deep.evidence import Comparison, Evidence, ranks_by_value
from rankguard._deep.isolation import run_isolated
from rankguard._deep.items import Field, digest_fields
from rankguard._finding import Problem
from rankguard._intercept.patches import Patches
from rankguard._intercept.sites import find_site
from rankguard._journal.group import GroupState
from rankguard._reporting.call_table import MOST_ROWS, rank_list
from rankguard._reporting.internal_errors import log_internal_errors
from rankguard._text import plural

_SECONDS = 5.0
_REMEDY = (
    "Each rank takes its own indices, so some items are used twice and some never. Build the same"
    " dataset on every rank: sort what comes from `os.listdir`, `glob` or a set, and shuffle or"
    " split with one seed."
)


class _Dataset(NamedTuple):
    shard: int
    shards: int
    length: int
    fields: Mapping[str, Field]


class Samplers:
    """The nth sampler from one stack of calls is compared with the other ranks' nth from there."""

    def __init__(self, world: Callable[[], GroupState | None]) -> None:
        self._world = world
        self._made: Counter[bytes] = Counter()
        self._unread = WeakIdKeyDictionary()

    def install(self, patches: Patches) -> None:
        patches.wrap(DistributedSampler, "__init__", self._making)
        patches.wrap(DistributedSampler, "__iter__", self._iterating)

    def _making(self, wrapped: Any, sampler: Any, args: Any, kwargs: Any) -> None:
        wrapped(*args, **kwargs)
        with log_internal_errors:
            site = find_site()
            self._made[site.signature] += 1
            self._unread[sampler] = site, (site.signature, self._made[site.signature])
            # A dataset may be sorted until its first use, but a subclass may not show us that.
            owner = next(cls for cls in type(sampler).__mro__ if "__iter__" in vars(cls))
            if owner is not DistributedSampler:
                self._submit(sampler)

    def _iterating(self, wrapped: Any, sampler: Any, args: Any, kwargs: Any) -> Any:
        indices = wrapped(*args, **kwargs)
        with log_internal_errors:
            self._submit(sampler)
        return indices

    def _submit(self, sampler: Any) -> None:
        world = self._world()
        if world is None or sampler not in self._unread:
            return
        site, subject = self._unread.pop(sampler)
        shard, shards = int(sampler.rank), int(sampler.num_replicas)
        if 1 < shards <= world.group.size:
            length = len(sampler.dataset)
            fields = run_isolated(partial(digest_fields, sampler.dataset, length), _SECONDS)
            value = tuple(_Dataset(shard, shards, length, fields or {}))
            op = "DistributedSampler"
            world.submit(Evidence(COMPARISON, subject, lambda: value, _problem, op, site))


def _compare(values: Mapping[int, Any]) -> dict[int, Any]:
    datasets = {rank: _Dataset(*value) for rank, value in values.items()}
    names = sorted(set.intersection(*(set(dataset.fields) for dataset in datasets.values())))
    columns = [{dataset.fields[name] for dataset in datasets.values()} for name in names]
    # If the items' identities agree, another field may differ by design, as with per-rank noise.
    if any(len(column) == 1 and is_identity for column in columns for _, is_identity in column):
        names = []
    contents: dict[int, Hashable] = {
        rank: (dataset.length, dataset.shards, *(dataset.fields[name] for name in names))
        for rank, dataset in datasets.items()
    }
    kinds = ranks_by_value(contents)
    # Each team of ranks may shard a dataset of its own, if it has a rank for every shard.
    if len(kinds) == 1 or all(
        len({datasets[rank].shard for rank in ranks}) == shards
        for (_, shards, *_), ranks in kinds.items()
    ):
        return {}
    rows = [
        (rank_list(ranks), kind[0]) for kind, ranks in itertools.islice(kinds.items(), MOST_ROWS)
    ]
    has_one_length = len({dataset.length for dataset in datasets.values()}) == 1
    return dict.fromkeys(values, (rows, len(kinds), has_one_length))


def _problem(result: tuple[list[tuple[str, int]], int, bool]) -> Problem:
    rows, count, has_one_length = result
    if has_one_length:
        teams = "; ".join([ranks for ranks, _ in rows] + ["..."] * (count > len(rows)))
        detail = (
            f"the ranks' datasets each have {plural(rows[0][1], 'item')}, but other items at the"
            f" same indices. There are {count:,} versions: on {teams}"
        )
    else:
        lengths = "; ".join(f"{plural(length, 'item')} on {ranks}" for ranks, length in rows)
        detail = f"the ranks' datasets differ in length: {lengths}"
    return Problem("dataset_mismatch", "warning", detail, _REMEDY)


COMPARISON = Comparison("dataset", _compare)
