"""The pure logic, on synthetic tags and with seeded properties."""

import itertools
import resource

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rankguard._base.text import ranges
from rankguard._chaos.narrowing import minimal_subset
from rankguard._checks.tags import deal, make_tag
from rankguard._checks.verdict import judge
from rankguard._memory.overlap import find_overlap
from rankguard._memory.reorder import inverse, reorder
from rankguard._model.call import ALL_GATHER, ALL_TO_ALL, Chunks, Group, Route
from rankguard._model.chaos_selection import permutation
from rankguard._record.samples import RECEIVERS, sampled_receivers
from tests.jobs import run_job
from tests.simulation import packed, plan_of

orders = st.integers(2, 40).flatmap(lambda size: st.permutations(range(size)))


def listed(*tensors):
    return [Chunks(tensors, [tensor.shape for tensor in tensors])]


def verdict_on(sent, held, pattern=ALL_GATHER, rank=0):
    """`sent[s]` has sender s's digests: one, or one for each receiver."""
    plan = plan_of(Group("0", rank, tuple(range(len(sent)))), Route(pattern))
    tags = [make_tag(plan, 0, packed(digests)) for digests in sent]
    [(_, told)] = deal(pattern, 7, tags, [rank], len(sent))
    return judge(plan, packed(sent[rank]), packed(held), told)


@given(orders, st.integers(1, 40))
def test_recovered_ranks_restore_the_data_however_many_payloads_are_equal(order, kinds):
    sent = [rank % kinds for rank in range(len(order))]
    held = [sent[rank] for rank in order]
    verdict = verdict_on([[digest] for digest in sent], held)
    assert (verdict.unverified, verdict.indistinguishable) == (None, kinds == 1)
    assert len(verdict.problems) == (held != sent)
    for problem in verdict.problems:
        assert problem.kind == "order_mismatch"
        assert kinds < len(order) or list(problem.recovered_ranks) == order
        slots = torch.tensor(held)
        reorder(listed(*slots), inverse(problem.recovered_ranks))
        assert slots.tolist() == sent


def test_a_message_about_4096_ranks_is_as_short_as_one_about_8():
    def detail(size):
        sent = [[rank] for rank in range(size)]
        return verdict_on(sent, [*range(1, size), 0]).problems[0].detail

    assert detail(4096) == detail(8).replace("and 4 more", "and 4,092 more")


@pytest.mark.parametrize(("owner", "kind"), [(63, "order_mismatch"), (69, "content_mismatch")])
def test_a_stray_chunk_is_traced_among_32_neighbours_and_caught_beyond(owner, kind):
    sent = [[1000 * sender + receiver for receiver in range(70)] for sender in range(70)]
    [problem] = verdict_on(sent, [row[owner] for row in sent], ALL_TO_ALL, rank=33).problems
    assert problem.kind == kind
    assert (f"sent to rank {owner}" in problem.detail) == (kind == "order_mismatch")


@given(st.integers(1, 300), st.integers(1, 8), st.integers(1, 12))
def test_a_reduce_scatter_in_any_loop_is_sampled_at_every_receiver_in_turn(size, groups, period):
    numbers = range(period, period * 20_000, period)
    samples = [
        sampled_receivers(number, size, size * groups) for number in numbers[: 20 * size * groups]
    ]
    assert {len(receivers) for receivers in samples} <= {0, min(size, RECEIVERS)}
    assert set().union(*samples) == set(range(size))
    assert size * groups > 16 or all(samples)


views = st.tuples(
    st.integers(0, 12), st.tuples(*[st.integers(1, 3)] * 2), st.tuples(*[st.integers(1, 9)] * 2)
)
tilings = st.tuples(views, st.integers(0, 6)).map(
    lambda t: [(i * t[1], *t[0][1:]) for i in range(3)]
)


@given(st.lists(views, min_size=2, max_size=4) | tilings, st.booleans())
def test_aliasing_is_found_exactly_when_an_element_is_shared(layouts, first_is_wider):
    memory = torch.arange(128, dtype=torch.uint8)
    bases = [memory.view(torch.int16) if first_is_wider else memory] + [memory] * len(layouts)
    slots = [base.as_strided(*rest, at) for base, (at, *rest) in zip(bases, layouts, strict=False)]
    elements = [
        set(torch.tensor(s.tolist(), dtype=s.dtype).view(torch.uint8).flatten().tolist())
        for s in slots
    ]
    pairs = itertools.combinations(range(len(slots)), 2)
    sharing = [(a, b) for a, b in pairs if elements[a] & elements[b]]
    assert find_overlap(slots) in (sharing or [None])


def test_irregular_columns_of_a_large_table_are_told_apart_without_a_map_of_it():
    def program(rank):
        table = torch.empty(4096, 65536, dtype=torch.uint8)  # Never touched, so never resident.
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        apart = find_overlap([table[:, 0], table[:, 5], table[:, 6]])
        crossing = find_overlap([table[:, 0], table[:, 5], table[7, 1:4097]])
        return apart, crossing, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before

    apart, crossing, kibibytes = run_job(program, 1)[0].value
    assert (apart, crossing) == (None, (1, 2))
    assert kibibytes < 16 << 10


@given(st.integers(), st.integers(2, 200))
def test_a_chaos_permutation_moves_every_rank(seed, size):
    order = permutation(seed, size)
    assert sorted(order) == list(range(size))
    assert all(rank != slot for slot, rank in enumerate(order))


@given(st.integers(3, 24).flatmap(lambda n: st.permutations(range(n))), st.integers(1, 4))
def test_narrowing_finds_the_guilty_and_drops_a_pair_that_only_needs_to_agree(sites, count):
    predictions, targets, *others = sites
    guilty = set(others[:count])

    def restores_baseline(spared):
        return guilty <= spared and (predictions in spared) == (targets in spared)

    assert set(minimal_subset(sorted(sites), restores_baseline)) == guilty


@given(st.sets(st.integers(0, 60)))
def test_ranges_list_each_number_in_the_fewest_runs(numbers):
    runs = [list(map(int, run.split("-"))) for run in ranges(numbers).split(",") if run]
    assert [n for run in runs for n in range(run[0], run[-1] + 1)] == sorted(numbers)
    assert len(runs) == sum(n - 1 not in numbers for n in numbers)
