"""A compiled backend with NCCL's contract with the host, for machines without a GPU."""

import functools
import os
import shutil
import sysconfig
import tempfile
from pathlib import Path

import filelock
import torch
import torch.distributed as dist
from torch.autograd import Variable

COMPILER = os.environ.get("CXX", "c++")
NEVER = 10**9  # As a lag: no call starts or says that it is done until something makes it.

_backends = []  # A Python subclass lasts only as long as its object.


def reason_not_to_build():
    if shutil.which(COMPILER) is None:
        return f"the stand-in for NCCL needs a C++ compiler, and there is no {COMPILER}"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "the stand-in for NCCL needs Python's headers"
    return None


@functools.cache
def load():
    """The first use with a version of torch compiles it, which takes up to a minute."""
    from torch.utils import cpp_extension

    folder = Path(tempfile.gettempdir(), f"rankguard-stand-in-{os.getuid()}-{torch.__version__}")
    folder.mkdir(exist_ok=True)
    os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")  # For ninja.
    with filelock.FileLock(folder / "building"):
        (folder / "lock").unlink(missing_ok=True)  # Torch's own lock outlives a killed build.
        source, copy = Path(__file__).with_name("backend.cpp"), folder / "backend.cpp"
        if not copy.exists() or copy.read_bytes() != source.read_bytes():
            shutil.copyfile(source, copy)  # So that all checkouts share one build.
        return cpp_extension.load("stand_in", [str(copy)], build_directory=str(folder))


def create(gloo, name="nccl", cls=None):
    _backends.append((gloo, backend := (cls or load().StandIn)(gloo, name)))
    return backend


def register(name="nccl", wiring=None, cls=None):
    """Adds a backend that calls itself `name`. With a `wiring` it misorders every message."""

    def connect(store, rank, size, timeout):
        gloo = dist.ProcessGroupGloo(store, wiring(size)[rank] if wiring else rank, size, timeout)
        return create(gloo, name, cls)

    dist.Backend.register_backend("stand_in", connect, devices=["cpu"])
    return "stand_in"


def synchronise():
    """Block the host until every stream has finished, as `torch.cuda.synchronize` does."""
    for _, backend in _backends:
        backend.synchronise()
    load().await_kernels()


def act_as_a_device():
    """The host runs ahead of a stream that has kernels, events and copies."""
    from rankguard._record import marks

    module = load()
    module.behaviour.lag_ms, module.behaviour.host_runs_ahead = 0, True
    torch.cpu.Event, marks.start_copy = module.Event, module.set_behind
    return module.kernel


def run_backward_on_a_device_thread():
    Variable._execution_engine = load().DeviceEngine(Variable._execution_engine)
