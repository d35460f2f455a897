"""Every route to a gather is verified, and a misorder on it is recovered exactly."""

import pickle
import threading

import pytest
import torch
import torch.distributed as dist

import rankguard
from tests import faults, routes
from tests.jobs import (
    ACCELERATOR_PATH,
    FAULTS,
    PATHS,
    RAISE,
    REPAIR,
    assert_clean,
    in_one_job,
    run_job,
)
from tests.routes import GATHERS, ROOTED, payload, senders

MISORDER = faults.recovered(4)
IN_ORDER = (0, 1, 2, 3)


def gather_by(name):
    def program(rank):
        slots = GATHERS[name](payload(rank))
        return slots and senders(slots)

    return program


def by_every_route(size=2, but=(), **options):
    """One job takes them all. Yields each route's name with each of its receivers' outcomes."""
    names = [name for name in GATHERS if name not in but]
    if options.get("fault") == "large":
        # That fault moves the payload to a second backend, which the barrier does not wait for.
        names.remove("completed_by_barrier")
    ranks = run_job(in_one_job({name: gather_by(name) for name in names}), size, **options)
    for name in names:
        for rank in ranks[:1] if name in ROOTED else ranks:
            yield name, rank.value[name]


def test_a_sound_gather_is_verified():
    for name, outcome in by_every_route():
        calls = 2 if name.startswith("objects") else 1
        assert (outcome.value, outcome.findings) == ((0, 1), []), name
        assert (outcome.stats.verified, outcome.stats.unverified) == (calls, {}), name
        assert outcome.stats.indistinguishable == calls - 1, name  # The objects' sizes are equal.


@pytest.mark.parametrize("fault", FAULTS)
def test_a_misorder_is_recovered_and_repaired(fault):
    for name, outcome in by_every_route(4, fault=fault, env=REPAIR):
        found = [(f.kind, f.recovered_ranks, f.repaired) for f in outcome.findings]
        assert (found, outcome.value) == ([("order_mismatch", MISORDER, True)], IN_ORDER), name
        assert outcome.findings[0].site.startswith(routes.__file__), name


@pytest.mark.parametrize("fault", FAULTS)
def test_the_accelerator_path_catches_the_same_misorders(fault):
    env = ACCELERATOR_PATH | (REPAIR if fault == "large" else {})
    for name, outcome in by_every_route(4, but=["compiled"], fault=fault, env=env):
        assert [finding.recovered_ranks for finding in outcome.findings] == [MISORDER], name
        assert outcome.value == (IN_ORDER if fault == "large" else MISORDER), name


def test_log_reports_and_leaves_the_data_as_the_backend_gave_it():
    for rank in run_job(gather_by("flat"), 4, fault="large"):
        assert rank.kinds == ["order_mismatch"]
        assert rank.value == MISORDER


def test_a_small_message_passes_on_the_backend_that_fails_large_ones():
    assert_clean(run_job(lambda rank: routes.flat(torch.ones(4) * rank), 4, fault="large"), 1)


@pytest.mark.parametrize("env", PATHS)
def test_raise_stops_the_caller_and_the_next_call_still_pairs(env):
    def program(rank):
        with pytest.raises(rankguard.RankOrderError) as raised:
            routes.awaited(payload(rank))
        return pickle.dumps(raised.value), torch.cat(routes.flat(torch.tensor([rank]))).tolist()

    for rank in run_job(program, 4, fault="large", env=RAISE | env):
        error = pickle.loads(rank.value[0])
        assert type(error).__mro__[:3] == (
            rankguard.RankOrderError,
            rankguard.RankGuardError,
            RuntimeError,
        )
        assert error.finding == rank.findings[0]
        assert str(error) == str(error.finding)
        assert rank.value[1] == list(IN_ORDER)


def test_a_subgroup_is_reported_in_group_and_global_ranks():
    def program(rank):
        faults.register_miswired()
        group = dist.new_group([0, 2, 3], backend="miswired")
        return rank != 1 and senders(routes.as_list(payload(rank), group))

    ranks = run_job(program, 4)
    assert_clean(ranks[1:2], verified=0)
    [finding] = ranks[3].findings
    assert (finding.recovered_ranks, finding.recovered_global_ranks) == ((0, 2, 1), (0, 3, 2))
    assert (finding.rank, finding.global_rank, finding.sequence) == (2, 3, 1)
    assert "slot 1 holds rank 2's data (global rank 3)" in ranks[3].stderr


@pytest.mark.parametrize("env", PATHS)
@pytest.mark.parametrize(
    ("change", "recovered"),
    [
        (lambda tensor: tensor + 1, (0, None, 2)),
        (lambda tensor: tensor.t().reshape(tensor.shape), (0, None, 2)),
        (lambda tensor: payload(0), (0, 0, 2)),
    ],
    ids=["corrupted", "transposed", "duplicated"],
)
@pytest.mark.thinned("env", every=3)
def test_data_that_its_sender_did_not_send_cannot_be_repaired(change, recovered, env):
    def program(rank):
        if rank == 1:
            faults.tamper_with_inputs(change)
        with pytest.raises(rankguard.RankGuardError) as raised:
            routes.flat(payload(rank))
        return type(raised.value)

    for rank in run_job(program, 3, env=REPAIR | env):
        assert [(f.kind, f.recovered_ranks) for f in rank.findings] == [
            ("content_mismatch", recovered)
        ]
        assert rank.value is rankguard.RankGuardError


@pytest.mark.parametrize("env", PATHS)
def test_any_dtype_shape_and_stride_is_checked(env):
    dtypes = (torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float64, torch.complex64)
    views = (
        lambda t: t,
        lambda t: t[0, 0, :3],
        lambda t: t[..., ::2],
        lambda t: t.permute(2, 0, 1),
        lambda t: t[:1].expand(3, -1, -1),
        lambda t: t[0, 0, :3].expand(150_000, -1),  # More than one block.
    )

    def program(rank):
        for dtype in dtypes:
            for view in views:
                mine = view(torch.eye(3)[rank].repeat(2, 5, 3).to(dtype))
                slots = routes.as_list(mine)
                assert torch.equal(slots[rank], mine)
        assert [int(slot) for slot in routes.as_list(torch.tensor(rank))] == [0, 1, 2]

    for rank in run_job(program, 3, fault="miswired", env=REPAIR | env):
        recovered = [finding.recovered_ranks for finding in rank.findings]
        assert recovered == [(0, 2, 1)] * (len(dtypes) * len(views) + 1)


def test_ranks_with_equal_payloads_are_interchangeable():
    def program(rank):
        routes.flat(payload(min(rank, 1)))  # The misorder moves only equal payloads.
        routes.flat(payload(rank // 2))

    for rank in run_job(program, 4, fault="miswired"):
        assert [(f.sequence, f.recovered_ranks) for f in rank.findings] == [(2, (0, 2, 1, 3))]


def test_two_threads_on_two_groups_are_checked_separately():
    def program(rank):
        faults.register_miswired()
        groups = dist.new_group(), dist.new_group(backend="miswired")

        def gather_often(group):
            for step in range(40):
                routes.as_list(payload(rank) + step, group)

        threads = [threading.Thread(target=gather_often, args=(group,)) for group in groups]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return groups[1].group_name

    for rank in run_job(program, 3):
        assert (rank.stats.verified, rank.stats.unverified) == (80, {})
        assert [finding.group for finding in rank.findings] == [rank.value] * 40
