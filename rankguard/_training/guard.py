"""Receives the events of a training loop, and hands each to the checks that need it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch.utils.data import DataLoader

from rankguard._checks.evidence import count_skip
from rankguard._hooks.backward import context_of_call, is_running_backward
from rankguard._hooks.devices import capturing_anywhere
from rankguard._hooks.frameworks.dtensor import local_of
from rankguard._hooks.frameworks.wrapper import Wrapper
from rankguard._hooks.patches import Patches
from rankguard._hooks.runtime import no_torch_modes
from rankguard._hooks.sites import find_site
from rankguard._logging.internal_errors import log_internal_errors
from rankguard._model import reasons
from rankguard._model.call import Call, LayOut
from rankguard._model.context import unguarded
from rankguard._model.finding import Problem
from rankguard._model.site import UNKNOWN_SITE, Site
from rankguard._model.taps import backward_taps
from rankguard._record.downloads import finish_downloads
from rankguard._record.group import GroupState
from rankguard._report.ledger import BATCHES, WEIGHTS
from rankguard._report.reporter import reporter
from rankguard._training.data.batches import Batches
from rankguard._training.data.datasets import Samplers
from rankguard._training.data.epochs import Epochs
from rankguard._training.data.inputs import inputs_in
from rankguard._training.data.loaders import Loaders
from rankguard._training.data.positions import Positions
from rankguard._training.job import Job
from rankguard._training.non_finite.watch import NonFinite
from rankguard._training.steps import Steps
from rankguard._training.traffic import Traffic, is_of_interest
from rankguard._training.weights.replicas import Replicas

T = TypeVar("T")

_LAST_STEPS_SECONDS = 1.0


class _Checks:
    """One job's."""

    def __init__(self, job: Job) -> None:
        assert job.outcomes is not None
        self.job, self.traffic = job, Traffic()
        self.replicas = Replicas(job, self.traffic)
        self.non_finite = NonFinite(job.outcomes)
        self.loaders, self.epochs = Loaders(), Epochs(self._warn_of_epoch)
        self.batches: dict[GroupState, Batches] = {}
        self.positions: dict[GroupState, Positions] = {}
        self.data_groups: WeakKeyDictionary[Wrapper, list[GroupState]] = WeakKeyDictionary()
        self.step_site = UNKNOWN_SITE
        self.has_stepped = self.has_run_a_wrapper = False

    def _warn_of_epoch(self, problem: Problem, site: Site) -> None:
        if (world := self.job.checked_state(None, "cpu")) is not None:
            place = "DistributedSampler", site, world.group, context_of_call()
            reporter.report(reporter.finding_for(problem, *place), site)


class TrainingGuard:
    """The `TrainingListener`. Until a job of several ranks trains, it only counts steps."""

    def __init__(self, job: Callable[[], Job]) -> None:
        self._job = job
        self._steps = Steps()
        self._samplers = Samplers(lambda: job().checked_state(None, "cpu"))
        self._checks: _Checks | None = None
        self.is_training = False  # If not, it need not be told of collectives.

    def install(self, patches: Patches) -> None:
        """The hooks that need none of torch's private API."""
        self._samplers.install(patches)
        patches.wrap(DataLoader, "__iter__", self._loading)
        backward_taps.append(self._backward_starting)
        patches.on_undo(partial(backward_taps.remove, self._backward_starting))

    def forked(self) -> None:
        self._steps, self._checks, self.is_training = Steps(), None, False

    def optimizer_made(self, optimizer: Any, modules: Sequence[torch.nn.Module]) -> None:
        self._steps.optimizer_made(optimizer)
        self._job().note_step(self._steps.taken, has_ended=False)
        if checks := self._start():
            checks.replicas.optimizer_made(optimizer, modules)
            checks.epochs.start_over()

    def wrapped(self, wrapper: Wrapper) -> None:
        if not (checks := self._start()):
            return
        with no_torch_modes():
            checks.replicas.wrapped(wrapper)
            devices = (local_of(each).device.type for each in wrapper.module().parameters())
            device_type = next(devices, "cpu")
        states = [checks.job.checked_state(group, device_type) for group in wrapper.data_groups()]
        checks.data_groups[wrapper] = [state for state in states if state is not None]

    def forward_seen(self, wrapper: Wrapper, arguments: Any) -> None:
        if wrapper.needs_forward:
            self._job().forward_starting()
        if not (torch.is_grad_enabled() and (checks := self._start())):
            return
        if wrapper not in checks.data_groups:
            self.wrapped(wrapper)
        checks.has_run_a_wrapper = True
        checks.traffic.forward_seen()
        checks.replicas.forward_seen(wrapper)
        with no_torch_modes():
            inputs = inputs_in(arguments)
            if inputs.tensors and capturing_anywhere(inputs.tensors[0].device.type):
                return
            if not checks.non_finite.history.is_done:
                checks.non_finite.see_inputs(inputs.tensors, inputs.is_all)
            for state in checks.data_groups[wrapper]:
                if state.backend is not None:
                    if state not in checks.batches:
                        checks.batches = _of_live_groups(checks.batches) | {state: Batches(state)}
                    checks.batches[state].forward_seen(inputs)

    def call_starting(
        self, call: Call, state: GroupState, tensors: LayOut | Sequence[torch.Tensor]
    ) -> None:
        checks = self._checks
        if checks is None or not is_of_interest(call):
            return
        if state.backend is None or state.group.size == 1 or unguarded.get():
            return
        with log_internal_errors, no_torch_modes():
            gradients = checks.traffic.gradients_in(call, state, tensors)
            if not gradients or capturing_anywhere(call.device_type):
                return
            if not checks.non_finite.history.is_done:
                checks.non_finite.see_gradients(gradients, state)
            if (batches := checks.batches.get(state)) is not None:
                batches.reduction_starting(gradients, checks.traffic.is_model_parallel)
            if state not in checks.positions:
                checks.positions = _of_live_groups(checks.positions) | {state: Positions(state)}
            checks.positions[state].reduction_starting(checks.loaders.position, self._steps.taken)

    def gradients_zeroed(self) -> None:
        if self._checks is not None:
            self._checks.non_finite.gradients_zeroed()

    def state_loaded(self, module: torch.nn.Module) -> None:
        if self._checks is not None:
            self._checks.replicas.state_loaded(module, self._steps.taken)

    def step_starting(self, optimizer: Any) -> None:
        if checks := self._start():
            checks.has_stepped, checks.step_site = True, find_site()
            with no_torch_modes():
                if capturing_anywhere(_device_type_of(optimizer)):
                    count_skip(WEIGHTS, reasons.GRAPH_CAPTURE)
                else:
                    checks.non_finite.choose_probes(optimizer)
                    checks.replicas.step_starting(optimizer, self._steps.taken, checks.step_site)

    def step_ended(self, optimizer: Any) -> None:
        try:
            if (checks := self._checks) is not None:
                with no_torch_modes():
                    self._check_step(checks, optimizer)
        finally:
            before = self._steps.taken
            self._steps.step_ended(optimizer)
            self._job().note_step(self._steps.taken, has_ended=self._steps.taken > before)

    def conclude(self) -> None:
        """Make the findings that only wait for more detail."""
        if self._checks is not None:
            self._checks.replicas.conclude(is_the_end=False)

    def job_ending(self) -> None:
        """Before the last verdicts are asked for."""
        if self._checks is not None:
            finish_downloads(_LAST_STEPS_SECONDS)  # The last steps' samples may be on a device.
            self._checks.replicas.job_ending()

    def job_ended(self, job_goes_on: bool) -> None:
        """After the last verdicts have come."""
        checks, self._checks, self.is_training = self._checks, None, False
        if checks is None:
            return
        checks.replicas.conclude(is_the_end=not job_goes_on)
        if checks.has_run_a_wrapper and checks.traffic.passes and not checks.has_stepped:
            count_skip(WEIGHTS, reasons.NO_STEP)
        has_trained = checks.has_stepped or (checks.has_run_a_wrapper and checks.traffic.passes)
        if has_trained and not reporter.ledger.tally_of_check(BATCHES).seen:
            has_wrapper = checks.has_run_a_wrapper
            count_skip(BATCHES, reasons.TOO_FEW_STEPS if has_wrapper else reasons.NO_WRAPPER)

    def _check_step(self, checks: _Checks, optimizer: Any) -> None:
        device_type = _device_type_of(optimizer)
        if not capturing_anywhere(device_type):
            checks.replicas.step_ended(optimizer)
            world = checks.job.checked_state(None, device_type)
            if world is not None and not checks.non_finite.history.is_done:
                checks.non_finite.step_ended(optimizer, world, self._steps.taken, checks.step_site)
        checks.traffic.step_ended()
        checks.loaders.step_ended(optimizer)

    def _start(self) -> _Checks | None:
        if self._checks is None and (job := self._job()).outcomes and job.world_size > 1:
            self._checks, self.is_training = _Checks(job), True
        return self._checks

    def _loading(self, wrapped: Any, loader: Any, args: Any, kwargs: Any) -> Any:
        with log_internal_errors:
            self._samplers.loader_starting(loader)
        iterator = wrapped(*args, **kwargs)
        with log_internal_errors:
            if checks := self._start():
                checks.loaders.pass_started(iterator, checks.epochs.watcher_for(loader))
        return iterator

    def _backward_starting(self) -> None:
        if (checks := self._checks) is not None and not is_running_backward():
            with log_internal_errors, no_torch_modes():
                checks.traffic.backward_starting()
                checks.loaders.backward_starting()
                checks.non_finite.backward_starting()


def _of_live_groups(by_group: dict[GroupState, T]) -> dict[GroupState, T]:
    return {state: each for state, each in by_group.items() if state.backend is not None}


def _device_type_of(optimizer: Any) -> str:
    parameters = (each for group in optimizer.param_groups for each in group["params"])
    return next((str(each.device.type) for each in parameters), "cpu")
