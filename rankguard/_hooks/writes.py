"""Tells when the program is about to write a file."""

from __future__ import annotations

import builtins
import os
import pathlib
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from rankguard._hooks.patches import Patches
from rankguard._hooks.runtime import never_compile
from rankguard._hooks.sites import frames_from, is_within, module_of

Tell = Callable[[str], None]  # It gets the path, on the thread that is about to write.

_MOVES = {"os.rename", "os.remove", "shutil.rmtree"}
# What these write is a cache, a lock, scratch or a report, and nothing of the program's.
_HOUSEKEEPING = (
    "filelock",
    "rankguard._report",
    "tempfile",
    "torch._inductor",
    "torch.utils.cpp_extension",
    "triton",
)


def observe_savers(patches: Patches, tell: Tell) -> None:
    """For the functions that write from C++ or Rust, or from other threads and processes."""

    def saving(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        given = (*args, *kwargs.values())
        tell(next((str(each) for each in given if isinstance(each, str | os.PathLike)), ""))
        return wrapped(*args, **kwargs)

    patches.wrap(torch.serialization._open_zipfile_writer_file, "__init__", saving)
    patches.when_imported(
        "safetensors.torch", lambda module: patches.wrap_export(module, "save_file", saving)
    )
    patches.when_imported(
        "torch.distributed.checkpoint.filesystem",
        lambda module: patches.wrap(module._FileSystemWriter, "__init__", saving),
    )


def observe_opens(patches: Patches, tell: Callable[[], None]) -> None:
    """For Python's usual ways to open a file."""

    def opening(mode_at: int, wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        mode = args[mode_at] if len(args) > mode_at else kwargs.get("mode")
        if isinstance(mode, str) and "r" not in mode:
            tell()
        return wrapped(*args, **kwargs)

    patches.wrap(builtins, "open", partial(opening, 1))
    patches.wrap(pathlib.Path, "open", partial(opening, 0))


def audit_writes(tell: Tell) -> None:
    """For all of Python's ways to replace, move or delete a file. To append does not count.

    Such a hook slows the whole process and cannot be taken out, so it is not for a user's real job.
    """

    def audit(event: str, args: Any) -> None:
        if not (event in _MOVES or (event == "open" and args[2] & os.O_TRUNC)):
            return
        path = "" if isinstance(args[0], int) else os.fsdecode(args[0])
        if not path or path == os.devnull or "__pycache__" in path:
            return
        if not any(is_within(module_of(f), _HOUSEKEEPING) for f in frames_from(sys._getframe(1))):
            tell(path)

    sys.addaudithook(never_compile(audit))
