"""Sorts the program's own collectives by what they have to do with the gradient."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from rankguard._base.text import dtype_name
from rankguard._gradients.reading import Reading, Role
from rankguard._hooks.backward import is_in_custom_forward, is_running_backward
from rankguard._model.call import ALL_REDUCE, REDUCE, REDUCE_SCATTER, Call
from rankguard._model.site import Site


def note_call(reading: Reading, call: Call, inputs: Sequence[Tensor], has_gradients: bool) -> None:
    """`has_gradients` from the end of a backward pass until the next forward pass."""
    site, pattern = call.site, call.route.pattern
    floats = [each for each in inputs if each.is_floating_point()]
    reduces = pattern in (ALL_REDUCE, REDUCE, REDUCE_SCATTER)
    is_of_gradients = is_running_backward() or (has_gradients and any(t.ndim for t in floats))
    if reduces and is_of_gradients:  # They may be compressed on the way.
        reading.dtypes |= {dtype_name(each.dtype) for each in floats}
    if site.owner is not None or site.is_ddps_own or not (reduces or pattern.has_slots):
        return
    needy = [each for each in floats if each.requires_grad]
    has_autograd = is_in_custom_forward() or site.differentiable
    if is_running_backward():
        _note(reading, Role.REDUCTION_IN_BACKWARD, site)
    elif has_gradients:
        if reduces and is_of_gradients and call.reduce_op == "SUM":
            _note(reading, Role.SUM_OF_GRADIENTS, site)
    elif has_autograd or (needy and site.functional):
        _note(reading, Role.REDUCTION_WITH_AUTOGRAD if reduces else Role.GATHER_WITH_AUTOGRAD, site)
    elif reduces:
        _note(reading, Role.REDUCTION_OF_CONSTANTS, site)
        for node in filter(None, (each.grad_fn for each in needy)):  # It may only be for a log.
            node.register_prehook(partial(_note, reading, Role.REDUCTION_WITHOUT_AUTOGRAD, site))
    elif floats:
        _note(reading, Role.GATHER_WITHOUT_AUTOGRAD if needy else Role.GATHER_OF_CONSTANTS, site)
        if torch.is_grad_enabled() and any(t.ndim > 1 and t.shape[-1] > 1 for t in needy):
            _note(reading, Role.GATHER_OF_FEATURES, site)


def _note(reading: Reading, role: Role, site: Site, *gradients: object) -> None:
    reading.calls.setdefault(role, site)
