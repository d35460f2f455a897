"""The words of a `replica_mismatch`, and of the notice that may come before it."""

from __future__ import annotations

import math

from rankguard._base.text import first_few, plural, printable, short_site
from rankguard._model.call import Group
from rankguard._model.finding import Problem
from rankguard._report.call_table import rank_list
from rankguard._training.weights import causes
from rankguard._training.weights.compare import Gap
from rankguard._training.weights.parting import Parting

KIND = "replica_mismatch"

_WRAP_LAST = "Finish building the model before you wrap it, or wrap it again."
_NOTES = {
    "added": ("{names} came into the model after it was wrapped: DDP does not reduce a parameter"
              " that was added or replaced later.", _WRAP_LAST),
    "unfrozen": ("{names} had `requires_grad=False` when the model was wrapped: DDP does not reduce"
                 " a parameter that was unfrozen later.", _WRAP_LAST),
    "moved": ("The model was moved or converted after it was wrapped, so DDP no longer gets its"
              " gradients.", "Call `.to()` before you wrap the model, or wrap it again."),
    "max_norm": ("`Embedding(max_norm=...)` rescales only the rows that each rank looks up.",
                 "Drop `max_norm`, and renormalize all rows after each step."),
}  # fmt: skip
_REMEDIES = {
    causes.SKIPPED: "Decide whether to skip a step from a value that all ranks share.",
    causes.SETTINGS: "Compute the schedule from values that all ranks share.",
    causes.LOADED: "Load the checkpoint on every rank, or load it before you wrap the model.",
    causes.ALL_LOADED: "Load the same file on every rank, and only once it has been written whole.",
}


def problem(parting: Parting, owner: str | None, group: Group) -> Problem:
    assert parting.since is not None
    cause, remedy, blamed = _explain(parting, owner)
    culprits = _minority(parting) or blamed
    lines = [_headline(parting), _who_and_what(parting, culprits, group), cause]
    return Problem(KIND, "warning", "\n".join(lines), remedy, culprits=culprits)


def notice(parting: Parting, owner: str | None, steps: int) -> str:
    assert parting.since is not None
    return (
        f"at {short_site(parting.since.site.where)}, {_headline(parting)}."
        f" {_explain(parting, owner)[0]} That is right for local SGD. It becomes a finding if the"
        f" ranks have not averaged their weights after {steps:,} steps, or by the job's end."
    )


def withdrawal(step: int) -> str:
    return f"the ranks averaged their weights by step {step:,}, as in local SGD, so all is well"


def _headline(parting: Parting) -> str:
    assert parting.since is not None
    step, equal_at = parting.since.step, parting.equal_at
    if equal_at is None and parting.since.facts.was_averaged is None:
        return f"the ranks' weights already differ at step {step:,}, the first that was compared"
    text = f"the ranks' weights differ {'since' if equal_at == step - 1 else 'at'} step {step:,}"
    return text if equal_at is None else f"{text}, and were equal at step {equal_at:,}"


def _minority(parting: Parting) -> tuple[int, ...]:
    """Nobody, unless each parameter has a majority."""
    minorities = [parting.difference.minorities[gap.minority] for gap in parting.gaps.values()]
    return tuple(sorted(set().union(*minorities))) if all(minorities) else ()


def _who_and_what(parting: Parting, culprits: tuple[int, ...], group: Group) -> str:
    assert parting.since is not None
    others, processes = set(group.global_ranks) - set(culprits), parting.difference.processes
    if culprits and others:
        where = first_few([processes[rank] for rank in culprits if rank in processes], limit=3)
        verb = "differs" if len(culprits) == 1 else "differ"
        who = f"{rank_list(culprits)}{where and f' ({where})'} {verb} from {rank_list(others)}"
    else:
        who = f"{rank_list(group.global_ranks)} differ"
    count, compared, total = len(parting.gaps), parting.compared, parting.since.total
    share = f"all {count:,}" if count == compared > 1 else f"{count:,} of"
    share += " parameters" if count == compared > 1 else f" {plural(compared, 'parameter')}"
    if compared < total:
        share += f" that were compared, out of {total:,}"
    widest = sorted(parting.gaps.items(), key=lambda pair: -pair[1].size)
    return printable(f"{who} in {share}: {first_few(widest, _gap_text, ', ')}")


def _gap_text(named: tuple[str, Gap]) -> str:
    name, gap = named
    if not gap.size:
        return f"{name} in values that were not sampled"
    if not math.isfinite(gap.size):
        return f"{name} by a NaN or an infinity"
    if gap.size < 1e-4:
        return f"{name} by {gap.size:.1e} of its size"
    return f"{name} by {100 * gap.size:.3g}%"


def _explain(parting: Parting, owner: str | None) -> tuple[str, str, tuple[int, ...]]:
    """The cause, the remedy, and the ranks that the cause blames."""
    found = parting.causes
    if owner == "DDP" and causes.BYPASSED in found:
        return (
            "The forward pass bypassed the DDP wrapper, so no gradient was reduced.",
            "Call the wrapper itself, as in `model(x)`, and not `model.module` or a method of it.",
            (),
        )
    if causes.BYPASSED in found or causes.NO_SYNC in found:
        is_no_sync = causes.NO_SYNC in found
        return (
            "No gradient was reduced in the step before"
            + (", whose forward passes were all under `no_sync`." if is_no_sync else "."),
            "Run the last forward and backward pass of each step outside `no_sync`."
            if is_no_sync
            else "Average the gradients before each step of the optimizer.",
            (),
        )
    for kind, remedy in _REMEDIES.items():
        if kind in found:
            return found[kind].text, remedy, found[kind].ranks
    return *(_from_notes(parting) or _from_values(parting, owner)), ()


def _from_notes(parting: Parting) -> tuple[str, str] | None:
    for note, (cause, remedy) in _NOTES.items():
        if names := [name for name in parting.gaps if parting.notes.get(name) == note]:
            return printable(cause.format(names=first_few(names, separator=", "))), remedy
    if causes.DETACHED not in parting.causes:
        return None
    return (
        "The forward pass went through the wrapper, but no gradient was reduced. That happens if"
        " the model was moved or converted after it was wrapped, even if it was moved back.",
        _NOTES["moved"][1],
    )


def _from_values(parting: Parting, owner: str | None) -> tuple[str, str]:
    assert parting.since is not None
    gaps = parting.gaps.values()
    if parting.equal_at is None and parting.since.facts.was_averaged is None:
        return (
            "The ranks did not start from the same weights.",
            "Initialize the model from one seed on every rank, or broadcast it from one rank.",
        )
    if not parting.is_swept:
        return "The evidence shows no cause.", "Look at what the program does around that step."
    if any(gap.gradient_differs for gap in gaps):
        if owner is None:
            return (
                "No gradient was reduced for these parameters: their gradients differ at the step.",
                "Put them inside the wrapped module, or average their gradients with the others.",
            )
        return (
            "Their gradients differ when the optimizer steps.",
            "Look for a gradient that is not reduced, or that each rank changes after the"
            " reduction, as by clipping with a norm of its own.",
        )
    if any(gap.state_differs for gap in gaps):
        return (
            "The optimizer's state differs, so equal gradients give different updates.",
            "Restore or reset the optimizer on every rank alike. `Join` does not send that state.",
        )
    is_local = len(gaps) <= 2 and len(gaps) < parting.compared
    if is_local and sum(gap.values for gap in gaps) <= 1:
        return (
            "Nothing in the training step explains it: one rank's memory changed.",
            "Unless the program writes to these weights, suspect that rank's hardware.",
        )
    return (
        "Nothing in the training step explains it: the weights were written to between two steps,"
        " or their gradients were in one step.",
        "Look for code that changes them on some ranks only, or with each rank's own values."
        + (" If there is none, suspect that rank's hardware." if is_local else ""),
    )
