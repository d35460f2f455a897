"""`scripts/gpu.sh`, as far as a CPU can run it."""

import os
import shlex
import sys
from functools import partial

import pytest
import torch

from tests.gpu.runner import CHECKS
from tests.interpreters import PYTHON, ROOT
from tests.jobs import needs_fsdp, repeat, run_command, write_program
from tests.versions import GLOO_HAS_ALL_OPS

needs_all_ops = pytest.mark.skipif(not GLOO_HAS_ALL_OPS, reason="the stand-in needs gloo's ops")
rehearsal = pytest.mark.usefixtures("compiled_stand_in")


def gpu_script(*arguments, **env):
    env = {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": "", **env}
    return run_command(ROOT / "scripts" / "gpu.sh", *arguments, env=env, timeout=480)


@pytest.fixture
def rehearse(tmp_path):
    python = write_program(tmp_path, f'#!/bin/sh\nexec {shlex.join(PYTHON)} "$@"', "python")
    python.chmod(0o700)
    return partial(gpu_script, "--rehearse", PYTHON=str(python))


def table_in(result):
    """The headings of its setups, and each check's cells."""
    rows = [line[2:-2].split(" | ") for line in result.stdout.splitlines() if line[:2] == "| "]
    return rows[0][1:], {title: cells for title, *cells in rows[2:]}


def test_without_a_gpu_it_exits_2_and_says_so():
    result = gpu_script()
    assert (result.returncode, result.stdout) == (2, "")
    assert f"there is no GPU that torch {torch.__version__} can use" in result.stderr


def test_it_needs_none_of_the_suites_own_packages():
    absent = "pytest", "hypothesis", "cloudpickle", "ninja"
    program = f"import sys; sys.modules |= dict.fromkeys({absent}); import tests.gpu.runner"
    result = run_command(sys.executable, "-c", program)
    assert result.returncode == 0, result.stderr


def test_an_unknown_check_is_refused_with_the_choices(rehearse):
    result = rehearse("fsdp3")
    assert (result.returncode, "no check is named fsdp3" in result.stderr) == (2, True)


@rehearsal
@needs_fsdp
@needs_all_ops
@repeat
def test_every_check_and_benchmark_runs_in_a_rehearsal(rehearse):
    result = rehearse()
    assert result.returncode == 0, result.stdout
    setups, rows = table_in(result)
    assert setups == ["The stand-in for NCCL, 2 ranks", "Gloo, 2 ranks"]
    assert "A rehearsal, with no GPU" in result.stdout
    for check in CHECKS.values():
        ran = set(rows[check.title]) - {"-"}
        assert len(ran) == 1
        assert (ran == {"passed"}) != check.is_benchmark


@rehearsal
@needs_all_ops
def test_where_two_ranks_cannot_share_a_gpu_it_falls_back_and_says_which_ran(rehearse):
    names = "every_op", "misorder", "completion", "no_host_sync", "capture", "ddp", "doctor"
    result = rehearse(*names, REHEARSAL_REFUSES_TWO_RANKS="1")
    setups, rows = table_in(result)
    assert (result.returncode, setups[0]) == (0, "The stand-in for NCCL, 1 rank"), result.stdout
    assert (rows["Every op"], rows[CHECKS["misorder"].title]) == (["passed"] * 2, ["-", "passed"])
    assert "2 ranks did not work even without the guard" in result.stdout
    assert "Duplicate GPU detected" in result.stdout


@rehearsal
@needs_all_ops
@repeat
def test_it_starts_fresh_processes_as_a_gpu_needs_and_goes_on_past_a_failure(rehearse):
    env = {"REHEARSAL_START_METHOD": "spawn", "RANKGUARD_OPS": "scatter"}
    result = rehearse("batching", "mixed_devices", **env)
    assert result.returncode == 1
    assert list(table_in(result)[1].values()) == [["FAILED: exit status 1", "-"], ["-", "passed"]]
    assert "left out by RANKGUARD_OPS" in result.stdout


@rehearsal
def test_it_keeps_to_its_time_and_calls_nothing_passed_that_did_not_run(rehearse):
    result = rehearse("--seconds", "4", "stall", "hang", "chaos")
    cells = {cell for cells in table_in(result)[1].values() for cell in cells}
    assert (result.returncode, "NOT RUN: out of time" in cells) == (1, True)
    assert "passed" not in table_in(result)[1][CHECKS["stall"].title]


def test_it_installs_the_wheels_that_it_is_given_for_this_run_alone(tmp_path):
    (wheels := tmp_path / "some wheels").mkdir()
    write_program(tmp_path / "source", "raise SystemExit('from the wheel')", "torch.py")
    setup = "import setuptools; setuptools.setup(name='x', version='1', py_modules=['torch'])"
    write_program(tmp_path / "source", setup, "setup.py")
    run_command(sys.executable, "-m", "build", "-wn", "-o", wheels, tmp_path / "source")
    (scratch := tmp_path / "scratch").mkdir()
    result = gpu_script(WHEELS=str(wheels), TMPDIR=str(scratch))
    assert (result.stderr.splitlines()[-1], os.listdir(scratch)) == ("from the wheel", [])
