"""What torch knows of a pass over a `DataLoader`."""

from __future__ import annotations

from typing import Any

from rankguard._hooks.sites import is_called_from


def batches_drawn(iterator: Any) -> int:
    """From an iterator of a `DataLoader`, since its pass began."""
    return int(getattr(iterator, "_num_yielded", 0))


def batches_held_back() -> int:
    """For a pass that is now starting: how far its caller reads ahead of the program."""
    return int(is_called_from("accelerate.data_loader"))
