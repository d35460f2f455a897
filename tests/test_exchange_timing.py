"""When the exchange answers, whom it asks, and what it does when mail is early or lost."""

import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankguard._base.bell import Bell
from rankguard._exchange import budget
from rankguard._exchange.messages import Here, Pieces, pieces_of
from rankguard._model import reasons
from rankguard._model.call import ALL_TO_ALL, GATHER, SCATTER
from rankguard._runtime.settlement import Scope
from tests.interpreters import THOROUGH
from tests.simulation import World
from tests.test_exchange import outcomes_of, submit
from tests.test_simulation import assert_verified

SOON = 0.05  # Some trips through the store, and far less than a round.


class Job:
    """Four ranks in one group, just after a round."""

    def __init__(self, **options):
        self.world = World(4, seed=1, **options)
        self.key = self.world.new_group(range(4))
        collector = self.world.ranks[0].states[self.key].channels.calls.collector
        self.collector = self.world.ranks[collector]
        self.members = [rank for rank in self.world.ranks if rank is not self.collector]
        self.run(0.1)

    def run(self, seconds):
        self.world.run_until(self.world.now + seconds)

    def call(self, *arguments, **options):
        """Returns the outcomes on the ranks that judge it."""
        self.world.call(self.key, *arguments, **options)
        place = self.key, self.world.numbers[self.key]
        return {r: r.outcomes[place] for r in self.world.ranks if place in r.outcomes}

    def seconds_to_flush(self, rank, scope=Scope.COMPLETED):
        began, ended = self.world.now, []
        rank.settle(scope, lambda: ended.append(self.world.now))
        while not ended and self.world.now < began + 10:
            self.run(0.01)
        return ended[0] - began if ended else math.inf

    def messages_in(self, seconds):
        before = self.world.traffic["messages"]
        self.run(seconds)
        return self.world.traffic["messages"] - before


@pytest.fixture
def job():
    return Job()


def reasons_of(outcomes):
    return {each.unverified if each.concluded else "open" for each in outcomes.values()}


def test_a_sound_round_costs_a_post_and_an_answer_for_each_member_however_many_calls(job):
    calls = [job.call(pattern) for pattern in [ALL_TO_ALL, GATHER] * 20]
    assert job.messages_in(0.5) == 0
    assert 6 <= job.messages_in(5) <= 9
    assert all(reasons_of(outcomes) == {None} for outcomes in calls)


def test_a_sound_gather_sends_no_tags():
    sizes = []
    for misordered in ((), {1}):
        world = World(64, seed=1)
        world.call(world.new_group(range(64)), misordered=misordered)
        world.run_until(10)
        sizes.append(world.traffic["messages"])
    assert sizes[0] <= 3 * 63 < 4 * 63 <= sizes[1]


@pytest.mark.parametrize("who", ["collector", "member"])
@pytest.mark.parametrize("misordered", [(), (0, 1, 2, 3)])
def test_a_flush_gets_every_verdict_at_once(job, who, misordered):
    rank = job.collector if who == "collector" else job.members[0]
    for _ in range(3):
        outcomes, values = job.call(misordered=misordered), submit(job.world, job.key, "sums")
        assert job.seconds_to_flush(rank) < SOON
        assert_verified(outcomes[rank])
        assert values[rank.rank].outcome == "passed"
        assert rank.tally.verified == rank.tally.seen


def test_a_flush_with_nothing_open_sends_nothing(job):
    job.call()
    job.run(3)
    job.members[0].settle(Scope.COMPLETED)
    assert job.messages_in(1) == 0


def test_a_flush_does_not_wait_for_a_rank_that_has_not_made_the_call(job):
    job.members[0].launch(job.key, blocking=False)
    assert job.seconds_to_flush(job.members[0]) < SOON
    assert job.members[0].tally.verified == 0


def test_a_rank_that_waits_for_a_late_one_has_its_answer_as_soon_as_that_has_made_the_call(job):
    waiter, late, _ = job.members
    for rank in set(job.world.ranks) - {late}:
        rank.launch(job.key)
    waiter.settle(Scope.COMPLETED)
    job.run(0.3)
    assert late.states[job.key].channels.calls.is_awaited
    late.launch(job.key)
    late.auditor.hurry(late.states[job.key], job.world.now)
    late.wake(job.world.now)
    job.run(SOON)
    assert waiter.tally.verified == 1
    assert not late.states[job.key].channels.calls.is_awaited


def test_a_rank_that_does_not_answer_is_waited_for_once_and_again_after_it_has_spoken(job):
    waiter, frozen, _ = job.members
    frozen.running = False
    seconds = []
    for _ in range(2):
        waiter.launch(job.key, blocking=False)
        seconds.append(job.seconds_to_flush(waiter))
    assert seconds[1] < SOON < budget.longest_silence(4) < seconds[0] < 2
    frozen.running = True
    frozen.wake(job.world.now)
    for rank in set(job.world.ranks) - {waiter}:
        rank.launch(job.key), rank.launch(job.key)
    job.run(3)
    for rank in job.world.ranks:
        rank.launch(job.key, blocking=False)
    assert job.seconds_to_flush(waiter) < SOON
    assert waiter.tally.verified == 3


@pytest.mark.parametrize("waiters", [1, 4])
def test_a_rank_that_waits_at_each_call_has_its_verdict_at_once_whatever_the_others_do(waiters):
    job = Job()
    for _ in range(3):
        outcomes = job.call(lag=1e-3)
        for rank in [*job.members, job.collector][:waiters]:
            record, state = outcomes[rank].record, rank.states[job.key]
            record.waiter = Bell()
            rank.auditor.hurry(state, job.world.now)
            if waiters == 1:
                rank.auditor.request(state, record.number, job.world.now)
            rank.wake(job.world.now)
        assert job.messages_in(SOON) <= (6 if waiters == 4 else 20)
        assert outcomes[job.members[0]].record.waiter.wait(0)


def test_a_call_that_will_stop_the_job_is_told_without_waiting_for_the_others_rounds(job):
    first, second, _ = job.members
    for rank in job.world.ranks:
        rank.launch(job.key, "barrier" if rank is first else "all_reduce")
    for rank in (first, second):
        rank.auditor.hurry(rank.states[job.key], job.world.now)
        rank.wake(job.world.now)
    job.run(SOON)
    assert all([p.kind for p in rank.findings] == ["call_mismatch"] for rank in job.world.ranks)


def test_a_value_that_never_comes_holds_up_neither_later_ones_nor_the_other_ranks_findings(job):
    stuck = submit(job.world, job.key, "loops", is_wrong=True)
    stuck[3].ready_at = math.inf
    later = submit(job.world, job.key, "loops")
    job.run(6)
    assert [value.outcome for value in stuck] == ["failed"] * 3 + ["open"]
    assert outcomes_of(later) == {"passed"}
    assert [len(value.results) for value in stuck] == [1, 1, 1, 0]


def test_a_rank_that_never_waits_for_its_call_still_serves_the_others(job):
    outcomes = job.call(lag=1e9)
    slow = outcomes.pop(job.members[0])
    for outcome in outcomes.values():
        job.world.complete(outcome)
    job.run(6)
    assert reasons_of(outcomes) == {None}
    assert slow.concluded is None


def test_posts_that_come_before_the_collector_has_made_the_group_are_kept():
    world = World(4, seed=1)
    for rank in world.ranks:
        rank.running = False
    key = world.new_group(range(4))
    for rank in world.ranks:
        rank.running = True
        state = rank.states[key]
        is_late = rank.rank == state.channels.calls.collector
        world.at(3 if is_late else 0, rank.auditor.open, state, 0)
    world.call(key)
    world.run_until(6)
    for outcome in world.outcomes():
        assert_verified(outcome)


def test_posts_that_went_to_a_dead_inbox_are_sent_again(job):
    lost, carry = job.members[0], job.world.carry
    job.world.carry = lambda sender, *rest: sender == lost.rank or carry(sender, *rest)
    first = job.call(misordered={lost.rank})
    job.run(1.5)
    job.world.carry = carry
    second = job.call()
    job.run(3)
    for outcome in [*first.values(), *second.values()]:
        assert_verified(outcome)


@pytest.mark.parametrize("who", ["collector", "member"])
def test_after_one_rank_has_destroyed_the_group_the_others_do_not_wait_for_it(job, who):
    gone = job.collector if who == "collector" else job.members[1]
    before = job.call()
    job.seconds_to_flush(gone, Scope.COLLECTED)
    gone.auditor.drop(gone.states[job.key], job.world.now)
    gone.calling = False
    after = job.call()
    assert job.seconds_to_flush(job.members[0]) < SOON
    job.run(3)
    assert (reasons_of(before), reasons_of(after)) == ({None}, {reasons.TAGS_LOST})


@pytest.mark.parametrize("who", ["collector", "member"])
@pytest.mark.parametrize("job_goes_on", [False, True])
def test_after_one_rank_has_left_the_others_know_why_and_do_not_wait(job, who, job_goes_on):
    before = job.call()
    (job.collector if who == "collector" else job.members[1]).depart(job_goes_on)
    job.run(SOON)
    after = job.call()
    assert job.seconds_to_flush(job.members[0]) < SOON
    job.run(3)
    reason = reasons.INACTIVE if job_goes_on else reasons.TAGS_LOST
    assert (reasons_of(before), reasons_of(after)) == ({None}, {reason})
    assert job.members[0].warned == job_goes_on


@pytest.mark.parametrize("unguarded", range(4))
def test_every_guarded_rank_learns_within_seconds_that_one_has_no_guard(unguarded):
    job = Job(unguarded=[unguarded])
    outcomes = job.call()
    job.run(4)
    assert reasons_of(outcomes) == {reasons.INACTIVE}
    for rank in outcomes:
        assert f"global ranks [{unguarded}]" in rank.states[job.key].explanation


def test_once_a_rank_has_lost_count_only_the_earlier_calls_are_compared(job):
    before = job.call()
    job.members[0].states[job.key].trace.lose_count()
    after = job.call(SCATTER, root=job.collector.rank)
    job.run(3)
    assert (reasons_of(before), reasons_of(after)) == ({None}, {reasons.OUT_OF_STEP})
    assert job.messages_in(5) == 0


def test_a_rank_that_is_far_ahead_costs_only_the_oldest_numbers(job, monkeypatch):
    monkeypatch.setattr(budget, "MOST_OPEN_NUMBERS", 20)
    for ranks in (job.members[:1], [job.collector, *job.members[1:]]):
        for rank in ranks:
            for _ in range(30):
                rank.launch(job.key)
        job.run(3)
    for rank in job.world.ranks:
        assert (rank.tally.verified, rank.tally.skipped) == (10, {reasons.OVER_BUDGET: 20})


def test_a_send_whose_receive_is_never_numbered_is_given_up_and_later_ones_are_compared(job):
    receiver = job.world.ranks[1]
    receiver.calling = False
    lonely = submit(job.world, job.key, "sends")
    job.run(20)
    assert outcomes_of(lonely) == {"open"}
    job.run(60)
    assert outcomes_of(lonely) == {reasons.PEER_HAS_NO_VALUE}
    receiver.calling = True
    receiver.states[job.key].channels.get("sends", (0, 1)).reached += 1
    later = submit(job.world, job.key, "sends", is_wrong=True)
    job.run(3)
    assert outcomes_of(later) == {"failed"}


def test_a_rank_that_receives_from_all_others_goes_on_checking_its_collectives():
    world = World(128, seed=1)
    key = world.new_group(range(128))
    for sender in range(1, 128):
        submit(world, key, "sends", ends=(sender, 0))
    for _ in range(2):
        world.call(key)
        world.run_until(world.now + 5)
    for outcome in world.outcomes():
        assert_verified(outcome)


def test_a_collector_that_destroys_the_group_first_serves_those_that_wait_for_it(job):
    waiter, frozen, _ = job.members
    frozen.running = False
    waiter.launch(job.key, blocking=False)
    state = job.collector.states[job.key]
    job.world.at(job.world.now + 0.1, job.collector.auditor.drop, state, job.world.now)
    job.world.at(job.world.now + 0.1, job.collector.wake, job.world.now + 0.1)
    assert job.seconds_to_flush(waiter) < 0.1 + SOON


def test_a_member_that_has_destroyed_the_group_says_so_when_it_is_polled(job):
    waiter, gone, _ = job.members
    carry, job.world.carry = job.world.carry, lambda *message: None
    gone.auditor.drop(gone.states[job.key], job.world.now)
    gone.auditor.step([], job.world.now)
    job.world.carry, gone.calling = carry, False
    outcomes = job.call()
    assert job.seconds_to_flush(waiter) < SOON
    assert outcomes[waiter].unverified == reasons.TAGS_LOST


def test_a_call_that_the_collector_made_before_it_left_is_lost_and_no_sign_of_a_missing_guard(job):
    late = job.members[0]
    for rank in set(job.world.ranks) - {late}:
        rank.launch(job.key)
    job.collector.depart(job_goes_on=True)
    job.run(10)
    late.launch(job.key)
    job.run(2)
    assert (late.tally.skipped, late.warned) == ({reasons.TAGS_LOST: 1}, False)


def test_a_check_of_all_ranks_waits_for_a_slow_value_and_is_skipped_if_a_rank_has_none(job):
    slow = submit(job.world, job.key, "sums", is_wrong=True)
    slow[3].ready_at = job.world.now + 10
    absent = submit(job.world, job.key, "sums", is_wrong=True, without=[2])
    job.run(8)
    assert (outcomes_of(slow), outcomes_of(absent)) == ({"open"}, {reasons.PEER_HAS_NO_VALUE})
    job.run(5)
    assert outcomes_of(slow) == {"failed"}


def test_a_slow_value_that_turns_out_to_be_none_is_a_skip_for_the_others_too(job):
    values = submit(job.world, job.key, "datasets")
    values[1].ready_at, values[1].plain = job.world.now + 2.5, None
    job.run(5)
    assert [value.outcome for value in values].count(reasons.PEER_HAS_NO_VALUE) == 3
    assert values[1].outcome == reasons.NO_VALUE


def test_a_rank_that_leaves_while_its_value_is_pending_costs_the_others_no_wait(job):
    values = submit(job.world, job.key, "datasets")
    values[(leaver := job.members[0]).rank].ready_at = math.inf
    job.run(2)
    leaver.depart()
    job.run(1.5)
    assert outcomes_of(values) == {reasons.TAGS_LOST}


def test_values_that_a_collector_leaves_unanswered_are_counted_at_once(job):
    values = submit(job.world, job.key, "datasets", without=[job.collector.rank])
    job.collector.states[job.key].channels.get("datasets").reached = 0  # It never came that far.
    job.run(2)
    assert outcomes_of(values) == {"open"}
    job.collector.depart()
    job.run(1.5)
    assert outcomes_of(values) == {reasons.TAGS_LOST}


def test_a_channel_that_opens_after_a_rank_has_left_does_not_wait_for_that_rank(job):
    job.call()
    job.run(2)
    job.members[0].depart()
    job.run(1)
    values = submit(job.world, job.key, "datasets")
    job.run(1.2)
    assert outcomes_of(values) == {reasons.TAGS_LOST}


def test_a_call_that_completes_soon_is_not_fetched_in_full(job):
    outcomes = job.call(lag=1e9)
    job.run(1.5)
    for outcome in outcomes.values():
        job.world.complete(outcome)
    assert job.messages_in(5) <= 9
    assert reasons_of(outcomes) == {None}


def test_a_flush_waits_for_a_value_that_is_known_to_be_coming(job):
    values = submit(job.world, job.key, "sums", is_wrong=True)
    values[job.members[1].rank].ready_at = job.world.now + 0.3
    assert 0.3 < job.seconds_to_flush(job.members[0]) < 0.3 + 2 * SOON
    assert values[job.members[0].rank].outcome == "failed"


def test_a_rank_pauses_longer_between_its_rounds_in_a_larger_job(job, monkeypatch):
    monkeypatch.setattr(budget, "SECONDS_PER_MESSAGE", 0.03)
    before = job.world.traffic["messages"]
    for _ in range(30):
        job.call()
        job.run(1)
    assert job.world.traffic["messages"] - before <= 3 * 9


def test_a_rank_that_loses_its_store_counts_every_open_call(job):
    outcomes, rank = job.call(), job.members[0]
    rank.auditor.abandon(reasons.STORE_GONE)
    assert outcomes[rank].unverified == reasons.STORE_GONE
    assert rank.tally.skipped == {reasons.STORE_GONE: 1}


def test_when_every_call_of_a_large_group_is_wrong_only_so_many_tags_are_fetched(monkeypatch):
    size = 128 if THOROUGH else 32
    monkeypatch.setattr(budget, "FETCH_SHARE", budget.FETCH_SHARE * (size / 128) ** 2)
    world = World(size, seed=1)
    key = world.new_group(range(size))
    for _ in range(40):
        world.call(key, ALL_TO_ALL, misordered={5})
    world.run_until(10)
    verdicts = [outcome.unverified for outcome in world.ranks[9].outcomes.values()]
    assert (verdicts[0], verdicts[-1]) == (None, reasons.DISAGREEMENT)


@given(st.lists(st.integers(0, 400_000), min_size=1, max_size=3), st.booleans())
def test_long_messages_arrive_whole_among_other_ranks_or_not_at_all(sizes, loses_the_first):
    messages = [Here(0, random.Random(size).randbytes(size), {}) for size in sizes]
    pieces, inbox, arrived = list(pieces_of(messages)), Pieces(), {1: [], 2: []}
    assert max(map(len, pieces)) < 140_000
    for at, piece in enumerate(pieces):
        arrived[1] += inbox.add(1, piece)
        arrived[2] += [] if loses_the_first and at == 0 else inbox.add(2, piece)
    assert arrived == {1: messages, 2: [] if loses_the_first else messages}
