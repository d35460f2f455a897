"""Backends other than gloo and NCCL: all are paired, and some have their slots checked."""

import contextlib
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef

from tests import faults, routes, stand_in
from tests.jobs import (
    assert_clean,
    assert_row,
    await_condition,
    line_of,
    log_of,
    report_on,
    run_job,
    store_on_rank_0,
)
from tests.routes import payload, senders
from tests.test_hangs import QUICK, STALL, one

pytestmark = pytest.mark.usefixtures("compiled_stand_in")


def compiled(name):
    return lambda wiring: stand_in.register(name, wiring)


def torchcomms(name):
    def register(wiring):
        return stand_in.register(
            name, wiring, type("_BackendWrapper", (stand_in.load().StandIn,), {})
        )

    return register


def in_python(name):
    def register(wiring):
        class PythonBackend(stand_in.load().StandIn):
            def __init__(self, *args):
                super().__init__(*args)

        return stand_in.register(name, wiring, PythonBackend)

    return register


CHECKED = {
    "nccl2": compiled("nccl2"),
    "nccl-lazy": compiled("nccl-lazy"),
    "xccl": compiled("xccl"),
    "torchcomms nccl": torchcomms("nccl"),
}
ONLY_PAIRED = {
    "ucc": compiled("ucc"),
    "nccl4py in Python": in_python("nccl4py"),
    "torchcomms gloo": torchcomms("gloo"),
    "torchcomms ncclx": torchcomms("ncclx"),
}
BACKENDS = CHECKED | ONLY_PAIRED


def run_on(kind, program, size=2, wiring=None, **options):
    def started(rank, start):
        start(backend=BACKENDS[kind](wiring))
        faults.keep_own_rank(dist.group.WORLD)
        return program(rank)

    return run_job(started, size, init=False, **options)


def gathers(rank):
    dist.all_reduce(one())
    dist.barrier()
    return senders(routes.flat(payload(rank))), senders(routes.awaited(payload(rank)))


@pytest.mark.parametrize("kind", CHECKED)
def test_where_completion_is_known_a_misorder_is_caught(kind):
    for rank in run_on(kind, gathers, 4, faults.rotate_all_but_first):
        assert [finding.recovered_ranks for finding in rank.findings] == [faults.recovered(4)] * 2
        assert (rank.stats.verified, rank.stats.paired) == (2, 2)


@pytest.mark.parametrize("kind", ONLY_PAIRED)
def test_elsewhere_calls_are_paired_and_one_warning_says_that_slots_are_not_checked(kind):
    ranks = run_on(kind, gathers)
    for rank in ranks:
        assert (rank.value, rank.kinds) == (((0, 1), (0, 1)), ["guard_inactive"])
        assert (rank.stats.verified, rank.stats.unverified) == (0, {"guard inactive": 2})
        assert (rank.stats.paired, rank.stats.unpaired) == (2, {})
    assert log_of(ranks).count(f"slots are not checked on the backend {kind}\n") == 1


def test_a_backend_that_is_only_paired_is_not_asked_about_a_work_and_none_is_kept():
    def program(rank):
        stand_in.load().behaviour.lag_ms = stand_in.NEVER
        dist.all_reduce(total := one(), async_op=True)
        dist.all_gather_into_tensor(output := torch.ones(2), one(), async_op=True)
        dist.barrier()
        storages = [StorageWeakRef(tensor.untyped_storage()) for tensor in (total, output)]
        del total, output
        with contextlib.suppress(AssertionError):  # The stand-in's thread lets go a moment later.
            await_condition(lambda: all(storage.expired() for storage in storages), 0.5)
        return [storage.expired() for storage in storages]

    assert run_on("nccl4py in Python", program)[0].value == [True, True]


def test_without_a_call_that_has_slots_there_is_nothing_to_warn_of():
    assert_clean(ranks := run_on("ucc", lambda rank: dist.broadcast(one(), 0)), verified=0)
    assert ranks[0].stats.paired == 1


@pytest.mark.parametrize("kind", ["xccl", "ucc", "nccl4py in Python"])
def test_a_mismatch_and_a_stall_are_explained(kind):
    def mismatch(rank):  # These block inside their launch, so only a stall brings it to light.
        dist.barrier() if rank else routes.flat(payload(rank))

    def stall(rank):
        time.sleep(30 * rank)
        dist.all_reduce(one())

    log = log_of(run_on(kind, mismatch, env=QUICK, until="call_mismatch"))
    assert_row(log, "rank 1", "barrier", line_of(mismatch, "barrier"))
    log = log_of(run_on(kind, stall, env=QUICK, until=STALL))
    assert_row(log, "rank 1", "busy", line_of(stall, "sleep"))


def on_mpi(program, tmp_path, size=2, **options):
    """Torch's own code starts it, with no store and no rank, as for MPI."""

    def started(rank, start):
        store, made = store_on_rank_0(tmp_path / "port", rank, size), []

        class Mpi:
            @staticmethod
            def create(ranks):
                members = ranks or range(size)
                prefixed = dist.PrefixStore(str(len(made)), store)
                place = members.index(rank)
                made.append(
                    dist.ProcessGroupGloo(prefixed, place, len(members), timedelta(seconds=60))
                )
                return stand_in.create(made[-1], "mpi")

        stand_in.load().behaviour.always_returns_work = True
        dist.distributed_c10d.ProcessGroupMPI, dist.distributed_c10d._MPI_AVAILABLE = Mpi, True
        dist.init_process_group("mpi")
        return program(rank)

    return run_job(started, size, init=False, **options)


def test_mpi_has_no_store_so_it_is_told_what_to_set(tmp_path):
    ranks = on_mpi(gathers, tmp_path, env={"RANKGUARD_REPORT": str(tmp_path / "reports")})
    assert [(rank.kinds, rank.findings[0].rank) for rank in ranks] == [
        (["guard_inactive"], number) for number in range(2)
    ]
    assert "RANKGUARD_STORE" in ranks[0].findings[0].detail
    assert report_on(tmp_path / "reports")[0] == 2


def test_with_a_folder_for_a_store_mpi_is_checked_and_paired(tmp_path):
    def program(rank):
        routes.as_list(payload(rank), dist.new_group([0, 1]))
        dist.all_reduce(torch.ones(1, dtype=torch.int32 if rank else torch.float32))
        return gathers(rank)

    folder = tmp_path / "a new, shared" / "folder"
    for rank in on_mpi(program, tmp_path, env={"RANKGUARD_STORE": f" {folder}/ "}):
        assert (rank.kinds, rank.stats.verified, rank.stats.paired) == (["dtype_mismatch"], 3, 3)


def test_a_hang_on_mpi_is_explained_also_after_a_killed_job_has_left_its_store(tmp_path):
    def program(rank):
        dist.barrier()
        time.sleep(30 * rank)
        dist.all_reduce(one())

    for _ in range(2):
        env = QUICK | {"RANKGUARD_STORE": str(tmp_path)}
        log = log_of(on_mpi(program, tmp_path, env=env, until=STALL))
        assert_row(log, "rank 1", "busy", line_of(program, "sleep"))
        (tmp_path / "port").unlink()


def test_a_store_folder_that_cannot_be_made_is_named_and_no_file_is_harmed(tmp_path):
    (path := tmp_path / "train.py").write_text("precious")
    [rank, _] = run_job(gathers, env={"RANKGUARD_STORE": str(path)})
    assert (rank.kinds, path.read_text()) == (["guard_inactive"], "precious")
    assert f"{path} (RANKGUARD_STORE) cannot be written" in rank.findings[0].detail
