"""Switching the guard on and off."""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Iterator
from inspect import Parameter, Signature
from typing import TYPE_CHECKING, Any, TypeVar

from rankguard._base.exit import (
    after_other_threads,
    exit_with_failure,
    final_status,
    note_worker,
    when_main_thread_ends,
)
from rankguard._base.startup import when_imported
from rankguard._logging import log
from rankguard._logging.internal_errors import log_internal_errors
from rankguard._logging.log_context import load_structlog
from rankguard._model.finding import Finding
from rankguard._model.settings import (
    COMPARE_VARIABLE,
    GRADIENTS_VARIABLE,
    SYNTAX,
    Settings,
    load_settings,
    switched_off,
    unknown_variable_warnings,
)
from rankguard._model.syntax import SettingsError
from rankguard._report.callbacks import Callback
from rankguard._report.ledger import Stats
from rankguard._report.reporter import reporter

if TYPE_CHECKING:
    from rankguard._hooks.patches import Patches
    from rankguard._runtime.lifecycle import Lifecycle

C = TypeVar("C", bound=Callback)

_KEYWORDS = Signature([Parameter(name, Parameter.KEYWORD_ONLY, default=None) for name in SYNTAX])

_lock = threading.RLock()
_wanted = False
_keywords: dict[str, Any] = {}
_lifecycle: Lifecycle | None = None
_patches: Patches | None = None
_said: set[str] = set()
_worker_exit_for: int | None = None


def enable(**keywords: object) -> None:
    """Switch the guard on, unless `RANKGUARD=0`. Once groups exist, all ranks call it together.

    Each setting is a keyword, which overrides its `RANKGUARD_*` variable until `disable()`. A bad
    value raises `ValueError`, and changes nothing.
    """
    _KEYWORDS.bind(**keywords)
    given = {name: value for name, value in keywords.items() if value is not None}
    # They are parsed again for each job, by which time an iterator would be used up.
    given |= {name: list(value) for name, value in given.items() if isinstance(value, Iterator)}
    global _wanted
    with _lock:
        settings = load_settings(_keywords | given)
        if switched_off():
            return
        _keywords.update(given)
        _wanted = True
        earlier = reporter.settings
        if _lifecycle is not None:
            _lifecycle.end_batches()  # Earlier calls are judged under the settings of their time.
        _configure(settings)
        if _lifecycle is None and "torch" in sys.modules:
            _install()
        if _lifecycle is None or not _job_is_running():
            return
        _warn_of_unknown_variables()
        _register_worker_exit()
        # A rank whose own path stays the same must start afresh with those whose path changes.
        new_path = (
            "accelerator_path" in given or settings.accelerator_path != earlier.accelerator_path
        )
        if new_path or _lifecycle.needs_arming:
            _lifecycle.arm()
        elif settings.chaos_plan != earlier.chaos_plan:
            _lifecycle.configure_chaos()


enable.__signature__ = _KEYWORDS  # type: ignore[attr-defined]


def disable() -> None:
    """Stop guarding, and take out our hooks. Once groups exist, all ranks call it together."""
    global _wanted
    with _lock:
        _wanted = False
        _keywords.clear()
        if _lifecycle is not None:
            _lifecycle.leave()
        _uninstall()


def is_enabled() -> bool:
    """Whether the guard is on, or will be as soon as torch is imported."""
    return _wanted


def flush() -> None:
    """Wait for the verdicts on all calls that have completed. One rank may call it alone."""
    if _lifecycle is not None:
        _lifecycle.flush()


def findings() -> list[Finding]:
    """This process's findings, oldest first: the first 500 and the latest 500."""
    if _lifecycle is not None:
        _lifecycle.settle()
    return reporter.ledger.findings()


def stats() -> Stats:
    """This process's counts so far."""
    if _lifecycle is not None:
        _lifecycle.settle()
    return reporter.ledger.stats()


def on_finding(callback: C) -> C:
    """Have `callback(finding)` called for each new finding of this process, but not its repeats.

    It runs on a thread of its own, so it must make no collective. If it raises, that is logged
    once. Returns `callback`, so that this can be a decorator.
    """
    reporter.add_callback(callback)
    return callback


def start_on_import() -> None:
    global _wanted
    _wanted = not switched_off()
    atexit.register(_at_exit)
    when_main_thread_ends(_main_thread_ended)
    os.register_at_fork(after_in_child=_after_fork)
    when_imported("torch", _on_torch)
    if os.environ.get(COMPARE_VARIABLE):
        from rankguard._compare.hooks import install_compare_hooks

        install_compare_hooks()
    if os.environ.get(GRADIENTS_VARIABLE):
        when_imported("torch", _record_gradients)


def _record_gradients() -> None:
    with log_internal_errors:
        from rankguard._gradients.recorder import install_recorder

        install_recorder(os.environ[GRADIENTS_VARIABLE])


def _configure(settings: Settings) -> None:
    reporter.configure(settings)
    if _lifecycle is not None:
        _lifecycle.configure_deep(settings.deep)


def _on_torch() -> None:
    with _lock:
        if not _wanted or _lifecycle is not None:
            return
        running = _job_is_running()
        # A bad value is raised when a job starts, so that it cannot break any other process.
        with contextlib.suppress(*(() if running else (SettingsError,))):
            reporter.configure(load_settings(_keywords))
        _install()
        if running and _lifecycle is not None:
            # Ranks may import us at different calls, so only `enable()` can arm a running job.
            _warn_of_unknown_variables()
            _register_worker_exit()
            _lifecycle.join_unannounced()


def _install() -> None:
    global _wanted, _lifecycle, _patches
    import torch

    if not torch.distributed.is_available():
        _wanted = False
        return
    try:
        from rankguard._hooks.install import install_hooks
        from rankguard._runtime.calls import CallGuard
        from rankguard._runtime.lifecycle import Lifecycle

        load_structlog()
        calls = CallGuard()
        lifecycle = Lifecycle(calls, _before_job)
        _lifecycle, _patches = lifecycle, install_hooks(calls, lifecycle, calls.training)
        lifecycle.configure_deep(reporter.settings.deep)
    except Exception as error:
        _wanted = False
        log.warning(
            "guard_inactive",
            f"guard_inactive: the guard stays off, because it cannot hook torch {torch.__version__}"
            f" ({type(error).__name__}: {error})",
        )


def _uninstall() -> None:
    global _lifecycle, _patches
    if _lifecycle is not None and _patches is not None:
        _lifecycle.configure_deep(False)
        _patches.undo()
    _lifecycle = _patches = None


def _before_job() -> bool:
    """The environment is read again here: a forked worker sets its own after our import."""
    if switched_off():
        disable()
        return False
    _configure(load_settings(_keywords))
    _warn_of_unknown_variables()
    _register_worker_exit()
    return True


def _job_is_running() -> bool:
    distributed = sys.modules.get("torch.distributed")
    return distributed is not None and distributed.is_available() and distributed.is_initialized()


def _warn_of_unknown_variables() -> None:
    for message in unknown_variable_warnings():
        if message not in _said:
            _said.add(message)
            log.warning("unknown_setting", message)


def _register_worker_exit() -> None:
    # A forked worker skips `atexit`. This comes after its queues have been flushed.
    global _worker_exit_for
    if multiprocessing.parent_process() is not None and _worker_exit_for != os.getpid():
        _worker_exit_for = os.getpid()
        note_worker()
        multiprocessing.util.Finalize(None, _main_thread_ended, exitpriority=-99)
        multiprocessing.util.Finalize(None, after_other_threads, (_at_exit,), exitpriority=-100)


def _main_thread_ended() -> None:
    """Another thread may keep the process from ever getting to its exit handlers."""
    others = (t for t in threading.enumerate() if t is not threading.main_thread())
    with log_internal_errors:
        if _lifecycle is not None and not all(thread.daemon for thread in others):
            _lifecycle.main_thread_ended()


def _at_exit() -> None:
    with log_internal_errors:
        reporter.has_crashed = bool(final_status())
        if _lifecycle is not None:
            _lifecycle.process_exiting()
        reporter.process_ending()
        reporter.summarise()
        reporter.callbacks.finish()
    # Python never frees torch's C++ classes, nor what our hooks on them refer to. That includes the
    # groups, whose destructors finish the last calls and delete a store's file.
    with log_internal_errors:
        _uninstall()
    if (error := next(iter(reporter.unraised.values()), None)) is not None:
        log.notice("exit", f"exit status 1, because of the {error.finding.kind} above")
        exit_with_failure()


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    if _lifecycle is not None:
        _lifecycle.forked()
