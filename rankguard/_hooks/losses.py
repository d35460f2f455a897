"""Reads from autograd's graph how a loss comes down to one number."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor

_ON_ONE_NUMBER = re.compile(r"(Add|Sub|Rsub|Mul|Div|Neg|ToCopy|Clone|View|Alias|_DDPSink)Backward")
_MEAN = 1  # As a loss function's node keeps its `reduction`.


def reductions_in(loss: Tensor) -> Iterator[Any]:
    """The nodes that made the numbers which were then only added up and scaled."""
    waiting, seen = [loss.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            inputs = [earlier for earlier, _ in node.next_functions if earlier is not None]
            is_product = len(inputs) > 1 and node.name().startswith(("Mul", "Div"))
            if _ON_ONE_NUMBER.match(node.name()) and not is_product:
                waiting += inputs
            else:
                yield node


def is_mean(node: Any) -> bool:
    return bool(node.name().startswith("Mean")) or getattr(node, "_saved_reduction", None) == _MEAN


def adds_up_rows(node: Any) -> bool:
    return bool(node.name().startswith(("Mean", "Sum", "Dot"))) or hasattr(node, "_saved_reduction")
