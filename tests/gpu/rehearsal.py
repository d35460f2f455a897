"""Lets the checks run on a CPU, so that a GPU's first minutes are not spent on typing errors."""

import os
import types
from unittest import mock

import torch
import torch.distributed as dist

from rankguard._hooks import devices, kernels
from rankguard._model.context import holding
from tests import stand_in

# Forking is quicker, and a GPU does not allow it.
START_METHOD = os.environ.get("REHEARSAL_START_METHOD", "fork")


class _Graph:
    capture_begin = capture_end = replay = lambda self: None


def begin(setup, folder):
    """Replace what the checks use of CUDA and NCCL, in this process. Returns the backend."""
    stand_in.load()
    os.environ["TMPDIR"] = folder  # For the last calls of a rank that is killed.
    fakes = {
        "set_device": lambda device: None,
        "synchronize": lambda device=None: stand_in.synchronise(),
        "_sleep": lambda cycles: None,
        "Event": lambda: types.SimpleNamespace(record=tuple, query=bool),
        "CUDAGraph": _Graph,
        "graph": lambda graph: holding(devices._warming_up, True),
        "is_current_stream_capturing": bool,
        "set_sync_debug_mode": lambda mode: None,
    }
    for name, fake in fakes.items():
        mock.patch.object(torch.cuda, name, fake).start()  # It must exist.
    if setup.backend == "gloo":
        kernels._CPU = torch.device("cpu"), "cuda"
        return "gloo"
    if setup.size > 1 and os.environ.get("REHEARSAL_REFUSES_TWO_RANKS"):
        raise RuntimeError("Duplicate GPU detected")

    def nccl(store, rank, size, options):
        return stand_in.create(dist.ProcessGroupGloo(store, rank, size))

    nccl.Options = tuple
    dist.ProcessGroupNCCL = nccl
    stand_in.run_backward_on_a_device_thread()
    return stand_in.register()
