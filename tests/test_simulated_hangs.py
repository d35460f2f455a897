"""Pairing and stalls at sizes, and with devices, that only a simulation has."""

import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankguard._model.ending import Ending
from rankguard._runtime.settlement import Scope
from tests.interpreters import THOROUGH
from tests.jobs import MANY_RANKS, seeds
from tests.simulation import World


def step_together(world, key, count=1):
    for _ in range(count):
        for rank in world.groups[key]:
            world.ranks[rank].launch(key)


def a_mismatch(size):
    world = World(size, seed=1)
    everyone = world.new_group(range(size))
    step_together(world, everyone, 2)
    for rank in world.ranks:
        line, pattern = (9, "barrier") if rank.rank % 4 == 3 else (5, "all_reduce")
        rank.launch(everyone, pattern, line, waits=True)
    world.run_until(10)
    assert all([p.kind for p in rank.findings] == ["call_mismatch"] for rank in world.ranks)
    return world


def wait_in_a_mesh_for_rank_0(world):
    """Its row waits for it, and all the columns wait for that row."""
    size, width = world.size, 8
    rows = [world.new_group(range(at, at + width)) for at in range(0, size, width)]
    columns = [world.new_group(range(at, size, width)) for at in range(width)]
    for rank in world.ranks[1:]:
        rank.launch(rows[rank.rank // width], line=3, waits=True)
        if rank.rank >= width:
            rank.launch(columns[rank.rank % width], line=4, waits=True)


def a_slow_rank_in_a_mesh(size):
    wait_in_a_mesh_for_rank_0(world := World(size, seed=2))
    world.run_until(70)
    assert all(rank.stall and not rank.gave_up for rank in world.ranks[1:])
    assert re.search("rank 0 +busy +data.py:7", world.log()[0])
    return world


def a_ring_of_receives(size):
    world = World(size, seed=3)
    everyone = world.new_group(range(size))
    for rank in world.ranks:
        rank.launch(everyone, "recv", root=(rank.rank + 1) % size, waits=True)
    world.run_until(70)
    assert all(rank.gave_up for rank in world.ranks)
    assert "a cycle: rank 0 waits for rank 1, which waits for rank 2" in world.log()[0]
    return world


def a_dead_host(size):
    world = World(size, seed=4)
    everyone = world.new_group(range(size))
    step_together(world, everyone)
    for rank in world.ranks:
        rank.die() if rank.rank < 8 else rank.launch(everyone, waits=True)
    world.run_until(75)
    assert re.search("ranks 0-7 +does not answer", world.log()[0])
    assert not any(rank.gave_up for rank in world.ranks)
    return world


def a_rank_that_raises(size):
    world = World(size, seed=8)
    everyone, culprit, verdicts = world.new_group(range(size)), world.ranks[13], []
    for rank in world.ranks:
        rank.launch(everyone, waits=True) if rank is not culprit else None
    culprit.ending = Ending("raised ValueError: bad batch", "ValueError", "train.py:3")
    culprit.auditor.watch.own_failure.begin(lambda *verdict: verdicts.append(verdict), world.now)
    world.run_until(5)
    [(failure, is_awaited)] = verdicts
    assert (failure.finding.culprits, is_awaited) == ((13,), True)
    culprit.auditor.watch.speaker.report_failure(failure, has_store=True)
    return world


@pytest.mark.parametrize(
    "scene",
    [a_mismatch, a_slow_rank_in_a_mesh, a_ring_of_receives, a_dead_host, a_rank_that_raises],
)
def test_in_a_large_job_one_writes_a_message_that_is_no_longer_than_at_64(scene):
    [small], [large] = scene(64).log(), scene(MANY_RANKS).log()
    assert large.count("\n") == small.count("\n") < 10
    assert len(large) < len(small) + 60  # Its numbers have more digits.


def test_a_long_stall_stays_within_a_twentieth_of_the_servers_time_and_is_withdrawn():
    world = World(256 if THOROUGH else 128, seed=5)
    everyone = world.new_group(range(world.size))
    for rank in world.ranks[1:]:
        rank.launch(everyone, waits=True)
    world.run_until(600)
    assert 0 < world.server_seconds / world.now <= 0.05
    world.ranks[0].launch(everyone)
    for rank in world.ranks:
        rank.waiting = None
    world.run_until(610)
    assert [line.split()[0] for line in world.log()] == ["stall", "the"]
    assert not any(rank.stall or rank.findings for rank in world.ranks)


def test_a_host_that_has_run_far_ahead_is_shown_at_the_call_that_its_device_waits_in():
    world = World(4, seed=6)
    everyone = world.new_group(range(4), on_device=True)
    step_together(world, everyone, 3)
    for rank in world.ranks[1:]:
        rank.launch(everyone, line=77)
        for _ in range(200):
            rank.launch(everyone)
    world.run_until(70)
    [notice] = world.log()
    assert re.search(r"ranks 1-3 .*call 4\) for rank 0 +train.py:77", notice), notice


@pytest.mark.parametrize("blocking", [True, False])
@pytest.mark.parametrize("opposite", [True, False])
def test_devices_deadlock_on_groups_in_opposite_orders_though_all_was_launched(opposite, blocking):
    world = World(4, seed=7)
    groups = [world.new_group(range(4), on_device=True) for _ in "ab"]
    for rank in world.ranks:
        for line in (1, 0) if opposite and rank.rank == 2 else (0, 1):
            rank.launch(groups[line], line=line, blocking=blocking)
    world.run_until(200)
    is_stuck = opposite and blocking
    assert ["a cycle" in line for line in world.log()] == [True] * is_stuck
    assert [rank.gave_up for rank in world.ranks] == [is_stuck] * 4


@pytest.mark.parametrize("seed", seeds(20))
def test_with_any_delays_every_call_is_paired_and_every_mistake_found(seed):
    world = World(2 + seed, seed, delay=[0.001, 0.1, 1][seed % 3])
    everyone, chance = world.new_group(range(world.size)), world.random
    odd = {number: chance.choice(world.ranks) for number in chance.sample(range(200), 5)}
    made = dict.fromkeys(world.ranks, 0)
    while behind := [rank for rank in world.ranks if made[rank] < 200]:
        rank = chance.choice(behind)
        for number in range(made[rank], min(made[rank] + chance.randint(1, 40), 200)):
            label = "odd" if odd.get(number) is rank else ""
            rank.launch(everyone, line=chance.randrange(3), nbytes=number % 7, label=label)
            made[rank] += 1
        if chance.random() < 0.2:
            rank.settle(Scope.COMPLETED)
        world.run_until(world.now + chance.choice([0, 0.01, 0.3]))
    world.run_until(world.now + 200)
    for rank in world.ranks:
        assert rank.tally.counts() == (200, {})
        assert [problem.kind for problem in rank.findings] == ["label_mismatch"] * 5
    assert len(world.log()) == 5


@settings(max_examples=60)
@given(st.integers(0, 1 << 30))
def test_exactly_the_ranks_that_can_never_go_on_give_up(seed):
    chance = random.Random(seed)
    world = World(size := chance.randint(2, 7), seed)
    sizes = [chance.randint(2, size) for _ in range(3)]
    groups = [world.new_group(sorted(chance.sample(range(size), n))) for n in sizes]
    waits_in, gone = {}, set()
    for rank in world.ranks:
        if (
            own := [key for key in groups if rank.rank in world.groups[key]]
        ) and chance.random() < 0.8:
            waits_in[rank.rank] = chance.choice(own)
        elif chance.random() < 0.4:
            gone.add(rank.rank)
    for rank, key in waits_in.items():
        is_complete = all(waits_in.get(member) == key for member in world.groups[key])
        world.ranks[rank].launch(key, waits=not is_complete)
    for rank in gone:
        world.ranks[rank].depart()
    world.run_until(150)

    free = set(range(size)) - gone - waits_in.keys()
    for _ in range(size):  # A free rank may go on to make any call.
        free |= {
            rank
            for rank, key in waits_in.items()
            if all(member in free or waits_in.get(member) == key for member in world.groups[key])
        }
    assert {rank.rank for rank in world.ranks if rank.gave_up} == waits_in.keys() - free
