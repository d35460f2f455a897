"""Loops and all-reduces in different orders, and the correct programs that look most like them."""

import enum
import gc
import random
import sys
import time
import types
from collections import Counter, defaultdict

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch.distributed.algorithms import Join
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.parallel import DistributedDataParallel

import rankguard
from tests.deep import Cases, assert_each_finds, assert_none_finds, findings_by_case
from tests.jobs import (
    ACCELERATOR_PATH,
    DEEP,
    RAISE,
    assert_clean,
    assert_row,
    line_of,
    log_of,
    run_job,
)

NAMES = ["errors", "tokens", "seconds"]
Split = enum.Enum("Split", "TRAIN TEST")


def names_of(rank, names=NAMES):
    return names[rank:] + names[:rank]


def metrics_of(rank, names=NAMES):
    return {name: torch.rand(2) for name in names_of(rank, names)}


def total(value=None):
    dist.all_reduce(result := torch.rand(2) if value is None else value.clone())
    return result


def gathered(value):
    dist.all_gather(slots := [torch.empty_like(value) for _ in range(dist.get_world_size())], value)
    return slots


disordered, ordered = Cases(), Cases()


@disordered
def over_a_dict(rank):
    metrics = metrics_of(rank)
    for name in metrics:
        gathered(metrics[name])


@disordered
def over_its_items(rank):
    for _name, value in metrics_of(rank).items():
        dist.all_reduce(value)


@disordered
def over_whole_items(rank):
    for item in list(metrics_of(rank).items()):
        total(item[1])


@disordered
def over_its_values(rank):
    metrics = metrics_of(rank)
    for value in metrics.values():
        total(value)


@disordered
def in_a_comprehension(rank):
    return {name: total(value) for name, value in metrics_of(rank).items()}


@disordered
def in_a_generator(rank):
    metrics = metrics_of(rank)
    return tuple(total(metrics[name]) for name in metrics)


@disordered
def counted_and_zipped(rank):
    owner = types.SimpleNamespace(splits={"test": metrics_of(rank)})
    for _index, (_weight, _name) in enumerate(zip([1, 2, 3], owner.splits["test"], strict=True)):
        total()


@disordered
def over_a_set(rank):
    for _number in set(names_of(rank, [0, 8, 16])):  # They collide, so the first keeps its place.
        total()


@disordered
def over_a_list_that_indexes_a_dict(rank):
    metrics = metrics_of(0)
    for name in names_of(rank):
        dist.all_reduce(metrics[name])


@disordered
def over_a_list_with_results_kept_by_key(rank):
    merged = {}
    for name in names_of(rank):
        value = torch.tensor([len(name) + rank])
        dist.all_reduce(value)
        merged[name] = value.item()


@disordered
def over_a_list_of_pairs(rank):
    pairs = list(metrics_of(rank).items())
    for _name, value in pairs:
        dist.broadcast(value, 0)


@disordered
def sorted_by_each_ranks_own_counts(rank):
    counts = Counter({"a": rank, "b": 0.5})
    for _name in sorted(counts, key=counts.get):
        total()


@disordered
def over_parameters_that_were_added_in_another_order(rank):
    heads = torch.nn.ModuleDict((n, torch.nn.Linear(2, 1, bias=False)) for n in names_of(rank))
    for _name, parameter in heads.named_parameters():
        dist.all_reduce(parameter.data)


@disordered
def with_other_kinds_of_key(rank):
    for _key in dict(metrics_of(rank, [(Split.TRAIN, 1), (Split.TEST, 1)])):
        total()


@disordered
def several_calls_for_each_key_inside_other_loops(rank):
    for _epoch in range(2):
        metrics = defaultdict(int, metrics_of(rank))
        for name in metrics:
            for _ in range(len(name) // 3):
                total()


@disordered
def objects_launched_without_waiting(rank):
    for name in metrics_of(rank, ["ab", "cd"]).keys():  # noqa: SIM118
        dist.all_gather_object([None] * dist.get_world_size(), name)
    works = [dist.all_reduce(value, async_op=True) for _, value in metrics_of(rank).items()]
    [work.wait() for work in works]


@disordered
def functional(rank):
    for _name, value in metrics_of(rank).items():
        funcol.all_reduce(value, "max", dist.group.WORLD).wait()


@disordered
def in_a_function_that_calls_eval_and_vars(rank):
    torch.nn.Identity().eval()
    metrics = types.SimpleNamespace(**metrics_of(rank))
    for _name, value in vars(metrics).items():
        total(value)


@disordered
def by_recursion(rank):
    def visit(tree):
        for _name, branch in tree.items():
            visit(branch) if isinstance(branch, dict) else total(branch)

    visit({split: metrics_of(0) for split in names_of(rank)})


@ordered
def over_sorted_keys(rank):
    metrics = metrics_of(rank)
    for name in sorted(metrics):
        dist.all_reduce(metrics[name])


@ordered
def over_files_of_its_own(rank):
    for _file in {f"part-{rank}-{n}": n for n in range(3)}:
        total()


@ordered
def over_keys_that_only_overlap(rank):
    for _file in dict.fromkeys(range(rank, rank + 4)):
        total()


@ordered
def over_files_that_change_hands_each_epoch(rank):
    for epoch in range(4):
        for _file in {f"part-{(rank + epoch) % 2}": 0}:
            total()


@ordered
def over_files_that_change_hands_in_a_helper(rank):
    def evaluate(files):
        for _file in files:
            total()

    step = 0
    while step < 4:
        evaluate({(rank + step) % 2})
        step += 1
    evaluate({rank})
    evaluate({1 - rank})


@ordered
def over_its_share_of_one_dict(rank):
    for index, _name in enumerate(dict.fromkeys("abcd")):
        if index % 2 == rank:
            total()


@ordered
def over_shuffled_batches(rank):
    batches, running = {index: torch.rand(2) for index in range(6)}, 0
    order = random.Random(rank).sample(range(6), 6)
    for index in order:
        running += total(batches[index])


@ordered
def round_a_ring(rank):
    blocks = [torch.rand(2), torch.rand(2)]
    for source in [(rank + step) % 2 for step in range(2)]:
        blocks[source] += 1
        total()


@ordered
def blocks_that_go_round_a_ring(rank):
    blocks, block = {}, torch.rand(2)
    for source in (1 - rank, rank):
        block = funcol.permute_tensor(block, [1, 0], dist.group.WORLD) + 0
        blocks[source] = block


@ordered
def training_on_a_dict_of_tasks(rank):
    model = torch.nn.Linear(2, 1)
    for _task, batch in metrics_of(rank).items():
        model(batch).backward()
        total(model.weight.grad)


@ordered
def training_on_shuffled_files(rank):
    def train(model):
        (loss := model(torch.rand(2))).backward()
        total(model.weight.grad)
        return loss.item()

    model, losses = torch.nn.Linear(2, 1), {}
    for file in names_of(rank):
        losses[file] = train(model)


@ordered
def ddp_on_tasks_in_any_order(rank):
    model = DistributedDataParallel(torch.nn.BatchNorm1d(2))
    for _task in dict(metrics_of(rank)):
        model(torch.rand(3, 2)).sum().backward()


@ordered
def the_collective_follows_the_loop(rank):
    for _name in dict(metrics_of(rank)):
        pass
    else:
        total(), total()


@ordered
def a_function_is_defined_in_the_loop(rank):
    calls = []
    for name in dict(metrics_of(rank)):

        def call(name=name):
            total()

        calls.append(call)
    for index in range(3):
        calls[index]()


@ordered
def only_barriers_and_messages(rank):
    for name in dict(metrics_of(rank)):
        dist.barrier()
        sending = dist.isend(torch.tensor([float(len(name))]), 1 - rank)
        dist.recv(torch.ones(1), 1 - rank)
        sending.wait()


@ordered
def each_key_has_a_group(rank):
    groups = {name: dist.new_group() for name in NAMES}
    mine = {name: groups[name] for name in names_of(rank)}
    works = [dist.all_reduce(torch.rand(2), group=g, async_op=True) for _, g in mine.items()]
    [work.wait() for work in works]


@ordered
def with_keys_that_would_run_the_programs_code(rank):
    class Loud:
        def __repr__(self):
            raise AssertionError

        @property
        def metrics(self):
            reads.append(None)
            return dict.fromkeys([Loud(), Loud()])

    reads, loud = [], Loud()
    for _key in loud.metrics:
        total()
    assert len(reads) == 1


@ordered
def without_source(rank):
    exec("for name in metrics: total()", {"metrics": metrics_of(0), "total": total})


@pytest.mark.parametrize(("size", "env"), [(2, {}), (3, RAISE | ACCELERATOR_PATH)])
def test_each_loop_in_another_order_is_a_warning(size, env):
    found = findings_by_case(disordered, size, env)
    assert_each_finds("label_mismatch", {name: ranks[:2] for name, ranks in found.items()})
    assert {f.severity for ranks in found.values() for f in ranks[0]} == {"warning"}


def test_correct_loops_have_no_finding():
    assert_none_finds(findings_by_case(ordered))


def test_the_message_names_the_loop_and_each_ranks_keys_and_one_rank_logs_it():
    log = log_of(run_job(lambda rank: over_a_dict(rank // 2), 3, env=DEEP))
    assert log.count("label_mismatch in") == 1
    assert_row(log, line_of(over_a_dict, "for name"), "for name in metrics:")
    assert_row(log, "ranks 0-1", "'errors', 'tokens', 'seconds'")
    assert_row(log, "rank 2", "'tokens', 'seconds', 'errors'")


def test_a_loop_that_is_labelled_has_the_labels_error_alone():
    def program(rank):
        for name in dict(metrics_of(rank)):
            with rankguard.label(name):
                total()

    assert {f.severity for f in run_job(program, env=DEEP)[0].findings} == {"error"}


def test_a_loop_at_the_top_of_a_module_is_read(tmp_path):
    (path := tmp_path / "top.py").write_text("[total() for name in metrics]\nprint(*dir())\n")

    def program(rank):
        names = {"metrics": metrics_of(rank), "total": total}
        exec(compile(path.read_text(), str(path), "exec"), names)

    rank = run_job(program, env=DEEP)[0]
    assert (set(rank.kinds), rank.stdout) == ({"label_mismatch"}, "__builtins__ metrics total\n")


@pytest.mark.parametrize("deep", [(0,), (1,), (0, 2), (1, 2)])
def test_ranks_that_are_not_in_deep_mode_cost_only_their_own_evidence(deep):
    ranks = run_job(over_a_dict, 3, env=lambda rank: DEEP if rank in deep else {})
    found = tuple(number for number, rank in enumerate(ranks) if rank.findings)
    assert found == (deep if len(deep) > 1 else ())


def test_reading_a_frame_keeps_none_of_its_tensors_alive():
    def program(rank):
        gc.disable()
        for _name in dict(metrics_of(0)):
            activations = torch.ones(1000)
            storage = StorageWeakRef(activations.untyped_storage())
            total()
            del activations
            assert storage.expired()

    assert_clean(run_job(program, env=DEEP))


def test_reading_a_frame_changes_neither_its_locals_nor_what_a_debugger_sees():
    def with_locals():
        arguments = locals()
        for _name in dict(metrics_of(0)):
            total()
        return list(arguments)

    def traced():
        kept = 1
        for _name in dict(metrics_of(0)):
            total()
        return kept

    def trace(frame, event, argument):
        return trace if frame.f_code is traced.__code__ and frame.f_locals is not None else None

    def program(rank):
        sys.settrace(trace)
        return traced(), sys.settrace(None), with_locals()

    assert run_job(program, env=DEEP)[0].value == (1, None, [])


crossed, uncrossed = Cases(), Cases()


def losses():
    dist.all_reduce(torch.rand(2))


def counts():
    dist.all_reduce(torch.rand(2), async_op=True).wait()


@crossed
def steps_in_opposite_orders(rank):
    for step in (losses, counts) if rank else (counts, losses):
        step()


@crossed
def branches_that_list_them_in_opposite_orders(rank):
    if rank:
        losses()
        counts()
    else:
        counts()
        losses()


@crossed
def one_rank_makes_a_call_early(rank):
    if rank == 1:
        counts()
    losses()
    if rank != 1:
        counts()


@crossed
def through_one_helper(rank):
    def labels():
        return total()

    def guesses():
        return total()

    return [step() for step in names_of(rank % 2, [labels, guesses])]


@crossed
def hooks_that_fire_in_opposite_orders(rank):
    first, second = (torch.ones(2, requires_grad=True) for _ in "ab")
    first.register_hook(lambda gradient: losses())
    second.register_hook(lambda gradient: counts())
    for leaf in (first, second) if rank else (second, first):
        leaf.sum().backward()


@uncrossed
def a_branch_for_rank_0(rank):
    for _ in range(3):
        if rank == 0:
            losses()
        else:
            counts()


@uncrossed
def zeros_from_whichever_rank_has_nothing(rank):
    for step in range(4):
        if step % 2 == rank:
            dist.all_reduce(torch.rand(2))
        else:
            dist.all_reduce(torch.zeros(2))


@uncrossed
def the_same_through_helpers_and_an_early_return(rank):
    def step(has_data):
        if not has_data:
            return losses()
        return total()

    step(rank == 0)
    step(rank == 1)


@uncrossed
def the_same_in_one_expression(rank):
    for step in range(4):
        losses() if step % 2 == rank else counts()


@uncrossed
def the_same_after_an_error(rank):
    for step in range(4):
        try:
            assert step % 2 == rank
            losses()
        except AssertionError:
            counts()


@uncrossed
def the_rank_that_runs_out_of_batches_says_so(rank):
    for epoch in range(4):
        for _ in range(2 + (rank + epoch) % 2):
            dist.all_reduce(done := torch.zeros(1))
            if done:
                break
        else:
            dist.all_reduce(torch.ones(1))


@uncrossed
def three_roles_in_turn(rank):
    for step in range(6):
        match (step + rank) % 3:
            case 0:
                losses()
            case 1:
                counts()
            case _:
                total()


@uncrossed
def broadcasts_and_barriers(rank):
    def sends():
        dist.broadcast(torch.rand(2), root)
        dist.barrier()

    def receives():
        dist.broadcast(torch.rand(2), root)
        dist.barrier()

    for root in (0, 1):
        {True: sends, False: receives}[rank == root]()


@uncrossed
def ranks_that_join_in_turn(rank):
    model = DistributedDataParallel(torch.nn.Linear(2, 1))
    for epoch in range(4):
        with Join([model]):
            for _ in range(1 + (rank + epoch) % 2):
                model(torch.rand(2)).backward()


def test_each_crossing_of_all_reduces_is_found():
    assert_each_finds("crossed_calls", findings_by_case(crossed, 3))


def test_a_crossing_shows_both_lines_and_needs_deep_mode():
    [finding] = run_job(steps_in_opposite_orders, env=DEEP)[0].findings
    assert_row(finding.detail, line_of(counts, "all_reduce"), line_of(losses, "all_reduce"))
    assert_clean(run_job(steps_in_opposite_orders))


@pytest.mark.parametrize("size", [2, 3])
def test_all_reduces_from_different_lines_are_no_crossing(size):
    assert_none_finds(findings_by_case(uncrossed, size))


@pytest.mark.parametrize("late", [0, 1])  # One of them collects the evidence.
def test_a_crossing_is_found_though_one_guard_starts_late(late):
    def program(rank):
        rankguard.disable()
        time.sleep(3.5 * (rank == late))
        rankguard.enable()
        steps_in_opposite_orders(rank)

    for rank in run_job(program, env=DEEP):
        assert [finding.kind for finding in rank.findings] == ["crossed_calls"]
