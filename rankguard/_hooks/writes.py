"""Tells when the program is about to write a file anew, or to move or delete one."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

import torch

from rankguard._hooks.patches import Patches

_MOVES = {"os.rename", "os.remove", "shutil.rmtree"}
_listeners: list[Callable[[str], None]] = []
_is_auditing = False


def observe_writes(patches: Patches, tell: Callable[[str], None]) -> None:
    """`tell` gets the path first, on the thread that writes. To append to a log does not count."""
    global _is_auditing

    def saving(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        given = (*args, *kwargs.values())
        tell(next((str(each) for each in given if isinstance(each, str | os.PathLike)), ""))
        return wrapped(*args, **kwargs)

    if not _is_auditing:  # Python has no way to take such a hook out again.
        _is_auditing = True
        sys.addaudithook(_audit)
    _listeners.append(tell)
    patches.on_undo(lambda: _listeners.remove(tell))
    # These write from C++ or Rust, or from other threads and processes.
    patches.wrap(torch.serialization._open_zipfile_writer_file, "__init__", saving)
    patches.when_imported(
        "safetensors.torch", lambda module: patches.wrap_export(module, "save_file", saving)
    )
    patches.when_imported(
        "torch.distributed.checkpoint.filesystem",
        lambda module: patches.wrap(module._FileSystemWriter, "__init__", saving),
    )


def _audit(event: str, args: Any) -> None:
    if not _listeners or not (event in _MOVES or (event == "open" and args[2] & os.O_TRUNC)):
        return
    path = "" if isinstance(args[0], int) else os.fsdecode(args[0])
    if path and path != os.devnull and "__pycache__" not in path:
        for tell in _listeners:
            tell(path)
