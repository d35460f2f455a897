"""One backend of one group. A group may have two, used from different threads."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from rankguard import _reasons as reasons
from rankguard._call import Group
from rankguard._guard.outbox import Outbox
from rankguard._intercept.backends import gloo_connects_lazily, private_gloo
from rankguard._settings import Settings
from rankguard._tags.agreement import Agreement, Decision
from rankguard._tags.channel import Channel
from rankguard._tags.device_channel import DeviceChannel
from rankguard._tags.host_channel import HostChannel
from rankguard._tags.roster import Roster
from rankguard._text import short_list


class Lane:
    """Undecided, until it has an `outbox` and sends tags, or has a `refusal` and never will."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.kind = ""
        self.sequence = 0
        self.outbox: Outbox | None = None
        self.refusal: str | None = None
        self.reason = reasons.INACTIVE  # What its calls are counted as when it has a refusal.
        self.outvoted = self.has_failed = False
        # Until a lazy gloo has met every rank, a root may be stuck connecting to a late one. A
        # receiver that waited for the root's tag would then wait for that rank too.
        self.connected = True
        # Held from a payload's launch to its tag's, so that threads cannot reorder the two.
        self.launching = threading.RLock()
        self.channel: Channel | None = None
        # Whether tags use the program's communicator, whose calls run in order on a stream.
        self.shares_communicator = False
        self._agreement: Agreement | None = None

    def prepare(self, backend: Any, name: str, roster: Roster, settings: Settings) -> None:
        group, is_gloo = self.group, self.kind == "gloo"
        self._roster, self._batch = roster, settings.batch
        self._agreement = Agreement(roster, name, group.global_ranks)
        self._creation_is_barrier = is_gloo and not gloo_connects_lazily()
        self._opening_blocks = self._creation_is_barrier and not settings.accelerator_path
        self._connect: Callable[[], None] | None = None
        if is_gloo and not settings.accelerator_path:
            self.connected = self._creation_is_barrier
            self.channel = host = HostChannel(group.rank, group.size, settings.batch)
            self._connect = lambda: host.connect(
                private_gloo(backend, roster.store_for(name), group.rank, group.size)
            )
        else:
            self.shares_communicator = True
            self.channel = DeviceChannel(backend, group.rank, group.size, settings.batch)

    @property
    def undecided(self) -> bool:
        return self.outbox is None and self.refusal is None

    def decide_together(self, just_created: bool) -> None:
        """For a point that all members reach: the making of the group, or `enable()`."""
        self._follow(lambda agreed: agreed.at_creation(just_created and self._creation_is_barrier))

    def decide_at_call(self, await_members: Callable[[], bool]) -> None:
        blocks = self._opening_blocks
        self._follow(lambda agreed: agreed.at_call(self.sequence, blocks, await_members))

    def note_all_arrived(self) -> None:
        if self._agreement is not None:
            self._agreement.note_all_arrived()

    def close(self, refusal: str) -> None:
        self.refusal = self.refusal or refusal
        if self.outbox is not None:
            self.outbox.abandon()
        if self.channel is not None:
            self.channel.close()
        self.outbox = self.channel = self._agreement = self._connect = None

    def _follow(self, ask: Callable[[Agreement], Decision]) -> None:
        if self._agreement is None or self.channel is None or not self.undecided:
            return
        try:
            decision = ask(self._agreement)
            if decision == "on":
                if self._connect is not None:
                    self._connect()
                self.outbox = Outbox(self.channel, self._batch)
            elif decision == "off":
                self.outvoted = True
                self.refusal = "some ranks run no guard, or another version or wire settings"
                if absent := self._roster.absent(self.group.global_ranks, limit=8):
                    self.refusal += f" (among them global ranks {short_list(absent)})"
        except RuntimeError as error:  # The store or the network has gone.
            self.close(f"the ranks could not be reached ({str(error).splitlines()[0]})")
