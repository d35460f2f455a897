"""How a sampler deals a dataset out to the ranks. Nothing here reads an item."""

from __future__ import annotations

from array import array
from collections.abc import Sized
from typing import Any, NamedTuple

import torch
from torch.utils.data import DistributedSampler, Subset
from xxhash import xxh3_64

from rankguard._digests.host import as_bytes

_MOST_INDICES = 1 << 16  # That are read of one `Subset`, evenly spread.


class Deal(NamedTuple):
    shard: int
    shards: int
    dataset: Any  # None if the sampler does not show it.
    length: int
    seed: int | None  # None unless it shuffles by a seed that all ranks must share.


def deal_of(sampler: Any) -> Deal | None:
    """For torch's `DistributedSampler`, or accelerate's `BatchSamplerShard`, the Trainer's too."""
    if isinstance(sampler, DistributedSampler):
        dataset: Any = sampler.dataset
        # A subclass may rightly draw with a seed for each rank.
        seed = int(sampler.seed) if is_torchs(sampler, "__iter__") and sampler.shuffle else None
        return Deal(int(sampler.rank), int(sampler.num_replicas), dataset, len(dataset), seed)
    inner = getattr(sampler.batch_sampler, "sampler", None)
    dataset = getattr(inner, "data_source", None)
    sized = inner if dataset is None else dataset
    if not isinstance(sized, Sized):
        return None
    seed = int(vars(inner)["initial_seed"]) if "initial_seed" in vars(inner) else None
    return Deal(int(sampler.process_index), int(sampler.num_processes), dataset, len(sized), seed)


def is_torchs(sampler: Any, method: str) -> bool:
    """Whether it is a `DistributedSampler` whose class does not override that method."""
    owners = (kind for kind in type(sampler).__mro__ if method in vars(kind))
    return next(owners, None) is DistributedSampler


def hash_of_indices(dataset: Any) -> int:
    """Of a `Subset` and the `Subset`s beneath it, as from `random_split`. 0 for any other."""
    if type(dataset) is not Subset:
        return 0
    state = xxh3_64()
    while type(dataset) is Subset:
        indices: Any = dataset.indices
        if type(indices) in (list, tuple, range) or hasattr(indices, "__array__"):
            some = indices[:: len(indices) // _MOST_INDICES + 1]
            if not isinstance(some, torch.Tensor):
                state.update(array("q", map(int, some)))
            elif some.is_cpu:
                state.update(as_bytes(some.long().contiguous()))
        dataset = dataset.dataset
    return state.intdigest()
