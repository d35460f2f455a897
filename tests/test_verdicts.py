"""When a verdict comes, and that every call gets exactly one."""

import logging
import os
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol

import rankguard
from tests import faults, routes
from tests.jobs import (
    BATCH,
    PATHS,
    RAISE,
    REPAIR,
    assert_clean,
    await_condition,
    each_with,
    repeat,
    run_command,
    run_job,
    torchrun,
    write_program,
)
from tests.routes import payload, senders
from tests.versions import GLOO_HAS_ALL_OPS


def small(rank):
    return routes.flat(torch.ones(2) * rank)


def logged():
    return Path(sys.stderr.name).read_text()


@pytest.mark.parametrize("env", PATHS)
def test_a_rank_whose_own_slot_is_right_logs_a_misorder_with_no_further_call(env):
    def program(rank):
        routes.flat(payload(rank))
        await_condition(lambda: "slot 2 holds rank 1's data" in logged(), seconds=10)
        dist.barrier()

    first = run_job(program, 3, fault="miswired", env=env)[0]
    assert [f.recovered_ranks for f in first.findings] == [(0, 2, 1)]


def test_a_wrong_own_slot_is_on_record_before_the_program_goes_on(tmp_path):
    def program(rank):
        routes.flat(payload(rank))
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    env = {"RANKGUARD_REPORT": str(tmp_path)}
    killed = run_job(program, 3, fault="miswired", env=env, dying=(1,), store="file")[1]
    assert "order_mismatch" in killed.stderr
    assert "order_mismatch" in next(tmp_path.glob("*rank*1-*")).read_text()


@pytest.mark.parametrize("env", PATHS)
@pytest.mark.parametrize(("calls", "wrong"), [(600, 417), pytest.param(3000, 1717, marks=repeat)])
@pytest.mark.thinned("env")
def test_one_misorder_among_many_gathers_is_found_with_its_number_and_order(calls, wrong, env):
    def program(rank):
        for number in range(1, calls + 1):
            routes.flat(payload(rank)) if number == wrong else small(rank + number)

    for rank in run_job(program, 4, fault="large", env=env, timeout=120):
        assert [(f.sequence, f.recovered_ranks) for f in rank.findings] == [
            (wrong, faults.recovered(4))
        ]
        assert (rank.stats.verified, rank.stats.unverified) == (calls, {})


@pytest.mark.parametrize("asker", range(3))
@pytest.mark.thinned("asker")
def test_one_rank_alone_gets_the_exact_count_after_each_gather(asker):
    def program(rank):
        counts = []
        for _ in range(200):  # At one verdict a second, this would time out.
            small(rank)
            if rank == asker:
                counts.append(rankguard.stats().verified)
        dist.barrier()
        return counts

    assert run_job(program, 3)[asker].value == list(range(1, 201))


def test_stats_from_another_thread_does_not_disturb_a_repair():
    def program(rank):
        done = threading.Event()

        def monitor():
            while not done.wait(0.0002):
                rankguard.stats()

        (thread := threading.Thread(target=monitor)).start()
        try:
            return {senders(routes.flat(payload(rank))) for _ in range(300)}
        finally:
            done.set()
            thread.join()

    for rank in run_job(program, 3, fault="miswired", env=REPAIR):
        assert (rank.value, rank.stats.verified, rank.stats.unverified) == ({(0, 1, 2)}, 300, {})


@pytest.mark.parametrize("env", [{}, RAISE, BATCH])
@pytest.mark.thinned("env")
def test_thousands_of_calls_may_be_in_flight(env):
    def program(rank):
        outputs = torch.empty(1500, 2).unbind()
        works = [
            dist.all_gather_into_tensor(output, torch.tensor([rank + 2.0 * n]), async_op=True)
            for n, output in enumerate(outputs)
        ]
        for work in works:
            work.wait()

    assert_clean(run_job(program, env=env, timeout=120), verified=1500)


def test_functional_calls_past_the_limit_are_counted_as_such():
    def program(rank):
        outputs = []
        for _ in range(1100):
            outputs.append(funcol.all_gather_tensor(torch.ones(1) * rank, 0, dist.group.WORLD))
            dist.barrier()  # With many of these running at once, gloo corrupts the heap.
        rankguard.stats()
        assert all(output.tolist() == [0, 1] for output in outputs)

    assert_clean(run_job(program, timeout=120), 1024, {"over the memory budget": 76})


@pytest.mark.parametrize("env", [RAISE | BATCH, BATCH, {}])
def test_a_misordered_all_to_all_of_strided_tensors_never_blames_the_strides(env):
    def program(rank):
        columns = (torch.arange(3072.0).view(1024, 3) + rank / 8).unbind(1)
        try:
            dist.all_to_all(list(torch.empty(3, 1024)), list(columns))
            rankguard.flush()
        except rankguard.RankOrderError:
            pass

    if not GLOO_HAS_ALL_OPS:
        pytest.skip("gloo has no all-to-all of lists")
    for rank in run_job(program, 3, fault="large", env=env):
        assert rank.kinds == ["order_mismatch"]
        assert "content_mismatch" not in rank.stderr


@pytest.mark.parametrize("env", each_with(RAISE | BATCH, PATHS))
def test_an_error_in_a_part_batch_fails_a_worker_that_never_destroys(env, tmp_path):
    def program(rank):
        try:
            routes.flat(payload(rank))
        except rankguard.RankOrderError:
            return time.sleep(0.5)
        sys.exit()

    with pytest.raises(
        AssertionError, match=r"exit statuses \{0: 1\}(.|\n)*exit status 1, because"
    ):
        run_job(program, 3, fault="miswired", env=env)


def test_an_error_in_a_part_batch_fails_a_script_that_never_destroys(tmp_path):
    source = """
        import atexit, torch, torch.distributed as dist
        atexit.register(print, "its own exit handler ran")
        import rankguard

        dist.init_process_group("gloo")
        with rankguard.label(dist.get_rank()):
            dist.all_gather([torch.zeros(1), torch.zeros(1)], torch.ones(1))
        """
    result = run_command(*torchrun(2), write_program(tmp_path, source), env=RAISE | BATCH)
    assert result.returncode == 1
    assert "exit status 1, because of the label_mismatch above" in result.stderr
    assert "its own exit handler ran" in result.stdout


def test_a_workers_thread_is_guarded_after_the_worker_has_returned():
    def program(rank):
        def save():
            time.sleep(0.3 + 0.5 * rank)
            print([senders(routes.flat(payload(rank))) for _ in range(3)])

        threading.Thread(target=save).start()
        sys.exit()

    ranks = run_job(program)
    assert [rank.stdout for rank in ranks] == [f"{[(0, 1)] * 3}\n"] * 2
    assert "The ranks agreed on 3 collectives\n" in ranks[0].stderr


@pytest.mark.parametrize(("env", "times"), [(RAISE, 1), (RAISE | BATCH, 0), ({}, 0)])
def test_a_large_job_that_waits_at_each_call_is_told_once_about_batches(env, times):
    def program(rank, start):
        sys.modules["rankguard._exchange.budget"].LARGE_JOB = 2
        start()
        for _ in range(8):
            small(rank)

    ranks = run_job(program, init=False, env=env)
    assert sum(rank.stderr.count("RANKGUARD_BATCH=64") for rank in ranks) == times


@pytest.mark.parametrize("late", range(3))
@pytest.mark.parametrize(("env", "gather"), [(REPAIR, routes.flat), ({}, routes.to_root)])
@pytest.mark.thinned("late", every=2)
def test_a_rank_may_be_later_than_the_audit_waits_for_a_lost_one(env, gather, late):
    def program(rank):
        sys.modules["rankguard._exchange.budget"].lost_after = lambda interval: 1.5
        time.sleep(4 * (rank == late))
        slots = gather(payload(rank))
        return slots and senders(slots)

    first = run_job(program, 3, fault="miswired", env=env)[0]
    assert [f.recovered_ranks for f in first.findings] == [(0, 2, 1)]
    assert first.value == ((0, 1, 2) if env else (0, 2, 1))


def test_disable_does_not_lose_an_error_in_a_part_batch():
    def program(rank):
        with rankguard.label(rank):
            small(rank)
        rankguard.disable()

    with pytest.raises(AssertionError, match=r"exit statuses \{0: 1, 1: 1\}"):
        run_job(program, env=RAISE | BATCH)


def test_a_logging_handler_that_waits_for_the_program_hangs_nobody():
    def has_logged_it(path):
        return "shape_mismatch" in path.read_text()

    def program(rank):
        step = threading.RLock()

        class Handler(logging.Handler):
            def emit(self, record):
                with step:
                    pass

        logging.getLogger().addHandler(Handler())
        rankguard._switch._lifecycle._calls.job.audit.longest_wait = 1
        with step:
            routes.flat(torch.ones(2, 3) if rank else torch.ones(3, 2))
            rankguard.flush()
        await_condition(
            lambda: any(map(has_logged_it, Path(os.environ["TMPDIR"]).glob("*.stderr")))
        )
        await_condition(lambda: threading.active_count() == 1)

    assert [rank.kinds for rank in run_job(program, timeout=30)] == [["shape_mismatch"]] * 2


def test_a_member_that_has_destroyed_its_group_still_answers():
    def program(rank):
        rankguard._switch._lifecycle._calls.job.audit.longest_wait = 100
        for group in [dist.new_group() for _ in range(6)]:  # Each rank collects for some.
            routes.as_list(payload(rank), group)
            time.sleep(0.1 * rank)
            dist.destroy_process_group(group)
        dist.barrier()

    ranks = run_job(program, env=lambda rank: {} if rank else {"RANKGUARD_OPS": "scatter"})
    assert (ranks[1].findings, sum(ranks[1].stats.unverified.values())) == ([], 6)
