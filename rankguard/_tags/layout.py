"""A tag's bytes. Its size depends on nothing that may differ between ranks."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import xxhash

from rankguard._call import Parts, Shape
from rankguard._site import SIGNATURE_BYTES

# Raise this with any change to the layout, the digests or the order of exchanges.
WIRE_VERSION = 1

# The sender's and receiver's group ranks, sequence number, flags, call site, form, label, FSDP
# module and digest.
HEADER = struct.Struct(f"<iiII{SIGNATURE_BYTES}s40s24s32sQ")
_FORM = struct.Struct("<Q16s16s")
SEQUENCE_MASK = 0xFFFFFFFF
EVERYONE = -1

PRESENT = 1
UNREADABLE = 2
STRIDED = 4

# After the header, a tag for a dealt chunk lists the sender's digests for this many neighbouring
# receivers. That names the owner of a stray chunk, while traffic stays linear in the group.
_WINDOW = 32


class Tags(NamedTuple):
    """The tags of one call, by field, in the order of their senders."""

    senders: tuple[int, ...]
    receivers: tuple[int, ...]
    sequences: tuple[int, ...]
    flags: tuple[int, ...]
    sites: tuple[bytes, ...]
    forms: tuple[bytes, ...]
    labels: tuple[bytes, ...]
    modules: tuple[bytes, ...]
    digests: tuple[int, ...]
    windows: tuple[bytes, ...]


class Form(NamedTuple):
    nbytes: int
    dtype: str
    shape: str


@dataclass(slots=True)
class Letter:
    """What one rank has to say about one call. Sequences have an entry for each row of tags."""

    sender: int
    site: bytes
    label: str
    module: str
    sequence: int = 0
    flags: Sequence[int] = ()  # Empty when the input could not be read.
    forms: Sequence[bytes] = ()
    digests: Any = None  # A `Reading`, which may be on the device.
    samples: Any = None


class Layout:
    """A message is a row for each receiver, and a row is `capacity` tags, one for each call."""

    def __init__(self, size: int, capacity: int, windowed: bool) -> None:
        self.size, self.capacity = size, capacity
        self.window = min(size, _WINDOW) if windowed else 0
        self.width = HEADER.size + 8 * self.window
        self.row_bytes = self.width * capacity
        self._tag = struct.Struct(f"{HEADER.format}{8 * self.window}s")

    def pack(
        self, letters: Sequence[Letter], digests: Sequence[Sequence[int]], dealt: bool
    ) -> bytes:
        """One row for everyone, or one for each receiver of a dealt call."""
        rows = []
        for receiver in range(self.size) if dealt else (EVERYONE,):
            tags = map(self._pack_tag, letters, digests, [receiver] * len(letters))
            rows.append(b"".join(tags).ljust(self.row_bytes, b"\0"))
        return b"".join(rows)

    def unpack(self, message: bytes, index: int) -> Tags:
        """The tags of the batch's `index`th call. A miswired backend shuffles these too."""
        offsets = range(index * self.width, len(message), self.row_bytes)
        unpack = self._tag.unpack_from
        return Tags(*zip(*sorted([unpack(message, offset) for offset in offsets]), strict=True))

    def _pack_tag(self, letter: Letter, digests: Sequence[int], receiver: int) -> bytes:
        row = max(receiver, 0)
        flags = PRESENT | (letter.flags[row] if letter.flags else UNREADABLE)
        window = b""
        if digests and receiver != EVERYONE:
            start = window_start(receiver, self.size)
            window = struct.pack(f"<{self.window}Q", *digests[start : start + self.window])
        return self._tag.pack(
            letter.sender,
            receiver,
            letter.sequence & SEQUENCE_MASK,
            flags,
            letter.site,
            letter.forms[row] if letter.flags else b"",
            fit_label(letter.label),
            fit_module(letter.module),
            digests[row] if digests else 0,
            window,
        )


def window_start(receiver: int, size: int) -> int:
    return max(min(receiver // _WINDOW * _WINDOW, size - _WINDOW), 0)


def read_window(window: bytes, receiver: int, size: int) -> dict[int, int]:
    """The digests that a tag lists, by the rank that each chunk was meant for."""
    digests = struct.unpack(f"<{len(window) // 8}Q", window)
    return dict(enumerate(digests, window_start(receiver, size)))


def forms_of(parts: Parts) -> list[bytes]:
    """Each chunk's size, dtype and shape, as they go into a tag."""
    if len(parts) == 1:
        chunks = parts[0]
        if chunks.even:
            return [form_of(chunks.tensors[0].dtype, chunks.shapes[0])] * len(chunks.shapes)
        if chunks.packed:
            return [form_of(chunks.tensors[0].dtype, shape) for shape in chunks.shapes]
        return list(map(form_of, [tensor.dtype for tensor in chunks.tensors], chunks.shapes))
    by_peer = zip(*(forms_of([chunks]) for chunks in parts), strict=True)
    return list(map(_joined_form, by_peer))


@lru_cache(maxsize=4096)
def form_of(dtype: Any, shape: Shape) -> bytes:
    nbytes = math.prod(shape) * dtype.itemsize
    text = "x".join(map(str, shape)) or "scalar"
    return _FORM.pack(nbytes, _fit(str(dtype).removeprefix("torch."), 16), _fit(text, 16))


def read_form(form: bytes) -> Form:
    nbytes, dtype, shape = _FORM.unpack(form)
    return Form(nbytes, read_text(dtype), read_text(shape))


@lru_cache(maxsize=256)
def _joined_form(parts: tuple[bytes, ...]) -> bytes:
    sizes, dtypes, shapes = zip(*map(read_form, parts), strict=True)
    dtype = "+".join(dtypes) if len(set(dtypes)) > 1 else dtypes[0]
    return _FORM.pack(sum(sizes), _fit(dtype, 16), _fit("+".join(shapes), 16))


@lru_cache(maxsize=1024)
def fit_label(text: str) -> bytes:
    return _fit(text, 24)


@lru_cache(maxsize=1024)
def fit_module(text: str) -> bytes:
    return _fit(text, 32)


def read_text(field: bytes) -> str:
    return field.rstrip(b"\0").decode(errors="ignore")


def _fit(text: str, width: int) -> bytes:
    """Text in a fixed width. A long one keeps its end, after a hash of the whole."""
    data = text.encode(errors="backslashreplace")
    if len(data) > width:
        data = f"{xxhash.xxh32_hexdigest(data)[:6]}~".encode() + data[7 - width :]
    return data.ljust(width, b"\0")
