"""`gather_by_index`."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler

from rankguard import gather_by_index
from rankguard._with_rank.by_index import _in_order
from tests.jobs import RAISE, assert_clean, run_job


def rows_of(indices):
    return torch.tensor(list(indices)).view(-1, 1) * 10 + torch.arange(3.0)


@pytest.mark.parametrize("unguarded", [(), (0, 1, 2)])
@pytest.mark.parametrize("fault", [None, "miswired"])
def test_every_rank_gets_the_rows_in_dataset_order(fault, unguarded):
    def program(rank):
        for total in (1, 2, 3, 53):
            samplers = [DistributedSampler(range(total), shuffle=each) for each in (False, True)]
            ragged = range(rank, total, 3), [[], [*range(1, total)], [0, 0]][rank]
            for indices in (*samplers, *ragged):
                gathered = gather_by_index(rows_of(indices), indices, total)
                assert torch.equal(gathered, rows_of(range(total)))

    ranks = run_job(program, 3, fault=fault, unguarded=unguarded, env=RAISE)
    assert set(ranks[0].kinds) == ({"order_mismatch"} if fault else set())


def test_indices_and_rows_come_in_the_forms_that_programs_have():
    forms = [
        np.array,
        iter,
        lambda numbers: np.array(numbers[::-1])[::-1],
        lambda numbers: list(np.array(numbers, np.uint64)),
        lambda numbers: list(torch.tensor(numbers)),
        lambda numbers: torch.tensor(numbers, dtype=torch.uint8).view(-1, 1),
    ]

    def program(rank):
        mine, whole = list(range(rank, 256, 2)), torch.arange(256)
        for form in forms:
            assert torch.equal(
                gather_by_index(torch.tensor(mine), form(mine), np.int64(256)), whole
            )
        for dtype in (torch.bool, torch.bfloat16, torch.complex64, torch.float8_e4m3fn):
            rows = rows_of(whole.tolist()).remainder(7).to(dtype)
            assert gather_by_index(rows[rank::2], mine, 256).tolist() == rows.tolist()
        # A rank that had no batch cannot know the rows' shape.
        rows = torch.ones(2, 4, dtype=torch.int16) if rank else torch.empty(0)
        gathered = gather_by_index(rows, [1, 0] if rank else [], 2)
        assert (gathered.shape, gathered.dtype) == ((2, 4), torch.int16)
        assert gather_by_index(torch.empty(0, 5), [], 0).shape == (0, 5)

    assert_clean(run_job(program))


MISTAKES = {
    r"no rank has index 1, 5 \(2 missing of total=6\)": ([3], 1, 6),
    "rank 1 has index 6, which is out of range": ([1, 3, 6], 3, 6),
    "rank 1 has index -1, which is out of range": ([1, 3, -1], 3, 6),
    "rank 1 has 2 rows for 3 indices": ([1, 3, 5], 2, 6),
    "rank 1 has total=7": ([1, 3, 5], 3, 7),
    "rank 1 has indices that are not 64-bit integers": (torch.tensor([1.0, 3.0, 5.0]), 3, 6),
    "not 64-bit integers": ([1, 3, 2**70], 3, 6),
    r"rank 1 has rows of shape \[2\]": ([1, 3, 5], (3, 2), 6),
    "rank 1 has a tensor with no rows": ([1], (), 6),
}


def test_a_mistake_on_one_rank_raises_on_all_and_the_job_can_go_on():
    def program(rank):
        for message, mistake in MISTAKES.items():
            indices, shape, total = mistake if rank else ([0, 2, 4], 3, 6)
            with pytest.raises(ValueError, match=message):
                gather_by_index(torch.zeros(shape), indices, total)
        with pytest.raises(ValueError, match="no rank has index 2, 3, 4, 5 "):
            gather_by_index(torch.zeros(1), [rank], 10**15)
        return gather_by_index(torch.tensor([rank]), [1 - rank], 2).tolist()

    assert [rank.value for rank in run_job(program)] == [[1, 0]] * 2


def test_a_subgroup_gathers_by_itself():
    def program(rank):
        group = dist.new_group([0, 2])
        if rank == 1:
            with pytest.warns(UserWarning, match="does not belong"):
                return gather_by_index(torch.ones(1), [0], 2, group)
        return gather_by_index(torch.tensor([rank]), [1 - rank // 2], 2, group).tolist()

    assert [rank.value for rank in run_job(program, 3)] == [[2, 0], None, [2, 0]]


def test_it_works_with_no_job():
    assert gather_by_index(torch.tensor([5, 6, 7]), [1, 0, 1], 2).tolist() == [6, 5]
    with pytest.raises(ValueError, match="detach"):  # As it would be in a job.
        gather_by_index(torch.ones(1, requires_grad=True), [0], 1)


def test_its_collectives_and_other_ops_do_not_grow_with_the_rows():
    def program(rank):
        counts = []
        for total in (10, 100_000):
            indices = torch.arange(rank, total, 2)
            with torch.profiler.profile(
                activities=[torch.profiler.ProfilerActivity.CPU]
            ) as profile:
                gather_by_index(indices.float(), indices, total)
            names = [event.name for event in profile.events()]
            counts.append((sum(name.startswith("c10d::") for name in names), len(names) < 2000))
        return counts

    assert run_job(program, unguarded=(0, 1))[0].value == [(4, True)] * 2


@given(st.integers(1, 40), st.integers(1, 6), st.booleans(), st.integers(0, 9))
def test_of_two_rows_for_one_sample_the_padding_is_the_one_dropped(total, size, shuffle, seed):
    shares = [list(DistributedSampler(range(total), size, r, shuffle, seed)) for r in range(size)]
    is_real = [torch.arange(len(share)) * size + rank < total for rank, share in enumerate(shares)]
    messages = [torch.tensor([total, *share]) for share in shares]
    assert _in_order(is_real, messages, range(size)).tolist() == [True] * total
