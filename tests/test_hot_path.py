"""What a call may cost its thread. These are counts, and `scripts/benchmark.py` has the times."""

import itertools
import sys
import threading
import time
from unittest import mock

import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from rankguard._base.cache import BoundedCache
from rankguard._record import templates
from tests import routes
from tests.jobs import assert_clean, await_condition, report_on, run_job
from tests.routes import payload


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(1, 5))))
def test_a_cache_keeps_what_it_was_last_given_and_no_more_than_fits(entries):
    cache, weights = BoundedCache(20), {}
    for key, weight in entries:
        weights[key] = weights[key] if key in cache else weight
        assert cache.keep(key, -key, weight) == cache[key] == -key
        assert sum(weights[kept] for kept in cache) <= 20


def test_a_job_with_more_sizes_than_the_cache_holds_still_finds_most_of_them_there():
    def program(rank):
        templates._MOST_TEMPLATES = 100
        group, misses = dist.new_group(), []
        with mock.patch.object(templates, "make_plan", wraps=templates.make_plan) as make_plan:
            for _ in range(3):
                for size in range(1, 111):
                    dist.all_gather_into_tensor(torch.empty(2 * size), torch.rand(size), group)
                misses.append(make_plan.call_count)
        return misses

    assert_clean(ranks := run_job(program), verified=330)
    first, *later = ranks[0].value
    assert first == 110
    assert all(10 <= b - a <= 40 for a, b in itertools.pairwise([first, *later]))


def test_the_report_is_refreshed_while_the_job_runs_but_never_inside_a_call(tmp_path):
    def program(rank):
        openers = []
        sys.addaudithook(
            lambda event, args: (
                event == "open"
                and str(tmp_path) in str(args[0])
                and openers.append(threading.get_ident())
            )
        )
        for _ in range(300):
            routes.flat(payload(rank))
            time.sleep(0.01)
        writers = set(openers)
        await_condition(lambda: report_on(tmp_path)[1]["verified"] > 0)
        dist.barrier()
        return len(writers), threading.get_ident() in writers

    ranks = run_job(program, env={"RANKGUARD_REPORT": str(tmp_path)})
    assert [rank.value for rank in ranks] == [(1, False)] * 2
