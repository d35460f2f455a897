"""The doctor, inside a program and as a job of its own."""

import dataclasses
import json
import socket
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import rankguard
from rankguard._cli import main
from rankguard._doctor import examination
from rankguard._doctor.launch import _slurm_variables
from tests import faults, stand_in
from tests.interpreters import PYTHON
from tests.jobs import (
    LARGE,
    RAISE,
    assert_clean,
    run_command,
    run_job,
    start_command,
    torchrun,
    write_program,
)
from tests.versions import GLOO_HAS_ALL_OPS

DOCTOR = *PYTHON, "-m", "rankguard", "doctor"


def ops_run(report):
    return [op for op in report.groups[0].ops if set(op.statuses) != {"skipped"}]


def test_a_sound_group_passes_with_no_other_group_made_and_no_help_from_the_guard():
    def program(rank):
        group = dist.new_group([0, 2])
        report = rank != 1 and rankguard.doctor(group, max_bytes=1 << 16)
        return report, dist.get_pg_count()

    ranks = run_job(program, 3, unguarded=(2,))
    assert_clean(ranks, verified=0)
    report, groups = ranks[0].value
    assert (report.ok, groups, report) == (True, 2, ranks[2].value[0])
    assert (report.groups[0].global_ranks, report.groups[0].sizes) == (
        (0, 2),
        (8, 128, 2048, 32768),
    )
    assert len(ops_run(report)) == (10 if GLOO_HAS_ALL_OPS else 8)


@pytest.mark.parametrize(
    ("fault", "bracket"), [("miswired", (None, 8)), ("large", (LARGE - 8, LARGE))]
)
def test_both_faults_fail_every_op_and_the_threshold_is_bracketed(fault, bracket):
    ranks = run_job(lambda rank: rankguard.doctor(max_bytes=1 << 15), 4, fault=fault, env=RAISE)
    report = ranks[0].value
    assert not report.ok
    assert not report
    assert all(rank.value == report for rank in ranks)
    assert all(op.failure for op in ops_run(report))
    for op in ops_run(report)[:6]:  # The gathers and the scatter.
        assert (op.failure.largest_passing_bytes, op.failure.smallest_failing_bytes) == bracket
    assert report.groups[0].ops[0].failure.recovered_ranks == faults.recovered(4)
    assert f"all_gather fails from {bracket[1]:,} bytes per rank" in str(report)
    assert "global ranks by slot: [0, 3, 1, 2]" in str(report)


def test_one_wrong_byte_on_one_rank_fails_it():
    def flip_last_byte(tensor):
        damaged = tensor.clone()
        damaged.view(-1).view(torch.uint8)[-1:] ^= 1
        return damaged

    def program(rank):
        if rank == 0:
            faults.tamper_with_inputs(flip_last_byte)
        return rankguard.doctor(max_bytes=256)

    report = run_job(program)[1].value
    assert all("bytes that no rank sent" in op.failure.detail for op in ops_run(report))


def test_what_cannot_run_is_skipped_and_not_passed():
    def program(rank):
        def refuse(*args):
            raise RuntimeError("ProcessGroupGloo does not support alltoall")

        dist.all_to_all = refuse
        return rankguard.doctor(max_bytes=64)

    report = run_job(program, fault="miswired", wiring=lambda size: [1, 0])[0].value
    skipped = {op.op for op in report.groups[0].ops if set(op.statuses) == {"skipped"}}
    assert skipped >= {"gather", "scatter", "all_to_all"}
    assert "all_to_all skipped: the backend does not support it" in str(report)

    for version, warns in (("2.26.2", True), ("2.27.3", True), ("2.21.5", False)):
        text = str(dataclasses.replace(report, versions={"nccl": version}))
        assert ("NCCL_ALGO=allgather:^NVLS" in text) == warns


def test_one_rank_gives_no_verdict_on_order():
    [rank] = run_job(lambda rank: main(["doctor", "--max-bytes", "64"]), 1)
    assert (rank.value, "No verdict on order" in rank.stdout) == (2, True)


def test_alone_it_ends_its_processes_when_it_is_terminated():
    with start_command(sys.executable, "-m", "rankguard", "doctor") as process:
        children, deadline = (
            Path(f"/proc/{process.pid}/task/{process.pid}/children"),
            time.time() + 60,
        )
        while len(workers := children.read_text().split()) < 4 and time.time() < deadline:
            time.sleep(0.05)
        time.sleep(0.2)
        process.terminate()
        process.wait(20)
        assert [Path("/proc", pid).exists() for pid in workers] == [False] * 4


def test_alone_it_starts_its_own_processes(tmp_path):
    (scratch := tmp_path / "a folder, né?").mkdir()
    result = run_command(*DOCTOR, "--json", "--max-bytes", "4KiB", env={"TMPDIR": str(scratch)})
    report = json.loads(result.stdout)
    assert (result.returncode, report["ok"]) == (0, True)
    assert [group["global_ranks"] for group in report["groups"]][:2] == [[0, 1, 2, 3], [0, 2]]
    assert report["versions"]["torch"] == torch.__version__


def test_under_srun_it_takes_its_place_from_slurm(monkeypatch):
    step = {
        "PROCID": "9",
        "LOCALID": "1",
        "STEP_NUM_TASKS": "16",
        "STEP_NODELIST": "gpu[07-08,11],b2",
    }
    for name, value in step.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    found = _slurm_variables()
    assert [found[name] for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR")] == ["9", "16", "gpu07"]


def doctor_with_gpus(seen, hostid=lambda rank: "host"):
    """`seen(rank)` names the GPUs that a rank sees. Each returns its status and its GPU."""

    def program(rank):
        gpus, chosen, new_group = seen(rank), [], dist.new_group
        dist.is_nccl_available, torch.cuda.device_count = lambda: True, lambda: len(gpus)
        torch.cuda.set_device = chosen.append
        torch.cuda.get_device_properties = lambda index: SimpleNamespace(uuid=gpus[index])
        nccl = stand_in.register()
        dist.new_group = lambda ranks, timeout, backend, **options: new_group(
            ranks, timeout, backend and nccl, **options
        )
        return main(["doctor", "--max-bytes", "64"]), chosen

    return run_job(program, env=lambda rank: {"LOCAL_RANK": str(rank), "NCCL_HOSTID": hostid(rank)})


@pytest.mark.usefixtures("compiled_stand_in")
@pytest.mark.parametrize(
    ("seen", "hostid", "chosen"),
    [
        pytest.param(lambda rank: "AB", lambda rank: "host", [1], id="all see all"),
        pytest.param(lambda rank: "AB"[rank], lambda rank: "host", [0], id="gpus-per-task=1"),
        pytest.param(lambda rank: "A", str, [0], id="NCCL_HOSTID"),
    ],
)
def test_nccl_is_tested_wherever_each_rank_has_a_gpu_of_its_own(seen, hostid, chosen):
    first, second = doctor_with_gpus(seen, hostid)
    assert (first.value, second.value) == ((0, [0]), (0, chosen))
    assert "world on nccl, global ranks [0, 1]" in first.stdout


@pytest.mark.usefixtures("compiled_stand_in")
@pytest.mark.parametrize(
    ("seen", "status"), [(lambda rank: "A", 2), (lambda rank: "A"[rank:], 2), (lambda rank: "", 0)]
)
def test_a_doctor_that_sees_gpus_and_tests_none_gives_no_verdict(seen, status):
    ranks = doctor_with_gpus(seen)
    assert [rank.value[0] for rank in ranks] == [status] * 2
    assert "NCCL skipped" in ranks[0].stdout
    assert ("No verdict" in ranks[0].stdout, "Passed" in ranks[0].stdout) == (
        status == 2,
        not status,
    )


def test_two_nodes_pass_the_doctor_and_a_misorder_across_them_has_the_right_ranks(tmp_path):
    program = write_program(
        tmp_path,
        """
        import sys, torch, torch.distributed as dist, rankguard
        from rankguard._cli import main
        from tests import faults

        dist.init_process_group("gloo")
        faults.register_miswired()
        group = dist.new_group([0, 1, 3], backend="miswired")
        if dist.get_rank() != 2:
            dist.all_gather(list(torch.zeros(3, 1)), torch.ones(1) * dist.get_rank(), group)
            failure = rankguard.doctor(group, 64).groups[0].ops[0].failure
            found = rankguard.findings()[0].recovered_global_ranks, failure.recovered_global_ranks
            sys.stdout.write(f"{found}\\n")
        status = main(["doctor", "--max-bytes", "1k"])
        dist.destroy_process_group()
        sys.exit(status)
        """,
    )
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = (
            "--nnodes",
            "2",
            "--master-addr",
            "127.0.0.1",
            "--master-port",
            probe.getsockname()[1],
        )
    with start_command(*torchrun(2, *address, "--node-rank", "1"), program) as second:
        first = run_command(*torchrun(2, *address, "--node-rank", "0"), program)
        stdout = first.stdout + second.communicate(timeout=60)[0]
    assert (first.returncode, second.returncode) == (0, 0), first.stderr
    assert stdout.count("((0, 3, 1), (0, 3, 1))") == 3
    assert "subgroup across hosts on gloo, global ranks [0, 3]" in stdout
    assert stdout.count("Passed: every byte") == 1


@pytest.mark.parametrize(
    ("error", "status", "verdict"),
    [
        (
            dist.DistBackendError("NCCL error\nLast error:\npeer access is not supported"),
            1,
            "FAILED",
        ),
        (RuntimeError("CUDA error: operation not supported"), 1, "FAILED"),
        (RuntimeError("Backend nccl does not support it"), 2, "No verdict"),
    ],
)
def test_a_backend_that_was_not_proved_is_never_a_pass(error, status, verdict):
    def program(rank):
        world = dist.group.WORLD

        def failing(real):
            return lambda probe, group, *rest: (
                real(probe, group, *rest) if group is world else fail()
            )

        def fail():
            raise error

        examination.run_probe = failing(examination.run_probe)
        return main(["doctor", "--max-bytes", "64"])

    root = run_job(program, 3)[0]
    assert (root.value, root.stdout.splitlines()[-1].split(":")[0]) == (status, verdict)
    assert status == 2 or str(error).splitlines()[-1] in root.stdout
