"""What a process does before ranks are forked from it."""

import importlib
import os

import torch

_MODULES = "_dynamo", "distributed.checkpoint", "distributed.fsdp", "distributed.tensor"


def prepare_to_fork():
    torch.set_num_threads(1)  # A rank must inherit no thread pool.
    # After a fork torch rebuilds its pool at the next use, and aborts if two threads do so at once.
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
    for module in _MODULES:
        importlib.import_module(f"torch.{module}")
