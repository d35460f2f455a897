"""What torch knows of a pass over a `DataLoader`."""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.data._utils.fetch import _MapDatasetFetcher
from torch.utils.data.dataloader import _BaseDataLoaderIter

from rankguard._base.signals import is_interruption
from rankguard._hooks.patches import Patches
from rankguard._hooks.sites import is_called_from


def batches_drawn(iterator: Any) -> int:
    """From an iterator of a `DataLoader`, since its pass began."""
    return int(getattr(iterator, "_num_yielded", 0))


def batches_held_back() -> int:
    """For a pass that is now starting: how far its caller reads ahead of the program."""
    return int(is_called_from("accelerate.data_loader"))


def observe_draws(patches: Patches, tell: Callable[[Any], None]) -> None:
    """`tell` gets the iterator, each time that it has given a batch."""
    patches.observe(_BaseDataLoaderIter, "__next__", lambda batch, iterator: tell(iterator))


def source_of(iterator: Any) -> tuple[Any, Any]:
    """Its loader's dataset, and the sampler of its batches or else of its items."""
    return iterator._dataset, iterator._index_sampler


def replace_indices(patches: Patches, replace: Callable[[Any], Any]) -> None:
    """Pass the indices through `replace`, whenever a loader makes a batch of a dataset's items."""

    def fetching(wrapped: Any, fetcher: Any, args: Any, kwargs: Any) -> Any:
        return wrapped(replace(args[0]) if fetcher.auto_collation else args[0])

    patches.wrap(_MapDatasetFetcher, "fetch", fetching)


class Draw(NamedTuple):
    """A batch that the program is asking for."""

    iterator: Any
    dataset: Any
    is_batched: bool  # The loader puts samples together. If not, the dataset gives whole batches.
    fetch: Callable[[], Any]  # Gives its samples as `pack` does, or raises `StopIteration`.
    collate: Callable[[Any], Any]


class Unpackable(NamedTuple):
    samples: Any


def intercept_draws(patches: Patches, make_batch: Callable[[Draw], Any]) -> None:
    """Have every loader leave the collating of its samples to `make_batch`, in this process."""

    def starting(wrapped: Any, iterator: Any, args: Any, kwargs: Any) -> None:
        wrapped(*args, **kwargs)
        iterator.rankguard_collate, iterator._collate_fn = iterator._collate_fn, pack

    def drawing(wrapped: Any, iterator: Any, args: Any, kwargs: Any) -> Any:
        dataset, is_batched = iterator._dataset, iterator._auto_collation
        return make_batch(Draw(iterator, dataset, is_batched, wrapped, iterator.rankguard_collate))

    patches.wrap(_BaseDataLoaderIter, "__init__", starting)
    patches.wrap(_BaseDataLoaderIter, "__next__", drawing)


def pack(samples: Any) -> bytes | Unpackable:
    """As bytes: a worker would otherwise send each sample's tensors through a descriptor each."""
    try:
        # A row that is a view would be saved with the whole dataset.
        torch.save(tree_map_only(torch.Tensor, torch.clone, samples), buffer := io.BytesIO())
    except Exception as error:  # Pickle raises many kinds.
        if is_interruption(error):
            raise
        return Unpackable(samples)
    return buffer.getvalue()


def unpack(packed: bytes | Unpackable) -> Any:
    if isinstance(packed, Unpackable):
        return packed.samples
    return torch.load(io.BytesIO(packed), weights_only=False)
