"""Ranks on the same batch, an epoch that is never set, and a batch that one rank skips."""

import contextlib
from collections import UserDict

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset, random_split

from tests.jobs import PATHS, assert_clean, line_of, log_of, needs_fsdp, run_job
from tests.training import (
    PLANTED,
    Net,
    batch,
    ddp,
    fsdp1,
    fsdp2,
    loss_of,
    one_batch,
    sgd,
    steps_of,
    the_finding,
    train,
)


def dataset(length=64):
    return TensorDataset(torch.randn(length, 8, generator=torch.Generator().manual_seed(0)))


def epoch_over(loader, model, optimizer):
    for (x,) in loader:
        loss_of(model(x)).backward()
        optimizer.step(), optimizer.zero_grad()


@pytest.mark.parametrize("env", PATHS)
@pytest.mark.parametrize(
    "wrap", [DDP, *(pytest.param(w, marks=needs_fsdp) for w in (fsdp2, fsdp1))]
)
@pytest.mark.thinned("env", every=3)
def test_ranks_on_the_same_batches(wrap, env):
    finding = the_finding("same_batch", lambda _: train(wrap(Net()), None, 5, one_batch), env=env)
    assert finding.detail == "ranks 0-1 trained on the same batches in 4 steps in a row"
    assert (finding.severity, finding.step) == ("warning", 0)
    assert finding.site.endswith(line_of(steps_of, "model(data(step))"))


@pytest.mark.parametrize("start", range(PLANTED, PLANTED + 16, 3))
@pytest.mark.thinned("start", every=2)
def test_batches_that_become_the_same_late_are_found_within_32_steps(start):
    def program(rank):
        train(ddp(), None, start + 32, lambda step: batch(step, rank * (step < start)))

    assert start <= the_finding("same_batch", program).step <= start + 24


def test_the_same_batches_under_dropout_that_differs():
    def program(rank):
        model = ddp(dropout=0.5)
        torch.manual_seed(rank)
        train(model, None, 8, one_batch)

    the_finding("same_batch", program)


def test_the_same_tokens_in_a_large_embedding():
    def program(rank):
        torch.manual_seed(0)
        model = DDP(torch.nn.Embedding(5000, 8))
        train(model, None, 6, lambda step: torch.tensor([step, 77]))

    the_finding("same_batch", program)


def test_the_same_batches_beside_an_argument_that_names_the_rank():
    class Placed(Net):
        def forward(self, x, device):
            return super().forward(x)

    def program(rank):
        model = DDP(Placed())
        train(lambda x: model(x, f"cuda:{rank}"), sgd(model), 6, one_batch)

    the_finding("same_batch", program)


def test_data_that_is_sharded_by_the_local_rank():
    def program(rank):
        train(ddp(), None, 8, lambda step: batch(step, rank % 2))

    detail = the_finding("same_batch", program, 4).detail
    assert detail == "ranks 0,2 trained on the same batches in 4 steps in a row. So did ranks 1,3"


@needs_fsdp
def test_hybrid_sharding_whose_replicas_get_the_same_batches():
    def program(rank):
        train(fsdp2(Net(), (2, 2)), None, 8, lambda step: batch(step, rank % 2))

    the_finding("same_batch", program, 4)


@pytest.mark.parametrize("env", PATHS)
def test_the_same_batches_in_a_mapping_with_slices_and_accumulation(env):
    class Mapped(Net):
        def forward(self, *, inputs, texts):
            return super().forward(inputs["x"][:, 1:].float())

    def program(rank):
        optimizer = sgd(model := DDP(Mapped()))
        for step in range(16):
            tokens = torch.randint(9, (4, 10), generator=torch.Generator().manual_seed(step))
            with model.no_sync() if step % 3 < 2 else contextlib.nullcontext():
                loss_of(model(inputs=UserDict(x=tokens[:, :-1]), texts=["a", None])).backward()
            optimizer.step() if step % 3 == 2 else None

    the_finding("same_batch", program, env=env)


def test_a_loop_that_updates_its_weights_itself_has_its_batches_compared():
    def program(rank):
        model = ddp()
        for step in range(6):
            loss_of(model(one_batch(step))).backward()

    ranks = run_job(program)
    assert (ranks[0].kinds, ranks[0].findings[0].step) == (["same_batch"], None)
    assert "Weights were not compared: no step of a torch optimizer was seen" in ranks[0].stderr


@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_an_epoch_that_is_never_set(workers):
    def program(rank):
        loader = DataLoader(data := dataset(), 4, sampler=DistributedSampler(data), **workers)
        optimizer = sgd(model := ddp())
        for _ in range(2):
            epoch_over(loader, model, optimizer)

    finding = the_finding("epoch_not_set", program)
    assert finding.site.endswith(line_of(epoch_over, "in loader"))
    assert (finding.severity, finding.step) == ("warning", 9)


def test_a_new_sampler_for_each_epoch_that_is_never_told_it():
    def program(rank):
        data, optimizer = dataset(), sgd(model := ddp())
        for _ in range(2):
            epoch_over(DataLoader(data, 4, sampler=DistributedSampler(data)), model, optimizer)

    the_finding("epoch_not_set", program)


def test_an_epoch_that_only_rank_0_sets():
    def program(rank):
        loader = DataLoader(data := dataset(), 4, sampler=DistributedSampler(data))
        optimizer = sgd(model := ddp())
        for epoch in range(2):
            loader.sampler.set_epoch(epoch) if rank == 0 else None
            epoch_over(loader, model, optimizer)

    ranks = run_job(program)
    assert [rank.kinds for rank in ranks] == [[], ["epoch_not_set"]]
    assert log_of(ranks).count("epoch_not_set in") == 1


class CountsItsEpochs(DistributedSampler):
    def __iter__(self):
        self.epoch += 1
        return super().__iter__()


def test_passes_that_rightly_repeat_an_order():
    def program(rank):
        optimizer = sgd(model := ddp())
        samplers = (
            DistributedSampler(dataset()),
            DistributedSampler(dataset()),
            DistributedSampler(dataset(), shuffle=False),
            CountsItsEpochs(dataset()),
        )
        told, validation, unshuffled, counting = (
            DataLoader(each.dataset, 4, sampler=each) for each in samplers
        )
        next(iter(told))  # A look at one batch,
        epoch_over(zip([x for (x,) in told], strict=True), model, optimizer)  # a cached pass,
        epoch_over(
            (x for x, _ in zip(told, range(3), strict=False)), model, optimizer
        )  # a warm-up.
        for epoch in range(4):
            told.sampler.set_epoch(epoch)
            for (x,) in told:
                epoch_over([[x]], model, optimizer)
                with torch.no_grad():
                    [model(each) for (each,) in validation]
            epoch_over(unshuffled, model, optimizer), epoch_over(counting, model, optimizer)

    assert_clean(run_job(program))


def test_passes_with_gradients_that_are_no_second_epoch_of_one_model():
    def program(rank):
        models = ddp(), ddp()
        optimizers = [sgd(model) for model in models]
        samplers = [DistributedSampler(dataset()) for _ in range(3)]
        told, late, never = (DataLoader(each.dataset, 4, sampler=each) for each in samplers)
        for epoch in range(3):
            told.sampler.set_epoch(epoch)
            for model, optimizer in zip(models, optimizers, strict=True):
                epoch_over(told, model, optimizer)
            batches = iter(late)
            late.sampler.set_epoch(epoch)  # The sampler has not yet been asked.
            epoch_over(batches, model, optimizer)
            for (x,) in never:  # Validation that needs the input's gradient,
                torch.autograd.grad(model.module(x.requires_grad_()).sum(), x)
            for (x,) in never:  # and one step on the whole dataset.
                loss_of(model(x)).backward()
            optimizer.step(), optimizer.zero_grad()

    assert_clean(run_job(program))


def skipping(skips, epochs=1):
    """`skips` has each rank's skipped batches."""

    def program(rank):
        loader, optimizer = DataLoader(torch.randn(80, 8) + rank, 4), sgd(model := ddp())
        for epoch in range(epochs):
            for index, x in enumerate(loader):
                if 20 * epoch + index not in skips[rank]:
                    epoch_over([[x]], model, optimizer)
            if rank == 0:
                list(DataLoader(torch.randn(8, 8), 4))

    return program


@pytest.mark.parametrize(
    ("skips", "epochs", "said"),
    [
        ([[], [7]], 1, "batch 7 of their loaders"),
        ([[0], []], 1, "batch 0 of their loaders"),
        ([[3], [5, 12]], 1, "batch 12 of their loaders"),
        ([[], [19]], 2, "batch 19 of their loaders"),
    ],
    ids=["one", "the first", "after two that cancel", "an epoch's last"],
)
def test_a_mismatch_says_at_which_batch_the_ranks_parted(skips, epochs, said):
    def program(rank):
        skipping(skips, epochs)(rank)
        dist.barrier()

    log = log_of(run_job(program, until="call_mismatch"))
    assert f"the ranks parted at {said}" in log, log
    if skips[1] == [7]:
        assert "step 7 averaged batch 7 of rank 0 with batch 8 of rank 1" in log


def test_a_hang_behind_a_rank_that_has_left_says_at_which_batch_the_ranks_parted():
    def program(rank):
        try:
            skipping([[], [7]])(rank)
        finally:
            dist.destroy_process_group()

    log = log_of(run_job(program, dying=[0]))
    assert ("rankguard: hang" in log, "the ranks parted at batch 7 " in log) == (True, True), log


def test_ranks_that_skip_equally_many_batches_get_no_finding():
    assert_clean(run_job(skipping([[3], [11]])))


def sampling(make):
    def program(rank):
        sampler = make(rank)
        next(iter(DataLoader(sampler.dataset, 4, sampler=sampler)))
        dist.barrier()

    return program


def split(seed):
    return random_split(dataset(), [48, 16], torch.Generator().manual_seed(seed))[0]


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda rank: DistributedSampler(dataset(64 + rank)), "64 items on rank 0; 65 items on"),
        (lambda rank: DistributedSampler(split(rank)), "`Subset`s have different indices"),
        (
            lambda rank: DistributedSampler(Subset(split(rank), torch.arange(40))),
            "`Subset`s have different indices",
        ),
        (lambda rank: DistributedSampler(dataset(), seed=rank), "seeds: 0 on rank 0; 1 on rank 1"),
    ],
    ids=["lengths", "a split", "a nested split", "seeds"],
)
def test_datasets_that_differ_are_found_by_default(make, said):
    assert said in the_finding("dataset_mismatch", sampling(make)).detail


class Unreadable(torch.utils.data.Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        raise SystemExit("an item was read")


@pytest.mark.parametrize(
    "make",
    [
        lambda rank: DistributedSampler(Subset(Unreadable(), range(0, 64, 2))),
        lambda rank: DistributedSampler(split(0), seed=5),
        lambda rank: DistributedSampler(dataset(), shuffle=False, seed=rank),
        lambda rank: CountsItsEpochs(dataset(), seed=rank),
    ],
    ids=["no item is read", "one split", "a seed that is not used", "a subclass's seed"],
)
def test_datasets_that_agree(make):
    def program(rank):
        list(make(rank))
        dist.barrier()

    ranks = run_job(program)
    assert_clean(ranks)
    assert ranks[0].stats.compared == {"datasets": 1}
