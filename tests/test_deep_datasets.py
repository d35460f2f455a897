"""Samplers over datasets that differ, and over datasets that only look as if they did."""

import dataclasses
import multiprocessing
import os
import random
import time
import types
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset

from rankguard._training.data.system_calls import libseccomp
from tests.deep import Cases, assert_each_finds, assert_none_finds, findings_by_case
from tests.jobs import DEEP, line_of, log_of, run_job

pytestmark = pytest.mark.skipif(not libseccomp(), reason="items are read only with libseccomp")
COUNT = 100


class Items:
    def __init__(self, item, count=COUNT):
        self.item, self.count = item, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.item(index)


@dataclasses.dataclass
class Example:
    path: Path
    tokens: list


def shuffled(seed):
    return random.Random(seed).sample(range(COUNT), COUNT)


def image(number):
    return torch.rand(3, generator=torch.Generator().manual_seed(number))


def shard(dataset, *arguments):
    return list(DistributedSampler(dataset, *arguments))


def sharding(item_of):
    """A case whose items are `item_of(rank, index)`."""
    return lambda rank: shard(Items(lambda index: item_of(rank, index)))


DIFFERENT = {
    "names": lambda rank, i: f"scan{shuffled(rank)[i]}",
    "tensors": lambda rank, i: image(shuffled(rank)[i]),
    "arrays in dicts": lambda rank, i: {"pixels": image(shuffled(rank)[i]).numpy(), "none": None},
    "dataclasses": lambda rank, i: Example(Path(str(shuffled(rank)[i])), [1, 2]),
    "with the index": lambda rank, i: (i, image(shuffled(rank)[i])),
    "names within each class": lambda rank, i: (f"{i // 10}/{(i + rank) % 10}", i // 10),
    "with an id": lambda rank, i: (image(shuffled(rank)[i]), torch.tensor([i]), i + 1),
    "objects": lambda rank, i: types.SimpleNamespace(pixels=image(shuffled(rank)[i])),
    "augmented, with labels": lambda rank, i: (torch.rand(3), shuffled(rank)[i] % 10),
    "only on the last rank": lambda rank, i: i * i + (rank == 2),
}
ALIKE = {
    "names": lambda rank, i: f"scan{i}",
    "augmented by torch": lambda rank, i: image(i) + torch.rand(3),
    "flipped at random": lambda rank, i: image(i).flip(0) if random.random() < 0.02 else image(i),
    "augmented by numpy": lambda rank, i: (np.random.rand(2), i % 7),
    "augmented by fresh entropy": lambda rank, i: (np.random.default_rng().random(2), image(i)),
    "with the time": lambda rank, i: {"at": time.time_ns(), "pixels": image(i)},
    "with the rank": lambda rank, i: (image(i % 3), rank, os.getpid()),
    "with noise of each rank's own": lambda rank, i: (image(i + 1000 * rank), f"scan{i}"),
    "with noise of each rank's own, and labels": lambda rank, i: (image(i + 1000 * rank), i % 10),
    "with negatives of its own": lambda rank, i: (i // 5, shuffled(rank)[i]),
    "under a folder of its own": lambda rank, i: (f"/cache{rank}/{i}", image(i)),
    "dicts in other orders": lambda rank, i: dict(
        [("a", i * 2), ("b", {i, 8})][:: 1 - 2 * (rank % 2)]
    ),
    "objects at other addresses": lambda rank, i: (object(), np.array([[i], "a"], dtype=object)),
    "items that cannot be read": lambda rank, i: 1 / 0,
    "items that end the process": lambda rank, i: os.abort(),
}
different = Cases({name: sharding(item_of) for name, item_of in DIFFERENT.items()})
alike = Cases({name: sharding(item_of) for name, item_of in ALIKE.items()})


@different
def one_rank_has_an_item_more(rank):
    shard(Items(lambda index: 1 / 0, COUNT + (rank == 1)))


@different
def a_split_with_each_ranks_own_seed(rank):
    dataset = Subset(TensorDataset(torch.arange(COUNT) * 2), shuffled(rank)[:50])
    next(iter(DataLoader(dataset, sampler=DistributedSampler(dataset))))


@different
def a_sampler_that_iterates_by_itself(rank):
    class Unpadded(DistributedSampler):
        def __iter__(self):
            return iter(range(self.rank, len(self.dataset), self.num_replicas))

    list(Unpadded(shuffled(rank)))


@different
def the_second_of_two_samplers(rank):
    for dataset in (shuffled(0), shuffled(rank)):
        shard(dataset)


def listed(item, **lists):
    """A dataset that keeps lists of names, and whose item comes from the numbers in them."""
    dataset = Items(lambda i: item(*(numbers[i] for numbers in lists.values())))
    vars(dataset).update(
        {name: [f"{name}/{n}" for n in numbers] for name, numbers in lists.items()}
    )
    return dataset


@different
def files_within_each_class(rank):
    order = [i // 10 * 10 + (i + rank) % 10 for i in range(COUNT)]
    shard(listed(lambda number: (torch.rand(3), number // 10), files=order))


@different
def masks_that_are_not_sorted_as_their_images_are(rank):
    shard(listed(lambda *pair: tuple(map(image, pair)), images=range(COUNT), masks=shuffled(rank)))


@different
def files_whose_items_cannot_be_read(rank):
    shard(listed(lambda number: 1 / 0, files=shuffled(rank)))


class Sorting(DistributedSampler):
    def __init__(self, dataset, sorts):
        super().__init__(dataset)
        sorts and dataset.sort()

    def __iter__(self):
        return iter(range(self.rank, len(self.dataset), self.num_replicas))


@different
def a_sampler_with_its_own_start_in_a_loader(rank):
    list(DataLoader(dataset := shuffled(rank), 4, sampler=Sorting(dataset, sorts=False)))


@alike
def a_sampler_that_sorts_once_it_has_been_made(rank):
    list(DataLoader(dataset := shuffled(rank), 4, sampler=Sorting(dataset, sorts=True)))


@alike
def a_listing_that_is_not_the_one_indexed(rank):
    shard(listed(lambda number, _: image(number), files=range(COUNT), found=shuffled(rank)))


@alike
def partners_drawn_from_the_same_files(rank):
    dataset = listed(lambda number: torch.rand(3), files=range(COUNT))
    dataset.partners = random.Random(rank).sample(dataset.files, COUNT)
    shard(dataset)


@alike
def it_is_sorted_before_its_first_use(rank):
    sampler = DistributedSampler(names := [f"scan{number}" for number in shuffled(rank)])
    names.sort()
    list(sampler)


@alike
def samplers_are_used_in_other_orders(rank):
    samplers = [DistributedSampler(shuffled(seed)) for seed in (0, 1)]
    [list(sampler) for sampler in samplers[:: 1 - 2 * (rank % 2)]]


@alike
def one_rank_has_a_sampler_more(rank):
    if rank == 0:
        shard(shuffled(5))
    shard(shuffled(6))


@alike
def each_rank_reads_all_of_its_own(rank):
    shard(shuffled(rank), 1, 0)


@alike
def a_stream_that_moves_on_at_each_read(rank):
    numbers = iter(shuffled(rank))
    shard(Items(lambda index: next(numbers)))


def test_each_difference_between_datasets_is_found():
    assert_each_finds("dataset_mismatch", findings_by_case(different, 3))


def test_datasets_that_only_look_different_have_no_finding():
    assert_none_finds(findings_by_case(alike, 3))


@pytest.mark.parametrize(("team_of", "is_wrong"), [("pairs", False), ("shards", True)])
def test_teams_may_each_shard_a_dataset_of_their_own(team_of, is_wrong):
    def program(rank):
        shard(shuffled(rank // 2 if team_of == "pairs" else rank % 2), 2, rank % 2)
        dist.barrier()

    kinds = [rank.kinds for rank in run_job(program, 4, env=DEEP)]
    assert kinds == [["dataset_mismatch"] * is_wrong] * 4


def test_the_finding_is_at_the_sampler_and_says_who_has_what():
    def program(rank):
        one_rank_has_an_item_more(rank)
        dist.barrier()

    ranks = run_job(program, 3, env=DEEP)
    [finding] = ranks[0].findings
    assert finding.site.endswith(line_of(shard, "DistributedSampler"))
    assert "100 items on ranks 0,2; 101 items on rank 1" in finding.detail
    assert log_of(ranks).count("dataset_mismatch in") == 1


def test_reading_items_leaves_no_trace_in_the_process_or_on_disk(tmp_path):
    (source := tmp_path / "records").write_bytes(random.Random(0).randbytes(COUNT * 4096))

    def program(rank):
        def seeking(index):
            reads.append(generator.random() + random.random() + torch.rand(1) + np.random.rand())
            print("reading", index, flush=True)
            file.seek(index * 4096)
            return file.read(4) + bytes([rank])

        def counting(index):
            with counter.get_lock():
                counter.value += 1

        def logging(index):
            log.write("read")
            log.flush()
            (tmp_path / f"cache-{index}").touch()

        def saving(index):
            torch.save(index, tmp_path / f"saved-{index}")  # It opens its file in C++.

        def state():
            randoms = random.getstate(), torch.get_rng_state().tolist(), np.random.get_state()[2]
            outside = sorted(os.listdir(tmp_path)), Path(log.name).read_text(), counter.value
            return randoms, generator.getstate(), len(reads), os.lseek(file.fileno(), 0, 1), outside

        reads, generator, counter = [], random.Random(1), multiprocessing.Value("i")
        with source.open("rb") as file, (tmp_path / f"log{rank}").open("w") as log:
            dist.barrier()
            before = state()
            [shard(Items(item)) for item in (seeking, counting, logging, saving)]
            dist.barrier()
            assert state() == before
        with pytest.raises(ChildProcessError):
            os.waitpid(-1, os.WNOHANG)

    for rank in run_job(program, env=DEEP):
        assert (rank.kinds, rank.stdout) == (["dataset_mismatch"], "")  # So the items were read.


def test_an_item_that_never_comes_is_waited_for_once_and_lengths_are_still_compared():
    def program(rank):
        forks = []
        os.register_at_fork(before=lambda: forks.append(None))
        for _ in range(3):
            shard(Items(lambda index: sum(range(10**15)), COUNT + rank))
        dist.barrier()
        return len(forks)

    rank = run_job(program, env=DEEP, timeout=30)[0]
    assert (rank.value, rank.kinds) == (1, ["dataset_mismatch"] * 3)


def test_a_warning_that_python_shows_once_is_not_shown_again():
    def program(rank):
        with warnings.catch_warnings(record=True) as shown:
            warnings.simplefilter("default")
            for _ in range(3):
                warnings.warn("once", stacklevel=1)
                shard(range(COUNT))
        return len(shown)

    assert run_job(program, env=DEEP)[0].value == 1
