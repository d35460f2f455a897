"""Changes the program's models before their first pass, alike in every run."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Mapping
from functools import partial

import torch
from torch import Tensor
from xxhash import xxh32_intdigest

from rankguard._gradients.models import Named
from rankguard._gradients.reading import Key
from rankguard._gradients.sketch import rewrite
from rankguard._gradients.trial import Trial
from rankguard._hooks.runtime import below_autograd

_IN_PLACE_OF_ZERO = 0.01


def switch_off_dropout(modules: Iterable[torch.nn.Module]) -> None:
    """Equal seeds give equal masks only if the tensors have one shape, and are not sharded."""
    for module in modules:
        is_dropout = "drop" in type(module).__name__.lower()
        for name, value in vars(module).items():
            is_rate = type(value) is float and 0 < value < 1 and "keep" not in name
            if is_rate and ("drop" in name or (is_dropout and name == "p")):
                setattr(module, name, 0.0)


def set_weights(parameters: Mapping[Key, Named], trained: Container[int], trial: Trial) -> None:
    """`trained` has the ids of the tensors that the optimizers hold."""
    with torch.no_grad(), below_autograd():
        for key, (_, parameter) in parameters.items():
            is_trained = id(parameter.held) in trained
            if parameter.weights.values.is_floating_point() and (is_trained or trial.weights):
                change = partial(_changed, trial.weights.get(key), is_trained, trial.jitter)
                rewrite(parameter.weights, xxh32_intdigest(ascii(key).encode()), change)


def _changed(
    moments: tuple[float, float] | None,
    is_trained: bool,
    jitter: float,
    values: Tensor,
    noise: Tensor,
) -> Tensor:
    if moments is not None:
        values = moments[0] + moments[1] * math.sqrt(3) * noise
    if is_trained:  # A layer that starts as zeros, as in LoRA, lets no gradient through.
        values = torch.where(values == 0, _IN_PLACE_OF_ZERO * noise, values)
    return values * (1 + jitter * noise)
