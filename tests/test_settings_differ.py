"""Ranks that run other versions or flags get one notice, which shows no other variable."""

import os
import socket

import torch
import torch.distributed as dist

from tests.jobs import MANY_RANKS, assert_clean, assert_row, log_of, report_on, run_job
from tests.simulation import World
from tests.test_hangs import reporting
from tests.training import ddp, train

NOTICE = "rankguard: settings_differ"


def test_one_notice_names_each_setting_and_the_odd_rank_and_fails_no_gate(tmp_path):
    def program(rank):
        if rank == 2:
            torch.__version__ = "2.6.0"
            torch.set_float32_matmul_precision("high")
            os.environ["NCCL_ALGO"] = "Tree\x1b[2J"
        train(ddp(), steps=2)
        return os.getpid()

    assert_clean(ranks := run_job(program, 3, env=reporting(tmp_path)))
    log = log_of(ranks)
    assert (log.count(NOTICE), "\x1b" in log) == (1, False)
    assert_row(log, "torch:", " on ranks 0-1; 2.6.0 on rank 2")
    assert_row(log, "TF32 for matmul: False on ranks 0-1; True on rank 2")
    assert_row(log, "NCCL_ALGO: unset on ranks 0-1; Tree")
    assert_row(log, f"rank 2 ({socket.gethostname()}, pid {ranks[2].value})")
    status, report = report_on(tmp_path / "reports", "--strict")
    assert (status, [notice["kind"] for notice in report["notices"]]) == (0, ["settings_differ"])


def test_a_flag_that_is_set_after_the_first_call_is_seen_at_the_first_step():
    def program(rank):
        model = ddp()
        torch.use_deterministic_algorithms(rank == 0)
        train(model, steps=2)

    assert_row(log_of(run_job(program)), "use_deterministic_algorithms: True on rank 0; False")


def test_other_variables_and_flags_that_are_set_at_different_times_get_no_word(tmp_path):
    def program(rank, start):
        torch.backends.cudnn.benchmark = rank == 0
        start()
        torch.backends.cudnn.benchmark = True
        dist.barrier()

    def env(rank):
        names = "HF_TOKEN", "NCCL_SOCKET_IFNAME", "NCCL_DEBUG", "NCCL_SECRET", "OMP_NUM_THREADS"
        return reporting(tmp_path) | dict.fromkeys(names, str(rank + 1)) | {"NCCL_ALGO": " " * rank}

    assert NOTICE not in log_of(run_job(program, init=False, env=env))
    assert report_on(tmp_path / "reports")[1]["notices"] == []


def test_in_a_large_job_it_is_one_short_notice():
    world = World(MANY_RANKS, seed=1)
    key = world.new_group(range(MANY_RANKS))
    for rank in world.ranks:
        minor = 20 + rank.rank // 8 % 7 * (rank.rank < MANY_RANKS // 5)
        settings = {"torch": "2.13.0", "NCCL": f"2.{minor}"}
        rank.states[key].channels.get("settings").add("settings", 1, settings)
    world.run_until(3)
    [notice] = world.log()
    assert (notice.count("\n"), len(notice) < 400, "torch" in notice) == (2, True, False)
