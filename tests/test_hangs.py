"""Jobs that hang, or only seem to, and what their logs and reports say."""

import contextlib
import os
import queue
import re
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
from tests import routes
from tests.jobs import (
    PATHS,
    assert_clean,
    assert_row,
    await_condition,
    line_of,
    log_of,
    report_on,
    run_command,
    run_job,
    torchrun,
    write_program,
)

QUICK = {"RANKGUARD_STALL": "0.5"}
EXIT = QUICK | {"RANKGUARD_ON_HANG": "exit"}
STALL, WITHDRAWN = "rankguard: stall", "the ranks moved on"


def one():
    return torch.ones(1)


def forever():
    threading.Event().wait()


def reporting(folder):
    return {"RANKGUARD_REPORT": str(folder / "reports"), "TMPDIR": str(folder)}


def kinds_in(folder, *options):
    status, report = report_on(folder / "reports", *options)
    return status, {finding["kind"] for finding in report["findings"]}


@pytest.mark.parametrize("stall", ["0", "3600"])
@pytest.mark.parametrize("env", PATHS)
def test_a_barrier_among_gathers_is_a_mismatch_whatever_the_stall_time(env, stall, tmp_path):
    def program(rank):
        if rank == 2:
            dist.barrier()
        dist.all_gather([one() for _ in range(3)], one())

    env = env | reporting(tmp_path) | {"RANKGUARD_STALL": stall}
    log = log_of(run_job(program, 3, env=env, until="call_mismatch", timeout=10))
    assert log.count("rankguard:") == 1
    assert_row(log, "ranks 0-1", "all_gather", line_of(program, "all_gather"))
    assert_row(log, "rank 2", "barrier", line_of(program, "barrier"), "dist.barrier()")
    assert kinds_in(tmp_path) == (1, {"call_mismatch"})


class StuckDataset(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        time.sleep(30)


def sleeps():
    time.sleep(30)


def loads():
    next(iter(torch.utils.data.DataLoader(StuckDataset(), num_workers=1)))


def locks():
    (lock := threading.Lock()).acquire() and lock.acquire()


def computes():
    any(False for _ in iter(int, 1))


@pytest.mark.parametrize("sit", [sleeps, loads, locks, computes])
def test_a_rank_that_sits_in_python_is_shown_at_its_line(sit, tmp_path):
    def program(rank):
        dist.barrier()
        if rank == 1:
            sit()
        dist.all_reduce(one())

    log = log_of(run_job(program, 3, env=QUICK | reporting(tmp_path), until=STALL, timeout=10))
    assert_row(log, "ranks 0,2", "all_reduce", "for rank 1", line_of(program, "all_reduce"))
    assert_row(log, "rank 1", "busy", line_of(sit, "    "))
    assert_row(log, "rank 1", "last made barrier", line_of(program, "barrier"))
    assert kinds_in(tmp_path) == (1, {"hang"})  # It was ended by SIGKILL.


def in_a_future(tensor):
    dist.all_reduce(tensor, async_op=True).get_future().wait()


def polling(tensor):
    work = dist.all_reduce(tensor, async_op=True)
    await_condition(work.is_completed)


def functional(tensor):
    funcol.wait_tensor(funcol.all_reduce(tensor, "sum", dist.group.WORLD))


WAYS_TO_WAIT = {
    "all_reduce": dist.all_reduce,
    "future": in_a_future,
    "polling": polling,
    "functional": functional,
    "broadcast": lambda tensor: dist.broadcast(tensor, 0),
    "gather": routes.as_list,
    "monitored_barrier": lambda tensor: dist.monitored_barrier(),
    "gather_with_rank": rankguard.gather_with_rank,
    "message": lambda tensor: dist.recv(tensor, 0) if dist.get_rank() else dist.send(tensor, 1),
    "any source": lambda tensor: dist.recv(tensor) if dist.get_rank() else dist.send(tensor, 1),
}


@pytest.mark.parametrize("call", WAYS_TO_WAIT.values(), ids=WAYS_TO_WAIT)
def test_a_slow_rank_gets_one_notice_which_is_withdrawn_and_the_job_ends_clean(call, tmp_path):
    def program(rank):
        dist.barrier()
        time.sleep(4 * (rank == 0))
        call(one())

    ranks = run_job(program, env=EXIT | reporting(tmp_path))
    assert_clean(ranks)
    assert (log_of(ranks).count(STALL), log_of(ranks).count(WITHDRAWN)) == (1, 1)
    assert_row(log_of(ranks), "rank 0", "busy", line_of(program, "sleep"))
    assert kinds_in(tmp_path, "--strict") == (0, set())
    assert os.listdir(tmp_path) == ["reports"]


def test_a_stall_is_off_the_record_as_soon_as_its_call_returns(tmp_path):
    def program(rank):
        dist.barrier()
        rankguard.flush()
        time.sleep(4 * (rank == 0))
        dist.barrier()
        os._exit(0)

    assert STALL in log_of(run_job(program, env=QUICK | reporting(tmp_path)))
    assert kinds_in(tmp_path) == (0, set())


def test_each_of_two_stalls_is_told_and_a_straggler_does_not_repeat_one():
    def program(rank):
        time.sleep([0, 2.2, 5][rank])
        dist.barrier()
        time.sleep(3 * (rank == 0))
        dist.barrier()

    log = log_of(run_job(program, 3, env=QUICK))
    assert (log.count(STALL), log.count(WITHDRAWN)) == (2, 2), log


@pytest.mark.parametrize(
    ("env", "seconds", "is_told"),
    [({}, 6, True), ({}, 600, False), ({"RANKGUARD_STALL": "0"}, 6, False)],
)
def test_the_stall_time_is_half_a_short_timeout_and_zero_is_never(env, seconds, is_told):
    def program(rank):
        group = dist.new_group(timeout=timedelta(seconds=seconds))
        time.sleep(5.2 * rank)
        dist.barrier(group)

    assert (STALL in log_of(run_job(program, env=env))) == is_told


def opposite_orders(rank):
    groups = dist.new_group(), dist.new_group()
    if rank == 0:
        dist.all_reduce(one(), group=groups[0])  # First here.
    dist.all_reduce(one(), group=groups[1])  # First there.
    dist.all_reduce(one(), group=groups[0])


def both_receive(rank):
    if rank == 0:
        dist.recv(one(), 1)  # First here.
    dist.irecv(one(), 0).wait()  # First there.


def both_send(rank):
    if rank == 0:
        dist.send(one(), 1)  # First here.
    dist.send(one(), 0)  # First there.


def tags_differ(rank):
    if rank == 0:
        dist.send(one(), 1, tag=1)  # First here.
    dist.recv(one(), 0, tag=2)  # First there.


def message_against_barrier(rank):
    if rank == 0:
        dist.recv(one())  # First here.
    dist.barrier()  # First there.


CYCLES = opposite_orders, both_receive, both_send, tags_differ, message_against_barrier


@pytest.mark.parametrize("program", CYCLES)
@pytest.mark.parametrize("env", PATHS)
@pytest.mark.thinned("env", every=2)
def test_a_cycle_is_shown_and_can_end_the_job(program, env, tmp_path):
    ranks = run_job(program, env=env | EXIT | reporting(tmp_path), dying=(0, 1), timeout=15)
    log = log_of(ranks)
    assert "cycle: rank 0 waits for rank 1, which waits for rank 0\n" in log
    assert_row(log, "rank 0", "waiting", line_of(program, "First here"))
    assert_row(log, "rank 1", "waiting", line_of(program, "First there"))
    assert ([rank.status for rank in ranks], log.count("cannot go on")) == ([1, 1], 1), log
    assert "RANKGUARD_ON_HANG=exit" in log
    assert kinds_in(tmp_path) == (1, {"hang"})


@pytest.mark.parametrize("kind", ["thread", "timer"])
def test_a_cycle_that_another_thread_breaks_does_not_end_the_job(kind):
    def program(rank):
        groups = dist.new_group(), dist.new_group()

        def later(seconds):
            time.sleep(seconds)
            dist.barrier(groups[1 - rank])

        thread = threading.Thread(target=later, args=(4,))
        thread = threading.Timer(4, later, (0,)) if kind == "timer" else thread
        thread.start()
        dist.barrier(groups[rank])
        thread.join()

    ranks = run_job(program, env=EXIT)
    assert_clean(ranks)
    assert "may yet break it" in log_of(ranks)


@pytest.mark.parametrize("completes_as_it_times_out", [False, True])
def test_a_cycle_that_a_timeout_breaks_does_not_end_the_job(completes_as_it_times_out):
    def program(rank, start):
        if completes_as_it_times_out and rank == 0:
            rankguard.disable()
            is_done = dist.Work.is_completed
            dist.Work.is_completed = lambda work: await_condition(lambda: is_done(work)) or True
            rankguard.enable()
        start()
        groups = dist.new_group(), dist.new_group()
        work = dist.barrier(groups[rank], async_op=True)
        with contextlib.suppress(RuntimeError):
            work.wait(timedelta(seconds=4))
        dist.barrier(groups[1 - rank])
        work.wait()

    assert_clean(run_job(program, env=EXIT, init=False))


def test_a_chain_is_followed_to_the_rank_that_holds_up_the_rest():
    def program(rank):
        pair = dist.new_group([2, 3])
        if rank == 3:
            queue.Queue().get()
        if rank == 2:
            dist.all_reduce(one(), group=pair)
        dist.recv(one(), 1) if rank == 0 else dist.recv(one(), 2)

    log = log_of(run_job(program, 4, env=EXIT, until=STALL, linger=2.5, timeout=10))
    assert_row(log, "rank 0", "recv from rank 1")
    assert_row(log, "rank 2", "all_reduce", "for rank 3", line_of(program, "all_reduce"))
    assert_row(log, "rank 3", "busy in queue.get", line_of(program, "Queue"))
    assert log.count("rankguard:") == 1


@pytest.mark.parametrize("then", ["sleeps", "barrier", "exits"])
def test_a_batch_more_under_ddp_is_shown_in_backward(then, tmp_path):
    def program(rank):
        model = DistributedDataParallel(torch.nn.Linear(2, 2))
        for _ in range(3 + rank):
            model(torch.ones(2)).sum().backward()
        if then == "sleeps":
            time.sleep(30)
        if then == "barrier":
            dist.barrier()
        if then == "exits":
            dist.destroy_process_group()

    def survives(rank):
        try:
            program(rank)
        except RuntimeError:
            sys.exit(1)

    log = log_of(
        run_job(survives, env=QUICK | reporting(tmp_path), until="backward()'s", timeout=30)
    )
    assert_row(log, "rank 1", "backward()", line_of(program, "backward"))
    moved_on = {"sleeps": "time.sleep", "barrier": "dist.barrier", "exits": "destroy"}[then]
    assert_row(log, "rank 0", line_of(program, moved_on))
    assert kinds_in(tmp_path) == (1, {"call_mismatch" if then == "barrier" else "hang"})


@pytest.mark.parametrize("ending", [forever, dist.barrier, tuple], ids=["busy", "barrier", "exit"])
def test_where_the_lines_first_parted_is_shown_long_after_a_skipped_call(ending):
    def average(tensor):
        dist.all_reduce(tensor)

    def program(rank):
        if rank == 0:  # A branch, which is no parting.
            dist.broadcast(one(), 0)
        else:
            dist.broadcast(torch.empty(1), 0)
        for step in range(300):
            if step == 2 and rank != 1:
                average(metric := one())  # noqa: F841
            average(loss := one())  # noqa: F841
        ending()

    log = log_of(run_job(program, 3, env=QUICK, until="parted", timeout=15))
    parting = log[log.index("first parted at call 4:") :]
    assert_row(parting, "ranks 0,2", line_of(program, "metric"))
    assert_row(parting, "rank 1", line_of(program, "loss"))


def leaves():
    dist.destroy_process_group()
    sys.exit()


def dies():
    os.kill(os.getpid(), signal.SIGKILL)


def freezes():
    os.kill(os.getpid(), signal.SIGSTOP)


FATES = {sys.exit: "has exited", leaves: "has exited", freezes: "does not"}


@pytest.mark.parametrize("fate", FATES)
@pytest.mark.parametrize("victim", [0, 2])
def test_a_rank_that_has_gone_is_named_with_its_last_call(fate, victim, store_server, tmp_path):
    def program(rank, start):
        start(store=dist.TCPStore("127.0.0.1", store_server.port))
        dist.broadcast(one(), 1)
        dist.barrier()
        if rank == victim:
            time.sleep(0.2)
            fate()
        dist.all_reduce(one())

    env = QUICK | reporting(tmp_path)
    log = log_of(run_job(program, 3, init=False, env=env, until="last made", timeout=15))
    assert_row(log, "waiting in all_reduce", f"for rank {victim}", line_of(program, "all_reduce"))
    assert_row(log, f"rank {victim}", FATES[fate])
    assert_row(log, f"rank {victim}", "last made barrier", line_of(program, "barrier"))
    assert log.count("ranks wait for") == 1
    assert kinds_in(tmp_path) == (1, {"hang"})


def test_the_rank_that_hosted_the_store_is_named_too():
    def program(rank):
        dist.barrier()
        if rank == 0:
            time.sleep(0.2)
            sys.exit()
        with pytest.raises(RuntimeError) as raised:
            dist.all_reduce(one())
        return raised.type

    survivor = run_job(program, dying=(0,))[1]
    assert (survivor.kinds, survivor.value) == (["hang"], RuntimeError)
    assert_row(survivor.stderr, "rank 0", "has exited")


def test_a_silent_rank_on_another_host_is_named_without_a_last_call(store_server, tmp_path):
    def program(rank, start):
        start(store=dist.TCPStore("127.0.0.1", store_server.port))
        if rank == 0:
            freezes()
        dist.all_reduce(one())

    def env(rank):
        (tmp_path / str(rank)).mkdir()
        return EXIT | {"TMPDIR": str(tmp_path / str(rank))}

    ranks = run_job(program, init=False, env=env, until=STALL, linger=2.5, timeout=15)
    assert_row(ranks[1].stderr, "rank 0", "does not answer")
    assert "last made" not in ranks[1].stderr
    assert ranks[1].status == -signal.SIGKILL  # Silence proves nothing, so it did not exit.


def test_a_wait_for_a_rank_that_has_left_ends_the_job_though_its_transport_stays_up(store_server):
    def program(rank, start):
        start(store=dist.TCPStore("127.0.0.1", store_server.port))
        backend = dist.group.WORLD._get_backend(torch.device("cpu"))
        if rank == 0:
            time.sleep(2.5)  # It is only slow, at first.
            dist.destroy_process_group()
            time.sleep(5)
            del backend
        else:
            dist.barrier()

    waiter = run_job(program, init=False, env=EXIT, dying=(1,), timeout=20)[1]
    assert re.findall("stall of .*; (.*)", waiter.stderr) == [
        "so far it is no error",
        "the job cannot go on",
    ]
    assert (waiter.status, "RANKGUARD_ON_HANG=exit" in waiter.stderr) == (1, True)


def test_mismatched_calls_end_the_job_if_asked_to():
    def program(rank):
        dist.barrier() if rank else dist.all_reduce(one())

    ranks = run_job(program, env={"RANKGUARD_ON_HANG": "exit"}, dying=(0, 1), timeout=15)
    assert [rank.status for rank in ranks] == [1, 1]
    assert ("call_mismatch" in log_of(ranks), "hang in" in log_of(ranks)) == (True, False)


@pytest.mark.parametrize("env", PATHS)
def test_a_mismatch_that_completes_neither_ends_the_job_nor_hides_a_later_stall(env):
    def program(rank):
        other = dist.new_group()
        dist.broadcast(torch.ones(2, dtype=torch.float32 if rank else torch.float16), 0)
        time.sleep(5 * rank)
        dist.barrier(other)

    ranks = run_job(program, env=EXIT | env)
    assert [rank.kinds for rank in ranks] == [["dtype_mismatch"]] * 2
    assert_row(log_of(ranks), "rank 1", "busy", line_of(program, "sleep"))


def test_a_short_timeout_on_another_group_does_not_hurry_the_notice():
    def program(rank):
        dist.barrier(dist.new_group(timeout=timedelta(seconds=3)))
        time.sleep(4 * rank)
        dist.barrier()

    assert STALL not in log_of(run_job(program))


@pytest.mark.parametrize("env", [{"RANKGUARD_STALL": "0"}, {"RANKGUARD_ACTION": "raise"}])
def test_a_call_that_times_out_is_a_hang_and_the_error_is_still_torchs(env):
    def program(rank):
        group = dist.new_group(timeout=timedelta(seconds=1))
        if rank == 1:
            time.sleep(3)
            return
        with pytest.raises(RuntimeError, match="Timed out"):
            dist.all_reduce(one(), group=group)

    ranks = run_job(program, 3, env=env)
    assert [rank.kinds for rank in ranks] == [["hang"], [], ["hang"]]
    assert_row(ranks[0].findings[0].detail, "rank 1", "busy", line_of(program, "sleep"))


UNEQUAL = {
    "all_reduce": lambda n: dist.all_reduce(torch.ones(n)),
    "broadcast": lambda n: dist.broadcast(torch.ones(n), 1),
    "all_gather": lambda n: dist.all_gather([torch.ones(n), torch.ones(n)], torch.ones(n)),
    "gather": lambda n: dist.gather(torch.ones(n), [one(), one()] if n == 1 else None, 0),
    "all_to_all": lambda n: dist.all_to_all_single(torch.ones(2), torch.ones(n + 1), None, [n, 1]),
}


@pytest.mark.parametrize("call", UNEQUAL.values(), ids=UNEQUAL)
@pytest.mark.parametrize("survivor_speaks", [True, False])
def test_the_mismatch_over_which_gloo_aborts_is_found(call, survivor_speaks, tmp_path):
    def program(rank):
        if not survivor_speaks:  # As if its launcher had ended it at once.
            rankguard._switch._lifecycle._calls.lost_contact = dies
        with contextlib.suppress(RuntimeError):
            call(1000 if rank else 1)
        time.sleep(0.3) if survivor_speaks else dies()

    ranks = run_job(program, env=reporting(tmp_path), dying=(0, 1), timeout=20)
    assert ranks[0].status in (-signal.SIGABRT, -signal.SIGKILL)
    assert ("call_mismatch" in log_of(ranks)) == survivor_speaks
    status, report = report_on(tmp_path / "reports")
    assert (status, {finding["kind"] for finding in report["findings"]}) == (1, {"call_mismatch"})
    assert "differ in size" in report["findings"][0]["detail"]


def test_under_torchrun_a_skipped_count_that_meets_ddps_gradients_is_reported(tmp_path):
    source = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(32, 8))
        for step in range(4):
            loss = model(torch.ones(32)).sum()
            if (step, dist.get_rank()) != (2, 1):
                dist.all_reduce(torch.ones(()))
            loss.backward()
    """
    command = *torchrun(2), write_program(tmp_path, source)
    env = {"TMPDIR": str(tmp_path)}
    result = run_command(sys.executable, "-m", "rankguard", "run", "--", *command, env=env)
    report = result.stderr[result.stderr.index("error: call_mismatch") :]
    assert_row(report, "rank 0", "4 B", "program.py:7")
    assert_row(report, "rank 1", "backward()", "program.py:8")


def a_listener_that_hears_nothing(rank):
    work = dist.irecv(one(), 1 - rank)
    time.sleep(3)
    return work.is_completed()


def ranks_that_are_all_slow(rank):
    dist.send(one(), 1) if rank == 0 else dist.recv(one(), 0)
    dist.all_reduce(one(), group=dist.new_group())
    dist.barrier()
    time.sleep(3)


def an_empty_call_that_completes_alone(rank):
    time.sleep(3 * rank)
    dist.all_reduce(torch.empty(0))
    time.sleep(3 * (1 - rank))


def a_peer_that_ends_abruptly_after_the_last_call(rank):
    dist.barrier()
    if rank == 1:
        os._exit(0)
    time.sleep(4)


def a_probe_that_fails_on_each_rank_alone(rank):
    time.sleep(rank)
    with pytest.raises(RuntimeError):
        dist.all_reduce(torch.zeros(1, dtype=torch.float8_e4m3fn))
    time.sleep(1 - rank)


def a_group_that_one_rank_destroys_early(rank):
    dist.barrier(group := dist.new_group())
    time.sleep(3 * rank)
    dist.destroy_process_group(group)
    time.sleep(3 * (1 - rank))


@pytest.mark.parametrize(
    "program",
    [
        a_listener_that_hears_nothing,
        ranks_that_are_all_slow,
        an_empty_call_that_completes_alone,
        a_peer_that_ends_abruptly_after_the_last_call,
        a_probe_that_fails_on_each_rank_alone,
        a_group_that_one_rank_destroys_early,
    ],
)
def test_where_no_rank_waits_for_another_nothing_is_said(program):
    ranks = run_job(program, env=EXIT)
    assert_clean(ranks)
    assert "ranks wait" not in log_of(ranks)


def test_an_ignored_hang_is_neither_told_nor_acted_on(tmp_path):
    env = EXIT | reporting(tmp_path) | {"RANKGUARD_IGNORE": "hang:test_hangs.py"}

    def program(rank):
        threading.Timer(4, print, ("enough",), {"file": sys.stderr}).start()
        dist.barrier()
        rankguard.flush()
        both_receive(rank)

    assert set(log_of(run_job(program, env=env, until="enough")).split()) == {"enough"}
    assert kinds_in(tmp_path) == (0, set())
