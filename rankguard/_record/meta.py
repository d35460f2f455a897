"""What a tag says about a chunk, apart from its digest."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any, NamedTuple

import xxhash

from rankguard._base.text import dtype_name
from rankguard._model.call import Parts, Shape

_LONGEST_TEXT = 200


class TensorMeta(NamedTuple):
    nbytes: int
    dtype: str
    shape: str


def metas_of(parts: Parts) -> tuple[TensorMeta, ...]:
    """One for each peer. In a coalesced call it covers that peer's chunk in every part."""
    if len(parts) != 1:
        return tuple(map(_joined, zip(*(metas_of([chunks]) for chunks in parts), strict=True)))
    chunks = parts[0]
    if chunks.even:
        return (meta_of(chunks.tensors[0].dtype, chunks.shapes[0]),) * len(chunks.shapes)
    if chunks.packed:
        return tuple(meta_of(chunks.tensors[0].dtype, shape) for shape in chunks.shapes)
    return tuple(map(meta_of, [tensor.dtype for tensor in chunks.tensors], chunks.shapes))


def squeezed(shape: str) -> tuple[str, ...]:
    """Without the dimensions of size 1, which cannot change how elements are read."""
    return tuple(size for size in shape.split("x") if size not in ("1", "scalar"))


def shortened(text: str) -> str:
    """`text`, or if it is long, a hash of it and its end. Different texts stay different."""
    if len(text) <= _LONGEST_TEXT:
        return text
    return f"{xxhash.xxh32_hexdigest(ascii(text).encode())}~{text[9 - _LONGEST_TEXT :]}"


@lru_cache(maxsize=4096)
def meta_of(dtype: Any, shape: Shape) -> TensorMeta:
    text = "x".join(map(str, shape)) or "scalar"
    return TensorMeta(math.prod(shape) * dtype.itemsize, dtype_name(dtype), text)


@lru_cache(maxsize=256)
def _joined(parts: tuple[TensorMeta, ...]) -> TensorMeta:
    sizes, dtypes, shapes = zip(*parts, strict=True)
    dtype = "+".join(dtypes) if len(set(dtypes)) > 1 else dtypes[0]
    return TensorMeta(sum(sizes), shortened(dtype), shortened("+".join(shapes)))
