"""What NCCL needs of the accelerator path, as far as a CPU can show it."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import _collective_utils

import rankguard
from rankguard._intercept import windows
from rankguard._intercept.work import raw_wait
from rankguard._journal import readings
from rankguard._reporting.reporter import reporter
from tests import routes
from tests.jobs import ACCELERATOR_PATH, RAISE, assert_clean, await_condition, run_job
from tests.routes import empty_flat, payload


class SlowDevice:
    """Stands in for a device that runs behind its host: copies arrive when it catches up."""

    def __init__(self):
        self.copies, self.host_syncs = [], 0
        readings.start_copy = lambda *copy: self.copies.append(copy) or self

    def catch_up(self):
        while self.copies:
            host, words = self.copies.pop()
            host.copy_(words)

    def synchronize(self):
        self.host_syncs += 1
        self.catch_up()


def test_under_log_the_host_never_waits_and_the_audit_judges_once_the_device_delivers():
    def program(rank):
        device = SlowDevice()
        routes.flat(payload(rank))
        routes.awaited(payload(rank))
        early = rankguard.findings(), rankguard.stats().unverified
        device.catch_up()
        await_condition(lambda: len(reporter.ledger.findings()) == 2)
        return early, device.host_syncs

    for rank in run_job(program, 3, fault="large", env=ACCELERATOR_PATH):
        assert rank.value == (([], {"check still pending": 2}), 0)
        assert [finding.sequence for finding in rank.findings] == [1, 2]


def test_a_device_that_never_delivers_does_not_keep_the_process():
    def program(rank):
        SlowDevice()
        routes.flat(payload(rank))

    assert_clean(run_job(program, env=ACCELERATOR_PATH, timeout=20), 0, {"tags did not arrive": 1})


def test_under_raise_the_host_waits_for_the_verdict():
    def program(rank):
        SlowDevice()
        with pytest.raises(rankguard.RankOrderError):
            routes.flat(payload(rank))

    assert run_job(program, 3, fault="large", env=ACCELERATOR_PATH | RAISE)[0].stats.verified == 1


def test_flush_waits_for_the_device():
    def program(rank):
        SlowDevice()
        routes.flat(payload(rank))
        rankguard.flush()
        return rankguard.stats().verified

    assert [rank.value for rank in run_job(program, env=ACCELERATOR_PATH)] == [1, 1]


def test_an_input_that_an_earlier_call_still_writes_is_not_digested():
    def program(rank):
        if rank == 1:
            dist.recv(torch.zeros(1), 0)
        mine = torch.zeros(4)
        reducing = dist.all_reduce(mine, async_op=True)
        if rank == 1:
            dist.send(torch.zeros(1), 0)
            reducing.wait()
        gathering = dist.all_gather_into_tensor(empty_flat(mine), mine, async_op=True)
        if rank == 0:
            dist.send(torch.zeros(1), 1)
            dist.recv(torch.zeros(1), 1)
        gathering.wait()

    early, late = run_job(program, env=ACCELERATOR_PATH | RAISE)
    assert_clean([early], 0, {"an input was still being written": 1})
    assert_clean([late], 0, {"a sender could not digest its input": 1})


def test_waiting_for_a_later_call_completes_the_earlier_ones():
    def program(rank):
        outputs = [empty_flat(payload(rank)) for _ in range(2)]
        works = [dist.all_gather_into_tensor(o, payload(rank), async_op=True) for o in outputs]
        works[1].wait()
        outputs[0].add_(1)
        works[0].wait()

    assert_clean(run_job(program, env=ACCELERATOR_PATH | RAISE), verified=2)


def test_calls_pass_through_in_a_window_and_under_graph_capture(monkeypatch):
    capturing = []
    monkeypatch.setattr("rankguard._journal.launch.capturing_graph", lambda device: bool(capturing))

    def program(rank):
        # Gloo has no windows, so the hooks go around stand-ins for NCCL's methods.
        windows._opening(lambda: None)()
        routes.flat(payload(rank))
        windows._closing(lambda: None)()
        capturing.append(True)
        routes.flat(payload(rank))
        capturing.clear()
        routes.flat(payload(rank))

    reasons = {"inside a coalescing window": 1, "graph capture": 1}
    assert_clean(run_job(program, env=ACCELERATOR_PATH), 1, reasons)


def test_calls_pass_through_while_inductor_warms_up_a_graph():
    def program(rank, start):
        from torch._inductor import cudagraph_trees

        cudagraph_trees._use_cuda_memory_pool_manager = contextlib.nullcontext  # It needs a GPU.
        rankguard.enable()
        start()
        with cudagraph_trees._use_cuda_memory_pool_manager():
            routes.flat(payload(rank))
        routes.flat(payload(rank))

    ranks = run_job(program, init=False, unguarded=(0, 1), env=ACCELERATOR_PATH)
    assert_clean(ranks, 1, {"graph capture": 1})


def test_waiting_for_the_device_completes_a_call():
    def program(rank, start):
        torch._C._cuda_synchronize = lambda: raw_wait(work)  # A stand-in that no other hook sees.
        rankguard.enable()
        start()
        output = empty_flat(payload(rank))
        work = dist.all_gather_into_tensor(output, payload(rank), async_op=True)
        torch._C._cuda_synchronize()
        output.add_(1)
        dist.barrier()

    ranks = run_job(program, init=False, unguarded=(0, 1), env=ACCELERATOR_PATH | RAISE)
    assert_clean(ranks, verified=1)


@pytest.mark.skipif(not hasattr(_collective_utils, "local_tensor_mode"), reason="it needs a GPU")
def test_dtensors_all_to_all_which_waits_in_cpp_is_verified():
    def program(rank):
        _collective_utils.local_tensor_mode = object  # Takes the route of a mesh of GPUs.
        mesh = dist.init_device_mesh("cpu", (2,))
        _collective_utils.shard_dim_alltoall(torch.rand(4, 4) + rank, 0, 1, mesh, 0)

    assert_clean(run_job(program, env=ACCELERATOR_PATH | RAISE), verified=1)


def test_a_receive_says_nothing_about_the_collectives_around_it():
    def program(rank):
        if rank == 1:
            routes.flat(payload(rank))
            dist.recv(torch.zeros(1), 0)
            dist.send(torch.zeros(1), 0)
            return
        receiving = dist.irecv(torch.zeros(1), 1)
        routes.flat(payload(rank))
        dist.send(torch.zeros(1), 1)
        receiving.wait()

    assert_clean(run_job(program, env=ACCELERATOR_PATH, timeout=20), verified=1)
