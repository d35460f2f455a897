"""Where a call came from, and the globs that pick such places."""

from __future__ import annotations

import glob
import os
from dataclasses import dataclass
from fnmatch import fnmatchcase
from types import FrameType

SIGNATURE_LEVELS = 6
LEVEL_BYTES = 4
_CALLERS, _LIBRARY_LINES = 3, 8
SIGNATURE_BYTES = (1 + SIGNATURE_LEVELS) * LEVEL_BYTES
STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
BUFFER_SYNC = "DDP's buffer sync in forward()"
_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}


@dataclass(frozen=True, eq=False)
class Site:
    """One call stack. `where` is the program's line; `via` is a library's, if one made the call."""

    where: str
    via: str | None = None
    stack: tuple[str, ...] = ()  # Innermost first, without torch's frames.
    short_stack: tuple[str, ...] = ()  # For a finding.
    # Hashes of the outermost function's name, and then of ever more of the stack, from the inside.
    # They do not depend on install paths.
    signature: bytes = bytes(SIGNATURE_BYTES)
    depths: tuple[int, ...] = ()  # How much of `stack` each of those levels covers.
    owner: str | None = None  # The sharding library that made the call for itself.
    in_checkpoint: bool = False
    in_rooted_helper: bool = False
    compiled: bool = False
    differentiable: bool = False  # A backward pass that we cannot reach relies on the order.
    returns_handle: bool = False  # The Work goes to Python code, not to a caller in C++.
    functional: bool = False  # It came through an op, whose Work torch keeps for `wait_tensor`.
    waits_in_cpp: bool = False  # The caller is known to wait at once, where we cannot see it.
    blocks: bool = False  # It is `send`, `recv` or `monitored_barrier`, which have no `async_op`.
    by_ddp: bool = False  # DDP makes it in each step.
    in_forward: bool = False  # A module makes it, and for more than a norm's statistics.
    in_destructor: bool = False
    shadows: bool = False  # `Join` makes it, for a rank that has run out of batches.
    purpose: str = ""  # What a library's call is for, as in "DDP's buffer sync in forward()".

    @property
    def library_lines(self) -> tuple[str, ...]:
        """The lines beneath `where`, outermost first, without torch's."""
        at = self.stack.index(self.where) if self.where in self.stack else 0
        return self.stack[:at][::-1][:_LIBRARY_LINES]

    @property
    def lines(self) -> tuple[str, ...]:
        """`where`, and then the lines of its nearest callers."""
        at = self.stack.index(self.where) if self.where in self.stack else len(self.stack)
        return self.where, *self.stack[at + 1 : at + 1 + _CALLERS]

    def lines_in(self, level: int) -> tuple[str, ...]:
        """Those that a level of the signature covers."""
        return self.stack[: self.depths[level]] if self.depths else self.stack

    @property
    def is_ddps_own(self) -> bool:
        """Whether the Work goes to DDP, and not to a hook of the program's."""
        return not self.returns_handle and (self.by_ddp or self.owner == "DDP")

    @property
    def may_be_left_posted(self) -> bool:
        """For an asynchronous call. If not, its maker waits for it, perhaps unseen in C++."""
        is_librarys = self.owner is not None and not (self.returns_handle or self.functional)
        return not (self.blocks or self.by_ddp or self.compiled or self.waits_in_cpp or is_librarys)

    def matches(self, pattern: str) -> bool:
        return any(_matches(line, pattern) for line in (self.where, self.via) if line)


UNKNOWN_SITE = Site("<unknown>")


def line_of(frame: FrameType) -> str:
    path = frame.f_code.co_filename
    return f"{path if path.startswith('<') else os.path.abspath(path)}:{frame.f_lineno}"


def is_installed(path: str) -> bool:
    return not _LIBRARY_FOLDERS.isdisjoint(path.split(os.sep))


def glob_for(where: str) -> str:
    """A glob that matches one site, and can stand in a comma-separated list."""
    return glob.escape(where).replace(",", "?")


def _matches(line: str, pattern: str) -> bool:
    """Leading folders and the line number may be left out of the pattern."""
    line, pattern = line.lower(), pattern.lower().removeprefix(f".{os.sep}")
    return any(
        fnmatchcase(line, before + pattern + after)
        for before in ("", f"*{os.sep}")
        for after in ("", ":*")
    )
