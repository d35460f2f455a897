"""Digests of a few items of a dataset, field by field. It is to be run in isolation."""

from __future__ import annotations

import dataclasses
import numbers
import os
import random
import sys
from collections.abc import Mapping
from typing import Any

import torch
from xxhash import xxh3_64_digest

from rankguard._digests.host import as_bytes

_PLACES, _MOST_FIELDS = 8, 16

# A field's digest over all the items, and whether it tells each of them from the others.
Field = tuple[bytes, bool]


def digest_fields(dataset: Any, length: int) -> dict[str, Field]:
    """Leaves out a field that does not repeat, as under augmentation, or that shows no order."""
    torch.set_num_threads(1)  # The parent's pool did not come along.
    # Neighbours often share a label, which then does not pass for an item's identity.
    starts = (place * max(length - 2, 0) // (_PLACES - 1) for place in range(_PLACES))
    indices = sorted({index for start in starts for index in (start, start + 1) if index < length})
    first, second = (_read(dataset, indices, seed) for seed in range(2))
    counting = [_digest(index) for index in indices]
    return {
        name: (xxh3_64_digest(b"".join(digests)), len(set(digests)) == len(indices))
        for name, digests in first.items()
        if digests == second.get(name) and len(set(digests)) > 1 and digests != counting
    }


def _read(dataset: Any, indices: list[int], seed: int) -> dict[str, list[bytes]]:
    # With the same seeds on every rank, a random choice that happens to repeat does so on all.
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if (numpy := sys.modules.get("numpy")) is not None:
        numpy.random.seed(seed)
    fields: dict[str, list[bytes]] = {}
    for index in indices:
        for name, value in list(_fields(dataset[index]).items())[:_MOST_FIELDS]:
            fields.setdefault(str(name)[:40], []).append(_digest(value))
    return fields


def _fields(item: Any) -> Mapping[Any, Any]:
    if dataclasses.is_dataclass(item):
        return {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    if isinstance(item, Mapping):
        return dict(sorted(item.items(), key=lambda pair: str(pair[0])))
    is_record = isinstance(item, list) and len(set(map(type, item))) > 1
    return dict(enumerate(item)) if is_record or isinstance(item, tuple) else {"": item}


def _digest(value: Any) -> bytes:
    """Objects of unknown kinds all have the same."""
    if isinstance(value, torch.Tensor) and value.dim() == 0:
        value = value.item()
    if isinstance(value, torch.Tensor):
        data = as_bytes(plain := value.detach().cpu().to_dense().contiguous())
        del plain
    elif isinstance(value, (str, bytes, os.PathLike, numbers.Number)):
        data = ascii(str(value)).encode()
    elif hasattr(value, "tobytes"):  # As arrays and images have.
        has_pointers = getattr(getattr(value, "dtype", None), "hasobject", False)
        data = _digest(value.tolist()) if has_pointers else value.tobytes()
    elif isinstance(value, (list, tuple)):
        data = b"".join(map(_digest, value))
    elif isinstance(value, (set, frozenset)):
        data = b"".join(sorted(map(_digest, value)))
    elif isinstance(value, Mapping) or dataclasses.is_dataclass(value):
        data = b"".join(map(_digest, _fields(value).items()))
    else:
        data = b""
    return xxh3_64_digest(data)
