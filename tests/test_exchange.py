"""Every value of every check ends as passed, failed, or skipped with a reason. It is simulated."""

from dataclasses import dataclass, field

import pytest

from rankguard._checks.evidence import Evidence
from rankguard._exchange import budget
from rankguard._exchange.check import LATER
from rankguard._model import reasons as _reasons
from rankguard._model.description import Description
from rankguard._model.site import UNKNOWN_SITE
from rankguard._report.ledger import Tally
from rankguard._report.reporter import reporter
from rankguard._runtime.checks import COMPARISONS
from rankguard._runtime.settlement import Scope
from tests.jobs import repeat, seeds
from tests.simulation import World
from tests.test_simulation import assert_accounts, mesh, random_call, run_out

REASONS = {value for name, value in vars(_reasons).items() if name.isupper()}
CHECKS = {comparison.name: comparison for comparison in COMPARISONS}


def message(place, is_wrong):
    pattern, dtype = ("recv", "int32" if is_wrong else "float32") if place else ("send", "float32")
    return (0, 0), Description("", "", pattern, pattern, nbytes=4, dtype=dtype).encode(), True


# For each check: a rank's value, from its place in the channel and whether the call is wrong.
VALUES = {
    "sends": message,
    "broadcasts": lambda place, is_wrong: (bytes([is_wrong and place > 0]), (), place == 0, True),
    "datasets": lambda place, is_wrong: (
        place,
        1 << 20,
        9 + (is_wrong and place > 0),
        0,
        0,
        {},
        {},
    ),
    "batches": lambda place, is_wrong: (
        (0, (-1, -2, 0 if is_wrong else place), 0, True, False, 0, [1.0])
    ),
    "checkpoints": lambda place, is_wrong: {b"key": (bytes([is_wrong and place > 0]), ())},
    "replicated tensors": lambda place, is_wrong: (
        0,
        "int8",
        True,
        bytes([is_wrong and place > 0]),
    ),
    "loops": lambda place, is_wrong: (("loop", 7, is_wrong and place > 0, "keys"),),
    "sums": lambda place, is_wrong: {b"digest": (0, is_wrong, False)},
    "writes": lambda place, is_wrong: is_wrong,
}


@dataclass
class Value:
    """One rank's, and what became of it."""

    rank: object
    plain: object
    is_wrong: bool
    ready_at: float
    tally: Tally = field(default_factory=Tally)
    results: list = field(default_factory=list)

    def read(self):
        return self.plain if self.rank.world.now >= self.ready_at else LATER

    @property
    def outcome(self):
        assert self.tally.verified + self.tally.skipped.total() <= 1, self
        if self.tally.verified:
            return "failed" if self.results else "passed"
        return next(iter(self.tally.skipped), "open")


def submit(world, key, check, is_wrong=False, lag=0.0, without=(), ends=(0, 1)):
    """Each member gives a value at the next number of the check's channel, but those `without`."""
    members, values = world.groups[key], []
    members = tuple(members[end] for end in ends) if check == "sends" else members
    for place, member in enumerate(members):
        rank = world.ranks[member]
        if not (rank.running and rank.calling):
            continue
        channel = rank.states[key].channels.get(check, members if check == "sends" else ())
        if member not in without:
            ready_at = world.now + world.random.random() * lag
            values.append(value := Value(rank, VALUES[check](place, is_wrong), is_wrong, ready_at))
            evidence = Evidence(CHECKS[check], value.read, value.results.append, "", UNKNOWN_SITE)
            reporter.ledger.checks[check] = value.tally  # All ranks share this process's ledger.
            evidence.submit(channel, channel.reached + 1)
            del reporter.ledger.checks[check]
        channel.reached += 1
    return values


def outcomes_of(values):
    return {value.outcome for value in values}


def assert_none_is_lost(values):
    for value in values:
        assert value.outcome != "failed" or value.is_wrong
        assert value.outcome in {"passed", "failed", *REASONS} or not value.rank.running


def test_the_simulation_has_values_for_every_check():
    assert VALUES.keys() == CHECKS.keys()


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.thinned("seed", every=2)
def test_with_any_delays_a_right_value_passes_and_a_wrong_one_fails(check, seed):
    world = World(2 + 3 * seed, seed, delay=[0.001, 0.1, 2][seed % 3])
    groups, calls = mesh(world, 1 + seed % 4), []
    for _ in range(40):
        is_wrong, lag = world.random.random() < 0.3, world.random.choice([0, 0.3, 1.5])
        calls.append(submit(world, world.random.choice(groups), check, is_wrong, lag))
        world.run_until(world.now + world.random.choice([0, 0.01, 1.5]))
    run_out(world)
    for values in calls:
        assert outcomes_of(values) - {"passed"} == ({"failed"} if values[0].is_wrong else set())


@pytest.mark.parametrize("seed", seeds(40))
def test_whoever_dies_leaves_or_has_no_value_every_value_ends_with_an_outcome(seed):
    size = 4 + seed % 12
    unguarded = [seed % size] if seed % 4 == 0 else []
    world = World(size, seed, [0.001, 0.1, 2][seed % 3], unguarded)
    groups, values, choose = mesh(world, 2 + seed % 3), [], world.random.choice
    for step in range(120):
        key, rank = choose(groups), choose(world.ranks)
        without = [choose(world.groups[key])] if world.random.random() < 0.2 else []
        is_wrong, lag = world.random.random() < 0.2, choose([0, 0.3, 5])
        values += submit(world, key, choose(list(CHECKS)), is_wrong, lag, without)
        random_call(world, key)
        if step in (50, 80):
            choose([rank.die, rank.depart, lambda rank=rank: rank.depart(True)])()
        elif rank.running and world.random.random() < 0.1:
            rank.settle(Scope.COMPLETED)
        world.run_until(world.now + choose([0, 0.01, 1.5]))
    run_out(world)
    assert_accounts(world)
    survivors = [rank for rank in world.ranks if rank.running]
    for rank in survivors:
        rank.depart()
    run_out(world)
    assert_none_is_lost(values)
    assert "open" not in outcomes_of(value for value in values if value.rank in survivors)
    assert outcomes_of(values) > {"passed", "failed"}
    for rank in survivors:  # Pairing's values.
        assert rank.tally.seen == rank.tally.verified + rank.tally.skipped.total()


@pytest.mark.parametrize("calls", [pytest.param(128, marks=repeat), 129])
def test_a_large_job_has_a_result_however_many_calls_a_round_has(calls):
    world = World(1024, seed=1)
    key = world.new_group(range(world.size))
    sound = [value for _ in range(calls - 1) for value in submit(world, key, "broadcasts")]
    wrong = submit(world, key, "broadcasts", is_wrong=True)
    world.run_until(30)
    assert (outcomes_of(sound), outcomes_of(wrong[1:])) == ({"passed"}, {"failed"})


def test_when_every_value_is_wrong_the_first_fail_and_the_rest_are_counted():
    world = World(256, seed=2)
    key = world.new_group(range(world.size))
    calls = [submit(world, key, "sums", is_wrong=True) for _ in range(40)]
    world.run_until(30)
    assert outcomes_of(calls[0]) == {"failed"}
    assert outcomes_of(calls[-1]) == {_reasons.DISAGREEMENT}


def test_a_collector_that_is_short_of_memory_skips_the_same_numbers_on_all_ranks(monkeypatch):
    monkeypatch.setattr(budget, "COLLECTION_BYTES", 20_000)
    world = World(4, seed=3)
    key = world.new_group(range(world.size))
    crowded = [submit(world, key, "loops", lag=20) for _ in range(100)]
    world.run_until(30)
    later = submit(world, key, "loops", is_wrong=True)
    world.run_until(40)
    assert {frozenset(outcomes_of(values)) for values in crowded} == {
        frozenset([_reasons.OVER_BUDGET])
    }
    assert outcomes_of(later) == {"failed"}


def test_pairing_goes_on_after_more_calls_have_waited_than_a_rank_keeps(monkeypatch):
    monkeypatch.setattr(budget, "MOST_WAITING_EVENTS", 50)
    world = World(3, seed=4)
    key = world.new_group(range(world.size))
    for rank in world.ranks:
        for _ in range(80):
            rank.launch(key)
    world.run_until(5)
    for rank in world.ranks:
        rank.launch(key, "barrier" if rank.rank else "all_reduce")
    world.run_until(10)
    for rank in world.ranks:
        assert (rank.tally.verified, rank.tally.skipped) == (51, {_reasons.OVER_BUDGET: 30})
        assert [problem.kind for problem in rank.findings] == ["call_mismatch"]
