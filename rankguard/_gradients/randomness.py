"""Gives every rank the random numbers that one rank got, and the same ones in every pass."""

from __future__ import annotations

import pickle
import random
import sys
import weakref
from collections import Counter
from collections.abc import Hashable
from typing import Any

import torch

from rankguard._gradients.reading import Seeds
from rankguard._hooks.patches import Patches
from rankguard._hooks.sites import find_site

_MOST_SEEDS = 1 << 16  # A dataset may seed a generator for each sample.


class Randomness:
    """A line's nth seed is replaced by the nth that it gave in the first run."""

    def __init__(self, replacements: Seeds) -> None:
        self.seeds: Seeds = {}  # As the program gave them.
        self._replacements = replacements
        self._counts: Counter[Hashable] = Counter()
        self._generators = weakref.WeakKeyDictionary[torch.Generator, int]()  # With their seeds.
        self._is_seeding = False  # One function for seeds calls others.
        self._rewound: bytes | None = None

    def install(self, patches: Patches) -> None:
        def patch_numpy(module: Any) -> None:
            module.seed(0)
            for name in ("seed", "default_rng"):
                patches.wrap_export(module, name, self._seeding)

        self.rewind()  # For a program that gives no seed.
        for module, name in (
            (torch, "manual_seed"),
            (torch.random, "manual_seed"),
            (torch.cuda, "manual_seed"),
            (torch.cuda, "manual_seed_all"),
            (random, "seed"),
        ):
            patches.wrap_export(module, name, self._seeding)
        patches.wrap(random.Random, "seed", self._seeding)
        patches.when_imported("numpy.random", patch_numpy)
        patches.replace(torch, "Generator", self._generator_class())

    def rewind(self, offset: int = 0) -> None:
        """From now on, the program draws what it drew after the last rewind with this `offset`."""
        self._is_seeding = True
        try:
            torch.manual_seed(offset)
            random.seed(offset)
            if numpy := sys.modules.get("numpy.random"):
                numpy.seed(offset)
            for generator, seed in list(self._generators.items()):
                generator.manual_seed(seed ^ offset)
        finally:
            self._is_seeding = False
        self._rewound = self._state()

    def has_drawn(self) -> bool:
        """Since the last rewind."""
        return self._state() != self._rewound

    def _state(self) -> bytes:
        states = [torch.get_rng_state(), *(each.get_state() for each in list(self._generators))]
        if torch.cuda.is_initialized():
            states.append(torch.cuda.get_rng_state())
        numpy = sys.modules.get("numpy.random")
        plain = random.getstate(), numpy and numpy.get_state()
        return pickle.dumps((sorted(state.tolist() for state in states), plain))

    def _seeding(self, wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        seed = next(iter((*args, *kwargs.values())), None)
        if self._is_seeding or seed is None or len(args) + len(kwargs) > 1:
            return wrapped(*args, **kwargs)
        site = find_site()
        self._counts[line := (site.where, site.via, wrapped.__qualname__)] += 1
        key = line, self._counts[line]
        if len(self.seeds) < _MOST_SEEDS and _is_plain(seed):
            self.seeds[key] = seed
        self._is_seeding = True
        try:
            return wrapped(self._replacements.get(key, seed))
        finally:
            self._is_seeding = False

    def _generator_class(self) -> type:
        """The methods of torch's own class cannot be replaced."""
        original, randomness = torch.Generator, self

        class TakesAnyGenerator(type(original)):  # type: ignore[misc]
            def __instancecheck__(cls, value: object) -> bool:
                return isinstance(value, original)

        class Generator(original, metaclass=TakesAnyGenerator):  # type: ignore[misc,valid-type]
            def manual_seed(self, seed: int) -> Any:
                randomness._seeding(super().manual_seed, None, (seed,), {})
                if not randomness._is_seeding:
                    randomness._generators[self] = self.initial_seed()
                return self

        return Generator


def _is_plain(seed: object) -> bool:
    """Numpy also takes a generator in place of a seed."""
    if isinstance(seed, list | tuple):
        return all(map(_is_plain, seed))
    return isinstance(seed, str | bytes | float) or hasattr(seed, "__index__")
