"""The events that interception produces."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from rankguard._hooks.frameworks.wrapper import Wrapper
from rankguard._hooks.launch import Launch
from rankguard._hooks.launchers import Statuses
from rankguard._hooks.patches import Patches
from rankguard._model.call import Call, LayOut
from rankguard._model.site import Site

# What the listener has noted of a graph's calls during its capture.
Captured = dict[Any, Any]


class CallListener(Protocol):
    @property
    def watching(self) -> bool:
        """Whether a wait or a write could matter now. If not, they are skipped, for speed."""

    def collective(self, call: Call, lay_out: LayOut, launch: Launch) -> None: ...

    def collective_without_slots(
        self, call: Call, tensors: Sequence[torch.Tensor], launch: Launch
    ) -> None: ...

    def message(self, call: Call, tensors: Sequence[torch.Tensor], launch: Launch) -> None:
        """A send or a receive."""

    def passed_through(self, op: str, process_group: Any, site: Site, reason: str) -> None: ...

    def raw_collective(self, call: Call, backend: Any, launch: Launch) -> None:
        """The program calls a backend itself. Its peers may make that call through the group."""

    def raw_message(self, backend: Any) -> None:
        """Likewise for a send or a receive."""

    def missed_call(self, op: str | None) -> None:
        """A call may have been launched without the listener's knowledge. `op` is for counting."""

    def lost_contact(self) -> None:
        """A call has failed, for lack of a peer or of time. The program is about to learn that."""

    def wait_starting(self, thread: int) -> None: ...

    def wait_ended(self, thread: int, since: float) -> None: ...

    def backward_ended(self, error: BaseException | None) -> None:
        """For the outermost pass, with its exception if it has one."""

    def completed(self, work: Any, waited: bool, with_timeout: bool = False) -> None: ...

    def window_closed(self, work: Any) -> None:
        """The calls of a coalescing window have started, under one Work or under none."""

    def lost(self, work: Any, reason: str) -> None: ...

    def tensors_waited(self, tensors: Sequence[torch.Tensor]) -> None: ...

    def device_synchronized(self) -> None: ...

    def graph_replayed(self, captured: Captured | None) -> None:
        """`captured` is None if the graph's capture was not seen."""


class GroupListener(Protocol):
    def job_starting(self, store: Any, rank: int, size: int) -> None: ...

    def store_connecting(
        self, host: str, port: int, rank: int, size: int
    ) -> Callable[[bool], None]:
        """Returns what to call when that is over, with whether there is a store."""

    def meeting_starting(self, name: str, ranks: Sequence[int], timeout: float) -> None:
        """A group is about to be made, for which its backend may wait for all the members."""

    def meeting_ended(self, error: BaseException | None) -> None: ...

    def job_shrunk(self, process_group: Any) -> None:
        """The job has ended, and its survivors go on in this default group, with new ranks."""

    def group_created(self, process_group: Any, global_ranks: Sequence[int]) -> None: ...

    def second_world_created(self, process_group: Any) -> None:
        """The group has a store of its own, and its ranks are not this job's."""

    def timeout_changed(self) -> None: ...

    def timeouts_extended(self, seconds: float) -> None: ...

    def group_named(self, name: object) -> Any | None: ...

    def group_ending(self, process_group: Any | None, may_raise: bool) -> None:
        """`None` stands for the whole job."""

    def exit_called(self, status: int, is_final: bool) -> None:
        """`is_final` for `os._exit`, which cannot be caught, and runs no exit handler."""

    def stopping_workers(self, statuses: Statuses, is_for_a_failure: bool) -> None:
        """This process is a launcher, and is about to stop its workers."""

    def ranks_requested(
        self, op: str, process_group: Any, asked: Sequence[int], site: Site
    ) -> None: ...

    def mesh_created(self, dimensions: Sequence[tuple[str, Any, list[int]]], site: Site) -> None:
        """Each dimension comes as its name, its group, and this rank's row of the mesh."""


class TrainingListener(Protocol):
    def install(self, patches: Patches) -> None:
        """Put in place the hooks that need none of torch's private API."""

    def optimizer_made(self, optimizer: Any, modules: Sequence[torch.nn.Module]) -> None:
        """`modules` are those whose parameters it was seen to be given."""

    def step_starting(self, optimizer: Any) -> None:
        """Only for the outermost step, where one optimizer's calls another's."""

    def step_ended(self, optimizer: Any) -> None: ...

    def wrapped(self, wrapper: Wrapper) -> None:
        """It need not be told of a wrapper that cannot train without its forward pass."""

    def forward_seen(self, wrapper: Wrapper, inputs: Any) -> None:
        """`inputs` holds its arguments, on the device to which the wrapper has moved them."""

    def gradients_zeroed(self) -> None: ...

    def state_loaded(self, module: torch.nn.Module) -> None: ...
