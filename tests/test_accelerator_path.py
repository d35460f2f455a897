"""What NCCL needs of the accelerator path, as far as a CPU can show it."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import _collective_utils

import rankguard
from rankguard._hooks import kernels, windows
from rankguard._hooks.work import raw_wait
from rankguard._record import downloads, readings
from rankguard._report.reporter import reporter
from rankguard._runtime import devices
from tests import graphs, routes
from tests.jobs import ACCELERATOR_PATH, RAISE, assert_clean, await_condition, run_job
from tests.routes import empty_flat, payload


class SlowDevice:
    """Stands in for a device that runs behind its host: copies arrive when it catches up."""

    def __init__(self):
        self.copies, self.host_syncs = [], 0
        downloads.start_copy = lambda *copy: self.copies.append(copy)
        wait = downloads.PinnedDownload.wait

        def waiting(download, seconds):
            if self.copies:
                self.synchronize()
            return wait(download, seconds)

        downloads.PinnedDownload.wait = waiting

    def catch_up(self):
        while self.copies:
            host, words = self.copies.pop()
            host.copy_(words)

    def synchronize(self):
        self.host_syncs += 1
        self.catch_up()


def scatter_sum(rows):
    dist.reduce_scatter_tensor(rows[0].clone(), rows[:2].reshape(-1))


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
    monkeypatch.setattr(devices, "capturing_graph", lambda device: bool(capturing))

    def program(rank):
        # Gloo has no windows, so the hooks go around stand-ins for NCCL's methods.
        windows._opening(lambda: None)()
        routes.flat(payload(rank))
        windows._closing(lambda: None, lambda work: None)()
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


@pytest.mark.parametrize("call", [routes.flat, routes.as_list, scatter_sum])
def test_a_quantized_tensor_gets_torchs_own_answer(call):
    def program(rank):
        routes.empty_slots = lambda mine, group=None: [mine.clone(), mine.clone()]
        with pytest.raises(NotImplementedError, match="Quantized"):
            call(torch.quantize_per_tensor(payload(rank), 0.5, 0, torch.qint8))
        routes.flat(payload(rank))

    assert_clean(run_job(program, env=ACCELERATOR_PATH), 1, {"torch raised an error": 1})


def as_if_on_a_gpu():
    """From now on the guard takes this rank's tensors for CUDA's. Gloo serves both."""
    kernels._CPU = torch.device("cpu"), "cuda"
    torch.cuda.is_current_stream_capturing = bool
    return SlowDevice()


@pytest.mark.parametrize("fault", [None, "large"])
def test_gloo_on_a_gpu_costs_no_host_sync_until_the_program_asks_for_verdicts(fault):
    def program(rank):
        device = as_if_on_a_gpu()
        routes.flat(torch.rand(3 << 18) + rank)
        routes.awaited(payload(rank))
        during = device.host_syncs
        return during, rankguard.stats().verified, device.host_syncs

    for rank in run_job(program, 3, fault=fault):
        assert rank.value == (0, 2, 1)
        assert rank.kinds == ["order_mismatch"] * 2 * bool(fault)


def test_gloo_may_have_a_gpus_tensors_on_one_rank_and_the_cpus_on_another():
    def program(rank):
        if rank == 0:
            as_if_on_a_gpu()
        rows = torch.rand(2, 64)
        routes.flat(payload(rank))
        dist.scatter(torch.empty(64), None if rank else list(rows))
        dist.all_to_all_single(torch.empty_like(rows), rows)
        scatter_sum(rows)  # Samples are the same everywhere.

    on_gpu, on_cpu = run_job(program, env=RAISE)
    assert_clean([on_gpu], 2, {"some ranks gave CPU tensors and others not": 2})
    assert_clean([on_cpu], 1, {"some ranks gave CPU tensors and others not": 3})


def test_no_thread_touches_the_device_while_a_graph_is_captured_on_any():
    def program(rank, start):
        graph = graphs.install()()
        rankguard.enable()
        start()
        earlier = dist.all_gather(routes.empty_slots(payload(rank)), payload(rank), async_op=True)
        digests, readings.device_digests = readings.device_digests, None
        graph.capture_begin()
        earlier.wait()
        order = routes.senders(routes.flat(payload(rank)))
        dist.barrier()
        rankguard.flush()
        graph.capture_end()
        readings.device_digests = digests
        routes.flat(payload(rank))
        return order

    ranks = run_job(program, init=False, unguarded=(0, 1), env=ACCELERATOR_PATH | RAISE)
    assert_clean(ranks, 1, {"graph capture": 2})
    assert (ranks[0].value, ranks[0].stats.paired) == ((0, 1), 1)


@pytest.mark.parametrize("how", ["barrier", "poll"])
def test_an_output_is_not_read_on_a_stream_that_the_program_does_not_use_it_on(how):
    def program(rank):
        as_if_on_a_gpu()
        with mock.patch.object(torch.cpu, "current_stream", return_value="a side stream"):
            output = empty_flat(payload(rank))
            work = dist.all_gather_into_tensor(output, payload(rank), async_op=True)
        dist.barrier() if how == "barrier" else await_condition(work.is_completed)
        work.wait()

    assert_clean(run_job(program), 0, {"no wait was seen": 1})
