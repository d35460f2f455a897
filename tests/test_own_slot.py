"""What a rank can tell when its peers' tags do not come, and the ends of the sampled reductions."""

import math
from array import array

import pytest
import torch
import torch.distributed as dist

from rankguard._checks.reduction import reduce_samples
from rankguard._checks.slots import recover
from tests import routes
from tests.jobs import await_condition, run_job
from tests.routes import payload


def all_but(rank):
    """The others leave gathers out, so they send no tag."""
    return lambda own: {} if own == rank else {"RANKGUARD_OPS": "scatter"}


def test_a_rank_alone_blames_its_aliased_list_and_not_the_backend():
    def program(rank):
        dist.all_gather([torch.empty(2)] * 2, torch.ones(2) * rank)

    rank = run_job(program, env=all_but(0))[0]
    assert (rank.kinds, rank.stats.verified) == (["aliased_output"], 0)


def test_a_rank_alone_finds_its_data_in_another_slot_and_claims_no_more():
    rank = run_job(lambda rank: routes.flat(payload(rank)), 3, fault="large", env=all_but(1))[1]
    assert [(f.kind, f.recovered_ranks) for f in rank.findings] == [
        ("order_mismatch", (None, None, 1))
    ]


def test_a_rank_alone_does_not_take_damage_for_a_misorder():
    def program(rank):
        slots = routes.empty_slots(mine := payload(rank))
        work = dist.all_gather(slots, mine, async_op=True)
        await_condition(lambda: all(torch.equal(slots[r], payload(r)) for r in range(2)))
        slots[rank].fill_(-1)
        work.wait()

    rank = run_job(program, env=all_but(0))[0]
    assert [(f.kind, f.recovered_ranks) for f in rank.findings] == [
        ("content_mismatch", (None, None))
    ]


def test_an_aliased_list_says_whether_data_was_lost():
    def program(rank):
        dist.all_gather([torch.empty(2)] * 2, torch.ones(2))
        dist.all_gather([torch.empty(2)] * 2, torch.ones(2) * rank)

    found = [(f.severity, f.detail.split(", so ")[1]) for f in run_job(program)[0].findings]
    assert found == [
        ("warning", "unequal data would be lost"),
        ("error", "one rank's data overwrote another's"),
    ]


def test_a_misorder_names_only_the_wrong_slots_though_some_payloads_are_equal():
    sent = {(0, 0): 7, (1, 0): 8, (2, 0): 7, (3, 0): 9}
    assert recover(sent, list(sent), [8, 7, 7, 9]) == [(1, 0), (0, 0), (2, 0), (3, 0)]
    assert recover(sent, list(sent), [9, 8, 7, 7]) == [(3, 0), (1, 0), (2, 0), (0, 0)]


@pytest.mark.parametrize(("op", "magnitude"), [("SUM", 5.0), ("MAX", 3.0), ("MIN", 3.0)])
def test_only_a_sum_may_round_by_all_its_terms_and_a_nan_always_shows(op, magnitude):
    samples = [array("d", row).tobytes() for row in ([2.0, 1.0], [-3.0, math.nan])]
    first, second = array("d", reduce_samples(samples, op)[1])
    assert (first, math.isnan(second)) == (magnitude, True)
