"""Digests of a few items of a dataset, field by field. It is to be run in isolation."""

from __future__ import annotations

import dataclasses
import numbers
import os
import random
import sys
from collections.abc import Mapping, Sized
from typing import Any, NamedTuple

import torch
from xxhash import xxh3_64_digest

from rankguard._digests.host import as_bytes

_PLACES, _MOST_FIELDS = 8, 16


class Field(NamedTuple):
    digest: bytes  # Over all the items.
    is_identity: bool  # It tells each of them from the others.
    is_text: bool


def digest_fields(dataset: Any, length: int) -> dict[str, tuple[Any, ...]]:
    """Leaves out a field that does not repeat, as under augmentation, or that shows no order."""
    torch.set_num_threads(1)  # The parent's pool did not come along.
    # Neighbours often share a label, which then does not pass for an item's identity.
    starts = (place * max(length - 2, 0) // (_PLACES - 1) for place in range(_PLACES))
    indices = sorted({index for start in starts for index in (start, start + 1) if index < length})
    first, second = (_read(dataset, indices, seed) for seed in range(2))
    digests = {name: list(map(_digest, values)) for name, values in first.items()}
    return {
        name: tuple(
            Field(
                xxh3_64_digest(b"".join(digests[name])),
                len(set(digests[name])) == len(indices),
                isinstance(values[0], (str, os.PathLike)),
            )
        )
        for name, values in first.items()
        if digests[name] == list(map(_digest, second.get(name, ())))
        and len(set(digests[name])) > 1
        and not _counts(values, indices)
    }


def _counts(values: list[Any], indices: list[int]) -> bool:
    """Whether a field is only the index, as `image_id` often is, perhaps from another start."""
    is_whole = all(type(value) is int for value in values)
    return is_whole and len({v - index for v, index in zip(values, indices, strict=False)}) == 1


def _read(dataset: Any, indices: list[int], seed: int) -> dict[str, list[Any]]:
    # With the same seeds on every rank, a random choice that happens to repeat does so on all.
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if (numpy := sys.modules.get("numpy")) is not None:
        numpy.random.seed(seed)
    fields: dict[str, list[Any]] = {}
    for index in indices:
        for name, value in list(_fields(dataset[index]).items())[:_MOST_FIELDS]:
            fields.setdefault(str(name)[:40], []).append(_kept(value))
    return fields


def _kept(value: Any) -> Any:
    """A dataset may use one buffer for every item, so all but the smallest are digested at once."""
    if getattr(value, "shape", None) in ((), (1,)) and hasattr(value, "item"):
        value = value.item()
    return value if isinstance(value, (str, os.PathLike, numbers.Number)) else _digest(value)


def _fields(item: Any) -> Mapping[Any, Any]:
    if dataclasses.is_dataclass(item):
        return {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    if hasattr(item, "__dict__") and not (isinstance(item, Sized) or hasattr(item, "tobytes")):
        item = vars(item)
    if isinstance(item, Mapping):
        return dict(sorted(item.items(), key=lambda pair: str(pair[0])))
    is_record = isinstance(item, list) and len(set(map(type, item))) > 1
    return dict(enumerate(item)) if is_record or isinstance(item, tuple) else {"": item}


def _digest(value: Any) -> bytes:
    """Objects of unknown kinds all have the same."""
    if isinstance(value, torch.Tensor):
        data = as_bytes(value.detach().cpu().to_dense().contiguous())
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
