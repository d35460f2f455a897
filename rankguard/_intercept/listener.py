"""The events that interception produces."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

import torch

from rankguard._call import Call, LayOut
from rankguard._intercept.launch import Launch
from rankguard._site import Site


class CallListener(Protocol):
    @property
    def watching(self) -> bool:
        """Whether a wait or a write could matter now. If not, they are skipped, for speed."""

    def collective(self, call: Call, lay_out: LayOut, launch: Launch) -> None: ...

    def barrier(self, call: Call, launch: Launch) -> None: ...

    def write(self, tensors: Sequence[torch.Tensor], process_group: Any, work: Any) -> None:
        """A call that we do not check has started to write `tensors`.

        A receive comes with no group, because it does not run in order with the collectives.
        """

    def passed_through(self, op: str, process_group: Any, site: Site, reason: str) -> None: ...

    def raw_collective(self, backend: Any, launch: Launch) -> None:
        """The program calls a backend itself. Its peers may make that call through the group."""

    def missed_call(self) -> None:
        """A call may have been launched without the listener's knowledge."""

    def completed(self, work: Any, waited: bool) -> None: ...

    def lost(self, work: Any, reason: str) -> None: ...

    def tensors_waited(self, tensors: Sequence[torch.Tensor]) -> None: ...

    def device_synchronized(self) -> None: ...


class GroupListener(Protocol):
    def job_starting(self, store: Any, rank: int, size: int) -> None: ...

    def group_created(self, process_group: Any, global_ranks: Sequence[int]) -> None: ...

    def second_world_created(self, process_group: Any) -> None:
        """The group has a store of its own, and its ranks are not this job's."""

    def group_named(self, name: object) -> Any | None: ...

    def group_ending(self, process_group: Any | None, may_raise: bool) -> None:
        """`None` stands for the whole job."""

    def ranks_requested(
        self, op: str, process_group: Any, asked: Sequence[int], site: Site
    ) -> None: ...

    def mesh_created(self, dimensions: Sequence[tuple[str, Any, list[int]]], site: Site) -> None:
        """Each dimension comes as its name, its group, and this rank's row of the mesh."""
