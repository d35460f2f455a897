"""Adds up what goes into the passes before a step, to tell whether two runs had the same."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rankguard._base.text import dtype_name
from rankguard._gradients.reading import Reading, Step
from rankguard._gradients.sketch import FEW_BUCKETS, sketch_of
from rankguard._hooks.frameworks.dtensor import local_of
from rankguard._hooks.losses import adds_up_rows, is_mean, reductions_in
from rankguard._hooks.shards import Shard
from rankguard._model.site import Site


class Passes:
    """Data is read where it enters a layer: a wrapper's own arguments differ from run to run."""

    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._inputs = torch.zeros(FEW_BUCKETS, dtype=torch.float64, device="cpu")
        self._count, self._loss = 0, 0.0

    def module_called(self, module: torch.nn.Module, args: Sequence[Any]) -> None:
        data = next((local_of(each) for each in args if isinstance(each, Tensor)), None)
        if data is None or not _is_layer(module):
            return
        dtypes = [data.dtype] if data.requires_grad else []
        if torch.amp.is_autocast_available(kind := data.device.type):
            dtypes += [torch.get_autocast_dtype(kind)] if torch.is_autocast_enabled(kind) else []
        self._reading.dtypes |= set(map(dtype_name, dtypes))
        if data.is_leaf and data.layout is torch.strided and not data.is_meta:
            sketch = sketch_of(Shard(data.detach(), (), torch.clone), (FEW_BUCKETS,), FEW_BUCKETS)
            self._inputs += sketch

    def backward_starting(self, losses: Sequence[Tensor]) -> None:
        reading = self._reading
        self._count += 1
        self._loss += sum(float(local_of(loss.detach()).sum().real) for loss in losses)
        nodes = [node for loss in losses if loss.numel() == 1 for node in reductions_in(loss)]
        reading.loss_is_mean, reading.loss_scale = bool(nodes) and all(map(is_mean, nodes)), 0.0
        reading.loss_adds_up_rows = bool(nodes) and all(map(adds_up_rows, nodes))
        for node in nodes:
            node.register_prehook(self._note_scale)

    def as_step(self, site: Site, rate: float | None) -> Step:
        count = max(self._count, 1)  # `torch.autograd.grad` is not counted.
        return Step(site, self._count, self._inputs / count, self._loss / count, rate)

    def _note_scale(self, gradients: Sequence[Tensor | None]) -> None:
        given = [local_of(each.detach()) for each in gradients if each is not None]
        self._reading.loss_scale += sum(float(each.abs().sum()) for each in given)


def _is_layer(module: torch.nn.Module) -> bool:
    """While FSDP1 runs a layer, its weight is a plain tensor. A loss may have class weights."""
    weight = vars(module).get("weight")
    has_weights = next(module.parameters(recurse=False), weight) is not None
    return has_weights and not any(True for _ in module.children())
