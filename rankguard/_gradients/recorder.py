"""Inside the command's processes: carries out a trial, and stops the program at its first steps."""

from __future__ import annotations

import os
import signal
import time
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from threading import get_ident, main_thread
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from rankguard._base.text import short_site
from rankguard._gradients import models
from rankguard._gradients.batches import Batches
from rankguard._gradients.calls import note_call
from rankguard._gradients.measure import add_gradients, add_weights
from rankguard._gradients.passes import Passes
from rankguard._gradients.preparation import set_weights, switch_off_dropout
from rankguard._gradients.randomness import Randomness
from rankguard._gradients.reading import Reading, save_reading
from rankguard._gradients.trial import FIRST, Trial
from rankguard._hooks.backward import is_running_backward
from rankguard._hooks.loaders import Draw, intercept_draws, unpack
from rankguard._hooks.optimizers import is_in_outermost_step
from rankguard._hooks.patches import Patches
from rankguard._hooks.runtime import no_torch_modes
from rankguard._hooks.sites import find_site
from rankguard._hooks.switches import switch_off_clipping, switch_off_compiling, switch_off_freezing
from rankguard._hooks.writes import audit_writes, observe_savers
from rankguard._model.call import Call
from rankguard._model.site import Site
from rankguard._model.taps import backward_taps, call_taps

_MOST_PASSES = 1024  # Before a step.
_MOST_EXTRA_STEPS = 8  # Of one optimizer, while another has yet to step, as a GAN's generator.


def install_recorder(folder: str) -> None:
    Recorder(Path(folder), Trial.load(Path(folder))).install(Patches())


class Recorder:
    """Its own errors are not contained. They fail the run, which then gives no verdict."""

    def __init__(self, folder: Path, trial: Trial) -> None:
        self._folder, self._trial, self._reading = folder, trial, Reading()
        self._randomness = Randomness(trial.seeds)
        self._batches = Batches(folder.parent, trial.is_first, self._reading)
        self._passes = Passes(self._reading)
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()
        self._called: dict[int, None] = {}  # The ids of modules, in order.
        self._steps: Counter[int] = Counter()  # By the id of a tensor that an optimizer holds.
        self._rates: list[tuple[dict[str, Any], Any]] = []
        # The processes and threads that have a trial's batch, weights or gradients.
        self._tainted: set[tuple[int, int]] = set()
        self._passes_since_step = 0
        self._is_prepared = self._is_in_forward = self._has_gradients = self._has_stepped = False

    def install(self, patches: Patches) -> None:
        self._randomness.install(patches)
        switch_off_clipping(patches)
        intercept_draws(patches, self._make_batch)
        observe_savers(patches, self._writing)
        audit_writes(self._writing)
        switch_off_compiling(patches)  # It would take far longer than the one step.
        switch_off_freezing(patches)
        patches.observe(Optimizer, "__init__", self._optimizer_made)
        patches.wrap_export(torch.autograd, "backward", self._running_backward)
        backward_taps.append(self._pass_starting)
        torch.nn.modules.module.register_module_forward_pre_hook(self._module_called)
        register_optimizer_step_pre_hook(self._step_starting)
        register_optimizer_step_post_hook(self._step_ended)
        call_taps.append(self._call_starting)

    def _optimizer_made(self, result: None, optimizer: Optimizer, /, *_: Any, **__: Any) -> None:
        self._optimizers[optimizer], self._is_prepared = None, False

    def _make_batch(self, draw: Draw) -> Any:
        # It may be for the dataset's statistics, or for an evaluation on one rank.
        if not (self._optimizers and torch.is_grad_enabled()):
            return draw.collate(unpack(draw.fetch()))
        if self._reading.own_batch is None and not self._reading.steps:
            self._reading.calls.clear()  # What came before was for setting up.
            self._passes = Passes(self._reading)
        self._taint()
        self._reading.has_noise |= self._is_in_forward and self._randomness.has_drawn()
        samples = self._batches.samples_for(draw, self._trial.batches.get(_rank(), [FIRST]))
        self._rewind()
        batch = draw.collate(samples)
        self._reading.has_noise |= self._randomness.has_drawn()
        self._rewind()
        self._has_gradients = False
        return batch

    def _module_called(self, module: torch.nn.Module, args: Sequence[Any]) -> None:
        self._called[id(module)] = None
        if self._optimizers and not self._is_prepared:
            self._is_prepared, modules, trained = True, models.all_modules(), self._trained()
            switch_off_dropout(modules)
            with no_torch_modes():
                named = models.name_parameters(models.outermost(modules), trained)
                set_weights(named, set(map(id, trained)), self._trial)
            self._taint()
        if self._optimizers and torch.is_grad_enabled() and not is_running_backward():
            self._is_in_forward, self._has_gradients = True, False
            self._current_passes().module_called(module, args)

    def _call_starting(self, call: Call, inputs: Sequence[Tensor]) -> None:
        if self._optimizers:
            note_call(self._reading, call, inputs, self._has_gradients)

    def _pass_starting(self) -> None:
        """Also for `torch.autograd.grad`, which need not be for the parameters."""
        if not is_running_backward():
            self._taint()
            self._passes_since_step += 1
            if self._passes_since_step > _MOST_PASSES:
                self._stop(f"none stepped in {_MOST_PASSES:,} backward passes")

    def _running_backward(self, wrapped: Any, instance: None, args: Any, kwargs: Any) -> Any:
        if is_running_backward():  # It is a checkpoint's.
            return wrapped(*args, **kwargs)
        self._reading.has_noise |= self._randomness.has_drawn()
        losses = args[0] if args else kwargs["tensors"]
        losses = losses if isinstance(losses, list | tuple) else [losses]
        self._current_passes().backward_starting([t for t in losses if isinstance(t, Tensor)])
        result = wrapped(*args, **kwargs)
        self._is_in_forward, self._has_gradients = False, True
        self._rewind()
        return result

    def _rewind(self) -> None:
        self._randomness.rewind(offset=int(_rank() in self._trial.other_noise))

    def _taint(self) -> None:
        self._tainted |= {(os.getpid(), each) for each in (get_ident(), main_thread().ident or 0)}

    def _current_passes(self) -> Passes:
        """Several optimizers may step after one pass, so only the next pass starts afresh."""
        if self._has_stepped:
            self._passes, self._has_stepped = Passes(self._reading), False
        return self._passes

    def _step_starting(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        if not is_in_outermost_step():
            return None
        self._optimizers[optimizer] = None
        self._taint()
        # The weights stay as they are, since a learning rate may rightly depend on the ranks.
        self._rates = [(group, group["lr"]) for group in optimizer.param_groups if group.get("lr")]
        for group, rate in self._rates:
            group["lr"] = rate * 0
        is_sgd = isinstance(optimizer, torch.optim.SGD)
        rate = sum(float(rate) for _, rate in self._rates) if is_sgd else None
        read = partial(self._read, optimizer, find_site(), rate)
        if callable(closure := kwargs.get("closure")):
            return args, kwargs | {"closure": partial(_and_then, closure, read)}
        if len(args) > 1 and callable(args[1]):
            return (args[0], partial(_and_then, args[1], read), *args[2:]), kwargs
        read()
        return None

    def _step_ended(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        for group, rate in self._rates if is_in_outermost_step() else ():
            group["lr"] = rate

    def _read(self, optimizer: Any, site: Site, rate: float | None) -> None:
        # A scaler leaves it to a fused optimizer to unscale the gradients, or to skip the step.
        if getattr(optimizer, "found_inf", False):
            return
        scale = getattr(optimizer, "grad_scale", None)
        reading, trained, own = self._reading, self._trained(), _trained_by(optimizer)
        outermost = models.outermost(modules := models.all_modules())
        with no_torch_modes(), torch.no_grad():
            named = models.name_parameters(outermost, trained, self._called)
            add_weights(reading, named, outermost, set(map(id, trained)))
            step, rounds = (
                self._passes.as_step(site, rate),
                {id(t): self._steps[id(t)] for t in own},
            )
            add_gradients(reading, named, rounds, step, 1.0 if scale is None else float(scale))
        wrappers = [id(each) for each in modules if isinstance(each, DistributedDataParallel)]
        reading.bypasses_ddp = bool(wrappers) and self._called.keys().isdisjoint(wrappers)
        reading.steps += 1
        self._steps.update(rounds.keys())
        self._has_stepped, self._passes_since_step = True, 0
        counts = [self._steps[id(tensor)] for tensor in trained] or [self._trial.steps]
        if min(counts) >= self._trial.steps or max(counts) > self._trial.steps + _MOST_EXTRA_STEPS:
            self._stop("")
        self._save(is_final=False)

    def _trained(self) -> list[Tensor]:
        return [tensor for optimizer in list(self._optimizers) for tensor in _trained_by(optimizer)]

    def _writing(self, path: str) -> None:
        """A checkpoint or a cache would keep what a trial has changed, so the program stops."""
        is_ours = path.startswith(str(self._folder.parent))
        if (os.getpid(), get_ident()) in self._tainted and not is_ours:
            self._stop(
                f"it was about to write {path or 'a file'} at {short_site(find_site().where)}"
            )

    def _save(self, is_final: bool) -> None:
        reading = self._reading
        reading.rank, reading.seeds = _rank(), self._randomness.seeds
        reading.world_size = dist.get_world_size() if dist.is_initialized() else 1
        save_reading(reading, self._folder, is_final)

    def _stop(self, why: str) -> NoReturn:
        """Wait to be killed. To exit would fail the peers, or let a parent process go on."""
        self._reading.why_stopped = why
        self._save(is_final=True)
        while self._folder.exists():
            time.sleep(0.05)
        signal.raise_signal(signal.SIGKILL)
        raise AssertionError


def _rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def _trained_by(optimizer: Optimizer) -> list[Tensor]:
    held = (tensor for group in optimizer.param_groups for tensor in group["params"])
    return [tensor for tensor in held if tensor.requires_grad]


def _and_then(closure: Callable[..., Any], read: Callable[[], None], *args: Any) -> Any:
    """The gradients exist only once a step's closure has run, as under Lightning."""
    loss = closure(*args)
    read()
    return loss
