"""What the guard takes of a process: calls on the backend, descriptors, threads and memory."""

import gc
import operator
import os
import signal
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef

import rankguard
from tests import routes
from tests.jobs import (
    BATCH,
    PATHS,
    RAISE,
    assert_clean,
    await_condition,
    destroy,
    log_of,
    run_job,
    thread_ids,
)
from tests.routes import payload

needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def descriptors():
    return len(os.listdir("/proc/self/fd"))


@pytest.mark.parametrize("action", [{}, RAISE, RAISE | BATCH])
@pytest.mark.parametrize("env", PATHS)
@pytest.mark.thinned("env", every=3)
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
        rankguard.flush()  # The audit starts with a look for old files.
        opened, started = descriptors(), thread_ids()
        for _ in range(10):
            routes.as_list(payload(rank), dist.new_group())
        rankguard.flush()

        def gained():
            return descriptors() - opened, len(thread_ids() - started)

        if job == "guarded":
            await_condition(lambda: all(map(operator.le, gained(), plain[rank].value)))
        value = gained()
        dist.barrier()  # Gloo closes its sockets to a peer that has ended.
        return value

    job = "plain"
    plain = run_job(program, 3, init=False, unguarded=range(3))
    job = "guarded"
    assert_clean(run_job(program, 3, init=False, env=env), verified=11)
    assert min(plain[0].value) >= 10


@needs_proc
def test_a_job_costs_one_thread_and_four_descriptors_until_it_is_disabled(store_server):
    def program(rank, start):
        start(store=dist.PrefixStore(job, dist.TCPStore("127.0.0.1", store_server.port)))
        routes.flat(payload(rank))
        if job == "guarded":
            opened, started = plain[rank].value
            await_condition(lambda: len(thread_ids()) == started + 1)
            rankguard.flush()  # The audit starts with a look for old files.
            assert (descriptors() <= opened + 4, threading.active_count()) == (True, 1)
            rankguard.disable()
            await_condition(lambda: len(thread_ids()) == started)
        value = descriptors(), len(thread_ids())
        dist.barrier()  # Gloo closes its socket to a peer that has ended.
        return value

    job = "plain"
    plain = run_job(program, init=False, unguarded=(0, 1))
    job = "guarded"
    assert_clean(run_job(program, init=False), verified=1)


@pytest.mark.parametrize("env", [{}, RAISE | {"RANKGUARD_BATCH": "100000"}])
@pytest.mark.thinned("env")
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
        # Their records would take 800,000. On a busy machine the last verdicts come late.
        await_condition(lambda: tracemalloc.get_traced_memory()[0] - held[0] < 200_000)
        dist.barrier()

    ranks = run_job(program, env=env, timeout=180)  # Tracing makes each call slow.
    assert_clean(ranks, verified=3000)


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
        sys.modules["rankguard._exchange.budget"].JOURNAL_BYTES = 20_000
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


def gather_flat(output, mine):
    return dist.all_gather_into_tensor(output, mine, async_op=True)


def rejected(output, mine):
    with pytest.raises(RuntimeError):
        dist.all_gather_into_tensor(output, torch.ones(3))


WAYS_TO_DROP = {
    "never waited for": lambda *tensors: (gather_flat(*tensors), time.sleep(0.05)),
    "then an all_reduce": lambda *t: (gather_flat(*t), dist.all_reduce(torch.ones(1))),
    "a barrier": lambda *tensors: (gather_flat(*tensors), dist.barrier()),
    "a barrier's future": lambda *t: (
        gather_flat(*t),
        dist.barrier(async_op=True).get_future().wait(),
    ),
    "its future": lambda *tensors: gather_flat(*tensors).get_future().wait(),
    "rejected": rejected,
}


@pytest.mark.parametrize("env", PATHS)
@pytest.mark.parametrize("way", WAYS_TO_DROP)
@pytest.mark.thinned("env", every=2)
def test_an_output_that_the_program_has_dropped_is_freed_by_the_next_call(way, env):
    def program(rank):
        gc.disable()
        storages, others = [], dist.new_group()
        for _ in range(12):
            output = torch.empty(2048)
            WAYS_TO_DROP[way](output, torch.ones(1024))
            storages.append(StorageWeakRef(output.untyped_storage()))
            del output
        dist.barrier(others)  # So that the calls have ended, with no sign of it on their group.
        time.sleep(0.3)
        last = gather_flat(torch.empty(2048), torch.ones(1024))
        alive = sum(not storage.expired() for storage in storages)
        last.wait()
        return alive

    assert all(rank.value <= 1 for rank in run_job(program, env=env))


def test_outputs_that_the_program_keeps_are_checked_at_a_barrier_though_their_handles_are_gone():
    def program(rank):
        outputs = [torch.empty(2) for _ in range(30)]
        for step, output in enumerate(outputs):
            gather_flat(output, torch.ones(1) * (step + rank))
            time.sleep(0.01)
        dist.barrier()

    assert_clean(run_job(program), verified=30)


def test_the_programs_locals_are_freed_without_the_garbage_collector():
    def job(rank, start):
        weights = torch.ones(4)
        start()
        routes.flat(payload(rank))
        destroy()
        return StorageWeakRef(weights.untyped_storage())

    def program(rank, start):
        gc.disable()
        return job(rank, start).expired()

    assert [rank.value for rank in run_job(program, init=False)] == [True, True]


def test_ever_new_lines_take_bounded_memory_and_every_call_is_still_counted():
    def program(rank):
        return ThreadPoolExecutor().submit(laps).result()  # A short stack is quicker to read.

    def laps():
        names, held = {"dist": dist, "slots": [torch.ones(1)], "mine": torch.ones(1)}, []
        for lap in range(3):
            for line in range(4096):
                exec(compile("dist.all_gather(slots, mine)", f"<{lap}, {line}>", "exec"), names)
            rankguard.flush()
            gc.collect()
            held.append(len(gc.get_objects()))
        return held[2] - held[1]

    assert_clean(ranks := run_job(program, 1, timeout=180), verified=3 * 4096)
    assert ranks[0].value < 4096  # Less than one object for each line.


def test_ever_new_findings_are_counted_together_after_the_first_thousand():
    def program(rank):
        names = {"dist": dist, "slots": [torch.ones(1)] * 2, "mine": torch.ones(1)}
        for line in range(1100):
            exec(compile("dist.all_gather(slots, mine)", f"<{line}>", "exec"), names)

    ranks = run_job(program, timeout=120)
    logged = log_of(ranks).count("rankguard: aliased_output")
    assert (ranks[0].stats.warnings, logged) == (1100, 1001)
