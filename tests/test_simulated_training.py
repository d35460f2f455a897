"""The checks of the training state on the real exchange, with a simulated clock and store."""

import random
import struct
from functools import partial
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankguard._checks.evidence import Evidence
from rankguard._exchange import budget
from rankguard._model.site import UNKNOWN_SITE
from rankguard._report.ledger import Ledger
from rankguard._report.reporter import reporter
from rankguard._training.clock import Clock
from rankguard._training.data import same_batch
from rankguard._training.data.positions import Positions
from rankguard._training.weights.check import MOST_SWEPT, Sample
from rankguard._training.weights.drift import Drift
from rankguard._training.weights.sample import RUNS_IN_A_SWEEP, Facts, Readings
from rankguard._training.weights.trust import Trust
from tests.jobs import MANY_RANKS
from tests.simulation import World

NAMES = [f"layers.{number}.weight" for number in range(MOST_SWEPT)]
SECONDS_PER_STEP = 2.0


def readings(names, runs, variant):
    generator = random.Random(variant)
    numbers = [generator.gauss(0, 1) for _ in range(8 * runs * len(names))]
    digests = generator.randbytes(8 * len(names)) if runs > 1 else b""
    return Readings(
        names, 0, ("float32",) * len(names), struct.pack(f"{len(numbers)}f", *numbers), digests
    )


class Job:
    """Each step has one all-reduce, a position and a sample, and every twelfth a sweep."""

    def __init__(self, size, seed=0):
        self.world, self.steps = World(size, seed), 0
        self.key = self.world.new_group(range(size))
        self.states = [rank.states[self.key] for rank in self.world.ranks]
        self.positions = list(map(Positions, self.states))
        self.drifts = [
            Drift("DDP", state, state.channels.get("weights"), Trust(), rank)
            for rank, state in zip(self.world.ranks, self.states, strict=True)
        ]

    def step(self, rate_of=lambda rank: 0.1):
        """The ranks that have one learning rate have the same weights."""
        step, self.steps, taken = self.steps, self.steps + 1, {}
        for rank, drift in zip(self.world.ranks, self.drifts, strict=True):
            self.positions[rank.rank].reduction_starting(step, step)
            rank.launch(self.key)
            if (rate := rate_of(rank.rank)) not in taken:
                sweep = None if step % 12 else readings(NAMES, RUNS_IN_A_SWEEP, f"{step} {rate}")
                taken[rate] = readings(NAMES[:4], 1, f"{step} {rate}"), sweep
            facts = Facts(step, True, 1, 1, ([{"lr": rate}],))
            place = UNKNOWN_SITE, "", drift.on_outcome
            drift.add(step + 1, Sample(step, step, *taken[rate], facts, *place, MOST_SWEPT))
            if step % 12 == 8:
                self._submit_batches(rank, step)
        self.world.run_until(self.world.now + SECONDS_PER_STEP)

    def _submit_batches(self, rank, step):
        digests = tuple(self.world.random.getrandbits(64) for _ in range(8))
        gradient = [self.world.random.random() for _ in range(13)]
        value = same_batch.Batches(step, digests, 0, True, False, 0, gradient)
        read, channel = partial(tuple, value), rank.states[self.key].channels.get("batches")
        Evidence(same_batch.COMPARISON, read, same_batch.problem, "", UNKNOWN_SITE).submit(
            channel, step
        )
        channel.reached = step


@pytest.fixture(autouse=True)
def fresh_ledger(monkeypatch):
    """All simulated ranks count in this process's."""
    monkeypatch.setattr(reporter, "ledger", Ledger())


def test_one_rank_of_many_is_named_in_a_short_message_within_the_stores_budget():
    job = Job(MANY_RANKS)
    for _ in range(5):
        job.step()
    start, spent = job.world.now, job.world.server_seconds  # The ranks have found each other.
    for _ in range(22):  # Two rounds.
        job.step()
    healthy_load = (job.world.server_seconds - spent) / (job.world.now - start)
    for _ in range(11):
        job.step(lambda rank: 0.2 if rank == 293 else 0.1)
    job.world.run_until(job.world.now + 90)
    load = (job.world.server_seconds - spent) / (job.world.now - start)
    print(f"load {healthy_load:.1%} while healthy, and {load:.1%} in all")
    assert 0 < healthy_load <= budget.ROUNDS_SHARE
    assert load <= budget.ROUNDS_SHARE + budget.FETCH_SHARE
    for drift in job.drifts:
        drift.conclude(is_the_end=True)
    [message] = job.world.log()
    assert "differ since step 27, and were equal at step 26" in message
    assert f"differs from ranks 0-292,294-{MANY_RANKS - 1}" in message
    assert ("0.2 on rank 293" in message, len(message) < 600) == (True, True)
    assert {problem.culprits for rank in job.world.ranks for problem in rank.findings} == {(293,)}
    stats = reporter.ledger.stats()
    assert stats.compared["batches"] == 3 * MANY_RANKS
    assert "check still pending" not in stats.not_compared


@pytest.mark.parametrize("seed", range(12))
def test_with_deaths_and_departures_every_sample_has_an_outcome_and_none_is_wrong(seed):
    job = Job(2 + seed, seed)
    world = job.world
    for step in range(30):
        job.step()
        if step == 5 + seed:
            (world.ranks[seed % 2].die if seed % 3 else world.ranks[seed % 2].depart)()
    for rank in world.ranks:
        rank.depart()
    world.run_until(world.now + 60)
    for rank in world.ranks:
        rank.auditor.abandon("tags did not arrive")
    stats = reporter.ledger.stats()
    assert (world.log(), "check still pending" in stats.not_compared) == ([], False)
    assert stats.compared["weight samples"] >= 3 * world.size


@given(st.integers(0, 10_000), st.integers(0, 3000), st.sampled_from([3, 12, 16, 96]))
def test_a_turn_comes_once_in_each_period_or_half_of_one(start, calls_in_a_step, period):
    clock = Clock()
    turns = [clock.tick(start + step * calls_in_a_step).turn(period) for step in range(5 * period)]
    steps = [step for step, turn in enumerate(turns) if turn is not None and step]
    gaps = {later - earlier for earlier, later in pairwise(steps)}
    assert period // 2 <= min(gaps) <= max(gaps) <= period
    assert [turns[step] for step in steps] == list(range(turns[steps[0]], turns[steps[-1]] + 1))


@given(st.lists(st.integers(1, 50), min_size=3, max_size=200), st.data())
def test_a_rank_that_missed_some_steps_agrees_again_from_the_second_after(calls, data):
    missed = data.draw(st.sets(st.sampled_from(range(len(calls)))))
    steady, skipping, collectives = Clock(), Clock(), 0
    for step, count in enumerate(calls):
        collectives += count
        moment = steady.tick(collectives)
        if step not in missed:
            other = skipping.tick(collectives)
            assert other.number == moment.number
            assert step - 1 in missed or other.turn(12) == moment.turn(12)
