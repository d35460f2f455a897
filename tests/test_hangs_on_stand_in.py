"""Hangs as NCCL has them: a wait returns, the host stops later, and a watchdog aborts."""

import os
import signal
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch.nn.parallel import DistributedDataParallel

import rankguard
from tests import stand_in
from tests.jobs import assert_clean, assert_row, line_of, log_of, report_on, run_job
from tests.test_hangs import EXIT, QUICK, STALL, WITHDRAWN, forever, kinds_in, one, reporting

pytestmark = pytest.mark.usefixtures("compiled_stand_in")

HANG, EXITED = "rankguard: hang", "RANKGUARD_ON_HANG=exit"
ABORTED = "Watchdog caught collective operation timeout"
NEVER = {"RANKGUARD_STALL": "0"}


def run_ahead():
    behaviour = stand_in.load().behaviour
    behaviour.lag_ms, behaviour.host_runs_ahead = 0, True


def print_findings():
    rankguard.on_finding(lambda f: print("callback:", f.kind, f.severity, file=sys.stderr))


def blocking(group=None):
    dist.all_reduce(one(), group=group)


def awaited(group=None):
    dist.all_reduce(one(), group=group, async_op=True).wait()


def functional(group=None):
    funcol.all_reduce(one(), "sum", group or dist.group.WORLD).wait()


CALLS = [blocking, awaited, functional]


@pytest.mark.parametrize("fate", ["exits", "is killed"])
@pytest.mark.parametrize("gone", [0, 1], ids=["the store's host", "another"])
def test_ddp_with_a_peer_that_has_gone_is_hopeless_at_once(gone, fate, tmp_path):
    def program(rank):
        model = DistributedDataParallel(torch.nn.Linear(2, 2))
        for _ in range(2):
            model(torch.ones(2)).sum().backward()
        if rank == gone:
            time.sleep(0.5)
            sys.exit() if fate == "exits" else os.kill(os.getpid(), signal.SIGKILL)
        print_findings(), run_ahead(), stand_in.run_backward_on_a_device_thread()
        model(torch.ones(2)).sum().backward()
        stand_in.synchronise()

    env = reporting(tmp_path) | {"RANKGUARD_ON_HANG": "exit"}
    survivor = run_job(program, like="nccl", env=env, dying=(0, 1), timeout=30)[1 - gone]
    kind, log = "hang" if fate == "exits" else "rank_failed", survivor.stderr
    assert (survivor.status, log.count(f"rankguard: {kind}"), EXITED in log) == (1, 1, True)
    assert (log.count("callback:"), f"callback: {kind} error" in log) == (1, True)
    assert_row(log, f"rank {gone}", "has exited" if fate == "exits" else "was killed")
    assert kinds_in(tmp_path) == (1, {kind})


@pytest.mark.parametrize("launches", ["the first", "both"])
@pytest.mark.parametrize("call", CALLS)
def test_a_cycle_of_two_groups_is_hopeless(call, launches):
    def program(rank):
        first, second = (dist.new_group(), dist.new_group())[:: 1 - 2 * rank]
        print_findings(), run_ahead()
        call(first)
        if launches == "both":
            call(second)
        stand_in.synchronise()

    ranks = run_job(program, like="nccl", env=EXIT, dying=(0, 1), timeout=30)
    assert ("a cycle" in log_of(ranks), "may yet break it" in log_of(ranks)) == (True, False)
    assert EXITED in log_of(ranks)
    assert all(rank.stderr.count("callback: hang error") == 1 for rank in ranks)


def test_two_receives_that_wait_for_each_other_are_hopeless():
    def program(rank):
        run_ahead()
        dist.irecv(one(), 1 - rank).wait()
        stand_in.synchronise()

    log = log_of(run_job(program, like="nccl", env=EXIT, dying=(0, 1), timeout=30))
    assert ("a cycle" in log, EXITED in log) == (True, True)


def posts_and_then_makes_the_other(rank):
    first, second = (dist.new_group(), dist.new_group())[:: 1 - 2 * rank]
    work = dist.all_reduce(one(), group=first, async_op=True)
    time.sleep(4)
    blocking(second)
    work.wait()


def posts_a_receive(rank):
    work = dist.irecv(one(), 1 - rank)
    time.sleep(4)
    dist.isend(one(), 1 - rank).wait()
    work.wait()


def posts_a_batch_of_receives(rank):
    mine, theirs = (dist.new_group(), dist.new_group())[:: 1 - 2 * rank]
    works = dist.batch_isend_irecv([dist.P2POp(dist.irecv, one(), 1 - rank, mine)])
    time.sleep(4)
    works += dist.batch_isend_irecv([dist.P2POp(dist.isend, one(), 1 - rank, theirs)])
    for work in works:
        work.wait()


@pytest.mark.parametrize(
    "posts", [posts_and_then_makes_the_other, posts_a_receive, posts_a_batch_of_receives]
)
def test_calls_that_are_only_posted_are_no_cycle_and_no_stall(posts):
    def program(rank):
        run_ahead(), posts(rank), stand_in.synchronise()

    assert_clean(ranks := run_job(program, like="nccl", env=EXIT))
    assert STALL not in log_of(ranks)


def test_a_host_whose_stream_is_stuck_may_still_make_a_call_on_gloo():
    def program(rank):
        on_cpu = dist.new_group(backend="gloo")
        run_ahead()
        if rank == 0:
            awaited()
            time.sleep(4)
        dist.barrier(on_cpu)
        if rank == 1:
            awaited()
        stand_in.synchronise()

    assert_clean(ranks := run_job(program, like="nccl", env=EXIT))
    assert (STALL in log_of(ranks), "cannot go on" in log_of(ranks)) == (True, False)


def test_a_cycle_is_not_proved_while_another_thread_may_make_the_call():
    def program(rank):
        threading.Thread(target=forever, daemon=True).start()
        groups = dist.new_group(), dist.new_group()
        run_ahead(), awaited(groups[rank]), stand_in.synchronise()

    log = log_of(run_job(program, like="nccl", env=EXIT, until="a cycle", linger=2.5))
    assert ("may yet break it" in log, EXITED in log) == (True, False)


def with_a_timeout_of(seconds, program, **options):
    def starting(rank, start):
        start(timeout=timedelta(seconds=seconds))
        dist.barrier()
        print_findings(), run_ahead()
        return program(rank)

    return run_job(starting, like="nccl", init=False, **options)


def goes_on_launching():
    for _ in range(100):
        awaited()
        time.sleep(0.2)


def never_waits():
    work = dist.all_reduce(one(), async_op=True)
    forever(), work


@pytest.mark.parametrize("env", [{}, NEVER], ids=["default", "no notices"])
@pytest.mark.parametrize("call", [blocking, awaited, goes_on_launching, never_waits])
@pytest.mark.thinned("env", every=4)
def test_the_hang_is_logged_written_and_handed_on_before_the_watchdog_aborts(call, env, tmp_path):
    def program(rank):
        if rank == 1:
            time.sleep(10)
            os._exit(0)
        call()
        stand_in.synchronise()

    ranks = with_a_timeout_of(8, program, env=env | reporting(tmp_path), dying=(0, 1))
    before, aborted, _ = ranks[0].stderr.partition(ABORTED)
    assert (ranks[0].status, aborted) == (-signal.SIGABRT, ABORTED)
    assert (before.count(HANG), before.count("callback: hang error")) == (1, 1), before
    assert_row(before, "rank 1", "busy", line_of(program, "sleep"))
    [finding] = report_on(tmp_path / "reports")[1]["findings"]
    assert (finding["kind"], finding["severity"]) == ("hang", "error")


def test_a_rank_that_comes_just_before_the_timeout_leaves_a_clean_report(tmp_path):
    def program(rank):
        if rank == 1:
            told = tmp_path / "told"
            while not told.exists():
                time.sleep(0.05)
        rankguard.on_finding(lambda finding: (tmp_path / "told").touch())
        blocking()
        stand_in.synchronise()

    assert_clean(ranks := with_a_timeout_of(12, program, env=NEVER | reporting(tmp_path)))
    assert (HANG in log_of(ranks), WITHDRAWN in log_of(ranks)) == (True, True)
    assert kinds_in(tmp_path, "--strict") == (0, set())


def test_a_job_that_idles_past_its_timeout_is_told_nothing():
    def program(rank):
        other = dist.new_group(timeout=timedelta(seconds=4))
        dist.send(one(), 1) if rank == 0 else dist.recv(one(), 0)
        blocking(), awaited(other), stand_in.synchronise()
        time.sleep(6)

    assert_clean(ranks := with_a_timeout_of(4, program, env=QUICK))
    assert "rankguard: " not in ranks[1].stderr
    assert (HANG in log_of(ranks), STALL in log_of(ranks)) == (False, False)


def test_where_a_timeout_raises_nothing_is_said_of_an_abort():
    def program(rank, start):
        start(timeout=timedelta(seconds=5))
        if rank == 0:
            with pytest.raises(RuntimeError, match="Timed out"):
                blocking()
        time.sleep(7 * rank)

    env = NEVER | {"TORCH_NCCL_BLOCKING_WAIT": "1"}
    waiter = run_job(program, like="nccl", init=False, env=env)[0]
    assert [(f.kind, f.severity) for f in waiter.findings] == [("hang", "warning")]
    assert "abort" not in waiter.stderr


def test_a_posted_receive_is_told_before_the_abort_though_its_group_goes_on():
    def program(rank):
        work = rank and dist.irecv(one(), 0)
        for _ in range(200):
            blocking(), time.sleep(0.05)
        os._exit(0), work

    listener = with_a_timeout_of(8, program, dying=(0, 1))[1]
    before, aborted, _ = listener.stderr.partition(ABORTED)
    assert (aborted, before.count(HANG), before.count("callback: hang error")) == (ABORTED, 1, 1)
    assert_row(before, "rank 1", "waiting in recv", line_of(program, "irecv"))


def test_a_peer_may_make_a_destructors_call_after_its_farewell(store_server):
    class Logger:
        def __del__(self):
            blocking(), stand_in.synchronise()

    def program(rank, start):
        start(store=dist.TCPStore("127.0.0.1", store_server.port))
        dist.barrier()
        logger = Logger()
        run_ahead()
        if rank == 1:
            rankguard._switch._at_exit()  # A forked rank would free nothing after it.
        del logger
        time.sleep(4)

    assert_clean(ranks := run_job(program, like="nccl", init=False, env=EXIT))
    assert (HANG in log_of(ranks), STALL in log_of(ranks)) == (False, False)


def test_a_timeout_that_the_program_has_extended_is_not_taken_to_be_near():
    def program(rank, start):
        start(timeout=timedelta(seconds=8))
        dist.barrier(), run_ahead()
        dist.distributed_c10d._add_ephemeral_timeout_for_all_pgs(timedelta(minutes=5))
        time.sleep(7 * rank)
        blocking(), stand_in.synchronise()

    assert_clean(ranks := run_job(program, like="nccl", init=False, env=NEVER))
    assert HANG not in log_of(ranks)
