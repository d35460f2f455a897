"""One thread's way to wake another."""

from __future__ import annotations

import threading

from rankguard._base.signals import is_interruption


class Bell:
    """A ring is kept until it is heard. A signal handler may cut in anywhere.

    Not a `SimpleQueue`: before Python 3.13, its `get` waits for good if the time is up too soon.
    """

    __slots__ = ("_silence",)

    def __init__(self) -> None:
        self._silence = threading.Lock()
        self._silence.acquire()

    def ring(self) -> None:
        if not self._silence.locked():
            return
        try:
            self._silence.release()
        except RuntimeError as error:  # Another thread has just rung it.
            if is_interruption(error):
                raise

    def wait(self, seconds: float) -> bool:
        """Returns whether it has rung."""
        return self._silence.acquire(timeout=max(seconds, 0))
