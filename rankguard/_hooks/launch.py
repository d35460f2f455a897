"""The program's own call, which is made exactly once whatever becomes of our code around it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rankguard._base.signals import is_interruption
from rankguard._hooks.threads import means_lost_contact
from rankguard._logging.internal_errors import log_internal_error, log_internal_errors


class Launch:
    """Starts the program's call, untouched, and remembers how that went."""

    results: tuple[Any, ...] = ()  # What the call returned, once it has.
    then: Callable[[Any], object] | None = None  # It is given the Work, straight after the launch.
    place: Any = None  # Where a backend on a stream has it among its calls, once it is launched.
    failed = False
    was_rejected = False  # Torch itself raised, so the peers have seen nothing.

    def __init__(
        self,
        start: Callable[..., Any],
        args: Any,
        kwargs: Any,
        work_of: Callable[[Any], Any],
        lost_contact: Callable[[], None] | None = None,
    ) -> None:
        """`lost_contact` is told if the call fails for lack of a peer, while it still counts."""
        self._start, self._args, self._kwargs = start, args, kwargs
        self._work_of, self._lost_contact = work_of, lost_contact

    @classmethod
    def nothing(cls) -> Launch:
        return cls(lambda: None, (), {}, lambda _: None)

    def __call__(self) -> None:
        try:
            self.results = (self._start(*self._args, **self._kwargs),)
        except Exception as error:
            self.failed, self.was_rejected = True, not is_interruption(error)
            # A barrier on NCCL waits inside its launch, so it may lose a peer there.
            if self.was_rejected and self._lost_contact and means_lost_contact(error):
                with log_internal_errors:
                    self._lost_contact()
            raise
        if self.then is not None:
            self.then(self.work())

    def work(self) -> Any:
        """The Work of a call that has been launched, if it has one."""
        return self._work_of(self.results[0])

    def finish(self, error: Exception) -> Any:
        """After `error` from the code around the call: raise it, or else make sure of the call.

        Returns what the call returned. A bug of ours is logged, and does not reach the program.
        """
        try:
            if self.failed:
                raise error
            log_internal_error(error)
        finally:
            del error  # A cycle through its traceback would keep the call's tensors alive.
        return self.results[0] if self.results else self._start(*self._args, **self._kwargs)
