"""NCCL's branches, on a compiled backend that keeps NCCL's contract with the host."""

import os
import threading
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.parallel import DistributedDataParallel

import rankguard
from rankguard._digests.device import digester_for
from rankguard._record import readings
from tests import faults, routes, stand_in
from tests import test_other_collectives as others
from tests.jobs import (
    BATCH,
    RAISE,
    REPAIR,
    assert_clean,
    assert_row,
    line_of,
    log_of,
    run_job,
)
from tests.routes import empty_flat, empty_slots, payload, senders
from tests.test_hangs import EXIT, QUICK, STALL, forever, kinds_in, one, reporting
from tests.versions import GLOO_HAS_ALL_OPS, NCCL_SYNC_CALLS_HAVE_NO_WORK
from tests.workloads import WORKLOADS

pytestmark = pytest.mark.usefixtures("compiled_stand_in")

NEVER_WAITED = "no wait was seen"
contracts = pytest.mark.parametrize(
    "contract", [{}, {"always_returns_work": True}], ids=["2.8", "2.16"]
)


def on_nccl(program, size=2, contract=(), lag_ms=stand_in.NEVER, **options):
    def behaving(rank):
        for name, value in {**dict(contract), "lag_ms": lag_ms}.items():
            setattr(stand_in.load().behaviour, name, value)
        return program(rank)

    return run_job(behaving, size, like="nccl", **options)


def coalesced_by_tensor(mine):
    halves = mine.chunk(dist.get_world_size())  # So the shapes cannot show which index is which.
    outputs = [empty_slots(half) for half in halves]
    dist.group.WORLD.allgather_coalesced(outputs, list(halves)).wait()
    return list(map(torch.cat, zip(*outputs, strict=True)))


GATHERS = routes.GATHERS | {"coalesced": coalesced_by_tensor}
del GATHERS["completed_by_barrier"]  # On NCCL, a list's copies may still be under way.


def every_gather(rank):
    found = {}
    for name, gather in GATHERS.items():
        before = len(rankguard.findings())
        slots = gather(payload(rank))
        rankguard.flush()
        found[name] = slots and senders(slots), len(rankguard.findings()) > before
    return found


@contracts
@pytest.mark.parametrize("env", [{}, RAISE, RAISE | BATCH], ids=["log", "raise", "batched"])
@pytest.mark.thinned("contract", every=3)
def test_every_route_is_verified(contract, env):
    root, other = on_nccl(every_gather, 2, contract, lag_ms=5, env=env)
    assert_clean([root, other])
    assert root.value == dict.fromkeys(GATHERS, ((0, 1), False))
    assert (root.stats.unverified, other.stats.unverified) == ({}, {"only the root can check": 2})
    assert root.stats.verified >= len(GATHERS)


@contracts
@pytest.mark.parametrize("env", [{}, REPAIR], ids=["log", "repair"])
@pytest.mark.thinned("contract", every=2)
def test_a_misorder_is_caught_on_every_route(contract, env):
    root = on_nccl(every_gather, 4, contract, lag_ms=5, fault="miswired", env=env)[0]
    order = (0, 1, 2, 3) if env else faults.recovered(4)
    assert [name for name, (_, is_caught) in root.value.items() if not is_caught] == []
    assert {found for name, (found, _) in root.value.items() if "objects" not in name} == {order}
    assert {(f.kind, f.recovered_ranks) for f in root.findings} == {
        ("order_mismatch", faults.recovered(4))
    }


@pytest.mark.parametrize("fault", [None, "miswired"])
def test_the_other_collectives(fault):
    def program(rank):
        caught = []
        for call in others.CALLS:
            before = len(rankguard.findings())
            call(others.chunks(rank))
            rankguard.flush()
            caught.append({finding.kind for finding in rankguard.findings()[before:]})
        return caught

    rank = on_nccl(program, 4, fault=fault)[1]
    assert rank.value == [{"order_mismatch"} if fault else set()] * len(others.CALLS)
    assert rank.stats.unverified == {}


@pytest.mark.parametrize("name", ["ddp", "fsdp2", "contrastive_loss", "mixture_of_experts"])
def test_training_keeps_its_bits_with_backward_on_a_device_thread(name):
    def program(rank):
        stand_in.run_backward_on_a_device_thread()
        return WORKLOADS[name](rank)

    if name not in WORKLOADS or (name == "contrastive_loss" and not GLOO_HAS_ALL_OPS):
        pytest.skip("this torch runs it on GPUs only")
    guarded, plain = on_nccl(program), on_nccl(program, unguarded=(0, 1))
    assert [rank.value for rank in guarded] == [rank.value for rank in plain]
    assert_clean(guarded)
    assert (guarded[0].stats.verified > 0, guarded[0].stats.unpaired) == (True, {})


@pytest.mark.parametrize("fault", [None, "miswired"])
def test_the_doctor(fault):
    report = on_nccl(lambda rank: rankguard.doctor(max_bytes=256), 4, fault=fault)[0].value
    [group] = report.groups
    coalesced = next(op for op in group.ops if op.op == "all_gather_coalesced")
    assert (group.backend, report.ok) == ("nccl", not fault)
    assert set(coalesced.statuses) == {"failed" if fault else "ok"}


def even_list(rank):
    return dist.all_gather(slots := empty_slots(payload(rank)), payload(rank), async_op=True), slots


def flat(rank):
    output = empty_flat(payload(rank))
    return dist.all_gather_into_tensor(output, payload(rank), async_op=True), [output]


def ragged_list(rank):
    slots = [torch.zeros(1), torch.zeros(2)]
    return dist.all_gather(slots, torch.rand(rank + 1), async_op=True), slots


def ragged_reduction(rank):
    output, chunks = torch.zeros(rank + 1), [torch.rand(1), torch.rand(2)]
    return dist.reduce_scatter(output, chunks, async_op=True), [output]


STARTS = [even_list, flat, ragged_list, ragged_reduction]


@contracts
@pytest.mark.parametrize("later", ["synchronous", "asynchronous", "device"])
@pytest.mark.parametrize("start", STARTS)
@pytest.mark.thinned("contract", every=3)
def test_a_call_that_a_later_one_completes_is_read_without_a_wait_on_it(start, later, contract):
    def program(rank):
        work, outputs = start(rank)
        if later == "device":
            stand_in.synchronise()
            assert work.is_completed()
        elif later == "asynchronous":
            dist.all_reduce(one(), async_op=True).wait()
        else:
            dist.all_reduce(one())
        waits = stand_in.load().behaviour.waits
        outputs[0].add_(1)
        work.wait()
        return waits

    guarded = on_nccl(program, 2, contract, env=RAISE)
    is_lost = later == "synchronous" and "ragged" in start.__name__  # Its Work has no future.
    if is_lost:
        assert_clean(guarded, 0, {NEVER_WAITED: 1})
    else:
        assert_clean(guarded, verified=1)
    if later != "device":  # A wait would free the inputs of a call that may still run.
        always_waits = bool(contract) or not NCCL_SYNC_CALLS_HAVE_NO_WORK
        assert guarded[0].value == (later == "asynchronous" or always_waits)


@pytest.mark.parametrize("start", STARTS)
def test_a_wait_is_enough_though_the_work_still_says_that_it_runs(start):
    def program(rank):
        work, _ = start(rank)
        work.wait()
        return work.is_completed()

    assert_clean(ranks := on_nccl(program, env=RAISE), verified=1)
    assert ranks[0].value is False


def test_a_device_sync_that_the_work_has_not_heard_of_costs_the_verdict_and_no_alarm():
    def program(rank, start):
        torch._C._cuda_synchronize = lambda: time.sleep(0.5)
        rankguard.enable()
        start()
        stand_in.load().behaviour.lag_ms = stand_in.NEVER
        work, [output] = flat(rank)
        torch._C._cuda_synchronize()
        stand_in.synchronise()
        output.add_(1)
        work.wait()

    ranks = run_job(program, like="nccl", init=False, unguarded=(0, 1))
    assert_clean(ranks, 0, {NEVER_WAITED: 1})


@pytest.mark.parametrize("functional", [False, True])
def test_an_output_may_be_passed_on_without_a_wait(functional):
    def program(rank):
        if functional:
            total = funcol.all_reduce(payload(rank), "sum", dist.group.WORLD).elem
        else:
            work = dist.all_reduce(total := payload(rank), async_op=True)
        dist.all_gather_into_tensor(output := empty_flat(total), total, async_op=True).wait()
        funcol.wait_tensor(total) if functional else work.wait()
        return output.sum().item()

    assert_clean(ranks := on_nccl(program), 0, {"an input was still being written": 1})
    assert ranks[0].value == 4


def test_calls_in_a_window_run_later_and_are_still_paired():
    def program(rank):
        slots, inbox = empty_slots(payload(rank)), one()
        dist.group.WORLD._start_coalescing(torch.device("cpu"))
        dist.group.WORLD.allgather([slots], [payload(rank)])
        dist.group.WORLD.allreduce([one()])
        dist.group.WORLD._end_coalescing(torch.device("cpu")).wait()
        messages = [dist.P2POp(dist.isend, one() * rank, 1 - rank)]
        for work in dist.batch_isend_irecv([*messages, dist.P2POp(dist.irecv, inbox, 1 - rank)]):
            work.wait()
        return senders(slots), senders(routes.flat(payload(rank))), inbox.item()

    assert_clean(ranks := on_nccl(program), 1, {"inside a coalescing window": 1})
    assert (ranks[0].value, ranks[0].stats.paired) == (((0, 1), (0, 1), 1), 1)


def test_one_rank_may_coalesce_all_reduces_that_another_makes_singly():
    def program(rank):
        tensors = [torch.ones(2), torch.ones(3)]
        if rank:
            dist.group.WORLD.allreduce_coalesced(tensors).wait()
        else:
            list(map(dist.all_reduce, tensors))
        dist.barrier()

    assert_clean(ranks := on_nccl(program))
    assert [rank.stats.unpaired for rank in ranks] == [{}, {}]


def test_the_buckets_that_ddp_has_replaced_are_freed():
    def program(rank):
        stand_in.run_backward_on_a_device_thread()
        layers = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64))
        model = DistributedDataParallel(layers, bucket_cap_mb=0.001, gradient_as_bucket_view=True)
        model(torch.ones(64)).sum().backward()
        first = StorageWeakRef(layers[0].weight.grad.untyped_storage())
        model.zero_grad()
        model(torch.ones(64))  # This rebuilds the buckets.
        return first.expired()

    assert [rank.value for rank in on_nccl(program)] == [True, True]


@pytest.mark.parametrize("route", ["method", "op"])
def test_a_functional_call_that_is_never_waited_for_does_not_keep_later_outputs(route):
    def program(rank):
        forgotten, storages = funcol.all_gather_tensor(payload(rank), 0, dist.group.WORLD), []
        for _ in range(20):
            output, world = empty_flat(payload(rank)), dist.group.WORLD
            if route == "method":
                world._allgather_base(output, payload(rank))
            else:  # As C++ does, which then waits unseen.
                torch.ops.c10d._allgather_base_(output, payload(rank), world.boxed(), True, -1)
            stand_in.synchronise()
            storages.append(StorageWeakRef(output.untyped_storage()))
        del output
        rankguard.flush()
        return sum(not storage.expired() for storage in storages), senders(routes.split(forgotten))

    assert_clean(ranks := on_nccl(program))
    held, order = ranks[0].value
    assert (held <= (route == "op"), order) == (True, (0, 1))
    assert ranks[0].stats.verified == (route == "method")


AHEAD = {"host_runs_ahead": True}


def test_a_host_that_has_run_past_a_mismatch_is_told_and_can_be_ended(tmp_path):
    def program(rank):
        if rank == 1:
            dist.barrier()
        for _ in range(3):
            dist.broadcast(one(), 0)
        stand_in.synchronise()

    env = EXIT | reporting(tmp_path) | {"RANKGUARD_STALL": "0"}
    ranks = on_nccl(program, 2, AHEAD, env=env, dying=(0, 1))
    assert_row(log_of(ranks), "rank 1", "barrier", line_of(program, "barrier"))
    assert "RANKGUARD_ON_HANG=exit" in log_of(ranks)
    assert "call_mismatch" in kinds_in(tmp_path)[1]


def test_a_barrier_that_blocks_inside_its_launch_is_paired_once():
    def program(rank):
        time.sleep(3.5 * rank)
        for _ in range(2):
            dist.barrier()
            dist.all_reduce(one())

    assert_clean(ranks := on_nccl(program))
    assert [(rank.stats.paired, rank.stats.unpaired) for rank in ranks] == [(4, {})] * 2


@pytest.mark.parametrize("op", ["barrier", "broadcast", "all_gather"])
def test_a_call_that_fails_inside_its_launch_is_the_one_that_hung(op):
    def program(rank):
        dist.all_reduce(one())
        if rank == 1:
            time.sleep(0.5)
            os._exit(0)
        arguments = {"barrier": (), "broadcast": (one(), 1), "all_gather": ([one(), one()], one())}
        with pytest.raises(RuntimeError, match="Connection"):
            getattr(dist, op)(*arguments[op])

    survivor = on_nccl(program, dying=(1,))[0]
    assert [(finding.kind, finding.op) for finding in survivor.findings] == [("hang", op)]
    assert_row(survivor.stderr, "rank 0", "call 2", "for rank 1", line_of(program, "getattr"))


def test_the_digests_kernels_are_loaded_before_a_receive_can_occupy_the_device():
    def program(rank):
        digester_for.cache_clear()
        readings._loaded.clear()
        dist.recv(one(), 1) if rank == 0 else dist.send(one(), 0)
        return digester_for.cache_info().currsize

    assert [rank.value for rank in on_nccl(program)] == [1, 1]
    assert [rank.value for rank in run_job(program)] == [0, 0]


@pytest.mark.parametrize("ends", [False, True])
def test_a_stall_is_at_the_first_call_that_a_rank_lacks_and_not_where_the_host_is(ends, tmp_path):
    def program(rank):
        if rank == 1:
            threading.Event().wait(3 if ends else None)
        dist.all_reduce(one())
        dist.broadcast(one(), 0)
        stand_in.synchronise()

    env = EXIT | reporting(tmp_path)
    ranks = on_nccl(program, 2, AHEAD, env=env, until=None if ends else STALL)
    assert_row(log_of(ranks), "rank 0", "all_reduce", "for rank 1", line_of(program, "all_reduce"))
    assert_row(log_of(ranks), "rank 1", "busy", line_of(program, "Event"))
    assert kinds_in(tmp_path) == ((0, set()) if ends else (1, {"hang"}))


def test_two_groups_in_opposite_orders_are_a_cycle_though_every_call_was_launched():
    def program(rank):
        first, second = (dist.new_group(), dist.new_group())[:: 1 - 2 * rank]
        dist.all_reduce(one(), group=first)
        dist.all_reduce(one(), group=second)
        forever()  # As in `.item()`, behind the stream that both calls are on.

    log = log_of(on_nccl(program, 2, AHEAD, env=QUICK, until=STALL, timeout=15))
    assert "a cycle" in log
    assert_row(log, "waiting in all_reduce", line_of(program, "group=first"))


def test_a_device_that_is_merely_far_behind_its_host_is_no_stall():
    def program(rank):
        for group in (dist.new_group(), dist.new_group()):
            dist.all_reduce(one(), group=group)
        time.sleep(3)
        stand_in.synchronise()

    assert_clean(ranks := on_nccl(program, 2, AHEAD, env=EXIT))
    assert STALL not in log_of(ranks)


def test_tags_do_not_keep_a_send_from_its_receive():
    def program(rank):
        dist.recv(one(), 0, tag=1) if rank else dist.send(one(), 1, tag=2)
        time.sleep(2.5)
        dist.barrier()

    assert_clean(ranks := on_nccl(program, env=EXIT))
    assert STALL not in log_of(ranks)
