"""Hooks on the calls that end a process, since no exit handler can see their status."""

from __future__ import annotations

import _sitebuiltins
import os
import sys
from collections.abc import Callable
from functools import wraps
from threading import get_ident, main_thread
from typing import Any

import torch

from rankguard._base.exit import ExitCall, status_from
from rankguard._hooks.listener import GroupListener
from rankguard._hooks.patches import Patches
from rankguard._hooks.runtime import never_compile, untraced
from rankguard._logging.internal_errors import log_internal_errors


def install_exit_hooks(patches: Patches, listener: GroupListener) -> None:
    def telling(inner: Callable[..., Any], skipped: int, is_final: bool) -> Callable[..., Any]:
        @untraced
        def tell(arguments: tuple[Any, ...]) -> ExitCall | None:
            # On another thread, `sys.exit` ends only that thread.
            if not (patches.active and (is_final or get_ident() == main_thread().ident)):
                return None
            status = status_from(next(iter(arguments), None))
            with log_internal_errors:
                listener.exit_called(status, is_final)
            return ExitCall(status)

        @wraps(inner)
        def leave(*args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling():
                _kept = tell((*args[skipped:], *kwargs.values()))
            return inner(*args, **kwargs)

        return never_compile(leave)

    quitter = _sitebuiltins.Quitter  # The class of `exit` and `quit`.
    patches.replace(sys, "exit", telling(sys.exit, 0, is_final=False))
    patches.replace(quitter, "__call__", telling(quitter.__call__, 1, is_final=False))
    patches.replace(os, "_exit", telling(os._exit, 0, is_final=True))
