"""Values that the host may have to wait for, because a device is still computing them."""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

import torch

from rankguard._tags.host_digest import memory_of

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Reading(Protocol[T_co]):
    def ready(self) -> bool: ...

    def get(self) -> T_co:
        """Blocks the host unless `ready`."""


class Known(Generic[T]):
    __slots__ = ("_value",)

    def __init__(self, value: T) -> None:
        self._value = value

    def ready(self) -> bool:
        return True

    def get(self) -> T:
        return self._value


class Download(Generic[T]):
    """Copies a tensor to pinned memory, on the current stream, without blocking the host.

    It holds the tensor, so the allocator cannot reuse it under a reader on another stream.
    """

    def __init__(self, tensor: torch.Tensor, decode: Callable[[torch.Tensor], T]) -> None:
        self._tensor, self._decode = tensor, decode
        self._host = host_buffer(tensor.shape, tensor.dtype, tensor.device)
        self._host.copy_(tensor, non_blocking=True)
        self._event = torch.get_device_module(tensor.device).Event()
        self._event.record(current_stream(tensor.device))

    def ready(self) -> bool:
        return bool(self._event.query())

    def get(self) -> T:
        self._event.synchronize()
        return self._decode(self._host)

    def on_device(self) -> torch.Tensor:
        """The tensor, made safe to read on the current stream."""
        self._event.wait(current_stream(self._tensor.device))
        return self._tensor


def host_buffer(shape: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=device.type != "cpu")


def current_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).current_stream(device)


def as_bytes(tensor: torch.Tensor) -> bytes:
    return memory_of(tensor).tobytes()


def as_digests(tensor: torch.Tensor) -> list[int]:
    return list(struct.unpack(f"={tensor.numel()}Q", as_bytes(tensor)))


def as_lists(tensor: torch.Tensor) -> Any:
    return tensor.tolist()
