"""Ranks shard datasets that differ, so that an index names another item on each.

Samplers that ranks make from different lines are not compared. Unless a dataset keeps a list of
names, deep mode misses a difference outside the 16 items that it reads, in a field that does not
repeat, or beside a field that agrees. Items are not read where one needs a GPU, a socket, a lock, a
write or over 5 seconds.
"""

from __future__ import annotations

import itertools
import time
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

from torch.utils.data import DistributedSampler
from torch.utils.weak import WeakIdKeyDictionary

from rankguard._base.teams import minority_of, ranks_by_value
from rankguard._base.text import plural, printable
from rankguard._checks.evidence import Comparison, Evidence
from rankguard._exchange.check import LATER
from rankguard._hooks.backward import context_of_call
from rankguard._hooks.patches import Patches
from rankguard._hooks.sites import find_site
from rankguard._model.finding import Problem
from rankguard._model.site import Site
from rankguard._record.group import GroupState
from rankguard._report.call_table import MOST_ROWS, rank_list
from rankguard._report.reporter import reporter
from rankguard._training.data.deals import Deal, deal_of, hash_of_indices, is_torchs
from rankguard._training.data.isolation import run_isolated
from rankguard._training.data.items import Field, digest_fields
from rankguard._training.data.listings import Listing, listings_of

T = TypeVar("T")

_SECONDS = 5.0
_MOST_STACKS = 256
_REMEDY = (
    "Each rank takes its own indices, so some items are used twice and some never. Build the same"
    " dataset on every rank: sort what comes from `os.listdir`, `glob` or a set, and shuffle or"
    " split with one seed."
)
_SEED_REMEDY = (
    "Each rank takes its part of another order, so some items are used twice and some never. Give"
    " the sampler the same seed on every rank."
)


class _Dataset(NamedTuple):
    shard: int
    shards: int
    length: int
    indices: int  # A hash of those of a `Subset`, or 0.
    seed: int | None  # Of a shuffle.
    # These two are empty but in deep mode.
    fields: Mapping[str, tuple[Any, ...]]  # Each is a `Field`.
    listings: Mapping[str, tuple[int, int]]  # Each is a `Listing`.


class Samplers:
    """The nth sampler from one stack of calls is compared with the other ranks' nth from there."""

    def __init__(self, world: Callable[[], GroupState | None]) -> None:
        self._world = world
        self._stacks: set[bytes] = set()
        self._slow: set[bytes] = set()  # The stacks whose items did not come in time.
        self._unread = WeakIdKeyDictionary()

    def install(self, patches: Patches) -> None:
        def patch(kind: type) -> None:
            patches.observe(kind, "__init__", self._made)
            patches.observe(kind, "__iter__", lambda indices, sampler: self._submit(sampler))

        patch(DistributedSampler)
        patches.when_imported("accelerate.data_loader", lambda m: patch(m.BatchSamplerShard))

    def loader_starting(self, loader: Any) -> None:
        batches = vars(loader).get("batch_sampler")
        for sampler in (vars(loader).get("sampler"), getattr(batches, "sampler", None)):
            if isinstance(sampler, DistributedSampler):
                self._submit(sampler)

    def _made(self, result: None, sampler: Any, /, *args: Any, **kwargs: Any) -> None:
        if (world := self._world()) is not None:
            self._take_a_number(sampler, world, find_site())
        # A dataset may be sorted until its first use, but a subclass may not show us that.
        if is_torchs(sampler, "__init__") and not is_torchs(sampler, "__iter__"):
            self._submit(sampler)

    def _take_a_number(self, sampler: Any, world: GroupState, site: Site) -> None:
        """Its value is read later, at its first use."""
        if site.signature not in self._stacks and len(self._stacks) >= _MOST_STACKS:
            return
        self._stacks.add(site.signature)
        values: list[Any] = []
        read = partial(_value_of, weakref.ref(sampler), values)
        op = (
            "DistributedSampler" if isinstance(sampler, DistributedSampler) else "BatchSamplerShard"
        )
        evidence = Evidence(COMPARISON, read, _problem, op, site, is_coming=False)
        channel = world.channels.get(f"sampler {site.signature.hex()}")
        evidence.submit(channel, number := channel.reached + 1)
        channel.reached = number
        self._unread[sampler] = evidence, values, world.group.size

    def _submit(self, sampler: Any) -> None:
        if sampler not in self._unread:
            return
        evidence, values, world_size = self._unread.pop(sampler)
        evidence.context = context_of_call()
        try:
            if (deal := deal_of(sampler)) is not None and 1 < deal.shards <= world_size:
                plain = deal.shard, deal.shards, deal.length, hash_of_indices(deal.dataset)
                values.append((*plain, deal.seed, *self._contents(deal, evidence.site.signature)))
        finally:
            values.append(None)

    def _contents(self, deal: Deal, stack: bytes) -> tuple[Any, Any]:
        """The fields and the listings. To read items runs the program's code."""
        if not reporter.settings.deep or deal.dataset is None:
            return {}, {}
        fields, started = None, time.monotonic()
        if stack not in self._slow:
            fields = run_isolated(partial(digest_fields, deal.dataset, deal.length), _SECONDS)
        if time.monotonic() - started >= _SECONDS:
            self._slow.add(stack)
        return fields or {}, listings_of(deal.dataset, deal.length)


def _value_of(sampler: Callable[[], object], values: list[Any]) -> object:
    is_alive = sampler() is not None  # First, since it may be read and dropped at any moment.
    if values:
        return values[0]
    return LATER if is_alive else None


def _across(tables: Sequence[Mapping[str, Any]], kind: Callable[..., T]) -> dict[str, set[T]]:
    """For each name that every rank has, the distinct values."""
    names = sorted(set.intersection(*map(set, tables)))
    return {name: {kind(*table[name]) for table in tables} for name in names}


def _telling(datasets: Sequence[_Dataset]) -> tuple[list[str], list[str]]:
    """The fields, and the lists of names, whose differences are not by design."""
    fields = _across([dataset.fields for dataset in datasets], Field)
    agreed = [min(values) for values in fields.values() if len(values) == 1]
    differing = [name for name, values in fields.items() if len(values) > 1]
    is_identified = any(field.is_identity for field in agreed)

    listings = _across([dataset.listings for dataset in datasets], Listing)
    in_order = {min(values).names for values in listings.values() if len(values) == 1}
    reordered = [
        name
        for name, values in listings.items()
        if len(names := {listing.names for listing in values}) == 1 and not names & in_order
    ]
    if is_identified and not differing:  # The list is not the one that is indexed.
        reordered = []
    # Beside labels that agree, numbers may be each rank's own noise or negatives. Beside an
    # identity that agrees, so may text.
    if agreed:
        differing = [name for name in differing if min(fields[name]).is_text and not is_identified]
    return differing, reordered


def _compare(values: Mapping[int, Any]) -> dict[int, Any]:
    datasets = {rank: _Dataset(*value) for rank, value in values.items()}
    fields, listings = _telling(list(datasets.values()))
    contents: dict[int, Hashable] = {
        rank: (
            dataset.length,
            dataset.shards,
            dataset.indices,
            dataset.seed,
            *(dataset.fields[name] for name in fields),
            *(dataset.listings[name] for name in listings),
        )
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
        (rank_list(ranks), kind[0], kind[3])
        for kind, ranks in itertools.islice(kinds.items(), MOST_ROWS)
    ]
    differing = [
        name
        for name in ("length", "indices", "seed")
        if len({getattr(dataset, name) for dataset in datasets.values()}) > 1
    ]
    culprits = minority_of(kinds.values())
    return dict.fromkeys(values, (rows, len(kinds), differing[:1], listings[:1], culprits))


def _problem(
    result: tuple[list[tuple[str, int, int | None]], int, list[str], list[str], tuple[int, ...]],
) -> Problem:
    rows, count, differing, listings, culprits = result
    problem = partial(Problem, "dataset_mismatch", "warning", culprits=culprits)
    if differing == ["seed"]:
        seeds = "; ".join(
            f"{'none' if seed is None else seed} on {ranks}" for ranks, _, seed in rows
        )
        detail = f"the ranks' samplers shuffle with different seeds: {seeds}"
        return problem(detail, _SEED_REMEDY)
    if differing == ["length"]:
        lengths = "; ".join(f"{plural(length, 'item')} on {ranks}" for ranks, length, _ in rows)
        detail = f"the ranks' datasets differ in length: {lengths}"
        return problem(detail, _REMEDY)
    teams = " against ".join(ranks for ranks, *_ in rows)
    if count > len(rows):
        teams += " against more"
    detail = (
        f"the ranks' datasets each have {plural(rows[0][1], 'item')}, but other items at the"
        f" same indices: {teams}"
    )
    if differing:
        detail += ". Their `Subset`s have different indices"
    elif any(listings):
        detail += printable(f". `dataset.{listings[0]}` has the same names in another order")
    return problem(detail, _REMEDY)


COMPARISON = Comparison("datasets", _compare)
