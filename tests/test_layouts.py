"""The logic of `rankguard compare`: naming a rearrangement, and reading what was printed."""

import math

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler

from rankguard._compare.facts import Facts
from rankguard._compare.matching import find_match
from rankguard._compare.pairs import align
from rankguard._compare.printed import read_lines
from rankguard._runs.values import Budget, Omitted, encode
from tests.jobs import repeat

seeds, sizes = st.integers(0, 2**31), st.integers(2, 8)
KINDS = {
    "logits": lambda count: torch.randn(count, 5),
    "masked logits": lambda count: torch.randn(count, 4).index_fill(1, torch.tensor(0), -math.inf),
    "scores": torch.rand,
    "half": lambda count: torch.randn(count, 3).bfloat16(),
    "classes": lambda count: torch.randint(5, (count,)),
    "flags": lambda count: torch.rand(count) < 0.5,
    "rare flags": lambda count: torch.rand(count) < 0.05,
    "one-hot": lambda count: torch.eye(4)[torch.randint(4, (count,))],
    "broadcast": lambda count: torch.randint(2, (count, 1)).expand(-1, 100),
    "hashes": lambda count: torch.randint(2**62, (count,)),
}


def match(old, new, ranks):
    [(_, pair)] = align(*(encode(value, Budget()) for value in (old, new)))
    return find_match(pair, Facts([], ranks), None)


def dealt(count, ranks):
    samplers = (DistributedSampler(range(count), ranks, r, shuffle=False) for r in range(ranks))
    return torch.tensor([index for sampler in samplers for index in sampler])


@given(st.sampled_from(sorted(KINDS.keys() - {"rare flags"})), st.integers(150, 400), sizes, seeds)
def test_what_the_sampler_deals_is_named_whether_or_not_it_is_cut(kind, count, ranks, seed):
    torch.manual_seed(seed)
    rows, order = KINDS[kind](count), dealt(count, ranks)
    whole, cut = match(rows, rows[order], ranks), match(rows, rows[order[:count]], ranks)
    assert (whole.layout.name, whole.repeats, whole.lost) == ("interleaved", -count % ranks, 0)
    assert "rank-interleaved" in cut.layout.description
    assert torch.equal(rows[cut.rows], rows[order[:count]])


@given(st.sampled_from(sorted(KINDS)), st.integers(2, 300), st.booleans(), sizes, seeds)
def test_independent_draws_are_never_a_rearrangement(kind, count, is_padded, ranks, seed):
    torch.manual_seed(seed)
    assert match(KINDS[kind](count), KINDS[kind](count + -count % ranks * is_padded), ranks) is None


@pytest.mark.parametrize("dtype", [pytest.param(torch.float32, marks=repeat), torch.bfloat16])
def test_two_large_samples_of_one_distribution_are_not_the_same_rows(dtype):
    torch.manual_seed(0)
    assert match(*torch.rand(2, 300_000).to(dtype), 4) is None


@given(st.integers(12, 2000), st.integers(0, 3), st.sampled_from([0, 1e-7, 1e-5]), seeds)
def test_any_order_of_distinct_rows_is_found_despite_rounding(count, repeats, noise, seed):
    torch.manual_seed(seed)
    rows = torch.randn(count, 6)
    order = torch.cat([torch.randperm(count), torch.randint(count, (repeats,))])
    assume((order[:count] != torch.arange(count)).sum() >= 8)
    found = match(rows, rows[order] + torch.randn(len(order), 6) * noise, 3)
    assert (found.rows.tolist(), found.repeats) == (order.tolist(), repeats)


def test_a_few_guesses_that_flip_do_not_hide_the_layout():
    torch.manual_seed(0)
    guesses = torch.randint(10, (1000,))
    found = guesses[dealt(1000, 4)]
    found[::200] = 0
    assert match(guesses, found, 4).layout.name == "interleaved"


@given(sizes, st.sampled_from([2, 3, 4]), st.integers(0, 1), seeds)
def test_the_remedy_for_fused_parts_restores_the_weight(ranks, parts, axis, seed):
    torch.manual_seed(seed)
    weight = torch.randn(parts * ranks * 5, 7).movedim(0, axis)
    pieces = [part.chunk(ranks, axis) for part in weight.chunk(parts, axis)]
    joined = torch.cat([part[rank] for rank in range(ranks) for part in pieces], axis)
    remedy = match(weight, joined, ranks).layout.remedy
    assert torch.equal(eval(remedy.partition(": ")[2].rstrip("."), {"x": joined}), weight)


def test_zeros_after_the_rows_are_no_repeats():
    rows = torch.arange(1.0, 1001)
    assert match(rows, torch.cat([rows, torch.zeros(2)]), 3) is None
    assert match(rows, torch.cat([rows, rows[:2]]), 3).layout.name == "padded"
    assert match(rows, torch.cat([rows, rows[-1:], rows[-1:]]), 3).layout.name == "padded"


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        ("top1 85.5%, f1=.5 lr 1e-05 n -3", [85.5, 1e-5, -3]),
        ("\x1b[32m2026-03-01 10:11:12,345 [rank 0] loss nan\x1b[0m", [0, None]),
        (torch.tensor([[1.0, -2.5], [math.inf, 4.0]]), [[[1.0, -2.5], [math.inf, 4.0]]]),
        (np.array([[1.0, -2.5], [3.0, 4.0]]), [[[1.0, -2.5], [3.0, 4.0]]]),
        (np.arange(60), [list(range(60))]),
        ([torch.tensor(1), np.float32(0.5)], [[1, 0.5]]),
        ({"texts": ["a [b", "c"], "n": 2}, [["a [b", "c"], 2]),
        (torch.arange(5000), [Omitted("it was printed with `...`")]),
        ("\r 50%|#####     | 5/10", []),
        ("[" * 5000 + "9" * 5000, [math.inf]),
    ],
    ids=range(10),
)
def test_printed_text_gives_its_numbers_and_lists(text, fields):
    found = [field for line in read_lines(f"{text}\n") for field in line.fields]
    assert [None if field != field else field for field in found] == fields
