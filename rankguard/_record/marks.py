"""How far a device has come among its calls, as a thread can see with no call to the device.

The stream is told to set a word in pinned memory before a call, and another after the wait for it.
"""

from __future__ import annotations

from collections import deque
from functools import cache
from time import monotonic
from typing import NamedTuple

import torch

from rankguard._base.token_bucket import TokenBucket
from rankguard._digests.host import memory_of
from rankguard._hooks.devices import capturing_anywhere
from rankguard._hooks.runtime import no_torch_modes
from rankguard._model.call import Call
from rankguard._model.description import Description, DeviceWait, Launched
from rankguard._model.site import Site
from rankguard._record.group import GroupState
from rankguard._record.readings import may_load_kernels

_WORDS = 1024
# A mark holds up its stream for some microseconds, so a job with very many calls gets fewer.
_MARKS_PER_SECOND, _LARGEST_BURST = 200, 800


class _Call(NamedTuple):
    key: str
    group: str
    number: int
    op: str
    pattern: str
    site: Site


class _Mark(NamedTuple):
    serial: int
    call: _Call
    is_before: bool  # It comes before its call, and straight after the mark that precedes it.
    is_exact: bool  # No mark was left out just before it.


class _Words(NamedTuple):
    one: torch.Tensor
    each: tuple[torch.Tensor, ...]
    memory: memoryview


class Marks:
    """One thread of the program sets them, and any thread may read them."""

    def __init__(self) -> None:
        self._device: torch.device | None = None
        self._words: _Words | None = None
        self._pending: deque[_Mark] = deque()
        self._serial = 0
        self._latest: _Call | None = None  # Since the last mark after a wait.
        self._has_gap = False  # A mark has been left out since the last one.
        self._allowance = TokenBucket(_MARKS_PER_SECOND, _LARGEST_BURST / _MARKS_PER_SECOND)

    def before(self, call: Call, state: GroupState) -> None:
        """For a collective that is about to be launched on a stream."""
        if self._words is None and not capturing_anywhere(call.device_type):
            with no_torch_modes():
                if may_load_kernels(call.device):
                    self._device, self._words = call.device, _words_for(call.device)
        if call.device != self._device or call.deferred:
            self._has_gap = True
            return
        trace, op = state.trace, call.op
        names = trace.key, state.group.name, trace.launched + 1, op.name, op.pattern.name
        previous, self._latest = self._latest, _Call(*names, call.site)
        if self._has_gap and previous is not None:  # The device may be in an unmarked call.
            self._set(previous, is_before=False)
        self._set(self._latest, is_before=not self._has_gap)

    def leave_gap(self) -> None:
        """The stream may wait for something that has no mark, such as a receive."""
        self._has_gap, self._latest = True, None

    def after_wait(self, is_rare: bool = False) -> None:
        """The stream has been made to wait for the latest call, or for one shortly before it."""
        if self._latest is not None:
            self._set(self._latest, is_before=False, is_free=is_rare)

    def first_pending(self) -> DeviceWait | None:
        """Where the device is, unless it has passed all marks."""
        words = self._words
        for serial, call, is_before, is_exact in list(self._pending) if words else ():
            assert words is not None
            if not words.memory[serial % _WORDS]:
                site = call.site
                described = Description(
                    call.key, call.group, call.op, call.pattern, site.lines, site.via
                )._replace(
                    stack=site.signature.hex(),
                    blocking=True,
                    by_ddp=site.by_ddp,
                    purpose=site.purpose,
                )
                return DeviceWait(Launched(call.number, described), is_before, is_exact, serial)
        return None

    def _set(self, call: _Call, is_before: bool, is_free: bool = False) -> None:
        words, pending, now = self._words, self._pending, monotonic()
        assert words is not None
        while pending and words.memory[pending[0].serial % _WORDS]:
            pending.popleft()
        is_refused = len(pending) == _WORDS or (self._allowance.is_empty(now) and not is_free)
        if is_refused or capturing_anywhere(words.one.device.type):
            self._has_gap = True
            return
        self._allowance.take(1, now)
        is_exact, self._has_gap = not self._has_gap, False
        self._serial = serial = self._serial + 1
        words.memory[serial % _WORDS] = 0
        with no_torch_modes():
            start_copy(words.each[serial % _WORDS], words.one)
        pending.append(_Mark(serial, call, is_before, is_exact))


def start_copy(host: torch.Tensor, one: torch.Tensor) -> None:
    host.copy_(one, non_blocking=True)


@cache
def _words_for(device: torch.device) -> _Words:
    with torch.inference_mode(False):
        host = torch.ones(_WORDS, dtype=torch.int64, device="cpu", pin_memory=device.type != "cpu")
        one = torch.ones(1, dtype=torch.int64, device=device)
        return _Words(one, host.split(1), memory_of(host).cast("B").cast("q"))
