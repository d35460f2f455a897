"""A rank that keeps the others waiting is named, with its line. Other uneven jobs get no word."""

import gc
import math
import os
import socket
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from rankguard._hooks.threads import read_threads
from rankguard._pace.profile import Profile
from tests import stand_in
from tests.jobs import assert_clean, assert_row, line_of, log_of, needs_fsdp, report_on, run_job
from tests.test_hangs import one, reporting
from tests.training import Net, average_gradients, batch, ddp, fsdp2, sgd, steps_of, train

STRAGGLER, LATE, STEPS = "rankguard: straggler", 0.06, 160


def dawdle():
    time.sleep(LATE)


def slow_data(step):
    if dist.get_rank() == 1:
        dawdle()
    return batch(step)


def one_layer():
    """Each parameter takes a call, and on a busy machine each call keeps some rank waiting."""
    torch.manual_seed(0)
    return torch.nn.Linear(8, 4, bias=False)


def under_ddp(rank):
    train(ddp(), steps=STEPS, data=slow_data)


def with_buffers_that_ddp_syncs(rank):
    model = DistributedDataParallel(torch.nn.Sequential(Net(), torch.nn.BatchNorm1d(4)))
    train(model, steps=STEPS, data=slow_data)


def in_the_backward_pass(rank):
    model = ddp()
    model.module.body.weight.register_hook(lambda _: dawdle() if rank == 1 else None)
    train(model, steps=STEPS)


def under_fsdp(rank):
    train(fsdp2(Net()), steps=STEPS, data=slow_data)


def while_it_sends_a_metric_now_and_then(rank):
    for step in steps_of(model := ddp(), sgd(model), STEPS, slow_data):
        if step % 10 == 0:
            dist.send(one(), 0) if rank else dist.recv(one(), 1)


def with_no_optimizer(rank):
    for step in range(STEPS + 40):
        slow_data(step)
        for _ in range(3):
            dist.all_reduce(one())


def in_a_mesh(rank):
    """Rank 0 waits for rank 1 in their row, and keeps rank 2 waiting in their column."""
    mesh, model = dist.init_device_mesh("cpu", (2, 2)), one_layer()
    for _ in steps_of(model, sgd(model), STEPS, slow_data):
        average_gradients(model, mesh.get_group(1))
        average_gradients(model, mesh.get_group(0))


def in_one_of_two_pipelines(rank):
    """Ranks 0 and 1 are the first stage, and ranks 2 and 3 the second, which is slower."""
    stages, model = [dist.new_group([0, 1]), dist.new_group([2, 3])], one_layer()
    for _ in steps_of(model, sgd(model), STEPS, slow_data):
        if rank < 2:
            dist.send(one(), rank + 2), dist.recv(one(), rank + 2)
        else:
            dist.recv(one(), rank - 2), time.sleep(0.02), dist.send(one(), rank - 2)
        average_gradients(model, stages[rank // 2])


@pytest.mark.parametrize(
    ("program", "size"),
    [
        (under_ddp, 3),
        (with_buffers_that_ddp_syncs, 2),
        (in_the_backward_pass, 2),
        pytest.param(under_fsdp, 2, marks=needs_fsdp),
        (while_it_sends_a_metric_now_and_then, 2),
        (with_no_optimizer, 2),
        (in_a_mesh, 4),
        (in_one_of_two_pipelines, 4),
    ],
)
def test_a_late_rank_is_named_once_with_its_line_and_fails_no_gate(program, size, tmp_path):
    ranks = run_job(lambda rank: program(rank) or os.getpid(), size, env=reporting(tmp_path))
    log, host = log_of(ranks), socket.gethostname()
    assert_clean(ranks)
    assert log.count(STRAGGLER) == 1, log
    assert_row(log, STRAGGLER, f"rank 1 ({host}, pid {ranks[1].value}) was last in", "of the job's")
    assert_row(log, "It spent that time at", line_of(dawdle, "sleep"), "time.sleep(LATE)")
    status, report = report_on(tmp_path / "reports", "--strict")
    [straggler] = report["stragglers"]
    assert (status, straggler["rank"], straggler["host"]) == (0, 1, host)
    assert straggler["seconds_lost"] > 40 * LATE


def in_turn(rank, step):
    return rank == step % 2


def by_chance(rank, step):
    return torch.rand((), generator=torch.Generator().manual_seed(1000 * rank + step)) < 0.4


def in_its_warm_up(rank, step):
    return rank == 1 and step < 50


def in_one_long_evaluation(rank, step):
    return 70 * (rank == 0 and step == 60)


def in_a_checkpoint_now_and_then(rank, step):
    return 5 * (rank == 0 and step % 20 == 0)


@pytest.mark.parametrize(
    "is_late",
    [in_turn, by_chance, in_its_warm_up, in_one_long_evaluation, in_a_checkpoint_now_and_then],
)
def test_a_rank_that_is_late_only_sometimes_is_no_straggler(is_late):
    def program(rank):
        for step in steps_of(model := ddp(), sgd(model), STEPS):
            time.sleep(0.04 * float(is_late(rank, step)))

    ranks = run_job(program)
    assert STRAGGLER not in log_of(ranks)
    assert ranks[0].stats.compared["lateness"] == STEPS // 16 - 2


def test_the_stages_of_a_pipeline_are_not_compared_and_that_is_counted():
    def program(rank):
        for _ in steps_of(model := Net(), sgd(model), STEPS):
            dist.recv(one(), 0) if rank else dist.send(one(), 1)
            time.sleep(0.04 * rank)
            dist.all_reduce(one())

    ranks = run_job(program)
    assert STRAGGLER not in log_of(ranks)
    assert ranks[0].stats.not_compared["no other rank does the same work"] == STEPS // 16 - 2


def test_a_server_that_waits_for_requests_is_no_straggler():
    def program(rank):
        for _ in range(STEPS):
            time.sleep(0.04 * (rank == 0))
            dist.broadcast(one(), 0)
            dist.all_reduce(one())

    ranks = run_job(program)
    assert (STRAGGLER in log_of(ranks), ranks[0].stats.compared["lateness"] > 5) == (False, True)


def test_an_ignored_straggler_is_neither_logged_nor_reported(tmp_path):
    env = reporting(tmp_path) | {"RANKGUARD_IGNORE": "straggler"}
    assert STRAGGLER not in log_of(run_job(under_ddp, env=env))
    assert report_on(tmp_path / "reports")[1]["stragglers"] == []


@pytest.mark.usefixtures("compiled_stand_in")
@pytest.mark.parametrize("slow", ["device", "host", None])
def test_on_a_device_a_slow_gpu_is_told_from_a_slow_host(slow, tmp_path):
    def program(rank):
        optimizer, kernel = sgd(Net()), stand_in.act_as_a_device()
        for step in range(STEPS):
            if (slow, rank) == ("host", 1):
                dawdle()
            kernel(0.02 + LATE * ((slow, rank) == ("device", 1)))
            dist.all_reduce(one())
            optimizer.step()
            # With nothing slow, one host lags while its device has work enough.
            time.sleep(0.018 * ((slow, rank) == (None, 1)))
            if slow or step % 40 == 39:
                stand_in.synchronise()

    log = log_of(run_job(program, like="nccl", env=reporting(tmp_path)))
    found = report_on(tmp_path / "reports")[1]["stragglers"]
    assert [(each["rank"], each["slow_part"]) for each in found] == ([(1, slow)] if slow else [])
    assert ("Its device is slow" in log, line_of(dawdle, "sleep") in log) == (
        slow == "device",
        slow == "host",
    )


def test_a_running_threads_stack_is_read_safely_while_collections_let_it_run_on():
    def descend(depth):
        return descend(depth - 1) if depth else time.sleep(1e-3)

    def run(done):
        while not done.is_set():
            descend(600)
            time.sleep(1e-3)

    def program(rank):
        done, profile = threading.Event(), Profile()
        (thread := threading.Thread(target=run, args=(done,))).start()
        gc.callbacks.append(lambda *_: time.sleep(5e-4))  # As a finalizer that frees a tensor.
        gc.set_threshold(50)
        for _ in range(100):
            time.sleep(1e-3)
            profile._due = -math.inf
            profile.sample(thread.ident, 0.0)
            read_threads([])
        done.set()
        thread.join()
        return len(profile.fresh) > 0, gc.get_threshold()[0]

    assert run_job(program, 1)[0].value == (True, 50)
