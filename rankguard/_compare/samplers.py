"""Records how samplers deal a dataset out, and in a trial changes which samples they give."""

from __future__ import annotations

import random
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils.data import DistributedSampler, SequentialSampler

from rankguard._compare.trial import Trial
from rankguard._hooks.loaders import replace_indices
from rankguard._hooks.patches import Patches
from rankguard._hooks.sites import find_site
from rankguard._model.site import UNKNOWN_SITE
from rankguard._model.taps import backward_taps
from rankguard._runs.observations import current_rank, record

SAMPLED, TRAINED, LOADED = "sampled", "trained", "loaded"


class SamplerPass(NamedTuple):
    """One rank's pass over a sampler."""

    length: int  # The dataset's.
    ranks: int
    batch: int  # How many samples each rank gets in its turn.
    padding: int  # How many of this rank's samples a trial could change.


class SamplerHooks:
    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self._passes = 0
        self._trained_after: int | None = None
        self._has_loaded = False

    def install(self, patches: Patches) -> None:
        backward_taps.append(self._training)
        replace_indices(patches, self._loading)
        patches.wrap(DistributedSampler, "__iter__", self._dealing_samples)
        patches.when_imported(
            "accelerate.data_loader",
            lambda module: patches.wrap(
                module.BatchSamplerShard, "__iter__", self._dealing_batches
            ),
        )

    def _training(self) -> None:
        if self._trained_after != self._passes:
            self._trained_after = self._passes
            record(TRAINED, "", None, UNKNOWN_SITE)

    def _loading(self, indices: Any) -> Any:
        if not self._has_loaded:
            self._has_loaded = True
            record(LOADED, "", None, UNKNOWN_SITE)
        only = self._trial.only_sample
        return indices if only is None else [only] * len(indices)

    def _dealing_samples(self, wrapped: Any, sampler: Any, args: Any, kwargs: Any) -> Iterator[int]:
        indices = list(wrapped(*args, **kwargs))
        self._deal([] if sampler.shuffle else [indices], len(sampler.dataset), sampler.num_replicas)
        return iter(indices)

    def _dealing_batches(self, wrapped: Any, shard: Any, args: Any, kwargs: Any) -> Any:
        sampler = getattr(shard.batch_sampler, "sampler", None)
        if type(sampler) is not SequentialSampler or not shard.batch_size:
            return wrapped(*args, **kwargs)
        batches = [list(batch) for batch in wrapped(*args, **kwargs)]
        batch = shard.batch_size // (shard.num_processes if shard.split_batches else 1)
        self._deal(batches, len(sampler), shard.num_processes, batch)
        return iter(batches)

    def _deal(self, batches: list[list[int]], length: int, ranks: int, batch: int = 1) -> None:
        """`batches` are unshuffled. Their padding is changed in place, if this trial says so."""
        spared, self._passes = self._trial.repad_after, self._passes + 1
        repads = spared is not None and self._passes > spared.get(current_rank(), self._passes)
        generator = random.Random(f"{self._trial.seed} {current_rank()}")
        padding, highest, turn = 0, -1, ranks * batch
        for indices in batches:
            for at, index in enumerate(indices):
                if index > highest and not padding:
                    highest = index
                    continue
                padding += 1
                # Another of the same rank's samples, so that a program which keeps the first of
                # two rows for a sample still keeps the real one.
                others = range(index + turn, length, turn)
                if repads and others:
                    indices[at] = generator.choice(others)
        record(SAMPLED, "", SamplerPass(length, ranks, batch, padding), find_site())
