"""Explains a number that differs, by changing one thing in a run and seeing what it does.

Each effect must repeat, and go away again. If the gathered rows cannot be shown to be those of one
rank, a restored accuracy must also stand well clear of three shuffles. A sampler that shuffles, or
that comes before the last `backward()`, is never changed.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from rankguard._base.text import first_few, short_site
from rankguard._compare.candidates import Candidate
from rankguard._compare.facts import Facts, Gather, shape_of
from rankguard._compare.layouts import Layout, layout_of
from rankguard._compare.numbers import could_be_share_of, follows_from_ranks, significant_digits
from rankguard._compare.orders import SHUFFLED
from rankguard._compare.pairs import Pair, as_array
from rankguard._compare.results import Result, ResultId, shared_pairs
from rankguard._compare.series import Key, Series
from rankguard._compare.trial import Trial
from rankguard._model.site import Site
from rankguard._runs.tolerances import PYTHON_FLOAT, tolerance_for

Outputs = Mapping[Key, Series]

MOST_CANDIDATES = 12
_CONTROLS = 3
# Another sample moves a mean at once. It moves a count only if one is right and the other wrong.
_REPADS, _REPADS_FOR_A_COUNT = 2, 12
# A time of 0.02 s may be 0.01 s by chance, and again on a second try.
_CONFIRMATIONS, _CONFIRMATIONS_FOR_FEW_DIGITS, _FEW_DIGITS = 1, 4, 3


class Cause(NamedTuple):
    sites: Sequence[Site]  # Of the gathers, or of the sampler.
    layout: Layout | None  # None if it is the padding.
    axis: int | None = None


@dataclass
class Interventions:
    run: Callable[[str, Trial], Outputs]  # On several ranks. A run that fails has no outputs.
    one: Outputs
    many: Outputs
    facts: Facts
    chosen: float | None
    _suspects: dict[ResultId, Tensor] = field(default_factory=dict)  # The elements in question.
    _results: dict[ResultId, Result] = field(default_factory=dict)

    def explain(
        self, results: Sequence[Result], candidates: Callable[[], Sequence[Candidate]]
    ) -> dict[ResultId, Cause]:
        """It stops at the first cause that it finds, and returns the results that this explains."""
        self._results = {result.id: result for result in results}
        self._suspects = {r.id: mask for r in results if (mask := self._suspect(r)) is not None}
        if not self._suspects:
            return {}
        layouts = candidates()
        if not (layouts or any(each.padding for _, each in self.facts.passes)):
            return {}
        again = self._agreement(self.many, self.run("again", Trial()))
        repeatable = {id: mask & again[id] for id, mask in self._suspects.items() if id in again}
        self._suspects = {id: mask for id, mask in repeatable.items() if mask.any()}
        if not self._suspects:
            return {}
        tries = itertools.chain(map(self._try_layout, layouts), self._try_paddings())
        return next(filter(None, tries), {})

    def _suspect(self, result: Result) -> Tensor | None:
        pair = result.pair
        if pair.old.shape != pair.new.shape or not pair.is_numeric:
            return None
        # A float64 may have been summed in float32.
        own = pair.tolerance(self.chosen)
        same = pair.near(*pair.tensors, own and max(own, tolerance_for(PYTHON_FLOAT, self.chosen)))
        if same.all():
            return None
        on_one, on_many = _first(pair, ~same)
        sizes = self.facts.group_sizes if same.numel() == 1 else ()
        return None if any(follows_from_ranks(on_one, on_many, n) for n in sizes) else ~same

    def _try_layout(self, candidate: Candidate) -> dict[ResultId, Cause]:
        redeal, gathers = candidate.redeal, list(candidate.gathers.values())
        layout = layout_of(*redeal, len(gathers[0].largest))
        sites = [gather.site for gather in gathers]
        places = first_few([short_site(site.where) for site in sites], separator=", ")
        trial = Trial(dict.fromkeys(candidate.gathers, redeal))
        name = f"as if the rows at {places} were {layout.description}"
        outputs = self.run(name, trial)
        restored = self._holding(self._agreement(self.one, outputs), self._suspects)
        restored = [id for id in restored if not self._is_rounding(id, gathers)]
        if restored and not candidate.is_proved:
            restored = self._beyond_chance(restored, candidate, trial)
        restored = self._confirmed(restored, name, trial, outputs)
        return dict.fromkeys(restored, Cause(sites, layout, redeal.axis))

    def _is_rounding(self, id: ResultId, gathers: Sequence[Gather]) -> bool:
        """The one rank's order also restores the last bits of a sum, which may be all it has."""
        pair = self._results[id].pair
        old, new = (tensor[self._suspects[id]] for tensor in pair.tensors)
        slots = (as_array(gather.largest[0]) for gather in gathers)
        for terms in (Pair(slot, slot) for slot in slots if slot and slot.values):
            if own := terms.tolerance(self.chosen):
                least = min(own, tolerance_for(PYTHON_FLOAT, self.chosen)) * terms.scale
                if ((old - new).abs() <= (own * old.abs()).clamp(min=least)).all():
                    return True
        return False

    def _beyond_chance(
        self, ids: list[ResultId], candidate: Candidate, trial: Trial
    ) -> list[ResultId]:
        """Where rows are noisy, any shuffle may give a poor model's accuracy on one rank."""
        calls = next(iter(candidate.gathers.values())).calls
        rows = sum(shape_of(slot)[candidate.redeal.axis] for slots in calls for slot in slots)
        totals = range(max(1, rows - len(calls[0]) * max(self.facts.batch_sizes or [1])), rows + 1)
        values = {id: _first(self._results[id].pair, self._suspects[id])[0] for id in ids}
        precise = [
            id
            for id, value in values.items()
            if significant_digits(value) > _FEW_DIGITS and not could_be_share_of(value, totals)
        ]
        if precise:
            return precise
        shuffles = {key: redeal._replace(join=SHUFFLED) for key, redeal in trial.redeals.items()}
        controls = [
            self._pairs(self.one, self.run("with those rows shuffled", Trial(shuffles, seed=seed)))
            for seed in range(_CONTROLS)
        ]

        def stands_out(id: ResultId) -> bool:
            shuffled = [_first(c[id], self._suspects[id])[1] for c in controls if id in c]
            distances = [abs(value - values[id]) for value in shuffled]
            return len(shuffled) == _CONTROLS and min(distances) > 3 * (
                max(shuffled) - min(shuffled)
            )

        return list(filter(stands_out, ids))

    def _try_paddings(self) -> Iterator[dict[ResultId, Cause]]:
        padded = [(site, each) for site, each in self.facts.passes if each.padding]
        if not padded:
            return
        extras = {each.length: -each.length % (each.ranks * each.batch) for _, each in padded}
        is_count = any(
            0 < on_many - on_one <= extra
            if on_one.is_integer() and on_many.is_integer()
            else could_be_share_of(on_many, [length + extra])
            and could_be_share_of(on_one, [length])
            for id, mask in self._suspects.items()
            for on_one, on_many in [_first(self._results[id].pair, mask)]
            for length, extra in extras.items()
        )
        name, trial = "with other samples as padding", Trial(repad_after=self.facts.spared_passes)
        for seed in range(_REPADS_FOR_A_COUNT if is_count else _REPADS):
            outputs = self.run(name, trial := replace(trial, seed=seed))
            same = self._agreement(self.many, outputs)
            moved = [
                id for id, mask in self._suspects.items() if id in same and not same[id][mask].all()
            ]
            cause = Cause([site for site, _ in padded], None)
            yield dict.fromkeys(self._confirmed(moved, name, trial, outputs), cause)

    def _confirmed(
        self, ids: list[ResultId], name: str, trial: Trial, outputs: Outputs
    ) -> list[ResultId]:
        """Those that come out as in `outputs` whenever the trial is run, and never without it."""
        values = (_first(self._results[id].pair, self._suspects[id]) for id in ids)
        digits = [max(map(significant_digits, pair)) for pair in values]
        precise = [id for id, count in zip(ids, digits, strict=True) if count >= _FEW_DIGITS]
        ids = precise or ids
        for _ in range(_CONFIRMATIONS if precise else _CONFIRMATIONS_FOR_FEW_DIGITS):
            for before, each in (
                (outputs, (f"{name}, again", trial)),
                (self.many, ("again", Trial())),
            ):
                if ids:
                    ids = self._holding(self._agreement(before, self.run(*each)), ids)
        return ids

    def _holding(self, same: Mapping[ResultId, Tensor], ids: Iterable[ResultId]) -> list[ResultId]:
        return [id for id in ids if id in same and same[id][self._suspects[id]].all()]

    def _agreement(self, old: Outputs, new: Outputs) -> dict[ResultId, Tensor]:
        return {
            id: pair.near(*pair.tensors, pair.tolerance(self.chosen))
            for id, pair in self._pairs(old, new).items()
        }

    def _pairs(self, old: Outputs, new: Outputs) -> dict[ResultId, Pair]:
        """The suspects that have their shape in both."""
        return {
            id: pair
            for id, pair in shared_pairs(old, new).items()
            if id in self._suspects and pair.old.shape == pair.new.shape == self._suspects[id].shape
        }


def _first(pair: Pair, mask: Tensor) -> tuple[float, float]:
    """The first element in `mask`, in each run."""
    old, new = (float(torch.masked_select(tensor, mask)[0]) for tensor in pair.tensors)
    return old, new
