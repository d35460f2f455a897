"""What the calling code has said about the collectives inside a `with` block."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

current_label = ContextVar("rankguard_label", default="")
current_module = ContextVar("rankguard_module", default="")
order_declared = ContextVar("rankguard_order_matters", default=False)
# Our own collectives, which every rank of the group makes through the same function.
unguarded = ContextVar("rankguard_unguarded", default=False)
# Fuzz appends the permutations that it applies, for a backward pass to undo.
applied_orders: ContextVar[list[tuple[int, ...]] | None] = ContextVar(
    "rankguard_applied_orders", default=None
)


@contextmanager
def holding(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextmanager
def label(name: object) -> Iterator[None]:
    """This thread's collectives inside must pair with those under the same label on other ranks.

    The label is `str(name)`. Nested labels join with a slash. Sends, receives and rankguard's own
    gathers have none.
    """
    outer = current_label.get()
    with holding(current_label, f"{outer}/{name}" if outer else str(name)):
        yield


@contextmanager
def order_matters() -> Iterator[None]:
    """Declare that the code inside relies on gather order on purpose. Fuzz leaves it alone."""
    with holding(order_declared, True):
        yield
