"""Import this in a process that ranks will be forked from."""

import importlib
import os
import warnings

import torch

torch.set_num_threads(1)  # A rank must inherit no thread pool.
# After a fork torch rebuilds its pool at the next use, and aborts if two threads do so at once.
os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))

# Otherwise each rank would import these for itself.
for module in (
    "encodings.idna",
    "structlog",
    "torch._dynamo",
    "torch._dynamo.backends.common",
    "torch._dynamo.repro.after_dynamo",
    "torch._inductor.debug",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.optim",
    "torch.distributed.tensor.experimental",
):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Torch's own uses of TorchScript.
        importlib.import_module(module)
torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()  # The first step imports more.
