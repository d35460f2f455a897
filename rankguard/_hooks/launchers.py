"""Hooks in torchrun and `torch.multiprocessing.spawn`, which see how each worker has ended."""

from __future__ import annotations

import multiprocessing.connection
from collections.abc import Callable, Mapping
from typing import Any

from rankguard._hooks.patches import Patches
from rankguard._logging.internal_errors import log_internal_errors

# By pid: each worker's status as `subprocess` gives it, or None while it runs.
Statuses = Callable[[], Mapping[int, int | None]]


def install_launcher_hooks(patches: Patches, before_stop: Callable[[Statuses, bool], None]) -> None:
    """`before_stop(statuses, is_for_a_failure)` is called before a launcher stops its workers."""

    def closing(wrapped: Any, context: Any, args: Any, kwargs: Any) -> Any:
        with log_internal_errors:
            workers = [each.proc for each in getattr(context, "subprocess_handlers", {}).values()]
            has_failures = bool(getattr(context, "_failures", None))
            before_stop(lambda: {worker.pid: worker.poll() for worker in workers}, has_failures)
        return wrapped(*args, **kwargs)

    def joining(wrapped: Any, context: Any, args: Any, kwargs: Any) -> Any:
        # This waits in torch's place, since torch stops the others as soon as its own wait ends.
        timeout = args[0] if args else kwargs.pop("timeout", None)
        if context.sentinels:
            ended = multiprocessing.connection.wait(context.sentinels, timeout)
            with log_internal_errors:
                for sentinel in ended:
                    context.processes[context.sentinels[sentinel]].join()
                if any(worker.exitcode for worker in context.processes):
                    before_stop(lambda: {w.pid: w.exitcode for w in context.processes}, True)
        return wrapped(0, *args[1:], **kwargs)

    patches.when_imported(
        "torch.distributed.elastic.multiprocessing.api",
        lambda module: patches.wrap(module.PContext, "close", closing),
    )
    patches.when_imported(
        "torch.multiprocessing.spawn",
        lambda module: patches.wrap(module.ProcessContext, "join", joining),
    )
