"""Unusual but correct programs, in which the guard cannot be sure and so counts a skip."""

import contextlib
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import rankguard
from tests import graphs, routes, stand_in
from tests.jobs import (
    ACCELERATOR_PATH,
    RAISE,
    assert_clean,
    assert_row,
    await_condition,
    log_of,
    run_job,
)
from tests.routes import empty_flat, empty_slots, payload
from tests.test_accelerator_path import SlowDevice
from tests.test_hangs import QUICK, one
from tests.test_on_stand_in import on_nccl

stand_in_built = pytest.mark.usefixtures("compiled_stand_in")
actions = pytest.mark.parametrize("env", [{}, RAISE], ids=["log", "raise"])
UNSURE = "ranks may number their calls differently"
BEING_WRITTEN = "an input was still being written"


def later_gathers(rank):
    for step in range(6):
        with rankguard.label(step):
            routes.flat(torch.rand(4).to(torch.int32 if step % 2 else torch.float32) + step + rank)
        dist.all_reduce(torch.ones(step + 1))


def after_a_capture(program, size=2, **options):
    """Runs `program(rank, graph)`."""

    def start_and_run(rank, start):
        graph = graphs.install()()
        rankguard.enable()
        start()
        return program(rank, graph.capture())

    return run_job(start_and_run, size, like="nccl", init=False, unguarded=range(size), **options)


@stand_in_built
@actions
def test_one_rank_may_replay_a_graph_while_another_makes_its_calls_anew(env):
    def program(rank, graph):
        for _ in range(2):
            graphs.eagerly() if rank else graph.replay()
        later_gathers(rank)

    assert_clean(ranks := after_a_capture(program, env=env))
    assert [(rank.stats.verified, rank.stats.paired) for rank in ranks] == [(6, 6)] * 2
    assert ranks[1].stats.unpaired == {"graph capture": 1, "a rank had no value to compare": 2}


@stand_in_built
def test_after_a_capture_the_eager_calls_are_still_verified_and_a_misorder_is_still_found():
    def program(rank, graph):
        graph.replay()
        routes.flat(payload(rank))

    assert_clean(after_a_capture(program), 1, {"graph capture": 1})
    [finding] = after_a_capture(program, 3, fault="miswired")[0].findings
    assert (finding.kind, finding.sequence) == ("order_mismatch", 3)


@stand_in_built
def test_after_a_capture_the_eager_calls_are_still_paired():
    def program(rank, graph):
        graph.replay()
        dist.all_reduce(torch.ones(2, dtype=torch.int32 if rank else torch.float32))

    assert [rank.kinds for rank in after_a_capture(program)] == [["dtype_mismatch"]] * 2


@stand_in_built
def test_after_a_capture_a_hang_is_still_explained():
    def program(rank, graph):
        graph.replay()
        time.sleep(30 * rank)
        dist.all_reduce(one())

    ranks = after_a_capture(program, env=QUICK, until="rankguard: stall", timeout=20)
    assert_row(log_of(ranks), "rank 0", "all_reduce (group 0, call 3) for rank 1")


@stand_in_built
@pytest.mark.parametrize("module", ["cuda", "accelerator"])
def test_a_graph_from_before_a_late_start_may_be_replayed_on_one_rank(module):
    def program(rank):
        graph = graphs.install(module)().capture()
        rankguard.enable()
        graphs.eagerly() if rank else graph.replay()
        later_gathers(rank)

    assert_clean(ranks := on_nccl(program, unguarded=(0, 1)))
    assert ranks[0].stats.unpaired == {"graph capture": 6}


@stand_in_built
@actions
@pytest.mark.parametrize("window", [False, True])
def test_one_rank_may_coalesce_the_gathers_that_another_makes_singly(window, env):
    def program(rank):
        pieces = [torch.rand(4) for _ in range(3)]
        manager = dist._coalescing_manager(device=torch.device("cpu") if window else None)
        with manager if rank == 0 else contextlib.nullcontext():
            for piece in pieces:
                dist.all_gather_into_tensor(empty_flat(piece), piece)
        stand_in.synchronise()
        later_gathers(rank)

    assert_clean(on_nccl(program, env=env))


def test_ranks_may_enable_the_guard_at_different_calls_though_their_counts_are_equal(tmp_path):
    def program(rank):
        if rank < 2:
            dist.send(one(), 1) if rank == 0 else dist.recv(one(), 0)
            rankguard.enable()
            # If their gather ended first, they could rightly warn that rank 2 runs no guard.
            await_condition((tmp_path / "enabled").exists)
        work = dist.all_gather(empty_slots(payload(rank)), payload(rank), async_op=True)
        if rank == 2:
            rankguard.enable()
            (tmp_path / "enabled").touch()
        work.wait()
        later_gathers(rank)

    assert_clean(ranks := run_job(program, 3, unguarded=range(3)))
    assert all(UNSURE in rank.stats.unpaired and UNSURE in rank.stats.unverified for rank in ranks)


def test_after_a_late_start_a_mismatch_is_still_told_once_the_ranks_are_stuck_in_it():
    def program(rank):
        dist.barrier()
        rankguard.enable()
        dist.barrier() if rank else dist.all_reduce(one())

    ranks = run_job(program, unguarded=(0, 1), env=QUICK, until="call_mismatch", timeout=20)
    assert "different collectives" in log_of(ranks)


def test_a_barrier_on_the_backend_itself_may_complete_a_gather():
    def program(rank):
        work = dist.all_gather(slots := empty_slots(payload(rank)), payload(rank), async_op=True)
        dist.group.WORLD._get_backend(torch.device("cpu")).barrier(dist.BarrierOptions()).wait()
        slots[0].add_(1), work.wait()

    assert_clean(run_job(program), 0, {"no wait was seen": 1})


def through_a_future(total):
    work = dist.all_reduce(total, async_op=True)
    stand_in.load().behaviour.host_runs_ahead = True  # A real future does not block either.
    work.get_future()
    stand_in.load().behaviour.host_runs_ahead = False
    return work


def in_a_window(total):
    dist.group.WORLD._start_coalescing(torch.device("cpu"))
    dist.group.WORLD.allreduce([total])
    return dist.group.WORLD._end_coalescing(torch.device("cpu"))


def gathered_in_a_window(total):
    dist.group.WORLD._start_coalescing(torch.device("cpu"))
    dist.group.WORLD._allgather_base(total, torch.rand(total.numel() // 2))
    return dist.group.WORLD._end_coalescing(torch.device("cpu"))


@stand_in_built
@pytest.mark.parametrize("write", [through_a_future, in_a_window, gathered_in_a_window])
def test_an_output_may_be_passed_on_unawaited_whatever_call_writes_it(write):
    def program(rank):
        work = write(total := payload(rank) + 1)
        dist.all_gather_into_tensor(empty_flat(total), total, async_op=True).wait()
        work.wait()

    assert_clean(ranks := on_nccl(program))
    assert [(r.stats.verified, r.stats.unverified[BEING_WRITTEN]) for r in ranks] == [(0, 1)] * 2


@pytest.mark.parametrize("sign", ["a poll", "a barrier", "a timeout", "a second wait"])
def test_an_output_may_be_overwritten_from_another_stream_once_the_host_knows_it_complete(sign):
    def program(rank):
        gpu, output = SlowDevice(), empty_flat(payload(rank))
        work = dist.all_gather_into_tensor(output, payload(rank), async_op=True)
        if sign == "a poll":
            await_condition(work.is_completed)
        elif sign == "a second wait":
            work.wait(), work.wait()
        else:
            dist.barrier() if sign == "a barrier" else work.wait(timedelta(seconds=30))
        gpu.copies[-1][1].add_(1)  # The digest ran after the program's write.
        gpu.catch_up()

    late = {"output may have changed before the device read it": 1}
    assert_clean(run_job(program, env=ACCELERATOR_PATH), 0, late)


def test_damage_is_still_found_after_a_plain_wait_on_a_slow_device():
    def program(rank):
        gpu = SlowDevice()
        routes.awaited(payload(rank))
        gpu.copies[-1][1].add_(1)
        gpu.catch_up()

    assert run_job(program, env=ACCELERATOR_PATH)[0].kinds == ["content_mismatch"]


@actions
def test_calls_in_which_nothing_can_be_misread_are_silent(env):
    def program(rank):
        seed = torch.tensor(0) if rank == 0 else torch.empty(1, dtype=torch.long)
        dist.scatter(seed, list(torch.tensor([11, 22])) if rank == 0 else None)
        routes.as_list(torch.rand(1, 2, 3) if rank else torch.rand(2, 3, 1))
        routes.as_list(torch.rand(6) if rank else torch.rand(2, 3))
        nothing = torch.tensor([]) if rank else torch.zeros(0, dtype=torch.long)
        dist.all_reduce(nothing, dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM)
        dist.broadcast(nothing, 0)

    assert_clean(ranks := run_job(program, env=env), verified=3)
    assert ranks[0].stats.paired == 2


def share(value):
    dist.all_gather_object([None, None], value)


def skip():
    share(None)


def from_an_else(is_bad):
    if is_bad:
        share(None)
    else:
        share(1)


def before_a_return(is_bad):
    if is_bad:
        return skip()
    return share(1)


def from_an_except(is_bad):
    try:
        share(1 / (not is_bad))
    except ZeroDivisionError:
        skip()


def from_a_conditional(is_bad):
    def train():
        share(1)

    skip() if is_bad else train()


def from_a_conditional_between_lambdas(is_bad):
    steps = {"train": lambda: share(1)}
    steps["skip"] = lambda: share(None)
    steps["skip"]() if is_bad else steps["train"]()


def from_a_conditional_deep_in_a_stack(is_bad, depth=40):
    if depth:
        return from_a_conditional_deep_in_a_stack(is_bad, depth - 1)
    return skip() if is_bad else share(1)


@pytest.mark.parametrize(
    "step",
    [
        from_an_else,
        before_a_return,
        from_an_except,
        from_a_conditional,
        from_a_conditional_between_lambdas,
        from_a_conditional_deep_in_a_stack,
    ],
)
def test_each_rank_may_join_a_gather_with_a_placeholder_for_a_bad_batch(step):
    def program(rank):
        for batch in range(8):
            step(batch % 4 == 1 + rank)

    assert_clean(run_job(program), verified=16)


def test_a_call_that_one_rank_makes_before_another_and_the_rest_after_is_still_a_crossing():
    def program(rank):
        if rank == 0:
            skip()
        share(1)
        if rank == 1:
            skip()

    ranks = run_job(lambda rank: program(rank) if rank < 2 else skip())  # Both take one arm.
    assert set(ranks[0].kinds) == {"crossed_calls"}


@stand_in_built
def test_on_nccl_a_barrier_against_a_sum_of_one_float_is_a_warning_and_ends_nothing():
    def program(rank):
        dist.barrier() if rank else dist.all_reduce(one())
        time.sleep(3)
        dist.all_reduce(torch.ones(3))

    for rank in on_nccl(program, env=RAISE | {"RANKGUARD_ON_HANG": "exit"}):
        assert [(f.kind, f.severity) for f in rank.findings] == [("call_mismatch", "warning")]
        assert (rank.stats.paired, rank.stats.unpaired) == (2, {})


@stand_in_built
@pytest.mark.parametrize("fault", [None, "miswired"])
def test_on_nccl_an_all_to_all_without_splits_divides_elements_and_not_rows(fault):
    def program(rank):
        dist.all_to_all_single(torch.empty(1, 6), torch.rand(1, 6) + rank)

    rank = on_nccl(program, 3, fault=fault)[1]
    assert (rank.kinds, rank.stats.verified) == (["order_mismatch"] if fault else [], 1)


@stand_in_built
@pytest.mark.parametrize(
    ("shape", "form", "warnings"),
    [
        ((120,), torch.contiguous_format, []),
        ((2, 4, 5, 3), torch.contiguous_format, []),
        ((2, 3, 4, 5), torch.channels_last, []),
        ((2, 3, 4, 5), torch.contiguous_format, [("shape_mismatch", "warning")]),
    ],
)
def test_on_nccl_a_channels_last_tensor_is_gathered_as_it_lies(shape, form, warnings):
    def program(rank):
        image = (torch.rand(1, 3, 4, 5) + rank).contiguous(memory_format=torch.channels_last)
        dist.all_gather_into_tensor(torch.empty(shape, memory_format=form), image)

    for rank in on_nccl(program):
        assert ([(f.kind, f.severity) for f in rank.findings], rank.stats.verified) == (warnings, 1)
