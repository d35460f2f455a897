"""Chaos in a running job."""

from __future__ import annotations

import os
import shlex
from array import array
from collections.abc import Callable
from functools import lru_cache

from rankguard._digests.host import host_digests
from rankguard._hooks.backward import inherited
from rankguard._hooks.runtime import below_autograd
from rankguard._logging import log
from rankguard._memory.overlap import find_aliased_slots
from rankguard._memory.reorder import can_reorder, reorder
from rankguard._model import chaos_selection as selection
from rankguard._model.call import Call
from rankguard._model.context import applied_orders, order_declared
from rankguard._model.settings import Settings
from rankguard._report.ledger import PERMUTED

_reason_to_spare = lru_cache(maxsize=4096)(selection.reason_to_spare)

# By process and chaos settings. A program that starts several jobs keeps one seed, to replay all.
_seeds: dict[tuple[object, ...], int] = {}


def start_injector(
    settings: Settings, share: Callable[[str, str], str], announces: bool
) -> Injector:
    """`share` gives every rank the same one of their proposals."""
    key, seed = (os.getpid(), *settings.chaos_plan), settings.chaos_seed
    if seed is None:
        seed = int(share("seed", str(_seeds.get(key, selection.random_seed()))))
    injector = Injector(settings, seed)
    if announces and _seeds.get(key) != seed:
        injector.print_banner()
    _seeds[key] = seed
    return injector


class Injector:
    def __init__(self, settings: Settings, seed: int) -> None:
        self.fuzzes = settings.chaos == "fuzz"
        self._settings, self._seed = settings, seed

    def order_for(self, size: int) -> tuple[int, ...]:
        return selection.permutation(self._seed, size)

    def reason_to_spare(self, call: Call, on_mesh: bool) -> str | None:
        """Asked at the launch, while the caller's `order_matters` block is still open."""
        reason = _reason_to_spare(call.site, self._settings.chaos_sites, on_mesh)
        if not self.fuzzes or reason not in (None, selection.EXCLUDED):
            return reason
        if inherited(order_declared):
            return selection.DECLARED
        if call.site.differentiable:
            return selection.DIFFERENTIABLE
        if not can_reorder(call.outputs) or find_aliased_slots(call.outputs):
            return selection.UNEVEN
        return reason

    def fuzz(self, call: Call, spared: str | None) -> str:
        """Permute a completed gather, unless it is `spared`. Returns what to count it as."""
        if spared not in (None, selection.EXCLUDED):
            return spared
        # Also for an excluded site: the search learns from this which sites are worth a run.
        digests = array("Q", host_digests(call.outputs))
        if len(set(digests)) == 1:
            return selection.EQUAL_PAYLOADS
        if spared:
            return spared
        order = self.order_for(len(digests))
        with below_autograd():
            reorder(call.outputs, order)
        if (applied := applied_orders.get()) is not None:
            applied.append(order)
        return PERMUTED

    def print_banner(self) -> None:
        settings = self._settings
        replay = f"RANKGUARD_CHAOS={settings.chaos} RANKGUARD_CHAOS_SEED={self._seed}"
        if settings.chaos_sites:
            replay += f" RANKGUARD_CHAOS_SITES={shlex.quote(','.join(settings.chaos_sites))}"
        effect = (
            "Gathers are permuted, and this job's results are deliberately wrong."
            if self.fuzzes
            else "Findings marked [injected] are deliberately wrong; the job's data is not touched."
        )
        message = f"CHAOS MODE ({settings.chaos}). {effect} To replay, run with: {replay}"
        log.notice("chaos", message, mode=settings.chaos, seed=self._seed)
