import gc
import importlib
import os
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from types import SimpleNamespace

import pytest
from hypothesis import settings

from tests.interpreters import PYTHON, ROOT, THOROUGH, WARM_PYTHON

for name in [name for name in os.environ if name.startswith("RANKGUARD")]:
    del os.environ[name]
LOOPBACK = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
# A forked rank must inherit no thread pool.
os.environ.update(GLOO_SOCKET_IFNAME=LOOPBACK, OMP_NUM_THREADS="1")

NEVER_IDLE = "tests.test_compare", "tests.test_exchange", "tests.test_simulat"
EXAMPLES = 100 if THOROUGH else 50
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=EXAMPLES
)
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


def pytest_configure(config):
    """Starts the server behind `tests/warm.py`, and has xdist fork its workers from that."""
    if hasattr(config, "workerinput"):
        return
    config.add_cleanup((folder := tempfile.TemporaryDirectory()).cleanup)
    os.environ["WARM_SOCKET"] = address = f"{folder.name}/socket"
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        command = sys.executable, ROOT / "tests" / "warm_server.py"
        env = os.environ | {"PYTHONPATH": str(ROOT)}
        server = subprocess.Popen(command, stdin=listener, stdout=subprocess.DEVNULL, env=env)
    config.add_cleanup(lambda: (server.kill(), server.wait()))
    if PYTHON == WARM_PYTHON:
        warm = f"popen//python={shlex.join(WARM_PYTHON)}"
        config.option.tx = [warm for _ in config.getoption("tx", ())]


def pytest_sessionstart(session):
    if not session.config.pluginmanager.has_plugin("dsession"):  # xdist's controller runs no test.
        gc.disable()
        importlib.import_module("tests.preloading")


def pytest_collection_finish():
    """A collection that visits all of torch's objects is slow, and copies a forked rank's pages."""
    gc.freeze()
    gc.enable()


def pytest_unconfigure():
    """Triton would report its frozen objects as leaks."""
    if "triton" in sys.modules:
        gc.unfreeze()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    _mark_repeats(items)
    if hasattr(config, "workerinput"):
        _order_for_busy_cores(items)


def _order_for_busy_cores(items):
    """Tests that wait for timeouts are spread among the rest, and none is left for the end."""
    by_file, places = defaultdict(list), {}
    for item in items:
        by_file[item.module].append(item)
    for module, tests in by_file.items():
        for at, item in enumerate(tests):
            places[item] = module.__name__.startswith(NEVER_IDLE), at / len(tests)
    items.sort(key=places.get)


def _mark_repeats(items):
    """Under `@pytest.mark.thinned("env")`, each case with another `env` than the first is a repeat.

    With `every=3`, each other `env` still gets every third case.
    """
    from tests.jobs import repeat

    cases, values = defaultdict(list), defaultdict(list)
    for item in items:
        if marker := item.get_closest_marker("thinned"):
            others = dict(item.callspec.params)
            value = _place(values[item.function], others.pop(*marker.args))
            case, every = _place(cases[item.function], others), marker.kwargs.get("every")
            if value and (every is None or (case - value) % every):
                item.add_marker(repeat)


def _place(seen, value):
    if value not in seen:
        seen.append(value)
    return seen.index(value)
