"""Which gathers chaos permutes, and how."""

from __future__ import annotations

import random
from collections.abc import Sequence
from functools import lru_cache

from rankguard._model.site import Site

# Why a gather was left alone. These strings are the keys of `stats().left_alone`.
CHECKPOINT = "made by checkpointing"
DECLARED = "inside order_matters"
DIFFERENTIABLE = "its backward pass cannot be reordered"
EQUAL_PAYLOADS = "all payloads equal"
EXCLUDED = "excluded by RANKGUARD_CHAOS_SITES"
MAYBE_DTENSOR = "compiled, on a device mesh"
NOT_NAMED = "not named by RANKGUARD_CHAOS_SITES"
UNEVEN = "slots differ in shape or share memory"
UNSEEN = "not verified"


def reason_to_spare(site: Site, globs: Sequence[str], on_mesh: bool) -> str | None:
    if site.in_checkpoint:
        return CHECKPOINT
    wanted = [glob for glob in globs if not glob.startswith("!")]
    if not any(map(site.matches, wanted)):
        if site.owner:
            return f"made by {site.owner}"
        if site.compiled and on_mesh:
            return MAYBE_DTENSOR  # A compiled graph no longer shows who asked for the gather.
        if wanted:
            return NOT_NAMED
    return EXCLUDED if is_excluded(site, globs) else None


def is_excluded(site: Site, globs: Sequence[str]) -> bool:
    return any(site.matches(glob[1:].strip()) for glob in globs if glob.startswith("!"))


def random_seed() -> int:
    return random.SystemRandom().getrandbits(32)


@lru_cache(maxsize=64)
def permutation(seed: int, size: int) -> tuple[int, ...]:
    """For each slot, the rank whose data it gets.

    It is one cycle, so no rank stays in place. It is the same for all calls and all groups of one
    size, so predictions stay beside their targets.
    """
    cycle = random.Random(f"{seed}/{size}").sample(range(size), size)
    successor = dict(zip(cycle, cycle[1:] + cycle[:1], strict=True))
    return tuple(successor[slot] for slot in range(size))
