"""What `rankguard compare --gradients` says, in words."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from rankguard._base.text import first_few, short_site
from rankguard._gradients.causes import Cause, dropping_gather, gathers_in, likely_cause
from rankguard._gradients.differences import Difference, Differences, Form
from rankguard._gradients.gradients import Gradients
from rankguard._gradients.reading import Key, Reading
from rankguard._model.finding import MEAN_OF_MEANS, WRONG_GRADIENT
from rankguard._model.site import Site

SAME, NOT_COMPARED = "same", "not_compared"

CLEARED = (
    "With one batch on all ranks the gradient is not one rank's, but it is that of one rank with"
    " all their rows. So the loss depends on the size of the global batch, which is no mistake."
)
RATE_MAKES_UP = "The ranks add up their gradients, and the learning rate makes up for that."
AGREES_ON_OTHER_ROWS = (
    "With different batches, the ranks have the gradient of all rows as one batch."
)
SPLIT_MATTERS = (
    "With different batches, the ranks agree on a gradient that is not that of all rows as one"
    " batch. That is right for a batch norm, or for a loss on each rank's own rows."
)
NO_JOINED_ROWS = (
    "With different batches the ranks agree. A mean of means was not looked for, because a pass"
    " draws random numbers, or one rank could not be given all rows as one batch."
)
_UNTRIED = (
    "Different batches were not tried, so a missing average or a mean of means would not show"
)
NO_OTHER_ROWS = f"{_UNTRIED}: the run for that failed, or the ranks did not get them."


class Verdict(NamedTuple):
    """One mistake."""

    kind: str
    optimizer: Site
    keys: Sequence[Key]
    summary: str
    details: Sequence[str]
    cause: Cause


class Result(NamedTuple):
    """One parameter."""

    verdict: str
    name: str
    distance: float | None = None
    factor: float | None = None  # If its gradient is the right one times this.


class Outcome(NamedTuple):
    results: Sequence[Result]
    findings: Sequence[Verdict]
    notes: Sequence[str]
    tolerance: float


def outcome(
    one: Gradients,
    differences: Differences,
    findings: Sequence[Verdict],
    tolerance: float,
    notes: Sequence[str],
) -> Outcome:
    kinds = {key: finding.kind for finding in findings for key in finding.keys}
    results, zero, idle = [], list[Key](), list[Key]()
    for key in (key for key, each in one.parameters.items() if each.is_trained):
        name, difference = one.parameters[key].name, differences.get(key)
        if difference is None or difference.form is Form.ZERO:
            (zero if difference else idle).append(key)
            results.append(Result(NOT_COMPARED, name))
        else:
            factor = difference.factor if difference.form in (Form.SCALED, Form.MISSING) else None
            results.append(Result(kinds.get(key, SAME), name, difference.distance, factor))
    left_out = [
        f"Not compared, because {why}: {_names(one, keys)}."
        for why, keys in (
            ("their gradients are zero, or lost in rounding", zero),
            ("no optimizer stepped", idle),
        )
        if keys
    ]
    return Outcome(results, findings, [*notes, *left_out], tolerance)


def wrong_gradients(
    one: Gradients, many: Gradients, differences: Differences, ranks: int
) -> list[Verdict]:
    """One for each optimizer's line."""
    by_line: dict[str, list[Key]] = defaultdict(list)
    for key, difference in differences.items():
        if difference.form is not Form.ZERO:
            by_line[many.optimizer_of(key).where].append(key)
    found = []
    for keys in by_line.values():
        if not (wrong := [key for key in keys if differences[key].is_wrong]):
            continue
        groups: dict[str, list[Key]] = defaultdict(list)
        for key in keys:
            groups[_in_words(differences[key])].append(key)
        site, form = many.optimizer_of(wrong[0]), "wrong"
        if len({_in_words(differences[key]) for key in wrong}) == 1:
            form = _in_words(differences[wrong[0]])
        summary = f"on {ranks} ranks, {_gradient_at(site)} is {form}"
        if len(wrong) < len(keys):
            summary += f" for {len(wrong):,} of its {len(keys):,} parameters"
        details = [
            f"{words[0].upper()}{words[1:]}{_by(differences, members)}: {_names(one, members)}"
            for words, members in sorted(groups.items(), key=lambda group: -len(group[1]))[:6]
        ]
        cause = likely_cause(many, [differences[key] for key in wrong])
        found.append(Verdict(WRONG_GRADIENT, site, wrong, summary, details, cause))
    return found


def unaveraged(mixed: Gradients, keys: Sequence[Key]) -> Verdict:
    site = mixed.optimizer_of(keys[0])
    remedy = "Put these parameters inside the DDP or FSDP wrapper, or all-reduce their gradients."
    if mixed.first.bypasses_ddp:
        remedy = (
            "No forward pass went through the DDP wrapper. Call the wrapper, and not its module."
        )
    summary = f"{_gradient_at(site)} is not averaged over the ranks"
    details = [f"Each rank has its own: {_names(mixed, keys)}"]
    return Verdict(WRONG_GRADIENT, site, keys, summary, details, Cause(None, remedy))


def dropped_gradients(mixed: Gradients) -> Verdict:
    cause = dropping_gather(mixed)
    assert cause is not None
    detail = "Each rank's loss depends on the other ranks' rows, and no gradient goes back to them."
    return _of_all(WRONG_GRADIENT, mixed, "lacks the part that a gather drops", detail, cause)


def may_drop_gradients(gather: Site) -> str:
    return (
        f"No gradient goes back through the gather at {short_site(gather.where)}, though the loss"
        " depends on it. That is right only if you mean to stop the gradient there."
    )


def depends_on_order(mixed: Gradients) -> Verdict:
    remedy = (
        "Look at what is matched with the rows from this gather. Labels for them must start at"
        " `rank * batch_size`."
    )
    predicate, detail = "depends on which rank has which batch", "It changes if two ranks swap."
    return _of_all(WRONG_GRADIENT, mixed, predicate, detail, Cause(gathers_in(mixed)[0], remedy))


def mean_of_means(many: Gradients, share: float, teams: int) -> Verdict:
    predicate = (
        "gives each rank the same weight, whatever its number of tokens or its class weights"
    )
    detail = (
        f"Rank 0's batch counts for {1 / teams:.1%}. With all rows in one batch, it counts for"
        f" {share:.1%}."
    )
    remedy = (
        "Sum the loss on each rank, divide it by the count or weight of all ranks, and multiply"
        " it by the world size if the gradients are averaged."
    )
    return _of_all(MEAN_OF_MEANS, many, predicate, detail, Cause(None, remedy))


def unsettled(one: Gradients, differences: Differences, loaders: Reading) -> str:
    why = "the run for that failed: take the batch size from the batch, and not from a constant"
    if loaders.own_batch is None or not loaders.can_join:
        why = "that needs a torch DataLoader with a `batch_size`"
    elif one.has_noise:
        why = "a pass draws random numbers: switch that noise off"
    wrong = [key for key, each in differences.items() if each.is_wrong]
    return (
        f"the gradients differ, in {_names(one, wrong)}. A loss that depends on the size of the"
        f" global batch rightly does that. One rank with all the ranks' rows would tell, but {why}"
    )


def why_no_other_rows(loaders: Reading, teams: int) -> str:
    if loaders.own_batch is None:
        return f"{_UNTRIED}: the batches come from no torch DataLoader."
    if not loaders.has_second_batch:
        return f"{_UNTRIED}: the loader has no second batch of the same size."
    if teams < 2:
        return f"{_UNTRIED}: the ranks share the loader's batch."
    return f"{_UNTRIED}: the ranks' models get different inputs from one batch."


def _of_all(kind: str, run: Gradients, predicate: str, detail: str, cause: Cause) -> Verdict:
    keys = list(run.sketches)
    site = run.optimizer_of(keys[0])
    return Verdict(kind, site, keys, f"{_gradient_at(site)} {predicate}", [detail], cause)


def _gradient_at(optimizer: Site) -> str:
    return f"the gradient for the optimizer at {short_site(optimizer.where)}"


def _in_words(difference: Difference) -> str:
    factor = difference.factor
    if difference.is_plain and difference.form is Form.SCALED:
        return f"{round(max(factor, 1 / factor))} times too {'large' if factor > 1 else 'small'}"
    return {Form.SAME: "right", Form.MISSING: "missing"}.get(difference.form, "wrong")


def _by(differences: Differences, keys: Sequence[Key]) -> str:
    if _in_words(differences[keys[0]]) != "wrong":
        return ""
    return f", by up to {100 * max(differences[key].distance for key in keys):.3g}%"


def _names(run: Gradients, keys: Sequence[Key]) -> str:
    return first_few([run.parameters[key].name for key in keys], separator=", ")
