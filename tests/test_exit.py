"""A guarded process ends as an unguarded one does, and leaves nothing in the next run's way."""

import socket
import struct
import textwrap

import pytest

from tests.interpreters import PYTHON, THOROUGH
from tests.jobs import report_on, run_command, torchrun, write_program

pytestmark = pytest.mark.xdist_group("exit")  # Its tests share a job.

# Each rank is forked, to save its import of torch, and then ends through Python's own shutdown.
JOBS = """
import os, sys, time, torch, torch.distributed as dist, rankguard
{imports}

def fork_ranks(runs):
    for run in range(runs):
        children = []
        for rank in range(2):
            if (child := os.fork()) == 0:
                return run, rank
            children.append(child)
        statuses = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
        # If both ranks free a FileStore at the same instant, torch has each leave it to the other.
        if os.path.exists("store") and open("store", "rb").read().endswith({freed_by_all!r}):
            os.remove("store")
        print("statuses", statuses, "file left:", os.path.exists("store"), flush=True)
    sys.exit()

(run, rank), path = fork_ranks({runs}), os.path.abspath("store")
dist.init_process_group("gloo", rank=rank, world_size=2, {start})
"""
NO_USERS = b"refcount/" + struct.pack("=I", 1) + b"0"  # A FileStore's record of that.
ENDED_WELL = "statuses [0, 0] file left: False\n"
FILE = 'init_method="file://" + path'
STARTS = {
    "file": FILE,
    "FileStore": "store=dist.FileStore(path, 2)",
    "PrefixStore": 'store=dist.PrefixStore("job", dist.FileStore(path, 2))',
    "tcp": 'init_method="tcp://127.0.0.1:{port}"',
    "tcp without libuv": 'init_method="tcp://127.0.0.1:{port}?use_libuv=0"',
}
TRAINING = """
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
model(torch.ones(2)).sum().backward()
dist.all_gather_object([0, 0], rank, dist.new_group())
dist.barrier()
"""


def run_ranks(folder, body, start=FILE, runs=1, env=None):
    with socket.create_server(("127.0.0.1", 0)) as free:
        start = start.format(port=free.getsockname()[1])
    imports = "import torch._dynamo" if "model" in body else ""
    source = JOBS.format(start=start, runs=runs, imports=imports, freed_by_all=NO_USERS)
    source += textwrap.dedent(body)
    return run_command(*PYTHON, write_program(folder, source), cwd=folder, env=env)


@pytest.fixture(scope="module")
def torch_frees_groups_at_exit(tmp_path_factory):
    unguarded = run_ranks(tmp_path_factory.mktemp("job"), "dist.barrier()", env={"RANKGUARD": "0"})
    if "file left: True" in unguarded.stdout:
        pytest.skip("without a destroy, this torch keeps its groups to the end, as 2.16 does")


needs_freeing = pytest.mark.usefixtures("torch_frees_groups_at_exit")


@needs_freeing
@pytest.mark.parametrize("start", STARTS)
def test_a_job_can_be_run_again_on_every_kind_of_store_with_a_destroy_or_without(start, tmp_path):
    ending = "if run % 2: dist.destroy_process_group()"
    runs = 3 if THOROUGH or start in ("file", "tcp") else 2
    result = run_ranks(tmp_path, TRAINING + ending, STARTS[start], runs)
    assert result.stdout.count(ENDED_WELL) == runs, result
    assert result.stderr.count("The ranks agreed on") == runs, result.stderr


def test_a_job_can_be_run_twice_under_torchrun(tmp_path):
    source = 'import torch.distributed as dist; dist.init_process_group("gloo"); dist.barrier()'
    program = write_program(tmp_path, source)
    for _ in range(2):
        result = run_command(*torchrun(2), program, env={"RANKGUARD": "1"})
        assert (result.returncode, "The ranks agreed on" in result.stderr) == (0, True), (
            result.stderr
        )


@needs_freeing
@pytest.mark.parametrize(
    ("extra", "env"),
    [
        pytest.param("rankguard.on_finding(lambda finding: model)", {}, id="a callback"),
        pytest.param("", {"RANKGUARD_DEEP": "1"}, id="deep"),
        pytest.param("", {"RANKGUARD_REPORT": "reports"}, id="a report"),
        pytest.param(
            "time.sleep(2.5 * rank); dist.barrier()", {"RANKGUARD_STALL": "1"}, id="stall"
        ),
    ],
)
def test_no_feature_keeps_the_store_alive(extra, env, tmp_path):
    assert ENDED_WELL in run_ranks(tmp_path, TRAINING + extra, env=env).stdout


@needs_freeing
def test_a_last_call_that_nobody_waits_for_still_reaches_a_late_peer(tmp_path):
    body = """
        total = torch.ones(1)
        if rank == 0:
            time.sleep(5)
            dist.reduce(total, 0)
            print("total", total.item())
        else:
            work = dist.reduce(total, 0, async_op=True)
        """
    result = run_ranks(tmp_path, body)
    assert ("total 2.0" in result.stdout, ENDED_WELL in result.stdout) == (True, True), result


@needs_freeing
def test_a_collective_in_a_destructor_runs_at_exit(tmp_path):
    body = """
        class Logger:
            def __init__(self):
                self.group, self.total, self.write = dist.group.WORLD, torch.ones(1), os.write
                self.slots, self.sleep = [torch.zeros(1), torch.zeros(1)], time.sleep

            def __del__(self):
                self.group.allreduce([self.total]).wait()
                self.group.allgather([self.slots], [self.total]).wait()
                self.write(1, b"total %d\\n" % self.slots[1].item())
                self.sleep(0.5)  # Torch aborts if Python frees a tensor that gloo still holds.

        logger = Logger()
        dist.barrier()
        """
    result = run_ranks(tmp_path, body, env={"RANKGUARD_REPORT": "reports"})
    assert (result.stdout.count("total 2\n"), ENDED_WELL in result.stdout) == (2, True), result
    assert report_on(tmp_path / "reports", "--require-complete")[0] == 0


def test_a_callback_that_is_busy_in_torch_at_exit_does_not_abort_the_process(tmp_path):
    body = """
        def grind(finding):
            while True:
                torch.ones(200, 200) @ torch.ones(200, 200)

        sys.modules["rankguard._report.callbacks"].AT_EXIT = 1
        rankguard.on_finding(grind)
        dist.barrier(dist.new_group([1, 0]))
        dist.destroy_process_group()
        """
    result = run_ranks(tmp_path, body)
    assert (ENDED_WELL in result.stdout, "group_order" in result.stderr) == (True, True), result
