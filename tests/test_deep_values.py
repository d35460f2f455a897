"""Sums applied twice and broadcasts that deliver other values, and programs that look like them."""

import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.distributed.nn.functional as differentiable

import rankguard
from tests import faults
from tests.deep import Cases, arrived, assert_each_finds, assert_none_finds, findings_by_case
from tests.jobs import (
    ACCELERATOR_PATH,
    DEEP,
    PATHS,
    RAISE,
    assert_clean,
    assert_row,
    line_of,
    log_of,
    run_job,
)
from tests.test_on_stand_in import on_nccl
from tests.versions import GLOO_HAS_ALL_OPS, REDUCE_OP_IS_VISIBLE

SIZE = 3


def noise(rank, *shape):
    return torch.rand(shape or 6, generator=torch.Generator().manual_seed(rank))


def summed(tensor, **options):
    dist.all_reduce(tensor, **options)
    return tensor


def sum_of(tensor):
    tensor = tensor.detach().clone()
    dist.all_reduce(tensor)
    return tensor


in_place, copied, once = Cases(), Cases(), Cases()


@in_place
def one_tensor_under_two_keys(rank):
    hits = torch.tensor(rank + 1)
    for value in {"hits": hits, "seen": torch.tensor(500), "also": hits}.values():
        dist.all_reduce(value)


@in_place
def in_a_helper_and_again(rank):
    count = summed(torch.ones(1))
    dist.all_reduce(count)


@in_place
def a_view_after_an_asynchronous_sum(rank):
    dist.all_reduce(total := noise(rank), async_op=True).wait()
    dist.all_reduce(total.view(2, 3))


@in_place
def then_a_reduce(rank):
    dist.reduce(summed(noise(rank)), 1)


@in_place
def then_a_reduce_scatter(rank):
    dist.reduce_scatter_tensor(torch.empty(2), summed(noise(rank)))


@in_place
def then_a_reduce_scatter_of_its_chunks(rank):
    dist.reduce_scatter(torch.empty(2), list(summed(noise(rank)).chunk(SIZE)))


@in_place
def under_inference_mode(rank):
    with torch.inference_mode():
        summed(summed(torch.tensor(rank + 2)))


@in_place
def a_gradient_that_the_second_step_leaves_alone(rank):
    weight = torch.ones(6, requires_grad=True)
    (weight * noise(rank)).sum().backward()
    for _ in range(2):
        dist.all_reduce(weight.grad.data)


@copied
def a_helper_that_clones_a_float(rank):
    sum_of(sum_of(noise(rank)))


@copied
def a_helper_that_clones_a_small_count(rank):
    count = sum_of(torch.tensor(1))
    sum_of(count)


@copied
def a_copy_made_some_lines_before(rank):
    totals = {"hits": summed(torch.tensor([rank + 1]))}
    hits = totals["hits"].clone()
    again = hits.detach()
    dist.all_reduce(again)


@copied
def by_way_of_python(rank):
    loss = summed(noise(rank, 1)).item()
    summed(torch.tensor([loss]))


@copied
def functional(rank):
    total = funcol.all_reduce(torch.tensor([rank + 1.0]), "sum", dist.group.WORLD)
    funcol.all_reduce(total, "sum", dist.group.WORLD).wait()


@copied
def coalesced(rank):
    tensors = [noise(rank + 9), summed(noise(rank))]
    with dist._coalescing_manager():
        [dist.all_reduce(tensor) for tensor in tensors]


@once
def the_sum_is_scaled_first(rank):
    summed(summed(noise(rank)).div_(SIZE))


@once
def it_is_scaled_behind_torchs_back(rank):
    total = summed(noise(rank))
    total.numpy()[:] /= SIZE
    summed(total)


def reduced(tensor, reduction):
    result = tensor.clone()
    dist.all_reduce(result)
    if reduction == "mean":
        result /= dist.get_world_size()
    return result


@copied
def a_helper_that_could_have_averaged(rank):
    reduced(summed(noise(rank)), "sum")


@in_place
def and_divided_by_something_else(rank):
    total, count = summed(noise(rank)), 500
    dist.all_reduce(total)
    return total / count, count / SIZE


@once
def a_logger_averages_a_value_that_is_a_total_already(rank):
    total, ranks = summed(noise(rank)), SIZE
    reduced(total, "mean")
    print(sum_of(total)[0].item() / ranks)
    dist.all_reduce(total)
    total.mul_(1 / float(ranks))


@once
def a_logger_averages_its_totals_in_a_loop(rank):
    totals = [summed(noise(rank))]
    dist.all_reduce(totals[0])
    for each in totals:
        each.div_(SIZE)


@once
def zeros_again_and_again(rank):
    stop = torch.zeros(1)
    for _ in range(3):
        dist.all_reduce(stop)


@once
def a_flag_that_stays_set(rank):
    summed(summed(torch.tensor([rank == 0])))


@once
def other_reduce_ops(rank):
    summed(summed(noise(rank)), op=dist.ReduceOp.MAX)
    summed(summed(noise(rank + 5), op=dist.ReduceOp.MAX))


@once
def along_two_groups(rank):
    summed(summed(noise(rank)), group=dist.new_group())


@once
def only_one_rank_carries_the_total_on(rank):
    total = summed(noise(rank))
    summed(total if rank == 0 else noise(rank + 5))


@once
def all_but_one_rank_do(rank):
    total = summed(noise(rank))
    summed(total.add_(1) if rank == 2 else total)


@once
def a_count_equals_an_earlier_total(rank):
    ranks = summed(torch.tensor(1))
    print(ranks, sum_of(torch.tensor(SIZE)))
    summed(torch.tensor([rank]))
    summed(torch.tensor([3]))


@once
def a_buffer_is_refilled_with_what_it_held(rank):
    buffer = summed(torch.tensor([rank]))
    summed(buffer.fill_(3))


@once
def a_flag_is_refilled_under_inference_mode(rank):
    with torch.inference_mode():
        flag = summed(torch.tensor([int(rank == 0)]))
        summed(flag.fill_(1))


@once
def equal_inputs_grow_by_the_number_of_ranks(rank):
    for scale in (1, SIZE):
        summed(torch.arange(100.0) * scale)


@once
def the_same_parts_are_summed_again(rank):
    mine = noise(rank)
    sum_of(mine), sum_of(mine)


@once
def one_rank_sends_its_value_by_a_sum_and_the_rest_add_nothing(rank):
    for _ in range(2):
        summed(noise(0) * (rank == 0))


@once
def the_shards_of_a_sum_are_summed(rank):
    dist.reduce_scatter_tensor(shard := torch.empty(2), noise(rank))
    summed(shard)


@once
def the_chain_rule_sums_a_gradient_twice(rank):
    mine = noise(rank).requires_grad_()
    inner = differentiable.all_reduce(mine) + rank
    (differentiable.all_reduce(inner) * noise(rank)).sum().backward()


@once
def a_group_of_one(rank):
    alone = [dist.new_group([member]) for member in range(SIZE)][rank]
    summed(summed(noise(rank), group=alone), group=alone)


@pytest.mark.parametrize("env", PATHS)
@pytest.mark.thinned("env")
def test_each_sum_of_a_sum_is_found(env):
    cases = dict(in_place if env else in_place | copied)
    if not GLOO_HAS_ALL_OPS:
        cases.pop("then_a_reduce_scatter_of_its_chunks", None)
    if not REDUCE_OP_IS_VISIBLE:
        cases = {
            name: case for name, case in cases.items() if name not in ("functional", "coalesced")
        }
    assert_each_finds("reduced_twice", findings_by_case(cases, SIZE, env | RAISE))


@pytest.mark.parametrize("env", PATHS)
def test_sums_that_only_look_repeated_have_no_finding(env):
    assert_none_finds(findings_by_case(once, SIZE, env))


@pytest.mark.usefixtures("compiled_stand_in")
def test_on_nccl_a_sum_of_a_sum_is_found_and_one_of_zeros_is_not():
    cases = {case.__name__: case for case in (in_a_helper_and_again, zeros_again_and_again)}
    twice, zeros = findings_by_case(cases, run=on_nccl).items()
    assert_each_finds("reduced_twice", dict([twice]))
    assert_none_finds(dict([zeros]))


def test_the_finding_has_both_lines_and_one_rank_logs_it():
    ranks = run_job(in_a_helper_and_again, SIZE, env=DEEP)
    [finding] = ranks[2].findings
    assert finding.site.endswith(line_of(in_a_helper_and_again, "dist.all_reduce"))
    assert_row(finding.detail, line_of(summed, "dist.all_reduce"))
    assert "3 times too large" in finding.detail
    assert log_of(ranks).count("reduced_twice in") == 1
    assert_clean(run_job(in_a_helper_and_again, SIZE))


def test_a_finding_is_logged_while_the_job_runs_and_has_not_asked():
    def program(rank):
        in_a_helper_and_again(rank)
        time.sleep(30)

    assert "reduced_twice" in log_of(run_job(program, env=DEEP, until="reduced_twice", timeout=15))


wrong, right = Cases(), Cases()


@wrong
def the_root_sends_a_column(rank):
    dist.broadcast(noise(rank, 4, 2)[:, 0] if rank == 0 else torch.zeros(4), 0)


@wrong
def the_root_sends_a_transpose(rank):
    tensor = noise(0, 2, 3).T if rank == 0 else torch.zeros(3, 2)
    dist.broadcast(tensor, 0, async_op=True).wait()


@wrong
def the_receivers_have_another_memory_format(rank):
    layout = torch.channels_last if rank else torch.contiguous_format
    dist.broadcast(noise(rank, 2, 3, 2, 2).contiguous(memory_format=layout), 0)


@right
def into_another_shape_or_bytes(rank):
    dist.broadcast(noise(rank, 2, 3) if rank else noise(0, 6), 0)
    dist.broadcast(noise(rank).view(torch.uint8) if rank else noise(0), 1)


@right
def with_equal_strides(rank):
    dist.broadcast(noise(rank, 2, 3).T, 2)


@right
def unusual_values(rank):
    dist.broadcast(torch.tensor([float("nan"), -0.0]) * (rank + 1), 1)
    dist.broadcast(torch.tensor([rank == 1, False]), 1)
    if GLOO_HAS_ALL_OPS:
        dist.broadcast(torch.complex(noise(rank), noise(9)), 0)
    dist.broadcast(torch.empty(0), 0)
    dist.broadcast_object_list([{"rank": rank}], 2)


@right
def each_side_changes_it_straight_after(rank):
    dist.broadcast(tensor := noise(rank), 0)
    tensor += rank + 1
    work = dist.broadcast(tensor, 1, async_op=True)
    work.get_future().then(lambda _: tensor.zero_()).wait()
    work.wait()


@right
def a_barrier_completes_it(rank):
    work = dist.broadcast(tensor := noise(rank), 0, async_op=True)
    dist.barrier()
    tensor += rank
    work.wait()


@right
def it_is_transposed_in_flight(rank):
    work = dist.broadcast(tensor := noise(rank, 2, 3), 0, async_op=True)
    arrived(work)
    tensor.t_()
    work.wait()


@right
def in_a_subgroup_and_by_the_functional_op(rank):
    group = dist.new_group([1, 2])
    if rank:
        dist.broadcast(noise(rank), 2, group)
    funcol.broadcast(noise(rank), 1, dist.group.WORLD).add_(rank)


@pytest.mark.parametrize("env", PATHS)
def test_a_broadcast_that_ignores_strides_is_an_error_on_its_receivers(env):
    found = findings_by_case(wrong, SIZE, env)
    assert_each_finds("content_mismatch", found, on=(1, 2))
    finding = found["the_root_sends_a_column"][1][0]
    assert (finding.severity, "not contiguous on rank 0" in finding.detail) == ("error", True)


@pytest.mark.parametrize("env", PATHS)
@pytest.mark.thinned("env")
def test_sound_broadcasts_have_no_finding(env):
    assert_none_finds(findings_by_case(right, SIZE, env | RAISE))


@pytest.mark.parametrize("route", [dist.broadcast, funcol.broadcast])
def test_data_that_is_damaged_beneath_the_guard_is_found_and_raised(route):
    def program(rank):
        faults.damage_broadcasts(on=rank == 2)
        dist.barrier()
        print(route(noise(rank), 0, dist.group.WORLD))
        try:
            dist.barrier()
            rankguard.flush()
        except rankguard.RankGuardError as error:
            return error.finding.detail

    ranks = run_job(program, SIZE, env=DEEP | RAISE)
    expected = "the values on rank 2 are not those that rank 0 sent"
    assert [rank.value for rank in ranks] == [None, None, expected]


def test_the_last_broadcast_of_a_job_is_judged_whichever_rank_is_slow():
    for slow in range(SIZE):

        def program(rank, slow=slow):
            dist.barrier()
            time.sleep(0.3 * (rank == slow))
            the_root_sends_a_column(rank)

        kinds = [rank.kinds for rank in run_job(program, SIZE, env=DEEP)]
        assert kinds == [[], ["content_mismatch"], ["content_mismatch"]]


@pytest.mark.usefixtures("compiled_stand_in")
def test_on_nccl_a_broadcast_may_follow_the_call_that_fills_it_without_a_wait():
    def program(rank):
        summing = dist.all_reduce(tensor := noise(rank), async_op=True)
        sending = dist.broadcast(tensor, 0, async_op=True)
        overwriting = dist.all_reduce(tensor, async_op=True, op=dist.ReduceOp.PRODUCT)
        [work.wait() for work in (summing, sending, overwriting)]

    assert_clean(on_nccl(program, env=DEEP | ACCELERATOR_PATH))
