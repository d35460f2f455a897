"""From the ranks' waits to a straggler, with made-up times and in a simulated job of 4,096."""

import random

from hypothesis import given, settings
from hypothesis import strategies as st

from rankguard._pace.check import LatenessCheck, Timing
from rankguard._pace.lateness import Streaks, suspects_in, teams_in
from rankguard._pace.profile import Profile
from rankguard._pace.window import STEPS, Window
from rankguard._report.ledger import Tally
from tests.jobs import MANY_RANKS
from tests.simulation import World


def windows_for(work, groups=lambda rank: ("world",), partners=lambda rank: ()):
    """`work` has each step's seconds by rank. All ranks wait for the slowest."""
    seconds = sum(map(max, work))
    return {
        rank: Window(
            seconds,
            tuple(max(step) - step[rank] for step in work),
            *(0, groups(rank), partners(rank), False, False, f"node-{rank // 8}", 1000 + rank % 8),
        )
        for rank in range(len(work[0]))
    }


def stragglers(seconds_of, size, windows):
    streaks, found = Streaks(), set()
    for number in range(windows):
        steps = range(number * STEPS, (number + 1) * STEPS)
        given = windows_for([[seconds_of(rank, step) for rank in range(size)] for step in steps])
        streaks.see(number, suspects := suspects_in(list(given), given))
        found |= {rank for rank in suspects if streaks.of(rank, number).is_persistent}
    return found


@settings(max_examples=40)
@given(st.integers(0, 1 << 30), st.integers(2, 8), st.floats(0.02, 1), st.floats(0.02, 5))
def test_ranks_that_are_slow_by_equal_chance_are_never_stragglers(seed, size, chance, delay):
    draw = random.Random(seed)

    def seconds_of(rank, step):
        return 0.1 + delay * draw.expovariate(1) * (draw.random() < chance)

    assert stragglers(seconds_of, size, windows=300) == set()


@given(st.integers(0, 1 << 30), st.integers(2, 32), st.integers(1, 4), st.data())
def test_exactly_the_ranks_that_are_always_or_regularly_slow_are_found(seed, size, period, data):
    draw = random.Random(seed)
    slow = data.draw(st.sets(st.integers(0, size - 1), min_size=1, max_size=size // 2))

    def seconds_of(rank, step):
        return draw.gauss(0.1, 0.002) + 0.06 * (rank in slow and step % period == 0)

    assert stragglers(seconds_of, size, windows=16) == slow


def test_a_team_is_a_pipelines_stage_even_if_a_group_spans_the_stages():
    def groups(rank):  # Three stages of two ranks. The first and the last share an embedding.
        return "world", f"stage {rank // 2}", *([f"tied {rank % 2}"] if rank // 2 != 1 else [])

    given = windows_for([[1] * 6], groups, lambda r: [p for p in (r - 2, r + 2) if 0 <= p < 6])
    assert sorted(teams_in(given)) == [[0, 1], [2, 3], [4, 5]]


class Sampled(Profile):
    """A profile with no thread behind it."""

    def __init__(self, lines):
        super().__init__()
        self._given, self.is_on = lines, False

    def start(self):
        self.is_on = True

    def lines(self, before):
        return self._given if self.is_on else ()


def a_slow_host(size):
    world, slow = World(size, seed=1), range(8, 16)
    key = world.new_group(range(size))
    profiles = [
        Sampled((("data.py:38", "decode(path)", "", 0.3 * (r in slow)),)) for r in range(size)
    ]
    work = [[2 + 0.8 * (rank in slow) for rank in range(size)]] * STEPS
    for number in range(1, 6):
        for rank, window in windows_for(work).items():
            timing = Timing(window, profiles[rank], 0, Tally())
            world.ranks[rank].states[key].channels.get("steps").add(
                LatenessCheck.name, number, timing
            )
        world.run_until(world.now + {1: 3, 5: 25}.get(number, 0))
    assert sum(profile.is_on for profile in profiles) <= 5
    return world.log()


def test_in_a_large_job_a_slow_host_is_one_notice_that_is_no_longer_than_at_64():
    assert a_slow_host(MANY_RANKS) == a_slow_host(64)
    assert a_slow_host(64) == [
        "rankguard: straggler: ranks 8-15 (node-1) were last in 64 of 64 steps, by 0.80 s, which is"
        " 29% of the job's time\n  Of these, rank 8 was looked at."
        " It spent that time at data.py:38  decode(path)"
    ]


def test_ranks_with_another_role_hold_up_no_verdict_and_fill_no_memory():
    world, tally = World(4, seed=2), Tally()
    key = world.new_group(range(4))
    profiles = [Sampled((("data.py:38", "", "", 0.5 * rank),)) for rank in range(2)]
    for number in range(1, 301):  # Ranks 2 and 3 never train.
        for rank, window in windows_for([[0.1, 0.2]] * STEPS).items():
            timing = Timing(window, profiles[rank], 0, tally)
            world.ranks[rank].states[key].channels.get("steps").add("lateness", number, timing)
        world.run_until(world.now + 3)
    world.run_until(world.now + 10)
    assert (tally.verified, len(world.log())) == (600, 1)
    groups = [group for rank in world.ranks for group in rank.auditor._groups.values()]
    [collector] = [each for group in groups for each in group.roles.collectors.values()]
    assert len(collector._comparer._tables["lateness"].rows) < 30
