"""Runs every probe at every size on one group, with one verdict for all its members."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from rankguard._base.signals import is_interruption
from rankguard._base.text import dtype_name, first_few, first_line
from rankguard._doctor.probes import (
    PROBES,
    WORD_BYTES,
    Origin,
    Probe,
    dtypes_for,
    expected_origins,
    run_probe,
)
from rankguard._doctor.results import DoctorReport, Failure, GroupResult, OpResult, Status
from rankguard._hooks import backends
from rankguard._model.call import SCATTER
from rankguard._model.context import holding, unguarded
from rankguard._version import VERSION

_SIZE_STEP = 16
_ALL_DTYPES_UP_TO = 1 << 16  # Above this, the dtypes take turns.
# How torch says that a backend lacks an op. A driver's "... is not supported" is a failure.
_REFUSAL = re.compile(r"(Backend|ProcessGroup).*does not support|no support for")


class _Unsupported(Exception):
    pass


def report_on(
    groups: Iterable[GroupResult], notes: Iterable[str] = (), skipped_gpus: bool = False
) -> DoctorReport:
    nccl = None
    if dist.is_nccl_available():
        with contextlib.suppress(Exception):
            nccl = ".".join(map(str, torch.cuda.nccl.version()[:3]))
    gloo = "as built into torch" if dist.is_gloo_available() else None
    versions = {"rankguard": VERSION, "torch": str(torch.__version__), "gloo": gloo, "nccl": nccl}
    return DoctorReport(versions, tuple(groups), tuple(notes), skipped_gpus)


def examine_group(name: str, group: Any, max_bytes: int) -> list[GroupResult]:
    """One result for each of the group's backends."""
    if not isinstance(max_bytes, int) or max_bytes < 1:
        raise ValueError(f"max_bytes is {max_bytes!r}, but takes a positive integer")
    if dist.get_rank(group) < 0:
        raise ValueError("this rank is not a member of the group that the doctor was given")
    group = dist.group.WORLD if group is None else group
    with holding(unguarded, True), torch.no_grad():
        return [
            _Examination(group, device).run(name, kind, _sizes(max_bytes // group.size()))
            for kind, device in _devices(group).items()
        ]


def _devices(group: Any) -> dict[str, torch.device]:
    devices: dict[str, torch.device] = {}
    for device_type in sorted(backends.device_types_of(group)):
        module = torch.get_device_module(device_type)
        if module.is_available():
            index = "" if device_type == "cpu" else f":{module.current_device()}"
            kind = backends.kind_on(group, device_type)
            devices.setdefault(kind, torch.device(device_type + index))
    return devices or {group.name(): torch.device("cpu")}


def _sizes(most: int) -> tuple[int, ...]:
    most = max(most // WORD_BYTES, 1) * WORD_BYTES
    ladder = (WORD_BYTES * _SIZE_STEP**power for power in range(most.bit_length()))
    return (*(size for size in ladder if size * 2 <= most), most)


class _Examination:
    def __init__(self, process_group: Any, device: torch.device) -> None:
        self._process_group, self._device = process_group, device
        self._group = backends.describe(process_group)
        self._root_moved_from: int | None = None

    def run(self, name: str, backend: str, sizes: tuple[int, ...]) -> GroupResult:
        ops = []
        for probe in PROBES:
            ops.append(self._examine(probe, sizes))
            if ops[-1].error is not None:  # Another call on this group could hang.
                break
        return GroupResult(name, backend, self._group.global_ranks, sizes, tuple(ops))

    def _examine(self, probe: Probe, sizes: tuple[int, ...]) -> OpResult:
        statuses: list[Status] = []
        failure = skipped_because = None
        for step, size in enumerate(sizes):
            try:
                failing = next(
                    (d for d in _dtypes(probe, step, size) if self._fails(probe, size, d)), None
                )
                if failing is not None and failure is None:
                    failure = self._narrow(probe, failing, sizes[step - 1] if step else 0, size)
            except _Unsupported as reason:
                statuses.append("skipped")
                skipped_because = str(reason)
                continue
            except RuntimeError as error:
                if is_interruption(error):
                    raise
                statuses.append("failed")
                statuses += ["skipped"] * (len(sizes) - len(statuses))
                return OpResult(probe.op, tuple(statuses), failure, error=_cause_of(error))
            statuses.append("ok" if failing is None else "failed")
        return OpResult(probe.op, tuple(statuses), failure, skipped_because)

    def _probe(self, probe: Probe, size: int, dtype: torch.dtype) -> list[Origin]:
        if probe.pattern.rooted and size >= (self._root_moved_from or size + 1):
            raise _Unsupported("rank 0 is out of place, so a rooted op would crash or hang")
        try:
            return run_probe(probe, self._process_group, size, dtype, self._device)
        except RuntimeError as error:
            # A backend refuses an op on every rank, before it sends anything.
            if isinstance(error, NotImplementedError) or _REFUSAL.match(first_line(error)):
                raise _Unsupported("the backend does not support it") from error
            raise

    def _fails(self, probe: Probe, size: int, dtype: torch.dtype) -> bool:
        return self._first_witness(probe, self._probe(probe, size, dtype)) is not None

    def _first_witness(self, probe: Probe, origins: list[Origin]) -> int | None:
        rank, size = self._group.rank, self._group.size
        wrong = origins != expected_origins(probe, rank, size)
        first = size - self._largest([(size - rank) * wrong])[0]
        return first if first < size else None

    def _largest(self, values: list[int]) -> list[int]:
        """A maximum comes out the same on a misordering backend."""
        shared = torch.tensor(values, dtype=torch.int64, device=self._device)
        dist.all_reduce(shared, dist.ReduceOp.MAX, self._process_group)
        return shared.tolist()

    def _narrow(self, probe: Probe, dtype: torch.dtype, passing: int, failing: int) -> Failure:
        origins = self._probe(probe, failing, dtype)
        while failing - passing > WORD_BYTES:
            middle = (passing + failing) // (2 * WORD_BYTES) * WORD_BYTES
            seen = self._probe(probe, middle, dtype)
            if self._first_witness(probe, seen) is None:
                passing = middle
            else:
                failing, origins = middle, seen

        group, size = self._group, self._group.size
        witness = self._first_witness(probe, origins) or 0
        expected = expected_origins(probe, witness, size)
        numbers = [0] * len(expected)
        if group.rank == witness:
            numbers = [1 + origin[0] * size + origin[1] if origin else 0 for origin in origins]
        origins = [divmod(n - 1, size) if n else None for n in self._largest(numbers)]
        if probe.op == "all_gather" and origins[0] != expected[0]:
            self._root_moved_from = failing

        side = 1 if probe.pattern is SCATTER or probe.pattern.reduces else 0
        ranks = tuple(origin[side] if origin else None for origin in origins)
        wrong = [slot for slot, origin in enumerate(origins) if origin != expected[slot]]
        detail = first_few(wrong, lambda slot: self._describe(probe, slot, origins[slot]))
        return Failure(
            failing,
            passing or None,
            dtype_name(dtype),
            group.global_ranks[witness],
            detail or "the failure did not repeat",
            ranks,
            tuple(None if rank is None else group.global_ranks[rank] for rank in ranks),
        )

    def _describe(self, probe: Probe, slot: int, origin: Origin) -> str:
        if origin is None:
            return f"slot {slot} holds bytes that no rank sent"
        sender, receiver = map(self._group.describe, origin)
        if probe.pattern.reduces:
            return f"the output holds the sum meant for {receiver}"
        to_whom = f" to {receiver}" if probe.pattern.dealt else ""
        return f"slot {slot} holds what {sender} sent{to_whom}"


def _cause_of(error: RuntimeError) -> str:
    """NCCL gives the cause on its last line, and torch may add a C++ stack."""
    return " ".join(str(error).partition("Exception raised from")[0].split())[:1000]


def _dtypes(probe: Probe, step: int, size: int) -> Iterator[torch.dtype]:
    dtypes = dtypes_for(probe)
    yield from dtypes if size <= _ALL_DTYPES_UP_TO else [dtypes[step % len(dtypes)]]
