"""Stands in for torch's CUDA graphs, which need a GPU."""

from unittest import mock

import torch
import torch.distributed as dist

from tests.routes import empty_flat, payload


def install(module="cuda"):
    """Before the guard is switched on. Returns the class."""

    class Graph:
        """It holds a gather and a sum, on the stand-in for NCCL."""

        def capture_begin(self):
            pass

        def capture_end(self):
            pass

        def capture(self):
            """The calls run once now, though a real capture would only record them."""
            self.capture_begin()
            with mock.patch("rankguard._runtime.devices.capturing_graph", return_value=True):
                eagerly()
            self.capture_end()
            return self

        def replay(self):
            """Calls on the stand-in itself pass all hooks by."""
            backend = dist.group.WORLD._get_backend(torch.device("cpu"))
            backend._allgather_base(empty_flat(mine := payload(dist.get_rank())), mine).wait()
            backend.allreduce([torch.ones(9)]).wait()

    setattr(getattr(torch, module), "CUDAGraph" if module == "cuda" else "Graph", Graph)
    return Graph


def eagerly():
    """The calls of a graph."""
    dist.all_gather_into_tensor(empty_flat(mine := payload(dist.get_rank())), mine)
    dist.all_reduce(torch.ones(9))
