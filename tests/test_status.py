"""`rankguard status`, against real jobs that train, hang, freeze and die."""

import json
import os
import signal
import socket
import subprocess
import sys
import time

import pytest
import torch.distributed as dist

import rankguard
from rankguard._cli import main
from rankguard._exchange.messages import OUTSIDER, Question, one_piece
from rankguard._model.address import JobAddress
from rankguard._status.asking import JobStatus
from rankguard._status.render import job_lines
from tests import stand_in
from tests.interpreters import PYTHON, ROOT
from tests.jobs import (
    MANY_RANKS,
    STORES,
    assert_clean,
    assert_row,
    await_condition,
    line_of,
    report_on,
    run_command,
    run_job,
    start_command,
    torchrun,
)
from tests.simulation import World
from tests.test_hangs import dies, freezes, one, reporting
from tests.test_simulated_hangs import wait_in_a_mesh_for_rank_0
from tests.training import ddp, train


def ask(*options):
    """In a process of its own, which finds the job by the TMPDIR that it inherits."""
    command = *PYTHON, "-m", "rankguard", "status", *options
    return subprocess.run(command, capture_output=True, text=True, timeout=30, cwd=ROOT)


def ranks_once(condition, *options):
    """The first answer that meets `condition`."""
    answers = []

    def is_met():
        answers[:] = json.loads(ask("--json", *options).stdout)["jobs"]
        return answers and condition(answers[0]["ranks"])

    await_condition(is_met)
    return answers[0]["ranks"]


def states_are(*states):
    return lambda ranks: tuple(rank["state"] for rank in ranks) == states


@pytest.mark.parametrize("store", STORES)
def test_a_hung_job_answers_with_each_ranks_line_and_goes_on_undisturbed(store):
    def program(rank):
        train(ddp(), steps=5)
        answer = None
        if rank == 1:
            answer = ranks_once(states_are("waiting", "busy", "waiting")), ask()
        dist.barrier()
        return os.getpid(), answer

    assert_clean(ranks := run_job(program, 3, store=store))
    listed, text = ranks[1].value[1]
    assert [(r["rank"], r["host"], r["pid"], r["step"]) for r in listed] == [
        (number, socket.gethostname(), rank.value[0], 5) for number, rank in enumerate(ranks)
    ]
    assert listed[0]["site"].endswith(line_of(program, "barrier"))
    assert listed[1]["site"].endswith(line_of(ask, "subprocess.run"))
    assert all(rank["seconds_per_step"] > 0 for rank in listed)
    assert_row(text.stdout, "0,2", "waiting in barrier", line_of(program, "barrier"))
    assert (text.returncode, "No finding so far." in text.stdout) == (0, True)


def test_a_file_store_that_has_been_asked_is_still_removed_at_the_end(tmp_path):
    def program(rank, start):
        start(store=dist.FileStore(str(tmp_path / "store"), 2))
        if rank == 0:
            ranks_once(states_are("busy", "waiting"))
        dist.barrier()

    run_job(program, init=False)
    assert list(tmp_path.iterdir()) == []


def test_ranks_that_are_frozen_dead_or_gone_are_told_apart(store_server):
    def program(rank, start):
        start(store=dist.TCPStore("127.0.0.1", store_server.port))
        dist.barrier()
        if rank:
            return [None, freezes, dies, dist.destroy_process_group][rank]()
        here = ranks_once(states_are("busy", "no answer", "exited", "exited"))
        os.environ["TMPDIR"] = "/"  # As from another host, with no local files to read.
        there = json.loads(ask("--json", "--store", f"127.0.0.1:{store_server.port}").stdout)
        os.kill(here[1]["pid"], signal.SIGKILL)
        return here, there["jobs"][0]["ranks"]

    here, there = run_job(program, 4, init=False, dying=(1, 2))[0].value
    assert here[1]["site"].endswith(line_of(program, "dist.barrier"))
    assert ("killed" in here[2]["detail"], here[3]["detail"]) == (True, "has left the job")
    assert [rank["state"] for rank in there] == ["busy", "no answer", "no answer", "exited"]
    assert [rank["pid"] for rank in there] == [rank["pid"] for rank in here]


def test_a_frozen_store_leaves_what_the_local_files_show(store_server):
    def program(rank, start):
        start(store=dist.TCPStore("127.0.0.1", store_server.port))
        train(ddp(), steps=3)
        answer = None
        if rank == 0:
            os.kill(store_server.pid, signal.SIGSTOP)
            answer = ask().stdout
            os.kill(store_server.pid, signal.SIGCONT)
        dist.barrier()
        return answer

    text = run_job(program, init=False)[0].value
    assert ("cannot be asked" in text, "No finding" in text) == (True, False)
    assert_row(text, " 1 ", " 3 ", "no answer", line_of(program, "barrier"))


def test_the_findings_so_far_are_shown_once_and_set_the_status():
    def program(rank):
        with rankguard.label(f"\x1b[2J{rank}"):
            dist.all_reduce(one())
        rankguard.flush()
        dist.barrier()
        answer = ask() if rank == 0 else None
        dist.barrier()
        return answer

    answer = run_job(program, 3)[0].value
    assert (answer.returncode, answer.stdout.count("label_mismatch")) == (1, 1)
    assert_row(answer.stdout, "error: label_mismatch", line_of(program, "all_reduce"))


@pytest.mark.usefixtures("compiled_stand_in")
def test_a_rank_whose_device_waits_is_waiting_wherever_its_host_is():
    def program(rank):
        dist.barrier()
        stand_in.act_as_a_device()
        listed = ranks_once(states_are("waiting", "busy")) if rank else None
        dist.all_reduce(one())
        stand_in.synchronise()
        return listed

    listed = run_job(program, like="nccl")[1].value
    assert listed[0]["site"].endswith(line_of(program, "all_reduce"))


def test_a_job_that_cannot_start_shows_who_has_not_come(store_server):
    def program(rank, start):
        listed = ranks_once(states_are("waiting", "waiting", "no answer")) if rank == 2 else None
        start(store=dist.TCPStore("127.0.0.1", store_server.port))
        return listed

    listed = run_job(program, 3, init=False)[2].value
    assert listed[0]["detail"] == "in init_process_group"
    assert listed[2]["detail"].startswith("has not started")


def test_under_torchrun_watch_follows_a_job_to_its_end_and_report_calls_it_running(tmp_path):
    env = reporting(tmp_path) | {"RANKGUARD": "1"}
    job = *torchrun(2), ROOT / "tests" / "crashing.py", "goes on"
    watch = sys.executable, "-m", "rankguard", "status", "--watch", "--json"
    with start_command(*job, env=env, cwd=tmp_path) as launcher:
        await_condition((tmp_path / "pid1").exists, 60)
        report = report_on(tmp_path / "reports")[1]
        assert (report["running_ranks"], report["unfinished_ranks"]) == ([0, 1], [])
        assert report_on(tmp_path / "reports", "--require-complete")[0] == 2
        with start_command(*watch, env={"TMPDIR": str(tmp_path)}) as watcher:
            first, second = (json.loads(watcher.stdout.readline())["jobs"][0] for _ in range(2))
            launcher.terminate()
            assert watcher.wait(60) == 0
        launcher.wait(60)
    assert second["ranks"][0]["step"] > first["ranks"][0]["step"]
    report = report_on(tmp_path / "reports")[1]
    assert (report["running_ranks"], report["unfinished_ranks"]) == ([], [0, 1])


def test_it_imports_no_torch(tmp_path):
    script = "import sys; from rankguard._cli import main; main(['status']); print(*sys.modules)"
    result = run_command(sys.executable, "-c", script, env={"TMPDIR": str(tmp_path)})
    assert "torch" not in result.stdout.split()
    assert "no guarded job on this host" in result.stderr


@pytest.mark.parametrize(
    ("store", "cause"),
    [
        ("node-0", "is not HOST:PORT"),
        ("node-0:99999", "is not HOST:PORT"),
        ("127.0.0.1:{silent}", "no store of a job answers"),
        (" tcp://127.0.0.1:{unused} ", "no guarded job has used the store"),
    ],
)
def test_a_wrong_address_gets_one_line_that_names_the_cause(store, cause, store_server, capsys):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        store = store.format(silent=silent.getsockname()[1], unused=store_server.port)
        assert main(["status", "--store", store]) == 2
    assert cause in capsys.readouterr().err


def test_in_a_large_job_a_hang_fits_one_screen_and_starts_with_its_culprit():
    world = World(MANY_RANKS, seed=1)
    wait_in_a_mesh_for_rank_0(world)
    for rank in world.ranks:
        rank.auditor.step([(OUTSIDER, one_piece(Question(1)))], world.now)
    job = JobAddress("node-0:29500", "", 0, "", MANY_RANKS, "", 0)
    lines = list(job_lines(JobStatus(job, [rank.status for rank in world.ranks])))
    assert (len(lines) <= 8, max(map(len, lines)) <= 120) == (True, True), lines
    assert lines[2].split()[:3] == ["0", "node-0", "1000"]
    assert_row(lines[2], "busy", "data.py:7")
    others = f"8-{MANY_RANKS - 1}", f"{MANY_RANKS // 8 - 1} hosts"
    assert_row("\n".join(lines), *others, "waiting", "train.py:4")


@pytest.mark.parametrize(("age", "words"), [(5, "Running, or stopped in"), (500, "Unfinished")])
def test_a_rank_on_another_host_may_be_running_if_its_report_is_fresh(age, words, tmp_path, capsys):
    sample = next((ROOT / "tests" / "data" / "report-v1").glob("rank1*")).read_text()
    header = json.loads(sample.partition("\n")[0]) | {"saved": time.time() - age}
    header["last_calls"] = "/tmp/rankguard-0123-4567-1.calls2"
    (tmp_path / "report.jsonl").write_text(json.dumps(header))
    main(["report", str(tmp_path)])
    assert_row(capsys.readouterr().out, words, "rank 1")
