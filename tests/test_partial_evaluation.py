"""Scores from one shard, and the passes without gradients that rightly stay on their rank."""

import contextlib
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import rankguard
from rankguard._model import reasons
from tests import routes
from tests.deep import Cases, assert_each_finds, assert_none_finds, findings_by_case
from tests.jobs import DEEP, line_of, log_of, run_job

partial, on_rank_0, on_rank_1, sound = Cases(), Cases(), Cases(), Cases()


def rows(count):
    return TensorDataset(torch.randn(count, 4, generator=torch.Generator().manual_seed(count)))


def sharded(data, **options):
    return DataLoader(data, 4, sampler=DistributedSampler(data, shuffle=False), **options)


def train(between_epochs, before_each_pass=lambda: None):
    """`between_epochs` takes the model. It may return the loader of the next epoch."""
    model = DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
    optimizer, loader = torch.optim.SGD(model.parameters(), lr=0.1), sharded(rows(32))
    for _ in range(3):
        model.train()
        for (x,) in loader:
            before_each_pass()
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        if isinstance(result := between_epochs(model), DataLoader):
            loader = result


def score(model, loader=None):
    with torch.no_grad():
        return sum(model(x).sum() for (x,) in loader or sharded(rows(40)))


@partial
def is_never_combined(rank):
    train(score)


@partial
def has_no_grad_inside_its_loop(rank):
    def evaluate(model):
        model.eval()
        for (x,) in sharded(rows(40), num_workers=1):
            with torch.inference_mode():
                model(x)

    train(evaluate)


@partial
def is_followed_by_a_barrier_and_by_the_counts_of_training(rank):
    train(lambda model: (score(model), dist.barrier()), lambda: dist.all_reduce(torch.ones(1)))


@partial
def has_one_batch_for_each_rank(rank):
    train(lambda model: score(model, sharded(rows(8))))


@on_rank_0
def only_rank_0_evaluates(rank):
    train(lambda model: rank == 0 and score(model.module))


@on_rank_1
def rank_0_broadcasts_its_own_score(rank):
    train(lambda model: dist.broadcast(score(model), 0))


@on_rank_1
def rank_0_saves_the_best_checkpoint(rank):
    with tempfile.TemporaryDirectory() as folder:
        train(lambda model: (score(model), rank or torch.save({}, f"{folder}/best.pt")))


@sound
def is_all_reduced(rank):
    train(lambda model: dist.all_reduce(score(model)))


@sound
def is_gathered_at_each_batch(rank):
    train(lambda model: score(lambda x: torch.stack(routes.flat(model(x)))))


@sound
def is_gathered_as_objects(rank):
    train(lambda model: dist.all_gather_object([None] * 2, score(model).item()))


@sound
def is_gathered_by_rankguard(rank):
    train(lambda model: rankguard.gather_with_rank(score(model)))


@sound
def is_sent_to_rank_0(rank):
    train(lambda model: dist.send(score(model), 0) if rank else dist.recv(score(model), 1))


@sound
def is_reduced_once_the_next_batch_is_drawn(rank):
    scores = []
    train(lambda m: scores.append(score(m)), lambda: scores and dist.all_reduce(scores.pop()))


@sound
def is_merged_through_files(rank):
    with tempfile.TemporaryDirectory() as folder:
        train(lambda model: (Path(folder, "part").write_text(str(score(model))), dist.barrier()))


@sound
def each_rank_evaluates_the_whole_set(rank):
    whole = DistributedSampler(data := rows(40), num_replicas=1, rank=0)
    train(lambda m: [score(m, DataLoader(data, 4, sampler=each)) for each in (None, whole)])


@sound
def only_infers(rank):
    model = DistributedDataParallel(nn.Linear(4, 4)).eval()
    for _ in range(3):
        score(model)


@sound
def extracts_features_before_it_trains(rank):
    score(nn.Linear(4, 4))
    train(lambda model: None)


@sound
def updates_its_batch_norms_on_the_training_set(rank):
    train(lambda model: score(model, sharded(rows(32))))


@sound
def updates_its_batch_norms_by_torchs_function(rank):
    train(lambda model: torch.optim.swa_utils.update_bn(sharded(rows(40)), model))


@sound
def labels_its_own_shard_and_trains_on_that(rank):
    def label(model):
        with torch.no_grad():
            labelled = torch.cat([model(x) for (x,) in sharded(rows(40))])
        return DataLoader(TensorDataset(labelled), 4)

    train(label)


@sound
def looks_at_one_batch(rank):
    def look(model):
        with torch.no_grad():
            model(*next(iter(sharded(rows(40)))))

    train(look)


@sound
def trains_on_rollouts_from_its_own_prompts(rank):
    model = DistributedDataParallel(nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        with torch.no_grad():
            rollouts = [model(x) for (x,) in sharded(rows(40))]
        for x in rollouts:
            model(x).mean().backward()
            optimizer.step()


@sound
def trains_in_eval_mode_on_two_sets_with_accumulation(rank):
    model = DistributedDataParallel(nn.Linear(4, 4)).eval()
    loaders = sharded(rows(96)), sharded(rows(104))
    pairs = zip(*loaders, strict=False)
    with contextlib.suppress(StopIteration):
        while True:
            for (x,), (y,) in [next(pairs) for _ in range(4)]:
                model(x + y).mean().backward()


def test_a_score_from_one_shard_is_found_on_the_ranks_whose_result_went_nowhere():
    found = findings_by_case(partial | on_rank_0 | on_rank_1)
    for cases, ranks in ((partial, (0, 1)), (on_rank_0, (0,)), (on_rank_1, (1,))):
        assert_each_finds("partial_evaluation", {name: found[name] for name in cases}, ranks)


def test_results_that_are_combined_or_that_are_no_score_get_no_finding():
    assert_none_finds(findings_by_case(sound))


def test_it_is_one_message_with_the_loops_line_and_the_step_and_only_in_deep_mode():
    ranks = run_job(is_never_combined, 3, env=DEEP)
    finding = ranks[2].findings[0]
    assert (finding.site.endswith(line_of(score, "return sum")), finding.step) == (True, 3)
    assert log_of(ranks).count("covered 1/3 of its 40 items") == 1
    assert [rank.kinds for rank in run_job(is_never_combined)] == [[], []]


def test_each_evaluation_is_counted_as_judged_or_with_a_reason():
    def program(rank):
        is_all_reduced(rank)
        is_merged_through_files(rank)
        rankguard.disable()
        assert type(open) is type(print)

    for rank in run_job(program, env=DEEP):
        skips = rank.stats.not_compared[reasons.MAY_BE_IN_A_FILE]
        assert (rank.stats.compared["evaluations"], skips) == (2, 2)
