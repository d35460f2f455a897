"""The accelerator path on real GPUs. These tests skip where there are none."""

import sys

import pytest
import torch

from tests.jobs import run_command, torchrun

# Counting devices does not start CUDA, which would break the other tests' forks.
GPUS = torch.cuda.device_count()


@pytest.mark.skipif(GPUS < 1, reason="needs a GPU")
def test_the_gpu_and_the_cpu_agree_on_digests():
    result = run_command(sys.executable, "-m", "tests.on_gpus", "digests")
    assert result.returncode == 0, result.stderr


@pytest.mark.skipif(GPUS < 2, reason="needs two GPUs")
@pytest.mark.parametrize("batch", ["1", "4"])
@pytest.mark.parametrize(
    "check", ["every_op", "no_host_sync", "misorder", "capture", "reduce_overhead", "fsdp"]
)
def test_on_nccl(check, batch):
    result = run_command(*torchrun(2), "-m", "tests.on_gpus", check, env={"RANKGUARD_BATCH": batch})
    assert result.returncode == 0, result.stderr
