"""Long waits in correct programs: caught timeouts, idle servers, and calls that are only posted."""

import contextlib
import os
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import rankguard
from tests.jobs import assert_clean, log_of, report_on, run_job
from tests.test_hangs import EXIT, QUICK, STALL, WITHDRAWN, forever, kinds_in, one, reporting

SHORT = timedelta(seconds=1.5)


def severities_in(folder):
    status, report = report_on(folder / "reports")
    return status, [(finding["kind"], finding["severity"]) for finding in report["findings"]]


def in_a_barrier(group):
    return lambda: dist.barrier(group)


def in_ddp(group):
    model = DistributedDataParallel(torch.nn.Linear(1, 1), process_group=group)
    return lambda: model(one()).backward()


@pytest.mark.parametrize("ending", ["destroys", "exits", "is killed"])
@pytest.mark.parametrize("prepare", [in_a_barrier, in_ddp])
def test_a_timeout_that_the_program_catches_is_no_error(prepare, ending, tmp_path):
    def program(rank):
        probe = prepare(dist.new_group(timeout=SHORT))
        if rank == 0:
            with pytest.raises(RuntimeError, match="Timed out"):
                probe()
        dist.barrier()
        if ending == "is killed":
            time.sleep(3)
            os._exit(0)
        if ending == "exits":
            sys.exit()

    run_job(program, env=reporting(tmp_path))
    status, found = severities_in(tmp_path)
    assert (status, set(found) <= {("hang", "warning")}) == (0, True), found
    assert found or prepare is in_ddp  # DDP's timeout is raised in C++, where we may not see it.


def test_a_wait_that_is_given_up_at_its_own_deadline_is_no_error(tmp_path):
    def program(rank):
        group = dist.new_group()
        if rank == 0:
            with pytest.raises(RuntimeError, match="timed out"):
                dist.barrier(group, async_op=True).wait(timedelta(seconds=3))
        dist.barrier()

    assert STALL in log_of(run_job(program, env=QUICK | reporting(tmp_path)))
    assert severities_in(tmp_path)[0] == 0


@pytest.mark.parametrize("cleanup", ["none", "destroy", "a barrier", "killed"])
def test_a_timeout_that_ends_the_process_is_an_error(cleanup, tmp_path):
    def program(rank):
        group = dist.new_group(timeout=SHORT)
        rankguard.on_finding(lambda finding: print("callback:", finding.severity))
        try:
            dist.barrier(group) if rank == 0 else time.sleep(3)
        except RuntimeError:
            if cleanup == "killed":
                os._exit(1)
            sys.exit(1)
        finally:
            if cleanup == "a barrier":
                dist.barrier()
            if cleanup == "destroy":
                dist.destroy_process_group()

    waiter = run_job(program, env=reporting(tmp_path), dying=(0,))[0]
    assert severities_in(tmp_path) == (1, [("hang", "error")])
    assert waiter.stderr.count("rankguard: hang") == 1
    assert cleanup == "killed" or waiter.stdout.endswith("callback: warning\ncallback: error\n")


def test_a_server_is_told_of_its_first_idle_spell_alone_and_may_be_stopped_in_another(tmp_path):
    def program(rank):
        for spell in (3, 3.5, 600):
            if rank == 0:
                if spell == 600:
                    threading.Timer(3.5, print, ["stop it"], {"file": sys.stderr}).start()
                time.sleep(spell)
            dist.broadcast_object_list([spell], 0)

    log = log_of(run_job(program, 3, env=QUICK | reporting(tmp_path), until="stop it"))
    assert (log.count(STALL), log.count(WITHDRAWN)) == (1, 1), log
    assert kinds_in(tmp_path, "--strict") == (0, set())


@pytest.mark.parametrize("difference", ["far longer", "at another line"])
def test_a_wait_unlike_the_routine_one_is_told(difference, tmp_path):
    def program(rank):
        for spell in (2.5, 600):
            if rank == 0:
                if spell == 600:
                    threading.Timer(20 if difference == "far longer" else 5, stop).start()
                    if difference == "at another line":
                        forever()
                time.sleep(spell)
            dist.broadcast(one(), 0)

    def stop():
        print("stop it", file=sys.stderr)

    log = log_of(run_job(program, env=QUICK | reporting(tmp_path), until="stop it"))
    assert (log.count(STALL), kinds_in(tmp_path)) == (2, (1, {"hang"})), log


def polls(work):
    return work.is_completed


def looks_at_its_future(work):
    return work.get_future().done


def ignores(work):
    return bool


@pytest.mark.parametrize("watch", [polls, looks_at_its_future, ignores])
def test_a_posted_stop_flag_is_no_stall_while_the_ranks_work(watch):
    def program(rank):
        control, flag = dist.new_group(), torch.zeros(1)
        if rank:
            is_set = watch(stop := dist.broadcast(flag, 0, control, async_op=True))
        for step in range(40):
            time.sleep(0.1 * (rank == 0))
            work = dist.all_reduce(one(), async_op=bool(step % 2))
            work and work.wait()
            assert not (rank and step < 39 and is_set())
        stop.wait() if rank else dist.broadcast(one(), 0, control)

    assert_clean(ranks := run_job(program, env=EXIT | {"RANKGUARD_STALL": "2"}))
    assert STALL not in log_of(ranks)


def test_a_call_that_overlaps_long_work_is_no_stall():
    def program(rank):
        time.sleep(3.5 * rank)
        work = dist.barrier(async_op=True)
        time.sleep(4 * (1 - rank))
        work.wait()

    assert_clean(ranks := run_job(program, env=EXIT))
    assert STALL not in log_of(ranks)


def test_a_rank_with_a_posted_flag_that_holds_up_the_rest_is_busy_and_in_no_cycle():
    def program(rank):
        control = dist.new_group()
        if rank:
            stop = dist.broadcast(one(), 0, control, async_op=True)
            forever(), stop
        dist.all_reduce(one())

    log = log_of(run_job(program, env=QUICK, until=STALL))
    assert ("busy" in log, "a cycle" in log, "waiting in broadcast" in log) == (True, False, False)


@pytest.mark.parametrize("how", ["wait", "poll", "future"])
def test_a_posted_call_is_a_stall_once_the_program_comes_to_wait_for_it(how):
    def program(rank):
        control = dist.new_group()
        work = rank and dist.broadcast(one(), 0, control, async_op=True)
        for _ in range(30):
            time.sleep(0.1), dist.barrier()
        if rank == 0:
            forever()
        while how == "poll" and not work.is_completed():
            time.sleep(0.1)
        work.wait() if how == "wait" else work.get_future().wait()

    log = log_of(run_job(program, env={"RANKGUARD_STALL": "2"}, until=STALL, timeout=20))
    assert "waiting in broadcast" in log


def test_a_timeout_that_is_shortened_later_hurries_the_notice():
    def program(rank):
        dist.barrier()
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=8))
        forever() if rank else dist.barrier()

    assert STALL in log_of(run_job(program, until=STALL, timeout=20))


def test_a_thread_that_still_listens_for_a_flag_when_the_job_ends_is_no_error(tmp_path):
    def program(rank):
        control = dist.new_group()

        def listen():
            with contextlib.suppress(RuntimeError):
                dist.broadcast(one(), 0, control)

        if rank == 1:
            threading.Thread(target=listen, daemon=True).start()
        dist.barrier()
        time.sleep(0.5 + 0.3 * rank)
        dist.destroy_process_group()
        os._exit(0)

    run_job(program, env=reporting(tmp_path))
    assert severities_in(tmp_path)[0] == 0
