"""The arguments of a forward pass, as tensors and plain values."""

from __future__ import annotations

import dataclasses
from collections import UserDict
from dataclasses import dataclass, field
from typing import Any

import torch

from rankguard._training.readings import readable

_MOST_TENSORS, _MOST_VALUES = 64, 4096
_PLAIN = str, bytes, int, float, bool, type(None)


@dataclass
class Inputs:
    """To find them runs none of the program's code."""

    tensors: list[torch.Tensor] = field(default_factory=list)  # All on one device.
    plain: list[Any] = field(default_factory=list)
    is_all: bool = True  # If not, there are also arguments that cannot be read.


def inputs_in(arguments: Any) -> Inputs:
    found, waiting, visited = Inputs(), [arguments], 0
    while waiting and visited < _MOST_VALUES and len(found.tensors) < _MOST_TENSORS:
        value, visited = waiting.pop(), visited + 1
        kind = type(value)
        if kind in _PLAIN:
            found.plain.append(value)
        elif issubclass(kind, torch.Tensor):
            if (tensor := readable(value, is_dense=False)) is not None:
                found.tensors.append(tensor)
            else:
                found.is_all &= kind is torch.Tensor and not value.numel()
        elif issubclass(kind, list):
            waiting += list.__iter__(value)
        elif issubclass(kind, tuple):
            waiting += tuple.__iter__(value)
        elif issubclass(kind, dict):
            waiting += dict.values(value)
        elif issubclass(kind, UserDict) or dataclasses.is_dataclass(kind):  # As tokenizers give.
            found.is_all &= hasattr(value, "__dict__")
            waiting += getattr(value, "__dict__", {}).values()
        else:
            found.is_all = False
    if found.tensors:
        device = max(found.tensors, key=lambda tensor: tensor.nbytes).device
        on_device = [tensor for tensor in found.tensors if tensor.device == device]
        found.is_all &= len(on_device) == len(found.tensors)
        found.tensors = on_device
    found.is_all &= not waiting
    return found
