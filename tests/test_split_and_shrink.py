"""Groups made by `split_group` and `shrink_group`, which on a CPU need some of a GPU faked."""

import contextlib
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

import rankguard
from tests import routes
from tests.jobs import assert_clean, assert_row, log_of, run_job
from tests.routes import payload
from tests.test_hangs import QUICK, STALL, forever

needs_split = pytest.mark.skipif(torch.__version__ < "2.13", reason="gloo cannot be split")
needs_shrink = pytest.mark.skipif(not hasattr(c10d, "shrink_group"), reason="it is too new")


@contextlib.contextmanager
def as_after_a_device_id():
    def fresh_options(options):
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        return options

    device = property(lambda group: torch.device("cpu", 0), lambda group, value: None)
    with (
        mock.patch("torch.accelerator.is_available", return_value=True),
        mock.patch("torch.accelerator.current_accelerator", return_value=torch.device("cpu")),
        mock.patch.object(c10d, "copy", mock.Mock(deepcopy=fresh_options), create=True),
        mock.patch.object(dist.ProcessGroup, "bound_device_id", device),
    ):
        yield


def by_a_mesh():
    return dist.init_device_mesh("cpu", (2, 2)).get_group(1)


def by_the_public_name():
    return dist.split_group(split_ranks=[[0, 1], [2, 3]])


def by_the_modules_own_name():
    return c10d.split_group(split_ranks=[[0, 1], [2, 3]])


def from_a_split():
    return c10d.split_group(c10d.split_group(split_ranks=[[0, 1, 2, 3]]), [[0, 1], [2, 3]])


SPLITS = [by_a_mesh, by_the_public_name, by_the_modules_own_name, from_a_split]


@needs_split
@pytest.mark.parametrize("store", ["tcp", "file"])
@pytest.mark.parametrize("split", SPLITS)
def test_a_split_group_is_checked_on_every_rank(split, store):
    def program(rank):
        with as_after_a_device_id():
            group = split()
        routes.as_list(payload(rank), group)
        dist.all_reduce(torch.ones(1), group=group)
        dist.barrier()

    assert_clean(ranks := run_job(program, 4, backend="cpu:gloo", store=store), verified=1)
    assert [(rank.stats.paired, rank.stats.unpaired) for rank in ranks] == [(2, {})] * 4


@needs_split
def test_a_stall_at_a_split_groups_first_call_is_explained():
    def program(rank):
        with as_after_a_device_id():
            group = by_the_modules_own_name()
        forever() if rank else dist.barrier(group)

    log = log_of(run_job(program, 4, backend="cpu:gloo", env=QUICK, until=STALL))
    assert_row(log, "rank 0", "waiting in barrier", "for rank 1")


def shrink(excluded, group=None):
    """Only NCCL can shrink, so a new gloo stands for what it would make."""
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    store = dist.PrefixStore("shrunk", c10d._get_default_store())

    def smaller(*arguments):
        rest = [other for other in range(size) if other not in excluded]
        return dist.ProcessGroupGloo(store, rest.index(rank), len(rest))

    backend = SimpleNamespace(shrink=smaller)
    with mock.patch.object(c10d, "_validate_shrink_backend_requirements", return_value=backend):
        return c10d.shrink_group(excluded, group)


@needs_shrink
@pytest.mark.parametrize("excluded", [0, 1, 3])
def test_the_survivors_of_a_shrunk_world_are_checked_under_their_new_ranks(excluded, store_server):
    def program(rank, start):
        start(store=dist.TCPStore("127.0.0.1", store_server.port))
        routes.as_list(payload(rank))
        rankguard.flush(), dist.barrier()
        if rank == excluded:
            os._exit(0)
        shrink([excluded])
        routes.as_list(payload(rank))
        routes.as_list(payload(rank).view(torch.int32) if dist.get_rank() else payload(rank))
        dist.barrier()

    ranks = run_job(program, 4, init=False)
    del ranks[excluded]
    assert [[(f.kind, f.global_rank) for f in rank.findings] for rank in ranks] == [
        [("dtype_mismatch", rank)] for rank in range(3)
    ]
    assert [(rank.stats.verified, rank.stats.unverified) for rank in ranks] == [(3, {})] * 3


@needs_shrink
def test_a_shrunk_subgroup_is_checked():
    def program(rank):
        group = dist.new_group([0, 1, 2])
        if rank < 2:
            routes.as_list(payload(rank), shrink([2], group))
        dist.barrier()

    assert_clean(run_job(program, 4)[:2], verified=1)
