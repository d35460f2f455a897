"""A broadcast's receivers do not hold the root's values."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from rankguard._checks.evidence import Comparison
from rankguard._deep.watched import Check, Ending, Watched
from rankguard._exchange.check import LATER, Skip
from rankguard._model import reasons
from rankguard._model.call import BROADCAST
from rankguard._model.finding import Problem
from rankguard._record.record import Reading, peek
from rankguard._report.call_table import rank_list


class _Held(NamedTuple):
    digest: bytes
    kind: tuple[object, ...]  # Digests of different kinds cannot be compared.
    is_root: bool
    is_contiguous: bool


def check_broadcast(watched: Watched) -> Check:
    call, tensors = watched.call, [*watched.inputs, *watched.outputs]
    if call.route.pattern is not BROADCAST or len(tensors) != 1:
        return
    if not (watched.has_handle or call.site.functional) or not watched.is_settled:
        return
    is_root, tensor = bool(watched.inputs), tensors.pop()
    kind = call.route.root, tensor.nbytes, tensor.dtype is torch.bool, watched.call.on_device
    held = _Held(b"", kind, is_root, tensor.is_contiguous())
    readings: list[Reading | None] = [watched.digest(tensor)] if is_root else []
    # An alias is safe from a later `t_()` or `.data =`. A functional call holds no tensor.
    aliases = [] if is_root or not watched.has_handle else [tensor.detach()]
    del tensor
    yield
    is_coming = is_root or call.blocking
    evidence = watched.submit(COMPARISON, partial(_read, held, readings), _problem, is_coming)
    if not is_root:
        try:
            if (yield) is Ending.AWAITED and not watched.is_disturbed:
                readings.append(watched.digest((aliases or watched.outputs)[0]))
        finally:
            readings.append(None)
            evidence.is_coming = True


def _read(held: _Held, readings: list[Reading | None]) -> object:
    if readings and readings[0] is None:
        return None
    digest = peek(readings[0]) if readings else None
    return LATER if digest is None else tuple(held._replace(digest=digest))


def _compare(values: Mapping[int, Any]) -> dict[int, Any]:
    tensors = {rank: _Held(*value) for rank, value in values.items()}
    root = next((rank for rank, held in tensors.items() if held.is_root), None)
    if root is None:
        return dict.fromkeys(values, Skip(reasons.PEER_HAS_NO_VALUE))
    sent = tensors[root]
    alike = {rank: held for rank, held in tensors.items() if held.kind == sent.kind}
    wrong = [rank for rank, held in alike.items() if held.digest != sent.digest]
    strided = [rank for rank in (root, *wrong) if not tensors[rank].is_contiguous]
    results: dict[int, Any] = dict.fromkeys(tensors.keys() - alike, Skip(reasons.UNLIKE_DIGESTS))
    if wrong:
        results |= dict.fromkeys(wrong, (root, rank_list(wrong), strided and rank_list(strided)))
    return results


def _problem(result: tuple[int, str, str]) -> Problem:
    root, wrong, strided = result
    detail = f"the values on {wrong} are not those that rank {root} sent"
    if strided:
        detail += f"; the tensor is not contiguous on {strided}"
        remedy = (
            "The backend ignores strides. Broadcast a `.contiguous()` tensor, and copy it back."
        )
    else:
        remedy = (
            "Look for a write to the tensor between the call and its `wait()`. If there is none,"
            " the backend delivered wrong data."
        )
    return Problem("content_mismatch", "error", detail, remedy)


COMPARISON = Comparison("broadcasts", _compare, needs_all_ranks=False)
