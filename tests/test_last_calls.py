"""The file of a process's last calls."""

import fcntl
import os
import socket
import time

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from rankguard._model.address import JobAddress
from rankguard._model.description import Description
from rankguard._report.last_calls import MOST_CALLS, LastCalls, entry_for, read_position
from rankguard._report.local_files import Label
from tests.jobs import assert_clean, log_of, report_on, run_job
from tests.test_hangs import dies

CALL = Description("key", "0", "barrier", "barrier")
LABEL = Label(JobAddress("", "root", 0, "", 1, "keys", 0), 0, "host", os.getpid(), 0, None)


@given(st.lists(st.text(), max_size=100), st.integers(0, 3000))
def test_the_latest_calls_come_back_in_order_whatever_their_text(labels, padding):
    ring = LastCalls()
    for number, label in enumerate(labels, 1):
        ring.write(entry_for(CALL._replace(label=label, lines=("é" * padding,))), number)
    calls = ring.read()
    assert [call.number for call in calls] == list(range(1, len(labels) + 1))[-MOST_CALLS:]
    for number, call, _, _ in calls:
        assert (call.pattern, call.label in (labels[number - 1], None)) == ("barrier", True)


@given(st.integers(0, 2 * 2048 - 1), st.integers(1, 255))
def test_a_damaged_file_loses_calls_and_invents_none(tmp_path_factory, offset, bits):
    calls = [(1, CALL._replace(label="a" * 1800)), (2, CALL._replace(label="b" * 1800))]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TMPDIR", str(tmp_path_factory.mktemp("calls")))
        (ring := LastCalls()).open(LABEL)
    for number, call in calls:
        ring.write(entry_for(call), number)
    with open(ring.path, "r+b") as file:
        [byte] = os.pread(file.fileno(), 1, 2048 + offset)
        os.pwrite(file.fileno(), bytes([byte ^ bits]), 2048 + offset)
    read = [launched[:2] for launched in read_position(ring.path).calls]
    assert read in (calls, calls[:1], calls[1:])


@pytest.mark.parametrize("folder", ["missing", "with [glob] and-dashes"])
def test_a_job_runs_and_explains_a_stall_whatever_its_temporary_folder(folder, tmp_path):
    def program(rank):
        time.sleep(2.5 * rank)
        dist.barrier()

    if folder != "missing":
        (tmp_path / folder).mkdir()
    ranks = run_job(program, env={"TMPDIR": str(tmp_path / folder), "RANKGUARD_STALL": "0.5"})
    assert_clean(ranks)
    assert "waiting in barrier" in log_of(ranks)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


def test_a_forked_child_does_not_make_its_dead_parent_look_alive():
    def program(rank):
        dist.barrier()
        if rank == 1:
            if os.fork() == 0:  # It holds the sockets too, as a data loader's worker does.
                time.sleep(6)
                os._exit(0)
            time.sleep(0.2)
            dies()
        dist.barrier()

    assert "was killed" in log_of(run_job(program, env={"RANKGUARD_STALL": "0.5"}, until="wait"))


def test_a_later_job_removes_only_the_old_files_of_the_dead(tmp_path):
    run_job(lambda rank: (dist.barrier(), dies()), env={"TMPDIR": str(tmp_path)}, dying=(0, 1))
    old, recent = sorted(tmp_path.iterdir())
    os.utime(old, (0, 0))
    run_job(lambda rank: dist.barrier(), env={"TMPDIR": str(tmp_path)})
    assert list(tmp_path.iterdir()) == [recent]


def test_a_report_of_a_job_that_was_killed_in_step_has_no_finding(tmp_path):
    def program(rank):
        for size in range(1, 100):
            dist.all_reduce(torch.ones(size))
        dies()

    env = {"TMPDIR": str(tmp_path), "RANKGUARD_REPORT": str(tmp_path)}
    run_job(program, env=env, dying=(0, 1))
    assert "call_mismatch" not in [
        finding["kind"] for finding in report_on(tmp_path)[1]["findings"]
    ]
    assert len(list(tmp_path.glob("*.calls2"))) == 2


@pytest.mark.parametrize("locks", ["always granted", "held only on their own host"])
def test_a_live_rank_does_not_look_dead_in_a_shared_folder(locks):
    def program(rank, start):
        real = fcntl.flock

        def flock(file, kind):
            if locks != "always granted" and file.name.endswith(f"-{rank}.calls2"):
                real(file, kind)

        fcntl.flock = flock
        if locks != "always granted":
            socket.gethostname = lambda: f"node-{rank}"
        start()
        dist.all_reduce(torch.ones(1))
        time.sleep(4 * rank)
        for _ in range(5):
            dist.all_reduce(torch.ones(1))

    assert_clean(ranks := run_job(program, init=False))
    assert [(rank.stats.paired, rank.stats.unpaired) for rank in ranks] == [(6, {})] * 2
