"""Decides whether several ranks compute one rank's gradient, in as few runs as it can.

Three relations hold in a correct data-parallel program, unless its loss is of a certain kind:

1. Ranks that all have one rank's batch have that rank's gradient. But a loss that sums over the
   global batch, or that sets each row against all others, rightly notices the repeated rows.
2. The ranks have the gradient of one rank that has all their rows as one batch. But a batch norm,
   or a loss that is meant for each rank's rows alone, rightly notices the split.
3. It does not matter which rank has which batch.

So a program is wrong if it breaks the first two together. One that breaks only the second is wrong
if the cause can be shown.
"""

from __future__ import annotations

import math
from dataclasses import replace

from rankguard._base.text import plural
from rankguard._gradients import premise, verdicts
from rankguard._gradients.causes import couples_ranks, dropping_gather, gathers_in
from rankguard._gradients.differences import (
    Difference,
    Differences,
    Form,
    Judge,
    share_of_first_batch,
)
from rankguard._gradients.gradients import Gradients, Sketches
from rankguard._gradients.reading import Reading, Role
from rankguard._gradients.trial import FIRST, SECOND, Trial
from rankguard._gradients.trials import Trials
from rankguard._gradients.verdicts import Outcome, Verdict
from rankguard._runs.runner import NoVerdict
from rankguard._runs.tolerances import tolerance_for

_STEPS_WITHOUT_A_LOADER = 3  # A program that reads ahead repeats its batch only by then.
_ROUNDING_IN_A_TOLERANCE = 2**-3  # The change to each weight that shows what rounding does.
_ACROSS_BATCH_SIZES = 2**-12  # The least tolerance there: they may go through other kernels.


class GradientComparison:
    def __init__(self, trials: Trials, ranks: int, tolerance: float | None) -> None:
        self._trials, self._ranks, self._chosen = trials, ranks, tolerance
        self._notes: list[str] = []
        self._loaders = Reading()  # The first run's, which has kept the batches.

    def run(self) -> Outcome:
        differences = self._compare_on_one_batch(Trial(is_first=True))
        if _any_wrong(differences) and (trial := self._trial_that_restores_the_premise()):
            differences = self._compare_on_one_batch(trial)
        if _any_wrong(differences):
            differences, found = self._settle(differences)
        else:
            found = []
        if not found:
            self._require_a_gradient(differences)
            found = self._compare_on_other_rows()
        return verdicts.outcome(self._one, differences, found, self._judge.tolerance, self._notes)

    def _compare_on_one_batch(self, trial: Trial) -> Differences:
        """The first relation."""
        name = "" if trial.is_first else "from a common start"
        one = self._trials.require(1, name, trial)
        self._trial = replace(trial, is_first=False, seeds=trial.seeds or one.first.seeds)
        self._loaders = one.first if trial.is_first else self._loaders
        many = self._trials.require(self._ranks, name or "all with that rank's batch", self._trial)
        if (size := many.first.world_size) == one.first.world_size:
            raise NoVerdict(f"both runs had {plural(size, 'rank')}, so {{ranks}} does not set that")
        premise.require_the_same_model(one, many)
        dtypes = one.first.dtypes | many.first.dtypes or {"float32"}
        tolerance = self._chosen or max(tolerance_for(dtype, None) for dtype in dtypes)
        rounds = [
            (replace(one, round=at), replace(many, round=at))
            for at in range(min(one.rounds, many.rounds, trial.steps))
        ]
        alike = (pair for pair in rounds if not premise.other_inputs(*pair, tolerance))
        self._one, self._many = next(alike, rounds[0])
        self._judge = Judge(one.size_of, tolerance)
        premise.require_finite(self._one, "the run on one rank")
        premise.require_finite(self._many, f"the run on {self._ranks} ranks")
        return self._judge.differences(self._one.sketches, self._many.sketches)

    def _trial_that_restores_the_premise(self) -> Trial | None:
        one, many, trial = self._one, self._many, self._trial
        if premise.other_weights(one, many):
            trial = replace(trial, weights={k: each.moments for k, each in one.parameters.items()})
        has_loader = self._loaders.own_batch is not None
        if not has_loader and premise.other_inputs(one, many, self._judge.tolerance):
            trial = replace(trial, steps=_STEPS_WITHOUT_A_LOADER)
        return None if trial == self._trial else trial

    def _settle(self, differences: Differences) -> tuple[Differences, list[Verdict]]:
        """For a difference under the first relation. Returns those that stand, and the findings."""
        one, many, judge = self._one, self._many, self._judge
        if reason := premise.why_broken(one, many, judge.tolerance, _is_plain(differences)):
            raise NoVerdict(f"the gradients differ, but {reason}")
        if not _is_plain(differences):
            differences = self._allow_for_rounding()
            if not _any_wrong(differences):
                return differences, []
        if _rate_makes_up_for(differences, one, many):
            self._notes.append(verdicts.RATE_MAKES_UP)
            return {key: Difference(Form.SAME, 0.0) for key in differences}, []
        joined = self._run_joined([FIRST] * self._replicas)
        if joined is None:
            self._require_proof_of_a_mistake(differences)
        elif (remaining := self._differences_from_joined(joined, differences)) is not None:
            self._notes.append(verdicts.CLEARED)
            return remaining, []
        elif not _is_plain(differences):  # This is what the ranks should have had.
            differences = judge.differences(joined.sketches, many.sketches)
        return differences, verdicts.wrong_gradients(one, many, differences, self._ranks)

    def _allow_for_rounding(self) -> Differences:
        one, judge = self._one, self._judge
        trial = replace(self._trial, jitter=judge.tolerance * _ROUNDING_IN_A_TOLERANCE)
        again = self._trials.require(1, "again, to see what rounding does", trial)
        if again.rounds <= one.round:
            raise NoVerdict("two runs on one rank took different numbers of steps")
        repeat = judge.differences(one.sketches, replace(again, round=one.round).sketches)
        judge.noise = {key: each.distance for key, each in repeat.items()}
        differences = judge.differences(one.sketches, self._many.sketches)
        forms = [each.form for each in differences.values() if each.is_wrong]
        if forms and 2 * forms.count(Form.NOISY) > len(forms):
            raise NoVerdict(
                "the gradients differ, but two runs on one rank differ as much. Run the model in"
                " float32, and switch off any noise that has a source of its own"
            )
        return differences

    def _run_joined(self, batches: list[int]) -> Gradients | None:
        """One rank with these batches as one. None if it cannot be compared with several ranks."""
        loaders, one, many = self._loaders, self._one, self._many
        if loaders.own_batch is None or not loaders.can_join or one.has_noise:
            return None
        if premise.other_inputs(one, many, self._judge.tolerance):
            return None
        trial = replace(self._trial, batches=dict.fromkeys(range(one.first.world_size), batches))
        return self._trials.attempt(1, "with the rows of all ranks", trial, one.round)

    def _differences_from_joined(self, joined: Gradients, first: Differences) -> Differences | None:
        """The second relation, on repeated rows. None if it does not hold."""
        factors, tolerance = [1.0], self._loose.tolerance
        # A sum that is not divided by its number of rows may be averaged over the ranks.
        is_undivided = math.isclose(self._one.first.loss_scale, joined.first.loss_scale)
        is_all_ranks = math.isclose(
            joined.losses[0], self._replicas * self._many.losses[0], rel_tol=tolerance
        )
        if is_undivided and is_all_ranks and not _is_plain(first):
            factors.append(1 / self._replicas)
        for factor in factors:
            differences = self._loose.differences(joined.sketches, self._many.sketches, factor)
            if not _any_wrong(differences):
                return differences
        return None

    def _require_proof_of_a_mistake(self, differences: Differences) -> None:
        """Without the second relation: raise unless no correct loss could differ in this way."""
        wrong, many = [each for each in differences.values() if each.is_wrong], self._many
        if _is_plain(differences) and all(each.factor < 1 for each in wrong):
            return
        if self._one.first.loss_is_mean and (_is_plain(differences) or not couples_ranks(many)):
            return
        if dropping_gather(many) is not None:
            own = self._run_with_own_rows(premise.teams_of(many)[:1])
            if own is not None and not premise.has_one_loss(own, self._judge.tolerance):
                return
        raise NoVerdict(verdicts.unsettled(self._one, differences, self._loaders))

    def _require_a_gradient(self, differences: Differences) -> None:
        if all(each.form is Form.ZERO for each in differences.values()):
            raise NoVerdict("no parameter had a gradient at the optimizer's step")
        stopped = [each.why_stopped for run in (self._one, self._many) for each in run.readings]
        trained = [key for key, each in self._one.parameters.items() if each.is_trained]
        if any(stopped) and not all(key in differences for key in trained):
            why = next(filter(None, stopped))
            raise NoVerdict(f"the program was stopped before all its optimizers had stepped: {why}")

    def _compare_on_other_rows(self) -> list[Verdict]:
        """The second and third relations, with one batch for rank 0 and another for the rest."""
        one, many, teams = self._one, self._many, premise.teams_of(self._many)
        tolerance, loaders = self._judge.tolerance, self._loaders
        if (
            len(teams) < 2
            or not loaders.has_second_batch
            or premise.other_inputs(one, many, tolerance)
        ):
            self._notes.append(verdicts.why_no_other_rows(loaders, len(teams)))
            return []
        mixed = self._run_with_own_rows(teams[:1])
        if mixed is None or not premise.has_other_rows(one, mixed, tolerance):
            self._notes.append(verdicts.NO_OTHER_ROWS)
            return []
        if found := self._unaveraged(mixed) or self._dropped_gradients(mixed):
            return found
        joined = self._run_joined([FIRST] + [SECOND] * (len(teams) - 1))
        shared = _shared(mixed)
        if joined is not None:
            factors = 1, 1 / len(teams), len(teams)  # The first relation has settled the scale.
            if any(self._loose.agree(joined.sketches, shared, f) for f in factors):
                self._notes.append(verdicts.AGREES_ON_OTHER_ROWS)
                return []
            share = share_of_first_batch(_shared(many), shared, joined.sketches, len(teams))
            if share is not None and one.first.loss_adds_up_rows:
                return [verdicts.mean_of_means(many, share, len(teams))]
        if gathers_in(mixed) and not one.has_noise:
            swapped = self._run_with_own_rows(teams[1:2], "with the batches swapped")
            if swapped is not None and not self._loose.agree(shared, swapped.sketches):
                return [verdicts.depends_on_order(mixed)]
        self._notes.append(verdicts.NO_JOINED_ROWS if joined is None else verdicts.SPLIT_MATTERS)
        return []

    def _run_with_own_rows(
        self, with_first_batch: list[list[int]], name: str = "with different batches"
    ) -> Gradients | None:
        ranks = set(range(self._many.first.world_size)).difference(*with_first_batch)
        trial = replace(self._trial, batches=dict.fromkeys(ranks, (SECOND,)))
        if premise.has_own_noise(self._many):  # A generator's gradient depends on nothing else.
            trial = replace(trial, other_noise=ranks)
        if self._loaders.own_batch is None:  # Its batches may come from its seeds.
            trial = replace(self._trial, seeds={})
        return self._trials.attempt(self._ranks, name, trial, self._one.round)

    def _unaveraged(self, mixed: Gradients) -> list[Verdict]:
        shared = _shared(mixed)
        differences = self._loose.differences(shared, shared)
        if not _any_wrong(differences):
            return []
        is_all = not any(each.form is Form.SAME for each in differences.values())
        if is_all and not mixed.first.bypasses_ddp:
            raise NoVerdict(
                "each rank keeps a gradient of its own. That is right for local SGD, which cannot"
                " be compared. In any other program, the averaging is missing, or a step's last"
                " pass is inside `no_sync`"
            )
        return [verdicts.unaveraged(mixed, [k for k, each in differences.items() if each.is_wrong])]

    def _dropped_gradients(self, mixed: Gradients) -> list[Verdict]:
        """For a gather that loses gradients on one rank too, so that no relation shows it."""
        tolerance, calls = self._judge.tolerance, mixed.calls
        if calls.keys() - {Role.SUM_OF_GRADIENTS, Role.GATHER_OF_FEATURES} != {
            Role.GATHER_WITHOUT_AUTOGRAD
        }:
            return []  # Another call could be how the loss depends on the other ranks.
        is_alone = math.isclose(mixed.losses[0], self._many.losses[0], rel_tol=tolerance)
        if is_alone or premise.has_one_loss(mixed, tolerance):
            return []
        if Role.GATHER_OF_FEATURES in calls:
            return [verdicts.dropped_gradients(mixed)]
        self._notes.append(verdicts.may_drop_gradients(calls[Role.GATHER_WITHOUT_AUTOGRAD]))
        return []

    @property
    def _loose(self) -> Judge:
        return replace(self._judge, tolerance=max(self._judge.tolerance, _ACROSS_BATCH_SIZES))

    @property
    def _replicas(self) -> int:
        """How many batches the ranks' rows make."""
        return teams if (teams := len(premise.teams_of(self._many))) > 1 else self._ranks


def _any_wrong(differences: Differences) -> bool:
    return any(each.is_wrong for each in differences.values())


def _is_plain(differences: Differences) -> bool:
    return all(each.is_plain for each in differences.values() if each.is_wrong)


def _rate_makes_up_for(differences: Differences, one: Gradients, many: Gradients) -> bool:
    """Whether the gradients are summed, and SGD's learning rate is divided in their place."""
    before, after = ([step.rate for step in run.steps[0]] for run in (one, many))
    if len(before) != 1 or len(after) != 1 or not (before[0] and after[0]) or after[0] >= before[0]:
        return False
    compared = (each for each in differences.values() if each.form is not Form.ZERO)
    return all(
        each.form is Form.SCALED and math.isclose(each.factor, before[0] / after[0], rel_tol=0.02)
        for each in compared
    )


def _shared(run: Gradients) -> Sketches:
    return {key: each for key, each in run.sketches.items() if not run.parameters[key].is_local}
