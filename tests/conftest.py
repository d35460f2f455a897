import gc
import importlib
import os
import socket
import sys
import tempfile
import time
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings

# Ranks are forked from this process. They inherit these imports, and must inherit no thread pool.
torch.set_num_threads(1)
# After a fork torch rebuilds its pool at the next use, and aborts if two threads do so at once.
os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
for module in ("_dynamo", "distributed.checkpoint", "distributed.fsdp", "distributed.tensor"):
    importlib.import_module(f"torch.{module}")

for name in [name for name in os.environ if name.startswith("RANKGUARD")]:
    del os.environ[name]
LOOPBACK = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
os.environ.update(GLOO_SOCKET_IFNAME=LOOPBACK, OMP_NUM_THREADS="1")

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def compiled_stand_in():
    from tests import stand_in

    if reason := stand_in.reason_not_to_build():
        pytest.skip(reason)
    return stand_in.load()


@pytest.fixture
def store_server():
    """A store that outlives the jobs that use it, as torchrun's does."""
    from tests.jobs import serve_store  # It imports rankguard, which reads the environment.

    read, write = os.pipe()
    if (server := os.fork()) == 0:
        store = serve_store()
        os.write(write, str(store.port).encode())
        time.sleep(120)
        os._exit(0)
    yield SimpleNamespace(port=int(os.read(read, 10)), pid=server)
    os.kill(server, 9)
    os.waitpid(server, 0)
    os.close(read)
    os.close(write)


@pytest.fixture(scope="session")
def warm_python():
    """A command like `python`, that has torch imported already."""
    from tests.jobs import ROOT, start_command

    script = ROOT / "tests" / "warm.py"
    with (
        tempfile.TemporaryDirectory() as folder,
        start_command(sys.executable, script, address := f"{folder}/socket") as process,
    ):
        assert process.stdout.readline() == "ready\n"
        yield sys.executable, "-S", script, address


def pytest_collection_finish():
    """A collection that visits all of torch's objects is slow, and copies a forked rank's pages."""
    gc.freeze()


def pytest_unconfigure():
    """Triton would report its frozen objects as leaks."""
    gc.unfreeze()
