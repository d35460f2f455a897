"""Messages lead to the cause: advice needs evidence, and one mistake is one finding."""

import contextlib
import runpy
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tests import routes
from tests.jobs import assert_row, line_of, log_of, report_on, run_job, write_program
from tests.test_hangs import QUICK, STALL, forever, one, opposite_orders, reporting
from tests.training import Net, batch, ddp, loss_of


def logs_on_rank_0(rank, model):
    for step in range(5):
        loss_of(model(batch(step))).backward()
        if rank == 0 and step == 2:
            dist.barrier()


def validates_on_rank_0(rank, model):
    for _ in range(2):
        for step in range(3):
            loss_of(model(batch(step))).backward()
        if rank == 0:
            dist.barrier()


def is_slow_between_epochs(rank, model):
    for _ in range(2):
        for step in range(3):
            loss_of(model(batch(step))).backward()
        time.sleep(30 * rank)


def has_a_stuck_loader(rank, model):
    for step in (forever() if (rank, n) == (1, 2) else n for n in range(5)):
        loss_of(model(batch(step))).backward()


def cleans_up_after_an_exception(rank, model):
    try:
        for step in range(5):
            loss_of(model(batch(step // (2 - step * rank)))).backward()
    finally:
        forever()


def gives_up_after_an_exception(rank, model):
    for step in range(5):
        try:
            loss_of(model(batch(step // (2 - step * rank)))).backward()
        except ZeroDivisionError:
            break
    dist.barrier()


def stops_early(rank, model):
    for epoch in range(3):
        for step in range(3):
            loss_of(model(batch(step))).backward()
        if (rank, epoch) == (1, 1):
            break
    dist.barrier()


def runs_out_of_batches(rank, model):
    for _ in range(2):
        for step in range(3 + rank):
            loss_of(model(batch(step))).backward()
        dist.barrier()


@pytest.mark.parametrize(
    "loop",
    [
        logs_on_rank_0,
        validates_on_rank_0,
        is_slow_between_epochs,
        has_a_stuck_loader,
        cleans_up_after_an_exception,
        gives_up_after_an_exception,
        stops_early,
        runs_out_of_batches,
    ],
)
def test_join_is_advised_only_for_a_rank_that_has_run_out_of_batches(loop):
    log = log_of(run_job(lambda rank: loop(rank, ddp()), env=QUICK, until="backward()'s"))
    assert "backward()'s all_reduce" in log
    assert ("Join" in log) == (loop is runs_out_of_batches), log
    assert ("handles a ZeroDivisionError" in log) == (loop is cleans_up_after_an_exception)


SCRIPT = """
    def main():
        for step in range(3 + rank):
            model(torch.ones(8)).sum().backward()
        time.sleep(30)  # It saves the model.

    if __name__ == "__main__":
        main()
"""


def test_join_is_advised_for_a_rank_that_is_busy_after_its_only_loop(tmp_path):
    def program(rank):
        names = {"model": ddp(), "rank": rank, "time": time, "torch": torch}
        threading.Thread(target=runpy.run_path, args=(str(path), names, "__main__")).start()
        forever()

    path = write_program(tmp_path, SCRIPT)
    assert "Join" in log_of(run_job(program, env=QUICK, until=STALL))


def test_ddps_buffer_sync_is_called_that_and_is_one_finding(tmp_path):
    def program(rank):
        model = DistributedDataParallel(torch.nn.Sequential(Net(), torch.nn.BatchNorm1d(4)))
        if rank == 0:
            with torch.no_grad():
                model.eval()(batch(0))
        dist.barrier()

    ranks = run_job(program, 3, env=reporting(tmp_path), until="call_mismatch", linger=2)
    log = log_of(ranks)
    assert_row(log, "rank 0", "DDP's buffer sync in forward()", line_of(program, "eval"))
    assert (log.count("rankguard:"), "`model.module`" in log, "Join" in log) == (1, True, False)
    [finding] = report_on(tmp_path / "reports")[1]["findings"]
    assert (finding["ranks"], finding["culprits"]) == ([0, 1, 2], [0])


LIBRARY = """
    import torch, torch.distributed as dist
    def gather(value):
        dist.all_gather([torch.empty_like(value) for _ in range(2)], value)
    def train(stops):
        if not stops:
            gather(torch.ones(1, dtype=torch.int32))  # The count of tokens.
        else:
            gather(torch.ones(1))  # The final loss.
"""


def test_calls_that_part_inside_a_library_are_shown_there_and_are_no_matter_of_dtype(tmp_path):
    write_program(tmp_path, LIBRARY, "site-packages/trainers.py")

    def program(rank):
        sys.path.append(str(tmp_path / "site-packages"))
        __import__("trainers").train(stops=rank == 0)

    ranks = run_job(program)
    assert [rank.kinds for rank in ranks] == [["call_mismatch"]] * 2
    log = log_of(ranks)
    assert_row(log, "rank 0", line_of(program, "stops"), "in trainers.py:8", "The final loss")
    assert_row(log, "rank 1", line_of(program, "stops"), "in trainers.py:6", "The count of tokens")
    assert "Convert to one dtype" not in log


def gathers_other_dtypes(rank):
    routes.as_list(torch.ones(2, dtype=torch.int32 if rank == 4 else torch.float32))


def aliases_its_output(rank):
    dist.all_gather([one()] * 6, one())


def asks_for_an_order(rank):
    dist.barrier(dist.new_group([5, 4, 3, 2, 1, 0]))


@pytest.mark.parametrize("program", [gathers_other_dtypes, aliases_its_output, asks_for_an_order])
def test_a_mistake_that_six_ranks_find_is_one_message(program, tmp_path):
    ranks = run_job(program, 6, env=reporting(tmp_path))
    [kind] = {kind for rank in ranks for kind in rank.kinds}
    assert all(rank.kinds == [kind] for rank in ranks)
    assert log_of(ranks).count(f"rankguard: {kind}") == 1
    assert len(report_on(tmp_path / "reports")[1]["findings"]) == 1


def test_a_cycle_is_one_finding_although_its_ranks_wait_at_different_lines(tmp_path):
    run_job(opposite_orders, env=QUICK | reporting(tmp_path), until=STALL, linger=1)
    [finding] = report_on(tmp_path / "reports")[1]["findings"]
    assert (finding["kind"], finding["ranks"]) == ("hang", [0, 1])


def test_two_jobs_in_one_folder_keep_their_own_failures(tmp_path):
    def program(rank):
        dist.barrier()
        if rank == culprit:
            sys.exit(1)
        with contextlib.suppress(RuntimeError):
            dist.barrier()

    for culprit in (1, 2):
        run_job(program, 3, env=reporting(tmp_path), dying=(culprit,))
    findings = report_on(tmp_path / "reports")[1]["findings"]
    assert [finding["culprits"] for finding in findings] == [[1], [2]]
