"""Small formatters shared by messages and reports."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TypeVar

T = TypeVar("T")


def printable(text: str) -> str:
    """Escape control characters, so that a label or path cannot drive the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def shortened(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."


def first_line(error: BaseException) -> str:
    """Torch's errors go on with a C++ stack."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def indented(*texts: str) -> list[str]:
    return [f"  {line}" for text in texts for line in text.split("\n")]


def short_site(site: str) -> str:
    with contextlib.suppress(OSError):  # The working directory may be gone.
        return site.removeprefix(os.getcwd() + os.sep)
    return site


def short_frame(frame: str) -> str:
    """A library's frame starts with its package."""
    return re.split(r"/(?:site|dist)-packages/", short_site(frame))[-1]


def context_text(context: Mapping[str, object]) -> str:
    pairs = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in context.items())
    return " ".join(pairs)


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def byte_size(count: int) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} B"


def duration(seconds: float) -> str:
    if seconds < 0.0995:
        return f"{seconds * 1e3:.2g} ms"
    return f"{seconds:.2f} s" if seconds < 10 else f"{seconds:,.0f} s"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def first_few(
    items: Sequence[T], describe: Callable[[T], str] = str, separator: str = "; ", limit: int = 4
) -> str:
    """Describe the first items and count the rest, so that a message stays short at any scale."""
    parts = [describe(item) for item in items[:limit]]
    if len(items) > limit:
        parts.append(f"and {len(items) - limit:,} more")
    return separator.join(parts)


def short_list(items: Sequence[object]) -> str:
    return f"[{first_few(items, separator=', ', limit=16)}]"


def ranks_text(ranks: Collection[int]) -> str:
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {ranges(ranks) or '?'}"


def ranges(numbers: Iterable[int]) -> str:
    """Write 0, 1, 2, 9 as `0-2,9`."""
    runs = itertools.groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0])
    spans = [[number for _, number in run] for _, run in runs]
    return ",".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)
