"""Reads a call's tensors into digests or samples: at once on the host, later from a device.

A reading's *form* is all that decides which kernels it runs. The first reading of a form loads
them, so it is made only while no call may be running. See `traffic.py`.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any

import torch

from rankguard._digests.device import device_digests, digester_for, takes_one_kernel
from rankguard._digests.host import as_bytes, host_digests
from rankguard._digests.pinned import pinned_ring
from rankguard._model import reasons
from rankguard._model.call import Chunks, Parts, Unreadable, tensors_of
from rankguard._record import values
from rankguard._record.downloads import PinnedDownload
from rankguard._record.record import Reading
from rankguard._record.samples import take_samples
from rankguard._record.traffic import loading_may_wait, traffic

VALUES = "values"  # The one form of all that `values.py` computes.
_MOST_FORMS = 1 << 14
_USUAL_DTYPES = torch.float32, torch.bfloat16, torch.float16
_ALIGNMENT = 32  # Torch chooses among vectorised kernels by an address's remainder.

_loaded: dict[torch.device, set[Hashable]] = {}  # The forms, for each device that is prepared.
_preparing = threading.RLock()


def read_digests(parts: Parts, on_device: bool) -> Reading:
    """Like all readings, it raises `Unreadable` if it cannot be made now."""
    if not on_device:
        return host_digests(parts)
    device = parts[0].tensors[0].device
    return download(device, partial(_digest_form, parts), partial(device_digests, parts))


def read_samples(parts: Parts, chunks: range, on_device: bool) -> Reading:
    if not on_device:
        return as_bytes(take_samples(parts, chunks).cpu())
    form = partial(_sample_form, parts, chunks)
    return download(parts[0].tensors[0].device, form, partial(take_samples, parts, chunks))


def download(
    device: torch.device, form_of: Callable[[], Hashable], compute: Callable[[], torch.Tensor]
) -> Reading:
    if not prepare_device(device):
        raise Unreadable(reasons.DEVICE_BUSY)
    if not loading_may_wait(device) or (form := form_of()) in _loaded[device]:
        return PinnedDownload(device, compute)
    if len(_loaded[device]) >= _MOST_FORMS or not traffic.is_quiet():
        raise Unreadable(reasons.DEVICE_BUSY)
    reading = PinnedDownload(device, compute)
    _loaded[device].add(form)
    return reading


def prepare_output(parts: Parts, is_sampled: bool) -> None:
    """Before a launch: load what will read the output, since the call is running by then."""
    device = parts[0].tensors[0].device
    if loading_may_wait(device) and device in _loaded:
        form = _sample_form(parts, range(1)) if is_sampled else _digest_form(parts)
        if form not in _loaded[device]:
            with contextlib.suppress(Unreadable):
                read_samples(parts, range(1), True) if is_sampled else read_digests(parts, True)


def prepare_device(device: torch.device) -> bool:
    """Allocate the pinned memory and load the usual kernels, if that is safe. Returns whether done.

    It is best called before the first call on the device.
    """
    if device not in _loaded:
        with _preparing:  # No other thread may launch a call meanwhile.
            if device not in _loaded and may_load_kernels(device):
                _loaded[device] = _load_usual_kernels(device)
    return device in _loaded


def _load_usual_kernels(device: torch.device) -> set[Hashable]:
    pinned_ring(device)
    digester_for(device)
    values.load_kernels(device)
    forms: set[Hashable] = {VALUES}
    for dtype in _USUAL_DTYPES:
        parts = [Chunks([torch.zeros(64, dtype=dtype, device=device)], ((32,),) * 2, True, True)]
        device_digests([*parts, *parts])
        for rows in (range(1), range(2)):
            take_samples(parts, rows)
        forms |= {_digest_form(parts), _sample_form(parts, range(1))}
    return forms


def may_load_kernels(device: torch.device) -> bool:
    return not loading_may_wait(device) or traffic.is_quiet()


def current_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).current_stream(device)


def layouts_of(tensors: Iterable[torch.Tensor]) -> Hashable:
    return tuple((t.dtype, t.shape, t.stride(), t.data_ptr() % _ALIGNMENT) for t in tensors)


def _digest_form(parts: Parts) -> Hashable:
    if all(map(takes_one_kernel, parts)):
        return "Triton"
    return hash(("digest", layouts_of(tensors_of(parts)), *[chunks.shapes for chunks in parts]))


def _sample_form(parts: Parts, rows: range) -> Hashable:
    first = parts[0].tensors[0]
    if len(parts) == 1 and parts[0].packed and first.numel():
        return "samples", first.dtype
    return hash(("samples", layouts_of(tensors_of(parts)), len(rows)))
