"""Fuzz and drill in a running job."""

import random
import re

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as dist_nn

import rankguard
from tests import routes
from tests.jobs import ACCELERATOR_PATH, RAISE, REPAIR, assert_clean, destroy, needs_fsdp, run_job
from tests.routes import GATHERS, payload, senders
from tests.workloads import WORKLOADS

FUZZ = {"RANKGUARD_CHAOS": "fuzz", "RANKGUARD_CHAOS_SEED": "3"}
DRILL = {"RANKGUARD_CHAOS": "drill"}
IN_ORDER = (0, 1, 2, 3)
THE_LIBRARIES_OWN = ("dtensor", "fsdp")


def order_from(gather):
    return lambda rank: (slots := gather(payload(rank))) and senders(slots)


@pytest.mark.parametrize("env", [{}, ACCELERATOR_PATH, {"RANKGUARD_BATCH": "4"}])
def test_fuzz_gives_one_permutation_on_all_ranks_and_routes(env):
    names = [name for name in GATHERS if name not in (*THE_LIBRARIES_OWN, "compiled")]

    def program(rank):
        states = random.getstate(), torch.get_rng_state().tolist()
        orders = {order_from(GATHERS[name])(rank) for name in names} - {None}
        assert states == (random.getstate(), torch.get_rng_state().tolist())
        return orders

    ranks = run_job(program, 4, env=FUZZ | RAISE | env)
    assert_clean(ranks)
    [order] = set.union(*(rank.value for rank in ranks))
    assert sorted(order) == list(IN_ORDER) != list(order)
    assert ranks[0].stats.permuted == len(names)


def test_a_program_that_starts_two_jobs_has_one_banner_and_one_seed():
    def program(rank, start):
        start()
        first = order_from(routes.flat)(rank)
        destroy()
        start()
        return first == order_from(routes.flat)(rank)

    ranks = run_job(program, 4, init=False, env={"RANKGUARD_CHAOS": "fuzz"})
    assert [rank.value for rank in ranks] == [True] * 4
    assert ranks[0].stderr.count("CHAOS MODE") == 1


def test_sites_may_be_given_as_an_iterator():
    def program(rank, start):
        rankguard.enable(chaos="fuzz", chaos_sites=iter(["elsewhere.py"]))
        start()
        return order_from(routes.flat)(rank)

    assert run_job(program, init=False)[0].value == (0, 1)


def test_the_banner_replays_a_random_seed():
    first = run_job(order_from(routes.flat), 5, env={"RANKGUARD_CHAOS": "1"})
    stderr = "".join(rank.stderr for rank in first)
    assert stderr.count("results are deliberately wrong") == 1
    replay = dict(re.findall(r"(RANKGUARD_\w+)=(\w+)", stderr))
    again = run_job(order_from(routes.flat), 5, env=replay)
    assert len({rank.value for rank in first + again}) == 1

    seeded = [FUZZ | {"RANKGUARD_CHAOS_SEED": seed} for seed in "12"]
    assert len({run_job(order_from(routes.flat), 5, env=env)[0].value for env in seeded}) == 2


@pytest.mark.parametrize("rooted", [False, True])
def test_gradients_follow_the_permuted_outputs(rooted):
    def program(rank):
        mine = torch.tensor([rank + 1.0], requires_grad=True)
        slots = dist_nn.gather(mine, 0) if rooted else dist_nn.all_gather(mine)
        weights = torch.tensor([1.0, 10, 100, 1000])
        (torch.cat(slots) * weights).sum().backward()
        return torch.cat(slots).tolist(), mine.grad.item()

    ranks = run_job(program, 4, env=FUZZ)
    seen = ranks[0].value[0]
    assert seen != [1, 2, 3, 4]
    for number, rank in enumerate(ranks):
        assert rank.value[1] == 10 ** seen.index(number + 1) * (1 if rooted else 4)


def test_a_functional_gather_that_needs_gradients_is_left_alone():
    def program(rank):
        gather = getattr(routes.funcol, "all_gather_single_autograd", None)
        gather = gather or routes.funcol.all_gather_tensor_autograd
        return senders(
            routes.split(gather(payload(rank).requires_grad_(), 0, dist.group.WORLD) + 0)
        )

    rank = run_job(program, env=FUZZ)[0]
    assert (rank.value, rank.stats.left_alone) == (
        (0, 1),
        {"its backward pass cannot be reordered": 1},
    )


@pytest.mark.parametrize(
    "name", sorted({"fsdp2", "checkpoint_during_training", "ddp"} & WORKLOADS.keys())
)
def test_what_sharding_gathers_for_itself_is_verified_and_left_alone(name):
    fuzzed = run_job(WORKLOADS[name], env=FUZZ)[0]
    assert fuzzed.value == run_job(WORKLOADS[name], unguarded=(0, 1))[0].value
    assert (fuzzed.stats.permuted, fuzzed.stats.verified > 0) == (0, True)
    assert "left alone (" in fuzzed.stderr
    assert "warning: nothing was permuted" in fuzzed.stderr


@needs_fsdp
def test_sites_can_name_fsdp_but_never_checkpointing():
    named = FUZZ | {"RANKGUARD_CHAOS_SITES": "*/fsdp/*,*/checkpoint/*"}
    assert run_job(order_from(routes.fsdp), env=named)[0].value == (1, 0)
    stats = run_job(WORKLOADS["checkpoint_during_training"], env=named)[0].stats
    assert stats.permuted == 0
    assert stats.left_alone["made by checkpointing"] > 0


@pytest.mark.parametrize(
    ("globs", "orders"),
    [("routes.py", [(1, 0), (0, 1)]), ("!routes.py", [(0, 1), (1, 0)]), ("*, !*", [(0, 1)] * 2)],
)
def test_sites_include_and_exclude(globs, orders):
    def program(rank):
        dist.all_gather(slots := routes.empty_slots(payload(rank)), payload(rank))
        return [order_from(routes.flat)(rank), senders(slots)]

    assert run_job(program, env=FUZZ | {"RANKGUARD_CHAOS_SITES": globs})[0].value == orders


def test_order_matters_holds_from_the_launch_and_the_summary_says_why():
    def program(rank):
        with rankguard.order_matters():
            work = dist.all_gather(
                slots := routes.empty_slots(payload(0)), payload(rank), async_op=True
            )
        work.wait()
        routes.flat(torch.ones(1))
        return senders(slots), order_from(routes.flat)(rank)

    rank = run_job(program, env=FUZZ)[0]
    assert rank.value == ((0, 1), (1, 0))
    assert (
        "1 permuted, 2 left alone (inside order_matters: 1; all payloads equal: 1)" in rank.stderr
    )


def test_fuzz_does_not_hide_a_real_misorder():
    rank = run_job(order_from(routes.flat), 4, fault="miswired", env=FUZZ)[0]
    assert [(f.recovered_ranks, f.injected) for f in rank.findings] == [((0, 3, 1, 2), False)]


@pytest.mark.parametrize("env", [{}, REPAIR, ACCELERATOR_PATH, {"RANKGUARD_BATCH": "2"}])
def test_a_drill_trips_the_alarm_and_leaves_the_data(env):
    def program(rank):
        return [order_from(gather)(rank) for gather in (routes.in_place, routes.awaited)]

    for rank in run_job(program, 4, env=DRILL | env):
        assert rank.value == [IN_ORDER] * 2
        assert [(f.kind, f.injected) for f in rank.findings] == [("order_mismatch", True)] * 2
        assert "order_mismatch [injected]" in rank.stderr
        assert rank.stats.permuted == 2


def test_a_drill_trips_the_action_with_the_data_in_order():
    def program(rank):
        with pytest.raises(rankguard.RankOrderError, match="injected"):
            dist.all_gather(slots := routes.empty_slots(payload(0)), payload(rank))
        return senders(slots)

    assert run_job(program, env=DRILL | RAISE)[0].value == (0, 1)


def test_a_real_misorder_during_a_drill_is_not_marked_as_injected():
    rank = run_job(order_from(routes.flat), 4, fault="miswired", env=DRILL | REPAIR)[0]
    assert ([finding.injected for finding in rank.findings], rank.value) == ([False], IN_ORDER)
