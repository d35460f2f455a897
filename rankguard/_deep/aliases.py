"""The program's other tensors on a call's outputs, as `p.grad` is when it passes `p.grad.data`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from rankguard._deep.variables import locals_of
from rankguard._hooks.backward import is_running_backward
from rankguard._hooks.sites import program_frames
from rankguard._hooks.tripwire import is_plain
from rankguard._memory.overlap import is_within
from rankguard._model.call import span_of

_MOST_FRAMES, _MOST_OUTPUTS = 3, 8


def aliases_of(outputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Those in the nearest callers' variables that lie wholly within one output."""
    spans = [span_of(output) for output in outputs[:_MOST_OUTPUTS] if output.is_contiguous()]
    return [t for t in _tensors_nearby() if any(is_within(span_of(t), span) for span in spans)]


def _tensors_nearby() -> Iterator[torch.Tensor]:
    for frame in program_frames()[:_MOST_FRAMES]:
        for tensor in filter(is_plain, list(locals_of(frame).values())):
            if not is_running_backward():  # Autograd copies a gradient that anyone else holds.
                yield tensor
            if tensor.is_leaf and is_plain(tensor.grad):
                yield tensor.grad
