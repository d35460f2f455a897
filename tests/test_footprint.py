"""What the guard takes of a process: calls on the backend, descriptors, threads and memory."""

import gc
import os
import signal
import sys
import threading
import time
import tracemalloc

import pytest
import torch
import torch.distributed as dist

import rankguard
from tests import routes
from tests.jobs import BATCH, PATHS, RAISE, assert_clean, destroy, run_job
from tests.routes import payload

needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def descriptors_and_threads():
    return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))


@pytest.mark.parametrize("action", [{}, RAISE, RAISE | BATCH])
@pytest.mark.parametrize("env", PATHS)
def test_the_backend_counts_the_same_calls_guarded(env, action):
    def program(rank):
        counts = []
        for gather in (routes.flat, routes.awaited, routes.to_root, routes.objects):
            gather(payload(rank))
            dist.all_to_all_single(torch.empty(2), torch.arange(2.0) + 2 * rank)
            dist.reduce_scatter_tensor(torch.empty(4), torch.rand(8))
            rankguard.flush()
            counts.append(dist.group.WORLD._get_sequence_number_for_group())
        return counts

    guarded, plain = run_job(program, env=env | action), run_job(program, unguarded=(0, 1))
    assert [rank.value for rank in guarded] == [rank.value for rank in plain]
    assert guarded[0].stats.verified == 13


@needs_proc
@pytest.mark.parametrize("env", PATHS)
def test_a_group_costs_no_descriptor_or_thread(env, store_server):
    def program(rank, start):
        start(store=dist.PrefixStore(job, dist.TCPStore("127.0.0.1", store_server.port)))
        routes.flat(payload(rank))
        before = descriptors_and_threads()
        for _ in range(10):
            routes.as_list(payload(rank), dist.new_group())
        rankguard.flush()
        after = descriptors_and_threads()
        dist.barrier()  # Gloo closes its sockets to a peer that has ended.
        return [now - then for now, then in zip(after, before, strict=True)]

    job = "guarded"
    guarded = run_job(program, 3, init=False, env=env)
    job = "plain"
    plain = run_job(program, 3, init=False, unguarded=range(3))
    assert_clean(guarded, verified=11)
    assert [rank.value for rank in guarded] == [rank.value for rank in plain]


@needs_proc
def test_a_job_costs_one_thread_and_five_descriptors_until_it_is_disabled(store_server):
    def program(rank, start):
        start(store=dist.TCPStore("127.0.0.1", store_server.port))
        routes.flat(payload(rank))
        rankguard.flush()  # The audit starts with a look for old files.
        guarded, listed = descriptors_and_threads(), threading.enumerate()
        rankguard.disable()
        time.sleep(0.2)
        plain = descriptors_and_threads()
        dist.barrier()  # Gloo closes its socket to a peer that has ended.
        return [a - b for a, b in zip(guarded, plain, strict=True)], len(listed)

    for rank in run_job(program, init=False):
        [descriptors, threads], listed = rank.value
        assert (descriptors <= 5, threads, listed) == (True, 1, 1)


@pytest.mark.parametrize("env", [{}, RAISE | {"RANKGUARD_BATCH": "100000"}])
def test_calls_that_have_their_verdicts_hold_no_memory(env):
    def program(rank):
        mine, output = torch.ones(1) * rank, torch.empty(2)
        tracemalloc.start()
        held = []
        for _ in range(3):
            for _ in range(1000):
                dist.all_gather_into_tensor(output, mine)
            time.sleep(3.5)
            held.append(tracemalloc.get_traced_memory()[0])
        destroy()
        return held[2] - held[0]

    ranks = run_job(program, env=env, timeout=180)  # Tracing makes each call slow.
    assert_clean(ranks, verified=3000)
    assert all(rank.value < 200_000 for rank in ranks)  # Their records would take 800,000.


def test_no_call_of_a_destroyed_group_stays_in_memory():
    def descriptions():
        gc.collect()
        return {id(kept): kept for kept in gc.get_objects() if type(kept).__name__ == "Description"}

    def program(rank):
        for _ in range(40):
            group = dist.new_group()
            dist.all_reduce(torch.ones(1), group=group)
            dist.destroy_process_group(group)
        rankguard.flush()
        time.sleep(2.2)  # For the audit to let go of the last groups.
        return len(descriptions().keys() - inherited.keys())

    inherited = descriptions()
    assert all(rank.value < 5 for rank in run_job(program))


def test_past_the_memory_budget_calls_are_counted_and_not_recorded(store_server):
    def program(rank, start):
        start(store=dist.TCPStore("127.0.0.1", store_server.port))
        sys.modules["rankguard._audit.budget"].JOURNAL_BYTES = 20_000
        dist.barrier()
        os.kill(store_server.pid, signal.SIGSTOP)
        for _ in range(100):
            routes.flat(payload(rank))
        dist.barrier()
        os.kill(store_server.pid, signal.SIGCONT)
        rankguard.flush()
        routes.flat(payload(rank))

    for rank in run_job(program, init=False):
        assert rank.findings == []
        assert rank.stats.unverified == {"over the memory budget": 101 - rank.stats.verified}
        assert 10 < rank.stats.verified < 90
