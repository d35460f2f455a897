"""The guard loads a kernel or allocates pinned memory only while that cannot wait for a peer."""

import sys

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

import rankguard
from rankguard._digests import device, pinned
from rankguard._exchange import budget
from rankguard._model.call import Unreadable
from rankguard._record import downloads, readings
from rankguard._runtime import lifecycle
from tests import routes, stand_in
from tests.jobs import (
    ACCELERATOR_PATH,
    DEEP,
    RAISE,
    assert_clean,
    log_of,
    run_job,
    write_program,
)
from tests.routes import payload

BUSY = "a kernel could not be loaded while the device was busy"


class LazyDevice:
    """As CUDA may, it waits for all running calls at the first use of each kind of kernel."""

    def __init__(self):
        self.is_running, self.loaded = False, set()
        readings._loaded.clear()
        readings.loading_may_wait = lambda device: True
        torch.cpu.Stream.query = lambda stream: not self.is_running
        digests, samples = readings.device_digests, readings.take_samples
        readings.device_digests = lambda parts: self.load(parts, "shape") or digests(parts)
        readings.take_samples = lambda parts, rows: self.load(parts) or samples(parts, rows)

    def load(self, parts, by=None):
        first = parts[0].tensors[0]
        kernel = first.dtype, by and first.shape
        assert kernel in self.loaded or not self.is_running, "this would hang"
        self.loaded.add(kernel)


def sum_of_integers(rank):
    dist.reduce_scatter_tensor(torch.empty(64, dtype=torch.int32), torch.arange(128).int() + rank)


def strided_list(rank):
    dist.all_gather(list(torch.empty(5, 2).unbind(1)), torch.rand(5))


@pytest.mark.usefixtures("compiled_stand_in")
@pytest.mark.parametrize("env", [{}, RAISE, DEEP], ids=["log", "raise", "deep"])
@pytest.mark.parametrize("call", [sum_of_integers, strided_list])
def test_a_new_kernel_is_not_loaded_behind_a_receive_and_the_check_is_counted(call, env):
    def program(rank):
        gpu = LazyDevice()
        torch.cpu.Stream.query = lambda stream: True  # A receive runs on a stream of NCCL's own.
        work = dist.irecv(torch.ones(1), 1 - rank)
        gpu.is_running = True
        call(rank)
        dist.all_reduce(total := torch.rand(3)), dist.all_reduce(total / 2)
        dist.send(torch.ones(1), 1 - rank), work.wait()
        gpu.is_running = False
        call(rank)  # Now it is loaded,
        work = dist.irecv(torch.ones(1), 1 - rank)
        gpu.is_running = True
        call(rank)  # and may run behind a receive.
        dist.send(torch.ones(1), 1 - rank), work.wait()

    assert_clean(run_job(program, like="nccl", env=env), 2, {BUSY: 1})


@pytest.mark.usefixtures("compiled_stand_in")
def test_nor_behind_a_call_that_was_waited_for_but_the_usual_kernels_are_there():
    def program(rank):
        gpu = LazyDevice()
        dist.all_reduce(torch.ones(1))
        gpu.is_running = True
        sum_of_integers(rank)
        dist.reduce_scatter_tensor(torch.empty(64), torch.rand(128))

    assert_clean(run_job(program, like="nccl"), 1, {BUSY: 1})


@pytest.mark.usefixtures("compiled_stand_in")
def test_after_a_late_start_nothing_is_loaded_until_the_program_has_waited_for_its_device():
    def program(rank):
        torch._C._cuda_synchronize = stand_in.synchronise
        dist.all_reduce(torch.ones(1))
        gpu = LazyDevice()
        torch.cpu.Stream.query, gpu.is_running = (lambda stream: True), True
        rankguard.enable()
        routes.flat(payload(rank))
        torch._C._cuda_synchronize()
        gpu.is_running = False
        routes.flat(payload(rank))

    assert_clean(run_job(program, like="nccl", unguarded=(0, 1)), 1, {BUSY: 1})


def test_all_readings_share_one_allocation_of_pinned_memory():
    def program(rank):
        storages, copy = set(), downloads.start_copy
        downloads.start_copy = lambda host, words: (
            storages.add(host.untyped_storage().data_ptr()),
            copy(host, words),
        )
        for step in range(20):
            with torch.inference_mode(step % 2 == 0):
                routes.as_list(torch.rand(step + 1))
        return len(storages)

    assert_clean(ranks := run_job(program, env=ACCELERATOR_PATH), verified=20)
    assert ranks[0].value == 1


class User:
    is_done = False


@given(st.lists(st.one_of(st.integers(1, 200_000), st.none()), max_size=60), st.randoms())
def test_the_ring_never_gives_out_memory_that_is_in_use(events, random):
    ring, in_use = pinned.PinnedRing(is_pinned=False), {}
    for count in events:
        if count is None:
            if in_use:
                del in_use[user := random.choice(list(in_use))]
                user.is_done = True
            continue
        ring.add_user(user := User())
        try:
            start = ring.take(count).storage_offset()
        except Unreadable:
            user.is_done = True
            assert in_use
        else:
            assert all(end <= start or start + count <= at for at, end in in_use.values())
            in_use[user] = start, start + count


@pytest.mark.parametrize("env", [{}, RAISE], ids=["log", "raise"])
def test_no_wait_for_a_device_is_without_a_limit(env):
    def program(rank):
        downloads.start_copy = lambda host, words: None  # The device never gets that far.
        budget.LONGEST_DEVICE_WAIT = lifecycle._DEVICE_SECONDS = 0.3
        routes.flat(payload(rank))
        rankguard.flush()

    ranks = run_job(program, env=ACCELERATOR_PATH | env, timeout=30)
    assert_clean(ranks, 0, {"tags did not arrive": 1})


def test_under_raise_a_verdict_that_the_device_was_too_slow_for_is_raised_later():
    def program(rank):
        copies, copy = [], downloads.start_copy
        downloads.start_copy, budget.LONGEST_DEVICE_WAIT = lambda *both: copies.append(both), 0.1
        routes.flat(payload(rank))
        for both in copies:
            copy(*both)
        with pytest.raises(rankguard.RankOrderError):
            rankguard.flush()

    assert run_job(program, 3, fault="large", env=ACCELERATOR_PATH | RAISE)[0].stats.verified == 1


FATAL_TRITON = """
import os, sys

class Kernel:
    def __getitem__(self, grid):
        print("LLVM ERROR: Cannot select", file=sys.stderr, flush=True)
        os.abort()

def jit(function=None, **options):
    return Kernel() if function else jit

def cdiv(a, b):
    return -(-a // b)
"""


def test_a_triton_that_ends_the_process_which_compiles_ends_only_a_child(tmp_path):
    write_program(tmp_path, FATAL_TRITON, "triton/__init__.py")
    write_program(tmp_path, "tensor = int64 = constexpr = object", "triton/language.py")

    def program(rank):
        sys.path.insert(0, str(tmp_path))
        for name in [name for name in sys.modules if "triton" in name.partition(".")[0]]:
            del sys.modules[name]
        device.digester_for.cache_clear(), readings._loaded.clear()
        routes.flat(payload(rank))

    ranks = run_job(program, env=ACCELERATOR_PATH | {"TRITON_INTERPRET": "1"})
    assert_clean(ranks, verified=1)
    assert log_of(ranks).count("slower without Triton (RuntimeError: LLVM ERROR: Cannot") == 2
