"""One rank fails, and one message names it. A job that is stopped as a whole has no culprit."""

import contextlib
import json
import os
import signal
import sys
import textwrap
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import rankguard
from rankguard._exchange.roster import Roster
from tests import stand_in
from tests.interpreters import PYTHON, ROOT
from tests.jobs import (
    assert_clean,
    assert_row,
    await_condition,
    line_of,
    log_of,
    report_on,
    run_command,
    run_job,
    start_command,
    torchrun,
    write_program,
)
from tests.test_hangs import dies, one, reporting
from tests.test_unfinished_calls import free_port

PROGRAM = ROOT / "tests" / "crashing.py"
FAILED = "rankguard: rank_failed"


def line_with(text):
    [number] = [n for n, line in enumerate(PROGRAM.read_text().splitlines(), 1) if text in line]
    return f"crashing.py:{number}"


def crash(folder, *words):
    launcher = PYTHON if "under spawn" in words else torchrun(3)
    env = reporting(folder) | {"RANKGUARD": "1"}
    log = run_command(*launcher, PROGRAM, *words, env=env, cwd=folder).stderr
    return log, *report_on(folder / "reports")


BUSY, FINALLY = "while the others are busy", "destroys in a finally"
CRASHES = [
    (["raises"], "raised ValueError: bad batch", "raise ValueError"),
    (["raises", FINALLY], "raised ValueError: bad batch", "raise ValueError"),
    (["raises", FINALLY, BUSY], "raised ValueError: bad batch", "raise ValueError"),
    (["raises", "under spawn"], "raised ValueError: bad batch", "raise ValueError"),
    (["loses a server"], "raised RuntimeError: connection to", "raise RuntimeError"),
    (["calls sys.exit", BUSY], "exited with status 3", "sys.exit(3)"),
    (["calls exit"], "exited with status 1", "no such shard"),
    (["calls os._exit"], "exited with status 4", "os._exit(4)"),
    (["segfaults", BUSY], "was killed by SIGSEGV", ".backward()"),
    (["SIGKILL", BUSY, "under spawn"], "was killed by SIGKILL", ".backward()"),
    (["SIGTERM"], "was killed by SIGTERM", ".backward()"),
]


@pytest.mark.parametrize(("words", "how", "line"), CRASHES, ids=[" ".join(c[0]) for c in CRASHES])
def test_under_a_launcher_the_first_rank_to_fail_is_told_once(words, how, line, tmp_path):
    log, status, report = crash(tmp_path, *words)
    assert (log.count(FAILED), "rankguard: hang" in log) == (1, False), log
    assert_row(log, FAILED, line_with(line), "step 5")
    assert_row(log, "rank 1 (", f"pid {(tmp_path / 'pid1').read_text()}", how)
    [finding] = report["findings"]
    facts = [finding[name] for name in ("kind", "severity", "culprits", "ranks", "step", "count")]
    assert (status, facts) == (1, ["rank_failed", "error", [1], [1], 5, 1])


@pytest.mark.parametrize("words", [["raises", FINALLY], ["SIGTERM"]], ids=" ".join)
def test_ranks_that_all_fail_alike_have_no_culprit(words, tmp_path):
    log, _, report = crash(tmp_path, *words, "on all ranks")
    assert (FAILED in log, report["findings"]) == (False, []), log


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_job_that_its_launcher_stops_has_no_culprit(number, tmp_path):
    env = reporting(tmp_path) | {"RANKGUARD": "1"}
    with start_command(*torchrun(3), PROGRAM, "goes on", env=env, cwd=tmp_path) as launcher:
        await_condition((tmp_path / "pid1").exists, 60)
        launcher.send_signal(number)
        log = launcher.communicate(timeout=60)[1]
    assert (FAILED in log, "rankguard: hang" in log) == (False, False), log
    assert report_on(tmp_path / "reports")[1]["findings"] == []


def test_a_signal_that_reaches_the_ranks_one_after_another_has_no_culprit(tmp_path):
    def program(rank):
        (tmp_path / f"{rank}.pid").write_text(str(os.getpid()))
        dist.barrier()
        if rank == 0 and os.fork() == 0:
            for path in sorted(tmp_path.glob("*.pid"), reverse=True):
                os.kill(int(path.read_text()), signal.SIGTERM)
                time.sleep(0.05)
            os._exit(0)
        while True:
            dist.all_reduce(one())

    log = log_of(run_job(program, 3, dying=range(3), reaps_late=True))
    # A rank whose call fails before its own signal comes has the time to print its last line.
    assert log.count("rankguard:") == log.count("rankguard: no finding"), log


def catching(call):
    with pytest.raises(RuntimeError):
        call()


@pytest.mark.parametrize("culprit", [0, 3], ids=["the store's host", "another"])
@pytest.mark.parametrize("fate", [dies, lambda: sys.exit(2)], ids=["is killed", "exits"])
def test_the_victims_of_victims_blame_nobody_else(fate, culprit):
    def program(rank):
        neighbour = rank + (1 if culprit else -1)
        dist.barrier()
        if rank == culprit:
            time.sleep(0.2)
            fate()
        catching(lambda: dist.recv(one(), neighbour))

    ranks = run_job(program, 4, dying=(culprit,))
    log = log_of(ranks)
    assert (log.count(FAILED), "rankguard: hang" in log) == (1, False), log
    found = [finding for rank in ranks for finding in rank.findings]
    assert {(finding.kind, finding.culprits) for finding in found} == {("rank_failed", (culprit,))}


def test_a_store_that_goes_while_the_survivors_elect_one_to_speak_does_not_silence_them():
    def program(rank):
        def is_first_to(roster, act):
            raise ConnectionResetError

        dist.barrier()
        if rank == 2:
            time.sleep(0.2)
            dies()
        Roster.is_first_to = is_first_to
        catching(dist.barrier)

    assert log_of(run_job(program, 3, dying=(2,))).count(FAILED) == 1


def test_a_slow_rank_does_not_blame_those_that_timed_out_waiting_for_it(tmp_path):
    def program(rank):
        group = dist.new_group(timeout=timedelta(seconds=1))
        time.sleep(5 * (rank == 2))
        dist.all_reduce(one(), group=group)

    log = log_of(run_job(program, 3, env=reporting(tmp_path), dying=range(3)))
    assert (log.count("rankguard: hang"), FAILED in log) == (1, False), log
    [finding] = report_on(tmp_path / "reports")[1]["findings"]
    assert (finding["kind"], finding["culprits"]) == ("hang", [2])


def test_a_rank_on_another_host_learns_the_signal_from_the_launcher(store_server, tmp_path):
    def program(rank, start):
        if rank == 1:  # This process is the other host's launcher.
            with contextlib.suppress(torch.multiprocessing.ProcessExitedException):
                torch.multiprocessing.start_processes(worker, (start,), start_method="fork")
            return
        start(store=dist.TCPStore("127.0.0.1", store_server.port))
        dist.barrier()
        catching(dist.barrier)

    def worker(_, start):
        start(store=dist.TCPStore("127.0.0.1", store_server.port))
        dist.barrier()
        time.sleep(0.2)
        dies()

    def env(rank):
        (tmp_path / str(rank)).mkdir()
        return {"TMPDIR": str(tmp_path / str(rank))}

    ranks = run_job(program, init=False, env=env)
    assert log_of(ranks).count(FAILED) == 1
    [finding] = ranks[0].findings
    assert (finding.kind, "killed by SIGKILL" in finding.detail) == ("rank_failed", True)


@pytest.mark.usefixtures("compiled_stand_in")
@pytest.mark.parametrize("fate", [dies, lambda: sys.exit(2)], ids=["is killed", "exits"])
def test_on_a_device_the_failure_is_told_although_no_call_fails(fate):
    def program(rank):
        dist.barrier()
        if rank == 1:
            fate()
        stand_in.act_as_a_device()
        dist.all_reduce(one())
        stand_in.synchronise()

    env = {"RANKGUARD_ON_HANG": "exit"}
    ranks = run_job(program, 3, like="nccl", env=env, dying=range(3), timeout=30)
    log = log_of(ranks)
    assert (log.count(FAILED), "rankguard: hang" in log, "stall" in log) == (1, False, False), log
    assert (ranks[0].status, ranks[2].status) == (1, 1)


class Done(Exception):
    pass


def all_leave_in_a_handler(rank):
    try:
        dist.barrier()
        raise Done
    except Done:
        dist.destroy_process_group()


def one_leaves_in_a_handler(rank):
    dist.barrier()
    if rank == 1:
        try:
            os.stat("/no/such/optional/file")
        except OSError:
            dist.destroy_process_group()
    time.sleep(2 * (rank == 0))


def catches_an_exit(rank):
    with contextlib.suppress(SystemExit):
        if rank == 1:
            sys.exit(2)
    dist.barrier()


def has_a_child_that_fails(rank):
    if rank == 1 and (child := os.fork()) == 0:
        os._exit(1)
    if rank == 1:
        os.waitpid(child, 0)
    dist.barrier()
    time.sleep(1.5)


@pytest.mark.parametrize(
    "program",
    [all_leave_in_a_handler, one_leaves_in_a_handler, catches_an_exit, has_a_child_that_fails],
)
def test_a_program_that_only_looks_as_if_it_failed_is_clean(program, tmp_path):
    assert_clean(ranks := run_job(program, env=reporting(tmp_path)))
    assert FAILED not in log_of(ranks)
    assert report_on(tmp_path / "reports", "--strict", "--require-complete")[0] == 0


SCRIPT = """
    import queue, sys, threading, torch.distributed as dist
    dist.init_process_group("gloo")
    dist.barrier()
    rank = dist.get_rank()
"""


def run_script(folder, source, *options):
    path = write_program(folder, textwrap.dedent(SCRIPT) + textwrap.dedent(source))
    command = sys.executable, "-m", "rankguard", "run", *options, "--", *torchrun(2), path
    return run_command(*command, env={"TMPDIR": str(folder)})


def test_an_exit_that_a_script_catches_is_no_crash(tmp_path):
    source = """
        try:
            sys.exit(rank)
        except SystemExit:
            pass
        raise SystemExit(0)
    """
    result = run_script(tmp_path, source, "--require-complete")
    assert (result.returncode, FAILED in result.stderr) == (0, False), result.stderr


@pytest.mark.parametrize(
    "source",
    [
        """
        try:
            dist.all_reduce(__import__("torch").ones(1) * (1 // (1 - rank)))
        finally:
            dist.barrier()
        """,
        """
        __import__("atexit").register(dist.barrier)
        dist.all_reduce(__import__("torch").ones(1) * (1 // (1 - rank)))
        """,
    ],
    ids=["finally", "exit handler"],
)
def test_a_barrier_in_the_cleanup_does_not_hide_the_exception(source, tmp_path):
    [finding] = json.loads(run_script(tmp_path, source, "--json").stdout)["findings"]
    assert (finding["kind"], finding["culprits"]) == ("call_mismatch", [1])
    assert_row(finding["detail"], "rank 1 had an exception first: ZeroDivisionError", "program.py")


def test_a_rank_that_a_thread_keeps_alive_still_speaks_and_names_the_cause(tmp_path):
    source = """
        threading.Thread(target=queue.Queue().get).start()
        if rank == 1:
            try:
                {}["label"]
            except KeyError as error:
                raise RuntimeError("training failed") from error
        dist.barrier()
    """
    path = write_program(tmp_path, textwrap.dedent(SCRIPT) + textwrap.dedent(source))
    env = reporting(tmp_path) | {"RANKGUARD": "1", "RANKGUARD_STALL": "2"}

    def findings():
        with contextlib.suppress(ValueError):  # There is no report yet.
            return report_on(tmp_path / "reports")[1]["findings"]

    with start_command(*torchrun(2), path, env=env) as launcher:
        await_condition(lambda: findings() and findings()[0]["kind"] == "rank_failed", 60)
        time.sleep(4)
        [finding] = findings()
        launcher.terminate()
        log = launcher.communicate(timeout=60)[1]
    assert log.count(FAILED) == 1
    assert "RuntimeError: training failed, from KeyError: 'label'" in finding["detail"]
    assert finding["source"] == '{}["label"]'


@pytest.mark.parametrize(("code", "status"), [(-1, 255), (256, 0)])
def test_the_status_is_the_one_that_the_system_gives(code, status):
    def program(rank):
        dist.barrier()
        sys.exit(code) if rank else time.sleep(2.5)

    log = log_of(run_job(program, dying=(1,)))
    assert (f"exited with status {status}" in log, FAILED in log) == (bool(status), bool(status))


def test_one_node_of_two_that_is_stopped_is_named(tmp_path):
    port = free_port()

    def node(number):
        (folder := tmp_path / str(number)).mkdir()
        options = "--nnodes", 2, "--node-rank", number, "--master-addr", "127.0.0.1"
        command = *torchrun(1, *options, "--master-port", port), PROGRAM, "goes on"
        return start_command(*command, env={"RANKGUARD": "1", "TMPDIR": str(folder)}, cwd=tmp_path)

    with node(0) as first, node(1) as second:
        await_condition((tmp_path / "pid1").exists, 60)
        second.terminate()
        log = first.communicate(timeout=60)[1]
    assert (log.count(FAILED), "rankguard: hang" in log) == (1, False), log
    assert_row(log, "rank 1", "was stopped by its launcher")


def test_an_error_that_the_guard_has_raised_is_not_a_second_finding():
    def program(rank):
        with rankguard.label(rank):
            dist.all_reduce(one())
        try:
            rankguard.flush() if rank else time.sleep(3)
        except rankguard.RankGuardError:
            sys.exit(1)
        os._exit(0)

    log = log_of(run_job(program, env={"RANKGUARD_ACTION": "raise"}, dying=(1,)))
    assert ("label_mismatch" in log, FAILED in log) == (True, False)


def test_an_exception_stays_text_and_the_callback_has_the_culprit():
    def program(rank):
        rankguard.on_finding(lambda finding: print(finding.kind, finding.culprits))
        dist.barrier()
        if rank == 1:
            try:
                raise ValueError("\x1b[2J" + "long " * 10_000)
            except ValueError:
                sys.exit(1)
        catching(dist.barrier)

    ranks = run_job(program, dying=(1,))
    assert ("\x1b" in ranks[1].stderr, len(ranks[1].stderr) < 2000) == (False, True)
    assert_row(ranks[1].stderr, FAILED, line_of(program, "raise ValueError"))
    assert [rank.stdout for rank in ranks] == ["rank_failed (1,)\n"] * 2
