"""Which of the program's collectives is the likely cause of a wrong gradient."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from rankguard._gradients.differences import Difference, Form
from rankguard._gradients.gradients import Gradients
from rankguard._gradients.reading import Role
from rankguard._model.site import Site

_GATHERS = Role.GATHER_WITHOUT_AUTOGRAD, Role.GATHER_WITH_AUTOGRAD, Role.GATHER_OF_CONSTANTS
_USE_AUTOGRAD = "Use `torch.distributed.nn.functional.all_gather`, which sends the gradients back."


class Cause(NamedTuple):
    site: Site | None
    remedy: str


def gathers_in(run: Gradients) -> list[Site]:
    return [run.calls[role] for role in _GATHERS if role in run.calls]


def couples_ranks(run: Gradients) -> bool:
    """Whether a rank's loss may depend on the other ranks' rows."""
    return bool(run.calls.keys() - {Role.SUM_OF_GRADIENTS, Role.REDUCTION_IN_BACKWARD})


def dropping_gather(run: Gradients) -> Cause | None:
    if site := run.calls.get(Role.GATHER_WITHOUT_AUTOGRAD):
        problem = "Its input needs a gradient, but autograd does not see this gather."
        return Cause(site, f"{problem}\n{_USE_AUTOGRAD}")
    if Role.GATHER_WITH_AUTOGRAD in run.calls and Role.REDUCTION_IN_BACKWARD not in run.calls:
        problem = "The backward pass of this gather does not add up the ranks' gradients."
        return Cause(run.calls[Role.GATHER_WITH_AUTOGRAD], f"{problem}\n{_USE_AUTOGRAD}")
    return None


def likely_cause(run: Gradients, wrong: Collection[Difference]) -> Cause:
    calls, is_scaled = run.calls, all(each.form is Form.SCALED for each in wrong)
    if is_scaled and all(each.factor > 1 for each in wrong):
        return _why_too_large(run)
    if site := calls.get(Role.REDUCTION_WITHOUT_AUTOGRAD):
        return Cause(
            site,
            "backward() ran through this all-reduce, which autograd does not see. So the ranks'"
            " parts of the gradient are averaged, and not added.\nUse"
            " `torch.distributed.nn.functional.all_reduce`, or multiply the local sum by the"
            " world size in place of reducing it.",
        )
    if cause := dropping_gather(run):
        return cause
    if is_scaled:
        return Cause(
            calls.get(Role.REDUCTION_OF_CONSTANTS),
            "DDP and FSDP already average over the ranks. Look for a second division by the world"
            " size, or by a count that covers all ranks.",
        )
    if site := calls.get(Role.GATHER_OF_CONSTANTS):
        return Cause(site, f"No gradient passes through this gather. {_USE_AUTOGRAD}")
    return Cause(None, "Look at what the program does only when it has several ranks.")


def _why_too_large(run: Gradients) -> Cause:
    if site := run.calls.get(Role.SUM_OF_GRADIENTS):
        return Cause(site, "This adds up the ranks' gradients. Divide them by the world size.")
    if cause := dropping_gather(run):
        return Cause(
            cause.site,
            "A factor on the loss makes up for the gradient that this gather drops, but it also"
            f" scales the parameters that are used after the gather. {_USE_AUTOGRAD}",
        )
    calls = (
        run.calls.get(role) for role in (Role.REDUCTION_WITH_AUTOGRAD, Role.GATHER_WITH_AUTOGRAD)
    )
    return Cause(
        next(filter(None, calls), None),
        "Look for a sum over the ranks where a mean is meant, or for a loss that is multiplied by"
        " the world size. A collective that autograd sees adds up the ranks' gradients itself.",
    )
