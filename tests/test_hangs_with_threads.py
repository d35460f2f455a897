"""Waits among threads, callbacks and many messages, where a seeming cycle may be none."""

import logging
import threading
import time
from datetime import timedelta
from multiprocessing.pool import ThreadPool

import pytest
import torch.distributed as dist

from tests.jobs import ACCELERATOR_PATH, assert_clean, assert_row, line_of, log_of, run_job
from tests.test_hangs import EXIT, QUICK, STALL, WITHDRAWN, forever, one


def crossing(start):
    """Ranks 0 and 1 wait for each other, until what `start` began on rank 0 releases rank 1."""

    def program(rank):
        main, slow, release = (dist.new_group(ranks) for ranks in ([0, 1], [0, 2], [0, 1]))
        if rank == 0:
            finish = start(slow, lambda *_: dist.all_reduce(one(), group=release))
            time.sleep(0.2)
            dist.all_reduce(one(), group=main)
            finish()
        elif rank == 1:
            dist.all_reduce(one(), group=release)
            dist.all_reduce(one(), group=main)
        else:
            time.sleep(4.5)
            dist.barrier(slow)

    return program


def a_second_waiting_thread(slow, release):
    (thread := threading.Thread(target=lambda: release(dist.barrier(slow)))).start()
    return thread.join


def a_callback(slow, release):
    return dist.barrier(slow, async_op=True).get_future().then(release).wait


def a_pools_worker(slow, release):
    return ThreadPool(1).apply_async(lambda: (time.sleep(4.5), release(dist.barrier(slow)))).get


def a_receive_older_than_the_last_calls(rank):
    if rank == 0:
        first, *rest = [dist.irecv(one(), 2), *(dist.irecv(one(), 1) for _ in range(70))]
        first.wait()
        dist.send(one(), 1)
        for work in rest:
            work.wait()
    elif rank == 1:
        dist.recv(one(), 0)
        for _ in range(70):
            dist.send(one(), 0)
    else:
        time.sleep(4.5)
        dist.send(one(), 0)


def a_receive_with_a_timeout(rank):
    group = dist.new_group()
    if rank == 0:
        dist.irecv(one(), 1, group).wait(timedelta(seconds=60))
    if rank == 1:
        time.sleep(3)
        dist.send(one(), 0, group)
    dist.barrier()


def a_slow_log_handler(rank):
    handler = logging.Handler()
    handler.emit = lambda record: time.sleep(2)
    logging.getLogger("rankguard").addHandler(handler)
    if rank == 0:
        dist.recv(one(), 1)
    if rank == 1:
        time.sleep(2.3)
        dist.send(one(), 0)
    time.sleep(4)


@pytest.mark.parametrize(
    "program",
    [
        *[
            pytest.param(crossing(start), id=start.__name__)
            for start in (a_second_waiting_thread, a_callback, a_pools_worker)
        ],
        a_receive_older_than_the_last_calls,
        a_receive_with_a_timeout,
        a_slow_log_handler,
    ],
)
def test_a_wait_that_will_end_is_withdrawn_and_never_ends_the_job(program):
    ranks = run_job(program, 3, env=EXIT, timeout=20)
    assert_clean(ranks)
    log = log_of(ranks)
    assert (STALL in log, WITHDRAWN in log, "cannot go on" in log) == (True, True, False), log


def test_a_wait_for_a_rank_without_a_guard_is_no_cycle_with_another():
    def program(rank):
        if rank == 0:
            first, second = dist.irecv(one(), 2), dist.irecv(one(), 1)
            first.wait()
            dist.send(one(), 1)
            second.wait()
        else:
            dist.recv(one(), 0) if rank == 1 else time.sleep(5)
            dist.send(one(), 0)

    ranks = run_job(program, 3, env=EXIT, unguarded=(2,))
    assert_clean(ranks)
    assert "cannot go on" not in log_of(ranks)


def test_an_idle_group_on_a_device_does_not_make_short_waits_stalls():
    def program(rank):
        dist.barrier(dist.new_group())
        for _ in range(25):
            time.sleep(0.2 * rank)
            dist.all_reduce(one())

    assert STALL not in log_of(run_job(program, env=ACCELERATOR_PATH | {"RANKGUARD_STALL": "2"}))


def test_a_receive_from_any_source_beside_an_unguarded_rank():
    def program(rank):
        if rank == 0:
            return dist.recv(one())
        time.sleep(3)
        return dist.send(one(), 0) if rank == 1 else None

    ranks = run_job(program, 3, env=EXIT, unguarded=(2,))
    assert_clean(ranks)
    assert ranks[0].value == 1


def listen(group):
    threading.Thread(target=dist.recv, args=(one(), 1, group), daemon=True).start()


def beat(group, pause=0.01):
    def beating():
        while True:
            dist.all_reduce(one(), group=group)
            time.sleep(pause)

    threading.Thread(target=beating, daemon=True).start()


def beat_ahead_of_rank_0(group):
    beat(group, pause=0 if dist.get_rank() else 0.1)


@pytest.mark.parametrize("background", [listen, beat, beat_ahead_of_rank_0])
def test_a_background_thread_does_not_hide_the_programs_stall(background):
    def program(rank):
        group = dist.new_group()
        if rank == 0 or background is not listen:
            background(group)
        time.sleep(2.5)
        forever() if rank else dist.barrier()

    log = log_of(run_job(program, env=QUICK, until="waiting in barrier", timeout=10))
    assert_row(log, "rank 0", "waiting in barrier", line_of(program, "barrier"))
    assert_row(log, "rank 1", "busy", line_of(forever, "Event"))
    assert "waiting in all_reduce" not in log


def test_ranks_that_go_on_making_calls_among_themselves_are_busy():
    def program(rank):
        pair = dist.new_group([0, 1])
        while rank < 2:
            time.sleep(0.2 * rank)
            dist.all_reduce(one(), group=pair)
        dist.barrier()

    env = {"RANKGUARD_STALL": "4"}
    log = log_of(run_job(program, 3, env=env, until=STALL, linger=2, timeout=15))
    assert_row(log, "rank 2", "waiting in barrier", "for ranks 0-1")
    assert (log.count("waiting in"), WITHDRAWN in log) == (1, False), log


def test_a_rank_that_has_stopped_since_the_stall_began_is_followed_to_its_cause():
    def program(rank):
        first, second = dist.new_group([0, 1]), dist.new_group([1, 2])
        if rank == 0:
            dist.barrier(first)
        for _ in range(25 + (rank == 1)):
            time.sleep(0.1)
            dist.all_reduce(one(), group=second)
        forever()

    log = log_of(run_job(program, 3, env={"RANKGUARD_STALL": "8"}, until=STALL, timeout=20))
    assert_row(log, "rank 1", "waiting in all_reduce", "for rank 2")
    assert_row(log, "rank 2", "busy", line_of(forever, "Event"))


def test_a_thread_that_still_listens_when_its_program_ends_is_no_hang():
    def program(rank):
        group = dist.new_group()
        if rank == 0:
            listen(group)
        time.sleep(3 + rank)

    assert_clean(run_job(program, env=QUICK))


def after_a_receive_from_any_source(rank):
    dist.send(one(), 0) if rank else dist.recv(one())
    dist.recv(one(), 1 - rank)  # Stuck.


def with_timeouts(rank):
    dist.irecv(one(), 1 - rank).wait(timedelta(minutes=10))  # Stuck.


def through_a_future(rank):
    forever() if rank else dist.broadcast(one(), 1, async_op=True).get_future().wait()  # Stuck.


def after_an_ignored_mismatch(rank):
    dist.broadcast(one().repeat(1 + rank), 0)
    time.sleep(2)
    forever() if rank else dist.all_reduce(one())  # Stuck.


@pytest.mark.parametrize(
    "program",
    [after_a_receive_from_any_source, with_timeouts, through_a_future, after_an_ignored_mismatch],
)
def test_a_wait_that_is_harder_to_see_is_told(program):
    env = QUICK | {"RANKGUARD_IGNORE": "call_mismatch"}
    log = log_of(run_job(program, env=env, until=STALL, timeout=10))
    assert_row(log, "rank 0", "waiting in", line_of(program, "Stuck"))


def test_a_stall_is_not_withdrawn_because_others_have_come_to_a_mismatch():
    def program(rank):
        pair = dist.new_group([0, 1])
        if rank < 2:
            time.sleep(2.5)
            dist.barrier(pair) if rank else dist.all_reduce(one(), group=pair)
        dist.barrier()

    log = log_of(run_job(program, 3, env=QUICK, until="call_mismatch", linger=3, timeout=10))
    assert (STALL in log, "call_mismatch" in log, WITHDRAWN in log) == (True, True, False)


def test_a_stall_that_outlasts_the_wait_of_the_rank_that_told_it_is_told_again():
    def program(rank):
        pair = dist.new_group([0, 1])
        if rank == 2:
            dist.barrier()
        time.sleep(4 * rank)
        dist.all_reduce(one(), group=pair)
        forever()

    log = log_of(run_job(program, 3, env=QUICK, until=WITHDRAWN, linger=6, timeout=15))
    assert (log.count(STALL), log.count(WITHDRAWN)) == (2, 1), log
    # It is told at once, so ranks 0 and 1 may or may not have come back from their call.
    again = log.split(STALL)[2]
    assert_row(again, "rank 2", "waiting in barrier", "for ranks 0-1")
    assert "waiting in all_reduce" not in again
