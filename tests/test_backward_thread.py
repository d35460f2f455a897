"""Collectives in a backward pass that runs on a thread of torch's, as a GPU's does."""

import _thread
import gc
import threading
import time
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as dist_nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import rankguard
from tests import routes, stand_in
from tests.jobs import assert_clean, assert_row, line_of, log_of, run_job
from tests.routes import payload, senders
from tests.test_hangs import EXIT, QUICK, STALL, one

pytestmark = pytest.mark.usefixtures("compiled_stand_in")


def on_device_threads(program, ranks=(0, 1), **options):
    def started(rank):
        if rank in ranks:
            stand_in.run_backward_on_a_device_thread()
        return program(rank)

    return run_job(started, **options)


def loss_that_calls(function, checkpointed=False):
    def layer(x):
        if (y := x * 2).requires_grad:
            y.register_hook(lambda gradient: (function(), gradient)[1])
        return y

    x = torch.ones(1, requires_grad=True)
    return checkpoint(layer, x, use_reentrant=True) if checkpointed else layer(x)


def gather():
    return routes.flat(payload(dist.get_rank()))


def test_the_stand_in_runs_backward_on_a_thread_without_the_callers_frames():
    def program(rank):
        loss_that_calls(lambda: threads.append(threading.get_ident())).backward()
        return threads[0] != threading.get_ident()

    threads = []
    assert [rank.value for rank in on_device_threads(program, ranks=[1])] == [False, True]


@pytest.mark.parametrize("how", ["backward", "grad"])
def test_ddps_call_has_the_line_and_the_label_of_the_programs_backward(how):
    def program(rank):
        model = DistributedDataParallel(torch.nn.Linear(2, 2))
        x = torch.ones(2, requires_grad=True)
        loss = dist_nn.all_reduce(x).sum() if how == "grad" else model(x).sum()
        with rankguard.label(f"batch {rank}"):
            loss.backward() if how == "backward" else torch.autograd.grad(loss, x)

    [finding] = on_device_threads(program)[0].findings
    assert finding.kind == "label_mismatch"
    assert finding.site.endswith(line_of(program, "loss.backward()"))
    assert "batch 1" in finding.detail


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("call", [gather, dist.barrier])
@pytest.mark.parametrize("differs", [False, True])
def test_labels_nest_as_they_do_on_the_programs_own_thread(call, checkpointed, differs):
    def program(rank):
        def hook():
            call()
            with rankguard.label("inner"):
                call()

        with rankguard.label(f"step {rank * differs}"):
            loss_that_calls(hook, checkpointed).backward()

    for rank in on_device_threads(program, ranks=[1]):
        assert set(rank.kinds) == ({"label_mismatch"} if differs else set())
        assert rank.stats.verified + rank.stats.paired == 2


@pytest.mark.parametrize("call", [gather, dist.barrier])
def test_with_two_threads_in_backward_the_label_is_unknown_and_raises_no_alarm(call):
    def program(rank):
        if rank == 1:
            engine, is_inside, may_end = torch.autograd.Variable._execution_engine, *events()
            loss = loss_that_calls(lambda: (is_inside.set(), may_end.wait(20)))
            threading.Thread(target=loss.backward).start()
            assert is_inside.wait(20)
            torch.autograd.Variable._execution_engine = stand_in.load().DeviceEngine(engine)
        with rankguard.label("step"):
            loss_that_calls(call).backward()
        if rank == 1:
            may_end.set()

    def events():
        return threading.Event(), threading.Event()

    assert_clean(ranks := run_job(program))
    assert [rank.stats.verified + rank.stats.paired for rank in ranks] == [1, 1]


def test_a_thread_that_python_does_not_list_keeps_its_own_label_in_its_own_backward():
    def program(rank):
        is_inside, is_done = threading.Event(), threading.Event()

        def unlisted():
            is_inside.wait(20)
            loss_that_calls(dist.barrier).backward()
            is_done.set()

        _thread.start_new_thread(unlisted, ())
        with rankguard.label(f"only rank {rank} is here"):
            loss_that_calls(lambda: (is_inside.set(), is_done.wait(20))).backward()

    assert_clean(ranks := run_job(program))
    assert ranks[0].stats.paired == 1


def test_dynamo_compiles_the_same_frames_around_a_backward():
    def program(rank):
        def step(x):
            loss = (x * x).sum()
            torch._dynamo.graph_break()
            loss.backward()
            return x.grad + 1

        torch.compile(step, backend="aot_eager")(torch.ones(2, requires_grad=True))
        return dict(torch._dynamo.utils.counters["frames"])

    guarded, plain = run_job(program, unguarded=(1,), timeout=120)  # Each rank loads the compiler.
    assert guarded.value == plain.value != {}


def test_order_matters_reaches_a_gather_in_backward():
    def program(rank):
        orders = []
        loss_that_calls(lambda: orders.append(senders(gather()))).backward()
        with rankguard.order_matters():
            loss_that_calls(lambda: orders.append(senders(gather()))).backward()
        return orders

    ranks = on_device_threads(program, env={"RANKGUARD_CHAOS": "fuzz"})
    assert ranks[0].value == [(1, 0), (0, 1)]


def test_a_batch_more_is_shown_at_the_programs_backward():
    def program(rank):
        model = DistributedDataParallel(torch.nn.Linear(2, 2))
        for _ in range(4 - rank):
            model(torch.ones(2)).sum().backward()
        time.sleep(30)

    log = log_of(on_device_threads(program, env=QUICK, until=STALL))
    assert_row(log, "rank 0", "waiting in backward()'s all_reduce", line_of(program, "backward"))


def test_a_cycle_through_a_hook_is_proved():
    def program(rank):
        group = dist.new_group()
        loss_that_calls(lambda: dist.all_reduce(one(), group=group if rank else None)).backward()

    ranks = on_device_threads(program, env=EXIT, dying=(0, 1), timeout=20)
    assert ("a cycle" in log_of(ranks), "RANKGUARD_ON_HANG=exit" in log_of(ranks)) == (True, True)


def test_a_rank_that_is_busy_in_a_hook_is_shown_there_and_not_ended():
    def program(rank):
        def hook():
            dist.barrier()
            time.sleep(3 * rank)
            dist.all_reduce(one())

        loss_that_calls(hook).backward()

    assert_clean(ranks := on_device_threads(program, env=EXIT))
    assert_row(log_of(ranks), "rank 1", "busy", line_of(program, "sleep"))


def test_nothing_of_the_callers_outlives_its_backward():
    def step():
        held = one()
        loss_that_calls(gather).backward()
        return weakref.ref(held)

    def program(rank):
        gc.disable()
        return step()() is None

    assert [rank.value for rank in on_device_threads(program)] == [True, True]
