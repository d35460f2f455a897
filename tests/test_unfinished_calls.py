"""Hangs as a job or a group starts, and in a call that every rank has made."""

import contextlib
import os
import re
import socket
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from rankguard._record import marks
from tests import stand_in
from tests.jobs import assert_clean, assert_row, line_of, log_of, report_on, run_job
from tests.test_hangs import QUICK, STALL, WITHDRAWN, forever, kinds_in, one, reporting

ALL_MADE = "all ranks have made this call, and it does not complete"


@pytest.mark.parametrize("store", ["tcp", "file"])
def test_a_rank_that_is_late_for_init_is_named_and_the_job_ends_clean(
    store, store_server, tmp_path
):
    def program(rank, start):
        time.sleep(5 * (rank == 2))
        start(
            **({"store": dist.TCPStore("127.0.0.1", store_server.port)} if store == "tcp" else {})
        )
        dist.all_reduce(one())

    ranks = run_job(program, 3, init=False, store=store, env=QUICK | reporting(tmp_path))
    log = log_of(ranks)
    assert_row(log, "ranks 0-1", "waiting in init_process_group for rank 2")
    assert_row(log, "rank 2", "has not come")
    assert (log.count(STALL), log.count(WITHDRAWN)) == (1, 1)
    [notice] = report_on(tmp_path / "reports")[1]["notices"]
    assert (notice["kind"], WITHDRAWN in notice["withdrawal"]) == ("stall", True)
    assert kinds_in(tmp_path, "--strict") == (0, set())


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.mark.parametrize(
    ("size", "absent", "words"),
    [
        (3, 2, "waiting in init_process_group for rank 2 "),
        (2, 1, "Look at whether rank 1 started"),
        (2, 0, "where rank 0 should serve one"),
    ],
)
def test_where_rank_0_serves_the_store_the_absent_rank_is_named(size, absent, words):
    def program(rank, start):
        if rank == absent:
            forever()
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=size)

    port, env = free_port(), {"RANKGUARD_STALL": "3"}
    log = log_of(run_job(program, size, init=False, env=env, until=STALL, linger=2.5, timeout=30))
    assert (log.count(STALL), words in log) == (1, True), log
    assert line_of(program, "init_process_group") in log


def test_a_timeout_in_init_is_a_hang_and_the_error_is_still_torchs(store_server):
    def program(rank, start):
        if rank == 0:
            store = dist.TCPStore("127.0.0.1", store_server.port)
            with pytest.raises(RuntimeError):
                start(store=store, timeout=timedelta(seconds=3))

    [finding] = run_job(program, init=False, env={"RANKGUARD_STALL": "0"})[0].findings
    assert (finding.kind, finding.op, finding.culprits) == ("hang", "init_process_group", (1,))


def test_a_rank_that_skips_new_group_is_shown_where_it_is(tmp_path):
    def program(rank):
        if rank != 2:
            dist.new_group([0, 2])
        dist.barrier()

    log = log_of(run_job(program, 3, env=QUICK | reporting(tmp_path), until=STALL, timeout=20))
    assert_row(log, "rank 0", "new_group of ranks 0,2 for rank 2", line_of(program, "new_group"))
    assert_row(log, "ranks 1-2", "waiting in barrier", "for rank 0", line_of(program, "barrier"))
    assert ("Every rank must call new_group" in log, "batch_isend" in log) == (True, False)
    assert kinds_in(tmp_path) == (1, {"hang"})


def test_ranks_that_all_start_slowly_get_no_word():
    def program(rank, start):
        def connect(store, rank, size, timeout):
            time.sleep(3)
            return dist.ProcessGroupGloo(store, rank, size, timeout)

        dist.Backend.register_backend("slow", connect, devices=["cpu"])
        start(backend="slow")
        dist.barrier()

    ranks = run_job(program, init=False, env={"RANKGUARD_STALL": "10"})
    assert_clean(ranks)
    assert STALL not in log_of(ranks)


def stop_the_transport(seconds):
    """Both of gloo's threads on rank 1 are kept busy, so no later call of that rank runs."""
    time.sleep(0.5 * (dist.get_rank() != 1))
    for _ in range(2):
        future = dist.all_reduce(one(), async_op=True).get_future()
        if dist.get_rank() == 1:
            future.then(lambda _: time.sleep(seconds))
    time.sleep(1)


def in_ddp(model):
    model(torch.ones(2)).sum().backward()


def by_its_handle(model):
    work = dist.all_reduce(one(), async_op=True)
    work.wait()


@pytest.mark.parametrize("call", [lambda model: dist.barrier(), in_ddp, by_its_handle])
def test_a_call_that_all_have_made_points_at_the_network_and_is_withdrawn(call, tmp_path):
    def program(rank):
        model = DistributedDataParallel(torch.nn.Linear(2, 2))
        stop_the_transport(8)
        call(model)
        time.sleep(1.5)

    ranks = run_job(program, 3, env={"RANKGUARD_STALL": "2"} | reporting(tmp_path))
    log = log_of(ranks)
    assert (log.count(ALL_MADE), log.count(WITHDRAWN), "the network" in log) == (1, 1, True), log
    assert_row(log, "ranks 0-2", "waiting in")
    assert kinds_in(tmp_path, "--strict") == (0, set())


def test_its_timeout_is_a_hang_with_no_culprit():
    def program(rank, start):
        start(timeout=timedelta(seconds=5))
        stop_the_transport(9)
        with contextlib.suppress(RuntimeError):
            dist.all_reduce(one())

    [finding] = run_job(program, init=False, env={"RANKGUARD_STALL": "0"})[0].findings
    assert (finding.kind, finding.culprits, ALL_MADE in finding.detail) == ("hang", (), True)


def test_a_backward_pass_that_is_slow_on_all_ranks_after_its_last_call_gets_no_word():
    def program(rank):
        model = DistributedDataParallel(torch.nn.Linear(2, 2))
        (given := torch.ones(2, requires_grad=True) * 1).register_hook(lambda _: time.sleep(4))
        model(given).sum().backward()

    assert STALL not in log_of(run_job(program, env=QUICK))


@pytest.mark.usefixtures("compiled_stand_in")
class TestOnADevice:
    def test_the_rank_whose_device_has_not_reached_the_call_is_named(self, tmp_path):
        def program(rank):
            kernel = stand_in.act_as_a_device()
            dist.all_reduce(one())
            kernel(7 * (rank == 2))
            dist.broadcast(one(), 0)
            for _ in range(100):  # Further than the ring of last calls reaches.
                dist.all_reduce(one(), op=dist.ReduceOp.MAX)
            stand_in.synchronise()
            time.sleep(1.5)

        env = {"RANKGUARD_STALL": "2"} | reporting(tmp_path)
        log = log_of(run_job(program, 3, like="nccl", env=env))
        assert (log.count(ALL_MADE), log.count(WITHDRAWN)) == (1, 1), log
        assert_row(log, "rank 2", "its device has not reached the call")
        assert_row(log, "Look at the device of rank 2", socket.gethostname())
        assert kinds_in(tmp_path, "--strict") == (0, set())

    def test_it_is_told_before_the_watchdog_aborts(self, tmp_path):
        def program(rank, start):
            start(timeout=timedelta(seconds=10))
            stand_in.act_as_a_device()(60 * rank)
            dist.all_reduce(one())
            stand_in.synchronise()

        env = {"RANKGUARD_STALL": "0"} | reporting(tmp_path)
        log = log_of(run_job(program, like="nccl", init=False, env=env, dying=(0, 1)))
        assert (log.count("rankguard: hang"), "rank_failed" in log) == (1, False), log
        assert_row(log, "rank 0", "for rank 1", line_of(program, "all_reduce"))
        assert kinds_in(tmp_path) == (1, {"hang"})

    def test_a_job_with_more_calls_than_marks_blames_no_device_that_waits_in_one(self):
        def program(rank, start):
            marks._LARGEST_BURST, marks._MARKS_PER_SECOND = 8 + 5 * rank, 50
            start()
            kernel = stand_in.act_as_a_device()
            for call in range(40):
                kernel(6 * ((rank, call) == (2, 20)))
                dist.all_reduce(one())
                time.sleep(0.005 * (call > 20))
            stand_in.synchronise()

        log = log_of(run_job(program, 3, like="nccl", init=False, env={"RANKGUARD_STALL": "2"}))
        assert ALL_MADE in log, log  # A rank with few marks may see its wait late, and add to it.
        assert not re.search(r"ranks? [01].* its device has not|for ranks? [01]|a cycle", log), log

    def test_a_long_kernel_on_all_ranks_gets_no_word(self):
        def program(rank):
            kernel = stand_in.act_as_a_device()
            dist.all_reduce(one())
            kernel(4)
            dist.all_reduce(one())
            stand_in.synchronise()
            time.sleep(3)

        assert STALL not in log_of(run_job(program, like="nccl", env=QUICK))

    def test_a_rank_that_never_starts_is_named_at_the_first_call(self, store_server):
        def program(rank, start):
            if rank == 1:
                forever()
            os.environ["TORCH_GLOO_LAZY_INIT"] = "1"  # As with NCCL, the first call connects.
            start(store=dist.TCPStore("127.0.0.1", store_server.port))
            dist.all_reduce(one())

        log = log_of(run_job(program, like="nccl", init=False, env=QUICK, until=STALL, timeout=20))
        assert_row(log, "rank 1", "has not come")
