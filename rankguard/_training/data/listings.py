"""A dataset's lists of names, as of its files. They are read without running its code."""

from __future__ import annotations

from pathlib import PurePath
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest

_MOST_NAMES, _MOST_LISTS = 1 << 20, 8


class Listing(NamedTuple):
    names: int  # A hash that does not depend on their order.
    order: int


def listings_of(dataset: Any, length: int) -> dict[str, tuple[int, int]]:
    """By attribute, those with a name for each item. It may be the first in a tuple."""
    attributes = {"": dataset} if type(dataset) is list else getattr(dataset, "__dict__", {})
    found: dict[str, tuple[int, int]] = {}
    for attribute, entries in list(attributes.items()) if length <= _MOST_NAMES else ():
        if type(entries) in (list, tuple) and len(entries) == length and len(found) < _MOST_LISTS:
            hashes = [_hash(entry) for entry in entries] if length and _hash(entries[0]) else []
            if hashes and all(hashes):
                found[str(attribute)] = sum(hashes) % (1 << 64), hash(tuple(hashes))
    return found


def _hash(entry: object) -> int:
    """0 for anything but a name."""
    name = entry[0] if type(entry) is tuple and entry else entry
    is_name = type(name) is str or issubclass(type(name), PurePath)
    return xxh3_64_intdigest(str(name).encode(errors="surrogatepass")) if is_name else 0
