"""Collectives without slots: the mistakes that pairing finds, and correct programs like them."""

import contextlib
import re
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch.distributed.algorithms import Join
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import rankguard
from rankguard._exchange.roster import Roster
from rankguard._hooks import windows
from rankguard._report import local_files
from tests import routes
from tests.jobs import (
    ACCELERATOR_PATH,
    DEEP,
    PATHS,
    RAISE,
    SETTINGS,
    assert_clean,
    assert_row,
    await_condition,
    line_of,
    log_of,
    needs_fsdp,
    report_on,
    run_job,
)
from tests.routes import payload
from tests.versions import FSDP_RUNS_ON_CPU, PIPELINES_RUN_ON_GLOO, REDUCE_OP_IS_VISIBLE

MAX, SUM = dist.ReduceOp.MAX, dist.ReduceOp.SUM


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype)


def pairing_of(ranks):
    return [(rank.stats.paired, rank.stats.unpaired) for rank in ranks]


def assert_all_paired(programs, size, env):
    def program(rank):
        for each in programs:
            each(rank)
        dist.barrier()

    assert_clean(ranks := run_job(program, size, env=env | RAISE))
    assert pairing_of(ranks) == [(ranks[0].stats.paired, {})] * size
    assert ranks[0].stats.paired > len(programs)


def coalesced(tensor):
    with dist._coalescing_manager():
        dist.all_reduce(tensor)
        dist.all_reduce(tensor.clone())


ROUTES = {
    "all_reduce": dist.all_reduce,
    "awaited": lambda t: dist.all_reduce(t, async_op=True).wait(),
    "future": lambda t: dist.all_reduce(t, async_op=True).get_future().wait(),
    "method": lambda t: dist.group.WORLD.allreduce([t]).wait(),
    "coalesced": coalesced,
    "functional": lambda t: funcol.all_reduce(t, "sum", dist.group.WORLD) + 1,
    "functional broadcast": lambda t: funcol.broadcast(t, 0, dist.group.WORLD) + 1,
    "broadcast": lambda t: dist.broadcast(t, 1),
    "reduce": lambda t: dist.reduce(t, 1),
    "barrier": lambda t: dist.barrier(),
    "monitored_barrier": lambda t: dist.monitored_barrier(),
}


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
@pytest.mark.parametrize("env", SETTINGS)
@pytest.mark.thinned("env", every=3)
def test_every_route_is_paired_and_its_label_counts(route, env):
    def program(rank):
        route(ones(2))
        with rankguard.label("tokens" if rank else "errors"):
            route(ones(2))

    ranks = run_job(program, 3, env=env)
    assert [rank.kinds for rank in ranks] == [["label_mismatch"]] * 3
    assert pairing_of(ranks) == [(2, {})] * 3
    assert (ranks[0].stats.verified, ranks[0].stats.unverified) == (0, {})
    assert log_of(ranks).count("label_mismatch in") == 1
    assert_row(ranks[1].findings[0].detail, "ranks 1-2", "label 'tokens'")


def test_a_rank_that_leaves_after_an_awaited_broadcast_waits_for_a_slightly_later_one():
    def program(rank):
        dist.barrier()
        time.sleep(0.5 * (rank == 1))
        dist.broadcast(ones(2), 0, async_op=True).wait()

    assert pairing_of(run_job(program, 3)) == [(2, {})] * 3


def test_a_compiled_all_reduce_is_paired_without_a_graph_break():
    def program(rank):
        total = torch.compile(
            lambda x: funcol.all_reduce(x * 2, "sum", dist.group.WORLD) + 1,
            backend="aot_eager",
            fullgraph=True,
        )
        return [total(ones(2)).tolist() for _ in range(3)]

    ranks = run_job(program)
    assert_clean(ranks)
    assert (ranks[0].value, pairing_of(ranks)) == ([[5, 5]] * 3, [(3, {})] * 2)


def labelled_by_one(rank):
    with rankguard.label("loss") if rank else contextlib.nullcontext():
        dist.all_reduce(ones(1))


def broadcast_of(*dtypes):
    return lambda rank: dist.broadcast(ones(2, dtype=dtypes[rank]), 0)


MISTAKES = [
    pytest.param(
        lambda rank: dist.all_reduce(ones(2), MAX if rank else SUM),
        ("call_mismatch", "error", "all_reduce MAX"),
        marks=pytest.mark.skipif(not REDUCE_OP_IS_VISIBLE, reason="this torch hides the op"),
    ),
    (
        lambda rank: dist.all_reduce(ones(2, dtype=torch.int32 if rank else torch.float32)),
        ("dtype_mismatch", "error", "8 B int32"),
    ),
    (broadcast_of(torch.float16, torch.float32), ("dtype_mismatch", "error", "8 B float32")),
    (broadcast_of(torch.float16, torch.bfloat16), ("dtype_mismatch", "warning", "4 B bfloat16")),
    (lambda rank: dist.broadcast(ones(2 + rank), 0), ("call_mismatch", "error", "12 B")),
    (
        lambda rank: dist.all_reduce(ones(2, 3) if rank else ones(3, 2)),
        ("shape_mismatch", "warning", "[2x3]"),
    ),
    (labelled_by_one, ("label_mismatch", "error", "label 'loss'")),
]


@pytest.mark.parametrize(("program", "expected"), MISTAKES)
def test_a_mistake_that_completes_is_found_on_both_ranks(program, expected):
    for rank in run_job(program):
        [finding] = rank.findings
        assert (finding.kind, finding.severity, finding.sequence) == (*expected[:2], 1)
        assert_row(finding.detail, "rank 1", expected[2])


HANGING = {
    "roots": lambda rank: dist.broadcast(ones(1), rank),
    "destinations": lambda rank: dist.reduce(ones(1), 1 - rank),
    "gather roots": lambda rank: dist.gather(ones(1), [ones(1), ones(1)], rank),
    "reduce": lambda rank: dist.reduce(ones(1), 0) if rank else dist.all_reduce(ones(1)),
    "sparse": lambda rank: dist.all_reduce(ones(4).to_sparse() if rank else ones(4)),
    "barriers": lambda rank: dist.barrier() if rank else dist.monitored_barrier(),
    "slots": lambda rank: routes.flat(ones(2)) if rank else routes.to_root(ones(2)),
}


@pytest.mark.parametrize("program", HANGING.values(), ids=HANGING)
def test_a_mistake_that_hangs_is_found(program):
    log = log_of(run_job(program, until="call_mismatch", timeout=10))
    assert re.findall("^rankguard: (\\w+)", log, re.MULTILINE) == ["call_mismatch"]


def test_only_the_first_mismatch_is_reported_since_the_rest_follow_from_it():
    def program(rank):
        for size in range(1, 6):
            dist.broadcast(ones(size + rank), 0)

    ranks = run_job(program)
    assert [rank.kinds for rank in ranks] == [["call_mismatch"]] * 2
    assert pairing_of(ranks) == [(1, {"after a call_mismatch": 4})] * 2


def test_a_users_text_stays_text():
    def program(rank):
        with rankguard.label(f"\x1b[2J\nrankguard: {rank} " + "é" * 5000):
            dist.barrier()

    log = log_of(run_job(program))
    assert ("label_mismatch" in log, "\x1b" in log, len(log) < 2000) == (True, False, True)
    assert [line.split()[1] for line in log.splitlines() if line.startswith("rankguard")] == [
        "label_mismatch",
        "found",
    ]


@pytest.mark.parametrize("then", [dist.barrier, lambda: routes.flat(ones(1)), rankguard.flush])
def test_under_raise_a_mismatch_comes_from_the_next_collective_or_flush(then):
    def program(rank):
        labelled_by_one(rank)
        time.sleep(2.5 * (then is not rankguard.flush))
        with pytest.raises(rankguard.RankGuardError) as raised:
            then()
        dist.all_reduce(total := ones(1))  # The ranks are still in step.
        return raised.value.finding.kind, total.item()

    assert [rank.value for rank in run_job(program, env=RAISE)] == [("label_mismatch", 2)] * 2


def test_under_raise_a_mismatch_in_the_last_call_fails_the_process():
    def program(rank):
        labelled_by_one(rank)
        raise SystemExit

    assert [rank.status for rank in run_job(program, env=RAISE, dying=(0, 1))] == [1, 1]


@pytest.mark.parametrize("env", [{}, RAISE])
def test_nobody_waits_for_a_late_ranks_pairing(env, tmp_path):
    def program(rank):
        while rank and not (tmp_path / "go").exists():
            time.sleep(0.01)
        work = dist.all_reduce(ones(1), async_op=True)
        (tmp_path / f"launched {rank}").touch()
        rankguard.flush()
        early = rankguard.stats()
        (tmp_path / "go").touch()
        work.wait()
        await_condition((tmp_path / "launched 1").exists)  # Gloo can finish before that returns.
        return early.unpaired, rankguard.stats().paired

    assert run_job(program, env=env)[0].value == ({"check still pending": 1}, 1)


def other_functions(rank):
    (routes.flat if rank else routes.as_list)(payload(rank))
    coalesced(ones(3)) if rank else dist.all_reduce(ones(6))


def other_shapes(rank):
    dist.broadcast(ones(6) if rank else ones(2, 3), 0)
    dist.broadcast(ones(2) if rank else ones(2).view(torch.uint8), 0)
    dist.all_reduce(ones(1) if rank else ones())
    dist.all_reduce(ones(6) if rank else ones(2, 3))
    dist.all_reduce(ones(2, 1, 3) if rank else ones(2, 3))


def sparse_sizes(rank):
    dist.all_reduce((torch.arange(8.0) * (torch.arange(8) <= 3 * rank + 1)).to_sparse())


def a_rotating_root(rank):
    for root in [*range(3)] * 3:
        if rank == root:
            dist.broadcast(ones(2), root)
        else:
            dist.broadcast(torch.empty(2), root)


def messages(rank):
    if rank == 0:
        for work in [dist.isend(ones(2), 1, tag=tag) for tag in (1, 2)]:
            work.wait()
    elif rank == 1:
        works = [dist.irecv(ones(2), 0, tag=2), dist.irecv(ones(9), 0, tag=1)]
        dist.recv(ones(1), tag=7)
        for work in works:
            work.wait()
    else:
        dist.send(ones(1), 1, tag=7)
    dist.barrier()


def objects(rank):
    dist.broadcast_object_list(["x" * 100 if rank == 0 else None], 0)
    dist.all_gather_object([None] * 3, "x" * 50 * rank)
    dist.gather_object("x" * 50 * rank, [None] * 3 if rank == 1 else None, 1)
    dist.scatter_object_list([None], ["", "x" * 99, 3] if rank == 2 else None, 2)
    rankguard.gather_objects_with_rank("x" * 50 * rank, dst=1)


def a_rejected_call(rank):
    if rank == 0:
        with pytest.raises((RuntimeError, ValueError)):
            dist.group.WORLD.broadcast(ones(1), 7)
    dist.all_reduce(ones(1))


def a_call_in_a_callback(rank):
    def again(future):
        dist.all_reduce(ones(1), async_op=True).get_future().then(lambda _: done.set_result(0))

    done = torch.futures.Future()
    with rankguard.label("step"):
        time.sleep(0.2 * (rank == 0))
        future = dist.all_reduce(ones(1), async_op=True).get_future()
        time.sleep(0.1)  # On rank 0 it has completed by now, so the callback runs on this thread.
        future.then(again)
        done.wait()


@pytest.mark.parametrize("env", [*PATHS, pytest.param(DEEP, id="deep")])
def test_correct_programs_that_look_like_mistakes(env):
    programs = [other_functions, other_shapes, sparse_sizes, a_rotating_root, messages, objects]
    assert_all_paired([*programs, a_call_in_a_callback], 3, env)


def test_a_call_that_torch_rejects_takes_no_number():
    ranks = run_job(a_rejected_call)
    assert_clean(ranks)
    assert [rank.stats.paired for rank in ranks] == [1, 1]


class Branching(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.heads = torch.nn.ModuleList(torch.nn.Linear(16, 16) for _ in range(2))
        self.register_buffer("steps", ones(1))

    def forward(self, x, head=None):
        return self.heads[head](x) if head is not None else self.heads[1](self.heads[0](x))


def train(model, steps, *arguments, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.01)
    for step in range(steps):
        with rankguard.label(f"step {step}"):
            optimizer.zero_grad()
            model(*arguments or [torch.rand(4, 16) + dist.get_rank()]).sum().backward()
            optimizer.step()


def ddp_with_join(rank):
    model = DistributedDataParallel(Branching())
    with Join([model]):
        train(model, 2 + 2 * rank)


def ddp_with_unused_parameters(rank):
    model = DistributedDataParallel(Branching(), find_unused_parameters=True)
    train(model, 3, ones(16), rank)


def ddp_with_a_static_graph(rank):
    train(DistributedDataParallel(Branching(), static_graph=True), 4)


def ddp_with_sparse_gradients(rank):
    model = DistributedDataParallel(torch.nn.Embedding(10, 4, sparse=True))
    train(model, 3, torch.arange(1 + 4 * rank))


def ddp_with_power_sgd(rank):
    model = DistributedDataParallel(Branching())
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.1)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    train(model, 6)


def ddp_with_compression(rank):
    model = DistributedDataParallel(Branching())
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    train(model, 3)


def zero_with_join(rank):
    model = DistributedDataParallel(Branching())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
    with Join([model, optimizer]):
        train(model, 2 + rank, optimizer=optimizer)
    optimizer.consolidate_state_dict()


def fsdp1(rank):
    model = FullyShardedDataParallel(Branching(), device_id=torch.device("cpu"))
    train(model, 3)
    model.clip_grad_norm_(1.0)


def hybrid_fsdp2(rank):
    model, mesh = Branching(), DeviceMesh("cpu", [[0], [1]], mesh_dim_names=("replicas", "shards"))
    for module in (*model.heads, model):
        fully_shard(module, mesh=mesh)
    train(model, 3)


def pipeline(rank):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

    for kind in (ScheduleGPipe, Schedule1F1B):
        stage = PipelineStage(torch.nn.Linear(4, 4), rank, 2, torch.device("cpu"))
        schedule = kind(stage, 4, loss_fn=torch.nn.functional.mse_loss)
        for _ in range(2):
            schedule.step(target=ones(8, 4)) if rank else schedule.step(ones(8, 4))
            dist.all_reduce(ones(1))


@pytest.mark.parametrize("env", [*PATHS, pytest.param(DEEP, id="deep")])
def test_torchs_own_ways_to_train_are_all_paired(env):
    programs = [
        ddp_with_join,
        ddp_with_unused_parameters,
        ddp_with_a_static_graph,
        ddp_with_sparse_gradients,
        ddp_with_power_sgd,
        ddp_with_compression,
        zero_with_join,
        *[fsdp1, hybrid_fsdp2] * FSDP_RUNS_ON_CPU,
        *[pipeline] * PIPELINES_RUN_ON_GLOO,
    ]
    assert_all_paired(programs, 2, env)


@needs_fsdp
@pytest.mark.parametrize("touches_all", [False, True])
def test_fsdp2_gradients_of_different_experts_are_not_verified_as_one(touches_all):
    class Mixture(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = torch.nn.ParameterList(torch.rand(8, 8) for _ in range(2))

        def forward(self, x, chosen):
            unused = sum(0 * expert.sum() for expert in self.experts) if touches_all else 0
            return x @ self.experts[chosen] + unused

    def program(rank):
        fully_shard(Mixture(), mesh=DeviceMesh("cpu", [0, 1]))(ones(8), rank).sum().backward()

    findings = run_job(program)[0].findings
    assert [finding.kind for finding in findings] == ["label_mismatch"] * (not touches_all)
    for finding in findings:
        assert_row(finding.detail, "gradients of experts.0", "rank 1", "gradients of experts.1")


def test_a_mismatch_that_aborts_the_stores_host_before_the_audit_has_begun_is_found():
    def program(rank, start):
        def lose_the_store(*_):
            await_condition(lambda: any(file.has_died for file in local_files.all_files()))
            raise ConnectionResetError

        if rank == 1:
            Roster.receive = lose_the_store
        start()
        size = 400 if rank else 4
        with contextlib.suppress(RuntimeError):
            dist.all_gather([ones(size), ones(size)], ones(size))

    assert run_job(program, init=False, dying=(0,))[1].kinds == ["call_mismatch"]


@pytest.mark.parametrize("final_size", [4, 400])
def test_an_evaluation_whose_final_gather_meets_a_batchs(final_size, tmp_path):
    def program(rank):
        for _ in range(3 - rank):
            dist.all_gather([ones(4), ones(4)], ones(4))  # Per batch.
        dist.all_gather([ones(final_size), ones(final_size)], ones(final_size))  # Final.

    run_job(program, env={"RANKGUARD_REPORT": str(tmp_path), "TMPDIR": str(tmp_path)}, dying=(0, 1))
    status, report = report_on(tmp_path)
    # If rank 0's tag gets out before gloo aborts it, rank 1 also finds that its shape differs.
    found = [finding for finding in report["findings"] if finding["kind"] != "shape_mismatch"]
    kinds = {finding["kind"] for finding in found}
    assert (status, kinds) == (1, {"hang" if final_size == 4 else "call_mismatch"})
    assert_row(found[0]["detail"], "rank 0", line_of(program, "Per batch"))
    assert_row(found[0]["detail"], "rank 1", line_of(program, "Final"))


def test_the_summary_and_the_report_count_pairs_and_those_alone_are_a_pass(tmp_path):
    def program(rank):
        for _ in range(3):
            dist.all_reduce(ones(1))

    ranks = run_job(program, env={"RANKGUARD_REPORT": str(tmp_path)})
    assert ranks[0].stderr.endswith("The ranks agreed on 3 collectives\n")
    status, report = report_on(tmp_path, "--strict")
    assert (status, report["paired"], report["unpaired"], report["verified"]) == (0, 6, {}, 0)
    [place] = report["pairing"]
    assert (place["op"], place["source"]) == ("all_reduce", "dist.all_reduce(ones(1))")


@pytest.mark.parametrize("unguarded", range(3))
def test_beside_an_unguarded_rank_nothing_is_paired_and_one_rank_says_so(unguarded, tmp_path):
    def program(rank):
        for _ in range(3):
            dist.all_reduce(ones(1))
        # If the store or the collector left first, a slower rank would count a skip for that.
        await_condition(lambda: rank == unguarded or rankguard.findings())
        (tmp_path / str(rank)).touch()
        await_condition(lambda: len(list(tmp_path.iterdir())) == 3)

    ranks = run_job(program, 3, unguarded=(unguarded,))
    del ranks[unguarded]
    assert [rank.kinds for rank in ranks] == [["guard_inactive"]] * 2
    assert pairing_of(ranks) == [(0, {"guard inactive": 3})] * 2
    assert log_of(ranks).count("guard_inactive in") == 1


def test_a_call_on_the_raw_backend_keeps_its_number_and_is_not_claimed():
    def program(rank):
        raw = dist.group.WORLD._get_backend(torch.device("cpu"))
        (raw if rank else dist.group.WORLD).allreduce([ones(1)]).wait()
        dist.barrier()

    ranks = run_job(program)
    assert_clean(ranks)
    assert pairing_of(ranks) == [
        (1, {"a rank could not describe its call": 1}),
        (1, {"group bypasses the dispatcher": 1}),
    ]


def test_ranks_that_enable_the_guard_at_different_calls_get_no_finding():
    def program(rank):
        for size in range(1, 6):
            if size == 2 + rank:
                rankguard.enable()
            dist.all_reduce(ones(size))

    ranks = run_job(program, unguarded=(0, 1))
    assert [(rank.stats.paired, set(rank.kinds) - {"guard_inactive"}) for rank in ranks] == [
        (0, set())
    ] * 2


def test_a_call_in_a_window_is_paired_with_one_made_singly_and_an_estimate_takes_no_number():
    def program(rank):
        if rank:  # Gloo has no windows, so the hooks go around stand-ins for NCCL's methods.
            windows._opening(lambda: None)()
        dist.all_reduce(ones(1))
        windows._closing(lambda: None, lambda work: None)()
        windows._opening(lambda: None, estimates=True)()
        with rankguard.label(rank):
            dist.all_reduce(ones(1))
        windows._closing(lambda: None, lambda work: None)()

    ranks = run_job(program, env=ACCELERATOR_PATH)
    assert_clean(ranks)
    assert pairing_of(ranks) == [(1, {"inside a coalescing window": 1})] * 2


@pytest.mark.parametrize("slow", [0, 1])
def test_ranks_that_switch_off_after_the_same_call_do_not_miss_each_others_guard(slow):
    def program(rank):
        dist.barrier()
        time.sleep(3.5 * (rank == slow))  # Longer than a rank waits when it leaves.
        work = dist.all_reduce(ones(1), async_op=True)
        rankguard.disable()
        work.wait()

    ranks = run_job(program)
    assert [rank.findings for rank in ranks] == [[], []]
    assert ranks[slow].stats.paired + sum(ranks[slow].stats.unpaired.values()) == 2


@pytest.mark.parametrize("early", [0, 1])
def test_a_rank_that_switches_off_one_call_early_is_missed_at_that_call(early):
    def program(rank):
        dist.barrier()
        time.sleep(3.5 * (rank != early))
        work = dist.all_reduce(ones(1), async_op=True)
        if rank == early:
            rankguard.disable()
        work.wait()
        dist.broadcast(ones(1), 0)
        rankguard.flush()
        dist.barrier()  # With no guard, rank 0 would take the store away at once.

    (finding,) = run_job(program)[1 - early].findings
    assert (finding.kind, finding.op) == ("guard_inactive", "broadcast")


def test_findings_of_all_checks_share_one_number():
    def program(rank):
        dist.all_reduce(torch.ones(2, dtype=torch.int32 if rank else torch.float32))
        for _ in range(5):
            dist.all_reduce(torch.ones(1))
        dist.all_gather([torch.zeros(1)] * 2, torch.full((1,), float(rank)))

    found = {finding.kind: finding.sequence for finding in run_job(program)[0].findings}
    assert found == {"dtype_mismatch": 1, "aliased_output": 7}


def test_a_mismatch_names_no_culprit_while_an_absent_rank_could_turn_the_majority():
    def program(rank):
        rankguard.on_finding(lambda finding: print("culprits", finding.culprits, flush=True))
        time.sleep(600 * (rank == 3))
        dist.barrier() if rank == 2 else dist.all_reduce(ones(2))

    ranks = run_job(program, 4, env={"RANKGUARD_STALL": "1"}, until="call_mismatch", linger=1)
    assert_row(log_of(ranks), "rank 3", "not there yet")
    assert set("".join(rank.stdout for rank in ranks).splitlines()) == {"culprits ()"}
