"""Correct programs that a simpler guard would have alarmed, changed or hung."""

import contextlib
import gc
import random
import threading
import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import rankguard
from tests import routes
from tests.jobs import (
    ACCELERATOR_PATH,
    DEEP,
    LAZY,
    PATHS,
    RAISE,
    REPAIR,
    SETTINGS,
    assert_clean,
    each_with,
    in_one_job,
    run_job,
)
from tests.routes import empty_flat, empty_slots, payload, senders
from tests.versions import GLOO_HAS_ALL_OPS
from tests.workloads import WORKLOADS

NOT_ROOT = "only the root can check"
OVERWRITTEN = "output was freed or overwritten before the wait"
ON_GLOO = [{}, LAZY, {"RANKGUARD_BATCH": "2"}]


def flushed(program):
    return lambda rank: (program(rank), rankguard.flush())[0]


def start_gather(rank):
    output = empty_flat(payload(rank))
    return output, dist.all_gather_into_tensor(output, payload(rank), async_op=True)


def test_each_workload_gives_the_same_bits_guarded():
    plain = run_job(program := in_one_job(WORKLOADS), unguarded=(0, 1), timeout=180)
    for env in (RAISE, DEEP, DEEP | ACCELERATOR_PATH | {"RANKGUARD_BATCH": "4"}):
        assert_clean(guarded := run_job(program, env=env, timeout=180))
        for name in WORKLOADS:
            outcomes = [rank.value[name] for rank in guarded]
            assert [each.value for each in outcomes] == [r.value[name].value for r in plain], name
            if env is RAISE:
                assert outcomes[0].stats.verified > 0, name
                assert outcomes[0].stats.unverified == {}, name


@pytest.mark.parametrize("env", each_with(RAISE, SETTINGS))
def test_equal_nan_empty_and_uninitialised_payloads(env):
    def program(rank):
        routes.flat(torch.ones(3))
        routes.as_list(torch.tensor([float("nan"), -0.0, rank]))
        routes.as_list(torch.empty(0, 3))
        routes.flat(torch.empty(0))
        routes.as_list(torch.tensor([0, 2 + rank, 9, 0], dtype=torch.uint8).view(torch.bool)[1::2])

    ranks = run_job(flushed(program), 3, env=env)
    assert_clean(ranks, verified=5)
    assert ranks[0].stats.indistinguishable == 4


@pytest.mark.parametrize("env", each_with(RAISE, SETTINGS))
def test_one_rank_groups_and_non_members(env):
    def program(rank):
        alone = dist.new_group([1])
        if rank == 0:
            with pytest.warns(UserWarning, match="does not belong"):
                assert dist.all_gather([], payload(0), alone) is None
        else:
            assert senders(routes.as_list(payload(1), alone)) == (1,)

    outsider, member = run_job(flushed(program), env=env, store="file")  # Rank 0 leaves early.
    assert_clean([outsider], verified=0)
    assert_clean([member], verified=1)


@pytest.mark.parametrize("env", each_with(RAISE, SETTINGS))
def test_a_call_that_torch_rejects_on_one_rank_takes_no_number(env):
    def program(rank):
        errors = []
        bad_calls = (
            lambda: dist.all_gather([torch.zeros(2)], torch.zeros(2)),
            lambda: dist.all_gather_into_tensor(torch.zeros(5), torch.zeros(2)),
            lambda: dist.group.WORLD.allgather([], []),
        )
        for bad_call in bad_calls * (rank == 0):
            with pytest.raises((RuntimeError, ValueError, IndexError)) as raised:
                bad_call()
            errors.append((type(raised.value), str(raised.value).splitlines()[0]))
        return errors, senders(routes.flat(payload(rank)))

    ranks = run_job(flushed(program), env=env)
    assert ranks[0].value == run_job(program, unguarded=(0, 1))[0].value
    assert_clean(ranks[:1], 1, {"torch raised an error": 3})
    assert_clean(ranks[1:], 1)


@pytest.mark.parametrize("env", each_with(RAISE, SETTINGS))
def test_ranks_may_take_different_routes_to_one_gather(env):
    def program(rank):
        return senders((routes.flat, routes.polled, routes.as_list)[rank](payload(rank)))

    assert_clean(run_job(flushed(program), 3, env=env), verified=1)


@pytest.mark.parametrize("env", [*ON_GLOO, ACCELERATOR_PATH])
def test_a_rooted_gather_does_not_wait_for_other_senders(env):
    def program(rank):
        dist.barrier()
        for _ in range(4):
            if rank == 2:
                dist.recv(torch.zeros(1), 1)
            routes.to_root(payload(rank))
            if rank == 1:
                dist.send(torch.zeros(1), 2)

    root, *others = run_job(flushed(program), 3, env=env, timeout=20)
    assert_clean([root], verified=4)
    assert_clean(others, 0, {NOT_ROOT: 4})


@pytest.mark.parametrize("env", ON_GLOO)
def test_the_guard_takes_no_gloo_worker_from_the_program(env):
    def program(rank):
        dist.barrier()
        if rank == 1:
            dist.recv(torch.zeros(1), 0)
        gathered = empty_slots(payload(rank)) if rank == 2 else None
        first = dist.gather(payload(rank), gathered, dst=2, async_op=True)
        second = dist.gather(
            payload(rank), gathered and empty_slots(payload(2)), dst=2, async_op=True
        )
        if rank == 0:  # Both must finish here while rank 1 has started neither.
            first.wait()
            second.wait()
            dist.send(torch.zeros(1), 1)
        first.wait()
        second.wait()

    assert_clean(run_job(flushed(program), 3, env=env, timeout=20)[2:], verified=2)


def test_an_empty_gather_does_not_become_a_barrier():
    def program(rank):
        if rank == 1:
            dist.recv(torch.zeros(1), 0)
        routes.as_list(torch.empty(0))
        if rank == 0:
            dist.send(torch.zeros(1), 1)

    assert_clean(run_job(program, timeout=20), verified=1)


@pytest.mark.parametrize(
    "earlier",
    [
        lambda: [dist.reduce_scatter_tensor(torch.zeros(1), torch.arange(3.0), async_op=True)],
        lambda: [dist.all_gather(empty_slots(e), e, async_op=True) for e in torch.empty(2, 0)],
    ],
    ids=["reduce-scatter", "empty gathers"],
)
def test_a_scatter_does_not_wait_behind_verdicts_that_need_a_late_rank(earlier):
    def program(rank):
        if rank == 2:
            dist.recv(torch.zeros(1), 1)
        works = earlier()
        dist.scatter(torch.zeros(1), list(torch.rand(3, 1)) if rank == 0 else None)
        if rank == 1:
            dist.send(torch.zeros(1), 2)
        return len([work.wait() for work in works])

    ranks = run_job(flushed(program), 3, timeout=20)
    assert_clean(ranks, verified=ranks[0].value + 1)


@pytest.mark.parametrize("env", each_with(RAISE, SETTINGS))
def test_an_output_may_change_once_the_program_knows_of_completion(env):
    def program(rank):
        output, work = start_gather(rank)
        dist.barrier()
        output.add_(1)
        work.wait()

        output, work = start_gather(rank)
        work.get_future().wait()
        output.add_(1)
        work.wait()

        output, work = start_gather(rank)
        dist.barrier(async_op=True).get_future().wait()
        output.add_(1)
        work.wait()

        output, work = start_gather(rank)
        work.wait()
        output.untyped_storage().resize_(0)
        work.wait()
        assert work.is_completed()

    assert_clean(run_job(flushed(program), env=env), 2, {"completion went through a future": 2})


@pytest.mark.parametrize("env", each_with(RAISE, SETTINGS))
@pytest.mark.parametrize(
    "overwrite",
    [
        dist.all_reduce,
        lambda t: dist.broadcast(t[:1].add_(1), 0),
        lambda t: t.untyped_storage().resize_(0),
    ],
    ids=["all_reduce", "broadcast", "freed"],
)
@pytest.mark.thinned("env", every=3)
def test_an_output_that_is_gone_before_the_wait_is_not_judged(overwrite, env):
    def program(rank):
        output, work = start_gather(rank)
        while output.sum() < 2:  # Completion that no hook can see.
            time.sleep(0.01)
        time.sleep(0.05)
        overwrite(output)
        work.wait()

    assert_clean(run_job(flushed(program), env=env), 0, {OVERWRITTEN: 1})


def test_two_calls_in_flight_on_one_output_are_not_judged():
    def program(rank):
        time.sleep(0.3 * rank)
        output = empty_flat(payload(rank))
        works = [
            dist.all_gather_into_tensor(output, payload(rank) + n, async_op=True) for n in (0, 1)
        ]
        for work in works:
            work.wait()

    assert_clean(run_job(program, env=RAISE)[:1], 0, {OVERWRITTEN: 2})


def test_halves_of_one_buffer_may_be_in_flight_and_awaited_in_any_order():
    def program(rank):
        halves = torch.zeros(2, 64, 64).unbind()
        works = [dist.all_gather_into_tensor(half, payload(rank), async_op=True) for half in halves]
        halves[0].t_()
        for work in reversed(works):
            work.wait()

    assert_clean(run_job(program, env=RAISE), verified=2)


def test_interleaved_views_of_one_buffer_may_be_in_flight_together():
    def program(rank):
        columns = torch.zeros(3, 4, 2).unbind(2)
        mine = torch.ones(4) * rank
        for work in [dist.all_gather(list(column), mine, async_op=True) for column in columns]:
            work.wait()
        return [column[:, 0].tolist() for column in columns]

    for rank in run_job(program, 3, fault="miswired", env=REPAIR):
        assert (rank.value, rank.stats.verified) == ([[0, 1, 2]] * 2, 2)


def test_outputs_are_released_when_no_wait_will_come():
    def program(rank):
        output, work = start_gather(rank)
        storage = weakref.ref(output.untyped_storage())
        del output, work
        time.sleep(0.3)
        routes.flat(payload(rank))
        gc.collect()
        return storage() is None

    ranks = run_job(program)
    assert_clean(ranks, 1, {"no wait was seen": 1})
    assert all(rank.value for rank in ranks)


def test_a_wait_that_times_out_can_be_repeated():
    def program(rank):
        if rank == 1:
            dist.recv(torch.zeros(1), 0)
        _, work = start_gather(rank)
        if rank == 0:
            with pytest.raises(RuntimeError, match="imed out"):
                work.wait(timedelta(milliseconds=20))
            dist.send(torch.zeros(1), 1)
        work.wait()

    assert_clean(run_job(program), verified=1)


@pytest.mark.parametrize("env", [{}, ACCELERATOR_PATH])
@pytest.mark.parametrize(
    "context",
    [torch.inference_mode, lambda: torch.autocast("cpu"), lambda: torch.device("meta")],
    ids=["inference_mode", "autocast", "default_device"],
)
@pytest.mark.thinned("env", every=3)
def test_a_repair_works_in_any_mode_and_after_it(context, env):
    def program(rank):
        mine = payload(rank)
        with context():
            inside = routes.as_list(mine)
            work = dist.all_gather(later := empty_slots(mine), mine, async_op=True)
        work.wait()
        return senders(inside), senders(later)

    for rank in run_job(program, 3, fault="miswired", env=REPAIR | env):
        assert rank.value == ((0, 1, 2), (0, 1, 2))


@pytest.mark.parametrize("env", [{}, ACCELERATOR_PATH])
def test_modes_random_state_and_stdout_see_nothing_of_the_guard(env):
    def program(rank):
        seen = []

        class Functions(TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                seen.append(getattr(function, "__name__", ""))
                return function(*args, **(kwargs or {}))

        class Dispatches(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                seen.append(str(function))
                return function(*args, **(kwargs or {}))

        torch.manual_seed(0)
        random.seed(0)
        for mode in (Functions, Dispatches):
            with mode():
                routes.strided(payload(rank))
                routes.awaited(payload(rank))
                dist.reduce_scatter_tensor(torch.zeros(2), torch.arange(4.0))
        return seen, torch.rand(1).item(), random.random()

    guarded, plain = run_job(program, env=env), run_job(program, unguarded=(0, 1))
    assert_clean(guarded)
    assert guarded[0].stats.verified >= 5  # Torch 2.6 hides the reduce op under a dispatch mode.
    assert guarded[0].value == plain[0].value
    assert "rankguard" not in guarded[0].stdout


def test_tensor_subclasses_and_parameters():
    class Marked(torch.Tensor):
        pass

    def program(rank):
        slots = routes.as_list(payload(rank).as_subclass(Marked))
        routes.as_list(torch.nn.Parameter(payload(rank)))
        return type(slots[0]).__name__

    ranks = run_job(program)
    assert_clean(ranks, verified=2)
    assert ranks[0].value == "Marked"


def test_activation_checkpointing_repeats_a_gather():
    def program(rank):
        def block(x):
            return (torch.cat(routes.as_list(x.detach())).sum() * x).sin()

        x = payload(rank).requires_grad_()
        checkpoint(block, x, use_reentrant=False).sum().backward()
        return x.grad.tolist()

    guarded = run_job(program)
    assert_clean(guarded, verified=2)
    assert guarded[0].value == run_job(program, unguarded=(0, 1))[0].value


def test_graph_breaks_are_the_same_and_no_guard_code_is_compiled():
    def program(rank):
        graphs = []

        def backend(graph, inputs):
            graphs.append([str(node.target) for node in graph.graph.nodes])
            return graph

        @torch.compile(backend=backend)
        def step(x):
            work = dist.all_gather(slots := empty_slots(x), x + 1, async_op=True)
            work.wait()
            torch._dynamo.graph_break()
            dist.gather(x, empty_slots(x) if rank == 0 else None)
            return funcol.all_gather_tensor(slots[1] * 2, 0, dist.group.WORLD).sum()

        return step(payload(rank)).item(), len(graphs), sum(map(len, graphs))

    guarded = run_job(program, env=RAISE)
    assert_clean(guarded[:1], verified=3)
    assert guarded[0].value == run_job(program, unguarded=(0, 1))[0].value


def test_a_profile_shows_the_same_collectives_and_our_cost_apart():
    def program(rank):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            routes.flat(payload(rank))
            routes.flat(payload(rank))
        return sorted(event.name for event in profile.events())

    guarded, plain = run_job(program)[0].value, run_job(program, unguarded=(0, 1))[0].value
    assert "rankguard::check" in guarded
    assert [name for name in guarded if name != "rankguard::check"] == plain


def test_the_fake_backend_and_fake_tensors_are_counted_and_left_alone():
    from torch._subclasses.fake_tensor import FakeTensorMode, UnsupportedOperatorException
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def program(rank, start):
        dist.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
        routes.flat(payload(rank))
        dist.destroy_process_group()
        start()
        with FakeTensorMode(), contextlib.suppress(UnsupportedOperatorException):  # On torch 2.6.
            routes.flat(torch.zeros(3))

    [rank] = run_job(program, 1, init=False)
    assert (rank.findings, rank.stats.verified) == ([], 0)
    assert list(rank.stats.unverified) == ["fake backend or tensors"]


def test_torchs_own_debug_mode_works_beside_the_guard():
    def program(rank, start):
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        start()
        return senders(routes.as_list(payload(rank)))

    assert_clean(run_job(program, init=False), verified=1)


def test_a_forked_child_neither_hangs_nor_reports_for_its_parent():
    def program(rank):
        routes.flat(payload(rank))
        loader = torch.utils.data.DataLoader(
            range(4), num_workers=1, multiprocessing_context="fork"
        )
        assert len(list(loader)) == 4
        routes.flat(payload(rank))

    ranks = run_job(program)
    assert_clean(ranks, verified=2)
    assert ranks[0].stderr.count("The ranks agreed") == 1


def test_a_program_that_only_uses_futures_does_not_pile_up_records():
    def program(rank):
        counts = []
        for _ in range(2):
            for _ in range(600):
                start_gather(rank)[1].get_future().wait()
            time.sleep(2.2)
            gc.collect()
            counts.append(len(gc.get_objects()))
        return counts[1] - counts[0]

    assert run_job(program)[0].value < 300


@pytest.mark.parametrize("env", SETTINGS)
def test_a_collective_under_a_function_transform_or_half_precision_autocast(env):
    def program(rank):
        mine, output = torch.rand(4) + rank, torch.empty(8)

        def loss(x):
            dist.all_gather_into_tensor(output, mine)
            return x.sum()

        torch.func.grad(loss)(torch.ones(2))
        with torch.autocast("cpu", torch.float16):
            routes.as_list(payload(rank).bfloat16())
            dist.reduce_scatter(mine.bfloat16(), list(torch.rand(2, 4).bfloat16()))

    if not GLOO_HAS_ALL_OPS:
        pytest.skip("this gloo has no reduce-scatter of a list")
    assert_clean(run_job(program, env=env), verified=3)


def test_a_gather_in_a_callback_is_no_crossing_whichever_thread_runs_it():
    def program(rank):
        for step in range(4):
            is_late = rank == step % 2  # It finds its future complete, and runs the callback.
            time.sleep(0.1 * is_late)
            future = dist.all_reduce(torch.ones(1), async_op=True).get_future()
            time.sleep(0.1 * is_late)
            future.then(lambda _: routes.as_list(payload(rank))).wait()

    assert_clean(run_job(program), verified=4)


def changing_gathers(rank):
    for step in range(3):
        routes.flat(payload(rank) + step)


@pytest.mark.parametrize("env", [{}, RAISE])
def test_one_rank_may_coalesce_reduce_scatters_that_another_makes_singly(env):
    def program(rank):
        with dist._coalescing_manager() if rank else contextlib.nullcontext():
            for _ in range(2):
                dist.reduce_scatter_tensor(torch.empty(2), torch.rand(4))
        changing_gathers(rank)

    assert_clean(run_job(program, env=env))


def test_in_debug_mode_one_rank_may_call_its_backend_itself():
    def program(rank, start):
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        start()
        group = dist.group.WORLD._get_backend(torch.device("cpu")) if rank else dist.group.WORLD
        group.allgather([empty_slots(payload(rank))], [payload(rank)]).wait()
        changing_gathers(rank)

    ranks = run_job(program, init=False)
    assert_clean(ranks)
    assert [rank.stats.verified for rank in ranks] == [3, 3]


@pytest.mark.parametrize(
    "env", [*PATHS, pytest.param(RAISE, id="raise"), pytest.param(DEEP, id="deep")]
)
def test_a_watchdog_thread_may_poll_the_work_that_the_main_thread_waits_for(env):
    def program(rank):
        pending, stop, count = [], threading.Event(), 500_000

        def watch():
            while not stop.wait(0.0005):
                [work.is_completed() for work in pending[:]]

        (watchdog := threading.Thread(target=watch)).start()
        for step in range(60):
            output, mine = torch.empty(2 * count), torch.full((count,), rank + step + 1.0)
            pending.append(dist.all_gather_into_tensor(output, mine, async_op=True))
            time.sleep(0.001 * (step % 8))
            pending[0].wait()
            output[-count:].zero_(), mine.zero_(), pending.clear()
        stop.set(), watchdog.join()

    assert_clean(run_job(program, env=env), verified=60)


@pytest.mark.parametrize("env", [*PATHS, pytest.param(DEEP, id="deep")])
@pytest.mark.parametrize("inside", [(0,), (0, 1)], ids=["on one rank", "on all"])
def test_a_gather_inside_a_function_transform_is_counted_silently(inside, env):
    def program(rank):
        def loss(x):
            mine = x.detach() + rank
            everyone = [torch.empty_like(mine) for _ in range(2)]
            dist.all_gather(everyone, mine, async_op=True).wait()
            dist.all_reduce(mine)
            return (x * everyone[1]).sum()

        earlier = dist.all_gather(routes.empty_slots(payload(rank)), payload(rank), async_op=True)
        result = (torch.func.grad(loss) if rank in inside else loss)(torch.ones(3))
        earlier.wait()
        return result.sum().item()

    ranks = run_job(program, env=env)
    assert_clean(ranks)
    assert_clean(ranks[:1], 1, {"tensors have no memory of their own": 1})
    assert [rank.value for rank in ranks] == [6, 6]
