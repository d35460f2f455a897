"""Ranks find each other, whoever is late, unguarded or restarted."""

import contextlib
import gc
import os
import shutil
import socket
import sys
import time
from datetime import timedelta

import numpy
import pytest
import torch
import torch.distributed as dist

import rankguard
from tests import faults, routes
from tests.interpreters import FRESH_PYTHON, ROOT
from tests.jobs import (
    ACCELERATOR_PATH,
    BATCH,
    LAZY,
    RAISE,
    assert_clean,
    await_condition,
    destroy,
    repeat,
    run_command,
    run_job,
    torchrun,
    write_program,
)
from tests.routes import payload, senders
from tests.versions import GLOO_CAN_BE_LAZY

FIRST_RELEASE = "846961d"
# A lazy gloo stands in for NCCL, on which making a group is no barrier.
STARTS = [
    pytest.param({}, id="eager"),
    pytest.param(LAZY, id="lazy"),
    pytest.param(LAZY | ACCELERATOR_PATH, id="lazy-accelerator"),
]


def every_kind_of_gather(rank):
    gathers = routes.awaited, routes.to_root, routes.flat, routes.as_list, routes.objects
    for gather in gathers:
        slots = gather(payload(rank))
        assert slots is None or senders(slots) == tuple(range(dist.get_world_size()))


def assert_inactive(guarded_ranks):
    for rank in guarded_ranks:
        assert rank.kinds == ["guard_inactive"]
        assert (rank.stats.verified, sum(rank.stats.unverified.values())) == (0, 6)
    assert sum(rank.stderr.count("guard_inactive in") for rank in guarded_ranks) == 1


@pytest.mark.parametrize("env", STARTS)
@pytest.mark.parametrize("unguarded", [(0,), (2,), (1, 2)])
@pytest.mark.thinned("env", every=3)
def test_a_partly_guarded_job_is_right_and_warns_once(unguarded, env):
    def program(rank):
        every_kind_of_gather(rank)
        rankguard.flush()
        dist.barrier()  # A collector that has left cannot say who lacks a guard.

    ranks = run_job(program, 3, unguarded=unguarded, env=env, store="file")
    guarded = [rank for number, rank in enumerate(ranks) if number not in unguarded]
    assert_inactive(guarded)
    assert str(list(unguarded)) in guarded[0].findings[0].detail


@pytest.mark.parametrize("env", STARTS)
@pytest.mark.parametrize("odd_one", [BATCH, RAISE, RAISE | BATCH])
@pytest.mark.thinned("env", every=3)
def test_ranks_may_differ_in_their_settings(odd_one, env):
    root, *others = run_job(every_kind_of_gather, 3, env=lambda r: env | (odd_one if r else {}))
    assert_clean([root], verified=6)
    assert_clean(others, 5, {"only the root can check": 1})


def test_a_family_that_one_rank_leaves_out_does_not_shift_the_others():
    def program(rank):
        dist.all_to_all_single(torch.empty(2), torch.arange(2.0) + 2 * rank)
        routes.flat(payload(rank))
        rankguard.stats()
        dist.barrier()

    fewer, full = run_job(program, env=lambda rank: {} if rank else {"RANKGUARD_OPS": "gather"})
    assert_clean([fewer], 1, {"left out by RANKGUARD_OPS": 1})
    assert (full.findings, full.stats.verified, sum(full.stats.unverified.values())) == ([], 1, 1)


def test_ranks_that_digest_differently_do_not_compare():
    paths = {}, ACCELERATOR_PATH
    assert_inactive(run_job(every_kind_of_gather, env=paths.__getitem__, store="file"))


def test_ranks_with_another_version_do_not_compare():
    def program(rank, start):
        if rank == 1:
            sys.modules["rankguard._exchange.roster"].VERSION = "99"
        start()
        every_kind_of_gather(rank)

    assert_inactive(run_job(program, init=False, store="file"))


@pytest.mark.parametrize("env", STARTS)
def test_a_subgroup_of_guarded_ranks_is_checked(env):
    def program(rank):
        group = dist.new_group([0, 2])
        return rank != 1 and senders(routes.as_list(payload(rank), group))

    assert_clean(run_job(program, 3, unguarded=(1,), env=env)[::2], verified=1)


@pytest.mark.parametrize("env", STARTS)
@pytest.mark.parametrize("first", [routes.flat, routes.awaited, routes.to_root])
@pytest.mark.thinned("env", every=3)
def test_a_late_rank_does_not_switch_the_guard_off(first, env):
    def program(rank, start):
        time.sleep(0.4 * rank)
        start()
        first(payload(rank))
        routes.awaited(payload(rank))

    root, late = run_job(program, env=env, init=False)
    assert_clean([root], verified=2)
    assert_clean([late])


def test_on_a_lazy_gloo_a_scatter_waits_for_no_other_receiver():
    def program(rank):
        dist.barrier()
        if rank == 2:
            dist.recv(torch.zeros(1), 1)
        dist.scatter(torch.zeros(1), list(torch.arange(3.0).split(1)) if rank == 0 else None)
        if rank == 1:
            dist.send(torch.zeros(1), 2)
        rankguard.flush()

    assert_clean(run_job(program, 3, env=LAZY, timeout=20), verified=1)


def start_on(port, start, attempt):
    """Gloo's own keys would be stale too, so only they get a fresh prefix."""
    store = dist.TCPStore("127.0.0.1", port, timeout=timedelta(seconds=20))

    def create(store, rank, size, timeout):
        return dist.ProcessGroupGloo(dist.PrefixStore(attempt, store), rank, size, timeout)

    dist.Backend.register_backend(attempt, create, devices=["cpu"])
    start(store=store, backend=attempt)


@pytest.mark.parametrize("env", STARTS)
def test_keys_of_an_earlier_job_in_the_store_are_not_trusted(store_server, env):
    def attempt(name):
        return lambda rank, start: (
            start_on(store_server.port, start, name),
            every_kind_of_gather(rank),
        )

    assert_clean(run_job(attempt("first"), init=False, env=env))
    assert_inactive(run_job(attempt("second"), init=False, env=env, unguarded=(1,))[:1])
    assert run_job(attempt("third"), init=False, env=env)[0].stats.verified >= 4


@pytest.mark.parametrize("delay", [0.3, 2.5])
def test_a_rank_that_died_before_it_announced_is_not_left_behind(store_server, delay):
    def first(rank, start):
        if rank == 0:
            start_on(store_server.port, start, "first")
        os._exit(0)

    def second(rank, start):
        time.sleep(delay * (rank == 0))
        start_on(store_server.port, start, "second")
        every_kind_of_gather(rank)
        dist.barrier()

    if not GLOO_CAN_BE_LAZY:
        pytest.skip("this torch has no lazy gloo")
    run_job(first, init=False, env=LAZY)
    ranks = run_job(second, init=False, env=LAZY)
    assert_clean(ranks[:1], verified=6)
    assert [rank.stats.paired for rank in ranks] == [1, 1]


@pytest.mark.parametrize("env", STARTS)
def test_destroy_then_init_on_one_store(store_server, env):
    def program(rank, start):
        for attempt in ("first", "second", "third"):
            start_on(store_server.port, start, attempt)
            routes.as_list(payload(rank), dist.new_group())
            routes.flat(payload(rank))
            dist.barrier()
            destroy()

    assert_clean(run_job(program, init=False, env=env), verified=6)


@pytest.mark.parametrize("env", STARTS)
def test_enable_on_all_ranks_arms_a_running_job(env):
    def program(rank):
        group = dist.new_group()
        routes.flat(payload(rank))
        time.sleep(0.2 * rank)
        rankguard.enable()
        routes.awaited(payload(rank))
        routes.as_list(payload(rank), group)
        rankguard.enable(batch=2)
        routes.flat(payload(rank))
        routes.flat(payload(rank))
        rankguard.disable()
        routes.flat(payload(rank))
        rankguard.enable()
        routes.flat(payload(rank))

    assert_clean(run_job(program, unguarded=(0, 1), env=env), verified=5)


@pytest.mark.parametrize("env", [{}, RAISE])
def test_ranks_that_enable_at_different_calls_get_no_finding(env):
    def program(rank):
        for step in range(8):
            if step == rank:
                rankguard.enable()
            routes.flat(payload(rank) + step) if step % 2 else routes.as_list(payload(rank) + step)

    for rank in run_job(program, unguarded=(0, 1), env=env):
        assert set(rank.kinds) <= {"guard_inactive"}
        assert rank.stats.verified == 0


def test_enable_on_all_ranks_arms_a_job_that_one_started_guarded():
    def program(rank):
        rankguard.enable()
        routes.flat(payload(rank))

    assert_clean(run_job(program, unguarded=(1,)), verified=1)


def test_one_rank_that_switches_off_alone_hangs_nobody():
    def program(rank):
        if rank == 1:
            rankguard.disable()
        dist.barrier()
        routes.as_list(payload(rank), dist.new_group())
        every_kind_of_gather(rank)

    still_on = run_job(program, timeout=20)[0]
    assert (still_on.kinds, still_on.stats.verified) == (["guard_inactive"], 0)


def test_a_late_import_warns_until_enable_and_an_elastic_restart_is_guarded(tmp_path):
    program = write_program(
        tmp_path,
        """
        import os, sys, torch, torch.distributed as dist

        def gather():
            dist.all_gather([torch.zeros(1), torch.zeros(1)], torch.ones(1) * dist.get_rank())

        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        dist.Backend.register_backend(  # Gloo would read the first attempt's addresses.
            "fresh",
            lambda store, *rest: dist.ProcessGroupGloo(dist.PrefixStore(attempt, store), *rest),
            devices=["cpu"],
        )
        if attempt == "0":
            import rankguard
        dist.init_process_group("fresh")
        for step in range(2):
            if step == dist.get_rank():
                import rankguard
            gather()
        if attempt == "0":
            assert rankguard.stats().verified == 2
            dist.barrier()
            os._exit(3)
        rankguard.enable()
        gather()
        kinds = [finding.kind for finding in rankguard.findings()]
        sys.stdout.write(f"verified {rankguard.stats().verified} {kinds}\\n")
        dist.destroy_process_group()
        """,
    )
    result = run_command(*torchrun(2, "--standalone", "--max-restarts", "1"), program)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("verified 1 ['guard_inactive']") == 2
    assert "after init_process_group" in result.stderr
    assert "AssertionError" not in result.stderr


@pytest.mark.parametrize("in_numpy", [(0, 1, 2), (1,)])
def test_a_group_may_be_made_with_numpy_integers(in_numpy):
    def program(rank):
        faults.register_miswired()
        ranks = list(numpy.arange(3) if rank in in_numpy else range(3))
        faults.keep_own_rank(group := dist.new_group(ranks, backend="miswired"))
        routes.as_list(payload(rank), group)

    for rank in run_job(program, 3):
        assert [f.recovered_global_ranks for f in rank.findings] == [faults.recovered(3)]


def second_world(path, rank):
    """As RL trainers make one, to send weights to their inference engines."""
    c10d, store = dist.distributed_c10d, dist.FileStore(str(path), 2)
    group, _ = c10d._new_process_group_helper(
        2,
        rank,
        [],
        dist.Backend("gloo"),
        store,
        group_name="weights",
        timeout=timedelta(seconds=20),
    )
    c10d._world.pg_group_ranks[group] = {0: 0, 1: 1}
    return group


@pytest.mark.parametrize("env", [{}, RAISE])
@pytest.mark.parametrize("apart", [True, False], ids=["two jobs", "one job"])
def test_a_second_world_is_counted_as_inactive_and_the_first_is_still_checked(apart, env, tmp_path):
    def program(rank, start):
        if apart:
            dist.init_process_group("gloo", rank=0, world_size=1, store=dist.HashStore())
        else:
            start()
        if rank:
            weights = second_world(tmp_path / "weights", rank - 1)
            assert senders(routes.as_list(payload(rank), weights)) == (1, 2)
        routes.flat(payload(rank))

    outsider, *members = run_job(program, 3, init=False, env=env)
    assert_clean([outsider], verified=1)
    for rank in members:
        assert (rank.stats.verified, rank.stats.unverified) == (1, {"guard inactive": 1})
        assert "second world" in rank.findings[0].detail


@pytest.mark.parametrize("scheme", ["tcp", "file"])
@pytest.mark.parametrize("times_out", [True, False], ids=["timeout", "part batch"])
def test_init_again_at_one_address_after_a_call_was_left_open(times_out, scheme, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        place = tmp_path / "store" if scheme == "file" else f"127.0.0.1:{probe.getsockname()[1]}"

    def program(rank, start):
        def init():
            dist.init_process_group("gloo", f"{scheme}://{place}", rank=rank, world_size=2)

        init()
        group = dist.new_group(timeout=timedelta(seconds=1))
        if not times_out:
            routes.as_list(payload(rank), group)
        elif rank == 0:
            with pytest.raises(RuntimeError):
                routes.as_list(payload(rank), group)
        time.sleep(1.5 * rank)
        destroy()
        del group
        gc.collect()
        (tmp_path / str(rank)).touch()
        await_condition((tmp_path / str(1 - rank)).exists)
        init()
        return senders(routes.flat(payload(rank)))

    ranks = run_job(program, init=False, env={} if times_out else {"RANKGUARD_BATCH": "64"})
    assert [rank.kinds for rank in ranks] == [["hang"] * times_out, []]
    assert [(rank.value, rank.stats.verified) for rank in ranks] == [((0, 1), 2 - times_out)] * 2


@pytest.mark.parametrize("old_rank", [0, pytest.param(1, marks=repeat)])
def test_a_rank_of_the_first_release_costs_only_verdicts(old_rank, tmp_path):
    archive = ["git", "archive", "--output", tmp_path / "old.zip", FIRST_RELEASE, "rankguard"]
    if run_command(*archive, cwd=ROOT).returncode:
        pytest.skip("the release is not in this checkout's history")
    shutil.unpack_archive(tmp_path / "old.zip", tmp_path / "old")
    source = f"""
        import os, sys
        if os.environ["RANK"] == "{old_rank}":
            sys.path.insert(0, {str(tmp_path / "old")!r})
        import rankguard, torch, torch.distributed as dist

        dist.init_process_group("gloo")
        for group in (None, dist.new_group()):
            slots = [torch.zeros(1), torch.zeros(1)]
            dist.all_gather(slots, torch.ones(1) * dist.get_rank(), group)
            assert torch.cat(slots).tolist() == [0, 1]
        is_old = os.path.isdir(os.path.join(rankguard.__path__[0], "_tags"))
        stats = rankguard.stats()
        sys.stdout.write(f"{{is_old}} {{stats.verified}} {{stats.unverified}}\\n")
        dist.destroy_process_group()
        """
    result = run_command(
        *torchrun(2, python=FRESH_PYTHON), write_program(tmp_path, source), env=RAISE
    )
    assert result.returncode == 0, result.stderr
    lines = [f"{is_old} 0 {{'guard inactive': 2}}" for is_old in (False, True)]
    assert sorted(result.stdout.splitlines()) == lines


def test_after_sends_and_receives_a_late_enable_still_finds_mistakes():
    def program(rank):
        dist.monitored_barrier()
        rankguard.enable()
        for step in range(3):
            routes.flat(payload(rank) + step)
            rankguard.flush()
        dist.barrier()
        routes.flat(payload(rank).view(torch.int32) if rank else payload(rank))

    for rank in run_job(program, 3, unguarded=range(3)):
        assert rank.kinds == ["dtype_mismatch"]
        assert (rank.stats.verified, rank.stats.unverified) == (4, {})


def test_a_failed_init_lets_go_of_the_store():
    def program(rank, start):
        def attempt(port):
            store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False)
            with contextlib.suppress(RuntimeError):  # Its peer never comes.
                timeout = timedelta(seconds=0.5)
                dist.init_process_group("gloo", store=store, rank=0, world_size=2, timeout=timeout)
            return store.port

        port = attempt(0)
        gc.collect()
        return attempt(port) == port

    assert run_job(program, 1, init=False)[0].value
