"""The audit's protocol at sizes that no machine of ours can run, with seeded bad luck."""

import pytest

from rankguard._exchange import budget
from rankguard._model.call import ALL_GATHER, ALL_TO_ALL, PATTERNS, REDUCE_SCATTER
from rankguard._runtime.settlement import Scope
from tests.jobs import repeat, seeds
from tests.simulation import World

EVERY_PATTERN = list(PATTERNS.values())


def mesh(world, width):
    """The whole job, its rows of `width` ranks, and its columns."""
    ranks = range(world.size)
    rows = [ranks[at : at + width] for at in ranks[::width]]
    columns = [ranks[at::width] for at in range(width)]
    return [world.new_group(members) for members in (ranks, *rows, *columns) if len(members) > 1]


def random_call(world, key, patterns=EVERY_PATTERN, wrong=0.2, unread=0.0):
    members, chance = world.groups[key], world.random.random

    def some():
        return set(world.random.sample(members, world.random.randint(1, min(len(members), 4))))

    world.call(
        key,
        world.random.choice(patterns),
        root=world.random.randrange(len(members)),
        misordered=some() if chance() < wrong else (),
        lag=world.random.choice([0, 0.001, 0.3, 3]),
        unread=some() if chance() < unread else (),
    )


def run_out(world):
    interval = max(rank.auditor.exchange.rounds.interval for rank in world.ranks)
    world.run_until(world.now + 2 * budget.lost_after(interval))


def assert_truthful(outcome):
    """No false finding and no false "verified", whether or not there is a verdict."""
    if outcome.order is None:
        assert outcome.problems == []
    elif outcome.concluded is not None and outcome.unverified is None:
        [problem] = outcome.problems
        assert (problem.kind, problem.recovered_ranks) == ("order_mismatch", outcome.order)


def assert_verified(outcome):
    assert (outcome.concluded is not None, outcome.unverified) == (True, None)
    assert_truthful(outcome)


def assert_accounts(world):
    """Each survivor has closed every call. Only a group that lost a guard has lost a verdict."""
    whole = {
        key: all(world.ranks[rank].running for rank in members)
        for key, members in world.groups.items()
    }
    for rank in world.ranks:
        for (key, _), outcome in rank.outcomes.items():
            assert_verified(outcome) if whole[key] else assert_truthful(outcome)
            if rank.running and outcome.concluded is None:
                pytest.fail(f"rank {rank.rank} still waits for {outcome.record}")
        assert not rank.running or rank.open_bytes == 0


@pytest.mark.parametrize("seed", seeds(30))
def test_with_any_delays_every_call_is_verified_and_every_misorder_recovered(seed):
    world = World(2 + seed, seed, delay=[0.001, 0.1, 2][seed % 3])
    groups = mesh(world, 1 + seed % 4)
    for _ in range(60):
        random_call(world, world.random.choice(groups), unread=0.1)
        if world.random.random() < 0.1:
            world.random.choice(world.ranks).settle(Scope.COMPLETED)
        world.run_until(world.now + world.random.choice([0, 0.01, 1.5]))
    run_out(world)
    assert_accounts(world)
    assert any(outcome.order for outcome in world.outcomes())


@pytest.mark.parametrize("seed", seeds(60))
def test_deaths_departures_and_unguarded_ranks_cost_only_their_own_groups_verdicts(seed):
    size = 8 + seed % 16
    world = World(size, seed, [0.001, 0.1, 2][seed % 3], unguarded=[seed % size] * (seed % 4 == 0))
    groups = mesh(world, 2 + seed % 3)
    for step in range(80):
        random_call(world, world.random.choice(groups), unread=0.1)
        rank = world.random.choice(world.ranks)
        if step in (30, 50):
            world.random.choice([rank.die, rank.depart, lambda r=rank: r.depart(True)])()
        elif rank.running and world.random.random() < 0.1:
            rank.settle(Scope.COMPLETED)
        world.run_until(world.now + world.random.choice([0, 0.01, 1.5]))
    run_out(world)
    assert_accounts(world)
    assert {outcome.unverified is None for outcome in world.outcomes()} == {True, False}


@pytest.mark.parametrize("seed", seeds(20))
def test_ranks_that_end_in_any_order_leave_no_verdict_behind(seed):
    world = World(2 + seed, seed)
    groups = mesh(world, 2)
    for _ in range(20):
        key = world.random.choice(groups)
        wrong = world.random.sample(world.groups[key], seed % 2)
        world.call(key, world.random.choice(EVERY_PATTERN), misordered=wrong)
    for rank in world.random.sample(world.ranks, world.size):
        rank.depart()
        world.run_until(world.now + world.random.choice([0, 0.001, 0.02]))
    run_out(world)
    for outcome in world.outcomes():
        assert_verified(outcome)


@pytest.mark.parametrize(("width", "misorders"), [(16, 10), pytest.param(32, 20, marks=repeat)])
def test_a_large_job_with_a_death_and_a_departure(width, misorders):
    world = World(width * width, seed=1, delay=0.02)
    everyone, *parts = mesh(world, width)
    world.call(everyone)
    world.call(everyone, misordered={3, 200}, lag=0.5)
    for pattern in EVERY_PATTERN:
        world.call(everyone, pattern, root=9, misordered={9} if pattern.rooted else ())
    for key in parts:
        random_call(world, key, wrong=0.3)
    world.run_until(40)
    before = world.outcomes()
    for outcome in before:
        assert_verified(outcome)
    assert sum(outcome.order is not None for outcome in before) > misorders

    world.ranks[100].die()
    world.ranks[222].depart()
    for key in (everyone, *parts):
        random_call(world, key, [ALL_GATHER, ALL_TO_ALL], wrong=0.3)
    run_out(world)
    assert_accounts(world)


@pytest.mark.parametrize(
    ("size", "wrong", "seconds"),
    [
        (8, 1, 60),
        (32, 1, 60),
        pytest.param(64, 1, 60, marks=repeat),
        pytest.param(64, 0, 60, marks=repeat),
        pytest.param(256, 0.1, 100, marks=repeat),
    ],
)
def test_the_audit_takes_at_most_a_twentieth_of_the_servers_time(size, wrong, seconds):
    world = World(size, seed=2)
    groups = mesh(world, 4)
    while world.now < seconds:
        for key in groups:
            random_call(world, key, [ALL_GATHER, ALL_TO_ALL, REDUCE_SCATTER], wrong)
        world.run_until(world.now + size / 64)
    assert 0 < world.server_seconds / world.now <= 0.05
    for outcome in world.outcomes():
        assert_truthful(outcome)


def test_an_idle_job_sends_nothing():
    world = World(16, seed=3)
    world.call(mesh(world, 4)[0])
    world.run_until(10)
    messages = world.traffic["messages"]
    world.run_until(1000)
    assert world.traffic["messages"] == messages > 0
