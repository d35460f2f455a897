"""Scatter, all-to-all and reduce-scatter, and the groups that bypass the dispatcher."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol

import rankguard
from tests import faults, routes
from tests.jobs import FAULTS, PATHS, RAISE, REPAIR, assert_clean, in_one_job, run_job
from tests.routes import payload
from tests.versions import GLOO_HAS_ALL_OPS, REDUCE_OP_IS_VISIBLE

LOOKALIKE = "samples cannot tell the chunks apart"


def chunks(rank, dtype=torch.float32):
    generator = torch.Generator().manual_seed(rank)
    return torch.randn(dist.get_world_size(), 2048, generator=generator).to(dtype)


def scatter(mine):
    dist.scatter(torch.empty(2048), list(mine) if dist.get_rank() == 0 else None)


def scatter_objects(mine):
    dist.scatter_object_list([None], mine.tolist() if dist.get_rank() == 0 else None)


def all_to_all(mine):
    dist.all_to_all(list(torch.empty_like(mine)), list(mine))


def all_to_all_single(mine):
    dist.all_to_all_single(torch.empty_like(mine), mine, async_op=True).wait()


def all_to_all_functional(mine):
    funcol.all_to_all_single(mine, None, None, dist.group.WORLD).sum()


def reduce_scatter(mine, op=dist.ReduceOp.SUM):
    dist.reduce_scatter(torch.empty_like(mine[0]), list(mine), op)


def reduce_scatter_tensor(mine, op=dist.ReduceOp.SUM):
    dist.reduce_scatter_tensor(torch.empty_like(mine[0]), mine.flatten(), op)


def reduce_scatter_coalesced(mine):
    with dist._coalescing_manager():
        reduce_scatter_tensor(mine[:, :1000].contiguous())
        reduce_scatter_tensor(mine.double())


def reduce_scatter_functional(mine):
    funcol.reduce_scatter_tensor(mine, "sum", 0, dist.group.WORLD).sum()


CALLS = [
    scatter,
    scatter_objects,
    all_to_all,
    all_to_all_single,
    all_to_all_functional,
    reduce_scatter,
    reduce_scatter_tensor,
    reduce_scatter_coalesced,
    reduce_scatter_functional,
]
if not GLOO_HAS_ALL_OPS:
    CALLS = [call for call in CALLS if call not in (all_to_all, reduce_scatter)]
if not REDUCE_OP_IS_VISIBLE:
    CALLS = [
        call for call in CALLS if call not in (reduce_scatter_coalesced, reduce_scatter_functional)
    ]
needs_all_ops = pytest.mark.skipif(not GLOO_HAS_ALL_OPS, reason="this gloo lacks the op")
needs_reduce_op = pytest.mark.skipif(not REDUCE_OP_IS_VISIBLE, reason="this torch hides the op")


@pytest.mark.parametrize("env", PATHS)
def test_sound_calls_are_verified(env):
    ranks = run_job(lambda rank: [call(chunks(rank)) for call in CALLS], 3, env=env)
    assert_clean(ranks, verified=len(CALLS) + 1)  # The objects' sizes travel too.


@pytest.mark.parametrize("env", PATHS)
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.thinned("env", every=2)
def test_a_chunk_on_the_wrong_rank_is_traced_to_its_owner(fault, env):
    wiring = faults.rotate_all_but_first(4)
    programs = {call.__name__: lambda rank, call=call: call(chunks(rank)) for call in CALLS}
    ranks = run_job(in_one_job(programs), 4, fault=fault, env=env)
    for number, rank in enumerate(ranks):
        for name, outcome in rank.value.items():
            found = [finding.recovered_ranks for finding in outcome.findings]
            if "all_to_all" in name:
                assert found == [faults.recovered(4)], name
                assert number == 0 or f"sent to rank {wiring[number]}" in outcome.findings[0].detail
            else:
                assert found[-1:] == ([(wiring[number],)] if number else []), name
        assert set(rank.kinds) <= {"order_mismatch"}


def test_repair_reorders_what_is_here_and_raises_for_what_is_elsewhere():
    def program(rank):
        output = torch.empty(3)
        try:
            dist.all_to_all_single(output, torch.arange(3.0) + 10 * rank)
        except rankguard.RankOrderError:
            return "raised"
        return output.tolist()

    ranks = run_job(program, 3, fault="miswired", env=REPAIR)
    assert [rank.value for rank in ranks] == [[0, 10, 20], "raised", "raised"]


@pytest.mark.parametrize("env", PATHS)
def test_uneven_and_empty_splits_and_an_output_of_another_shape(env):
    def program(rank):
        sent = [(rank + 2 * peer) % 3 for peer in range(3)]
        received = [(peer + 2 * rank) % 3 for peer in range(3)]
        dist.all_to_all_single(torch.empty(3, 5), torch.rand(3, 5), received, sent)
        dist.all_to_all_single(torch.empty(3, 2, 5), torch.rand(6, 5))
        source = torch.rand(2, 5) if rank == 0 else torch.empty(0)
        output = torch.empty(2 * (rank == 1), 5)
        dist.all_to_all_single(output, source, [len(output), 0, 0], [0, len(source), 0])
        dist.all_to_all_single(torch.empty(6), torch.rand(3, rank + 1), [1, 2, 3], [1, 1, 1])

    assert_clean(run_job(program, 3, env=RAISE | env), verified=4)


@needs_reduce_op
@pytest.mark.parametrize("env", PATHS)
@pytest.mark.thinned("env")
def test_no_reduction_raises_a_false_alarm(env):
    ops = dist.ReduceOp
    sampled = [ops.SUM, ops.MIN, ops.MAX, ops.AVG]

    def program(rank):
        for dtype in (torch.bfloat16, torch.float16, torch.float32, torch.float64):
            for op in sampled:
                reduce_scatter_tensor(chunks(rank, dtype), op)
                reduce_scatter_tensor(chunks(rank, dtype).t().contiguous().t()[:, :1], op)
        ordinary = rankguard.stats()
        specials = torch.tensor([float("nan"), float("inf"), -float("inf"), 3e38, 6e4, 1e-7, 0, 1])
        for seed in range(6):
            picks = torch.randint(
                8, (3, 16), generator=torch.Generator().manual_seed(seed * 3 + rank)
            )
            for op in [*sampled, ops.PRODUCT]:
                for dtype in (torch.bfloat16, torch.float16, torch.float32):
                    reduce_scatter_tensor(specials[picks].to(dtype), op)
            for op in (ops.SUM, ops.MIN, ops.MAX, ops.PRODUCT, ops.BXOR):
                for scale, dtype in ((17, torch.int8), (36, torch.uint8), (2**60 + 1, torch.int64)):
                    reduce_scatter_tensor((picks * scale).to(dtype), op)
        return ordinary

    ranks = run_job(program, 3, env=RAISE | env)
    assert_clean(ranks)
    assert ranks[0].value.verified >= 4 * len(sampled)
    assert ranks[0].stats.unverified["reduce op cannot be sampled"] == 6 * (3 + 6)


def test_a_reduction_that_samples_cannot_tell_apart_is_not_called_verified():
    def program(rank):
        reduce_scatter_tensor(torch.ones(3, 2048))
        reduce_scatter_tensor(torch.eye(2048)[5:8])  # Sparse: it differs between the samples.

    assert_clean(run_job(program, 3, fault="miswired"), 0, {LOOKALIKE: 2})


@needs_reduce_op
@pytest.mark.parametrize("op", [dist.ReduceOp.MIN, dist.ReduceOp.MAX])
def test_a_misordered_extreme_in_bfloat16_is_caught(op):
    def program(rank):
        reduce_scatter_tensor(chunks(rank, torch.bfloat16), op)

    assert run_job(program, 3, fault="miswired")[1].findings[0].recovered_ranks == (2,)


def test_a_damaged_reduction_is_a_content_mismatch():
    def program(rank):
        faults.tamper_with_inputs(lambda tensor: tensor + rank)
        reduce_scatter_tensor(chunks(rank))

    assert [rank.kinds for rank in run_job(program)] == [["content_mismatch"]] * 2


def test_a_barrier_does_not_complete_a_reduce_scatter_on_gloo():
    def program(rank):
        work = dist.reduce_scatter_tensor(torch.zeros(2048), chunks(rank).flatten(), async_op=True)
        dist.barrier()
        work.wait()

    assert_clean(run_job(program, env=RAISE), verified=1)


@needs_all_ops
def test_a_barrier_completes_a_reduce_scatter_of_a_list():
    def program(rank):
        work = dist.reduce_scatter(output := torch.zeros(2048), list(chunks(rank)), async_op=True)
        dist.barrier()
        output.mul_(2)
        work.wait()

    assert_clean(run_job(program, env=RAISE), verified=1)


def test_a_misorder_of_strided_tensors_is_the_backends_fault():
    def program(rank):
        images = torch.rand(3, 1, 2, 3, 4)
        images = [image.contiguous(memory_format=torch.channels_last) for image in images]
        dist.scatter(torch.empty_like(images[0]), images if rank == 0 else None)

    ranks = run_job(program, 3, fault="miswired")
    assert [rank.kinds for rank in ranks] == [[], ["order_mismatch"], ["order_mismatch"]]


def test_families_that_are_left_out_are_counted_and_not_checked():
    def program(rank):
        for call in (scatter, all_to_all_single, reduce_scatter_tensor):
            call(chunks(rank))
        routes.flat(payload(rank))

    rank = run_job(program, 3, fault="miswired", env={"RANKGUARD_OPS": "Scatter, gather"})[1]
    assert [finding.op for finding in rank.findings] == ["scatter", "all_gather_into_tensor"]
    assert rank.stats.unverified == {"left out by RANKGUARD_OPS": 2}


def test_groups_that_bypass_the_dispatcher_are_counted():
    def program(rank):
        raw = dist.group.WORLD._get_backend(torch.device("cpu"))

        class Mixin:
            def allgather(self, outputs, inputs, *options):
                return raw.allgather(outputs, inputs, *options)

        class Inheriting(Mixin, dist.ProcessGroup):
            pass

        class Defining(dist.ProcessGroup):
            allgather = Mixin.allgather

        dist.set_debug_level(dist.DebugLevel.DETAIL)
        debugging = dist.new_group()._get_backend(torch.device("cpu"))
        for group in (raw, debugging, Inheriting(rank, 2), Defining(rank, 2)):
            dist.all_gather(slots := routes.empty_slots(payload(rank)), payload(rank), group)
            assert routes.senders(slots) == (0, 1)

    assert_clean(run_job(program), 0, {"group bypasses the dispatcher": 4})


@pytest.mark.skipif(not REDUCE_OP_IS_VISIBLE, reason="this torch hides the reduce op")
@pytest.mark.parametrize("damaged", [0, 16, 39])
def test_every_tensor_of_a_coalesced_reduce_scatter_is_sampled(damaged):
    def program(rank):
        faults.tamper_with_inputs(lambda tensor: tensor + (len(tensor) == 2 * (damaged + 1)))
        with dist._coalescing_manager():
            for length in range(1, 41):
                dist.reduce_scatter_tensor(torch.empty(length), torch.rand(2 * length))

    assert [rank.kinds for rank in run_job(program)] == [["content_mismatch"]] * 2


def test_in_a_large_group_the_receivers_of_a_reduce_scatter_take_turns():
    def program(rank):
        for _ in range(12):
            reduce_scatter_tensor(chunks(rank)[:, :64].contiguous())

    ranks = run_job(program, 18, timeout=120)
    assert_clean(ranks)
    for rank in ranks:
        assert rank.stats.verified > 0
        skipped = 12 - rank.stats.verified
        assert rank.stats.unverified == {"other receivers were sampled": skipped}


@pytest.mark.parametrize("env", PATHS)
def test_a_reduce_scatter_of_nothing_raises_no_alarm(env):
    ranks = run_job(lambda rank: reduce_scatter_tensor(torch.empty(2, 0)), env=RAISE | env)
    assert_clean(ranks)
    assert ranks[0].stats.verified + sum(ranks[0].stats.unverified.values()) == 1
