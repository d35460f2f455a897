"""The training state under real frameworks. Run these with `LIBRARIES=1 scripts/test.sh`."""

import pytest

from tests.interpreters import ROOT
from tests.jobs import report_on, run_command, torchrun
from tests.test_recipes import OFFLINE, require

PACKAGES = {"trainer": ["transformers", "accelerate"]}
WITH_DDP = "trainer", "accelerate", "lightning"
DEEPSPEED = "deepspeed-0", "deepspeed-1", "deepspeed-2", "deepspeed-3"


def report_of(framework, mistake, folder):
    require(PACKAGES.get(framework, [framework.partition("-")[0]]))
    env = OFFLINE | {"RANKGUARD": "1", "RANKGUARD_REPORT": str(folder / "reports")}
    command = *torchrun(2), ROOT / "tests" / "frameworks.py", framework, mistake
    result = run_command(*command, env=env, cwd=folder.parent, timeout=400)
    assert result.returncode == 0, result.stderr
    return report_on(folder / "reports", "--strict", "--min-verified", "40")


def only_finding(framework, mistake, folder):
    status, report = report_of(framework, mistake, folder)
    [finding] = report["findings"]
    assert (status, finding["ranks"]) == (1, [0, 1])
    return finding


@pytest.mark.parametrize("framework", [*WITH_DDP, *DEEPSPEED])
def test_a_sound_job_passes_a_strict_gate_with_its_weights_and_batches_compared(
    framework, tmp_path
):
    status, report = report_of(framework, "none", tmp_path)
    assert (status, report["compared"]["batches"] > 0) == (0, True), report
    assert ("weights" in report["compared"]) == (framework != "deepspeed-3")


# From ZeRO stage 1, each rank updates a shard and gathers the rest, so the weights stay equal.
@pytest.mark.parametrize("framework", [*WITH_DDP, "deepspeed-0"])
def test_a_learning_rate_that_differs(framework, tmp_path):
    finding = only_finding(framework, "rate", tmp_path)
    assert (finding["kind"], finding["step"]) == ("replica_mismatch", 11)
    assert "The learning rates differ: 0.01 on rank 0, 0.02 on rank 1." in finding["detail"]


@pytest.mark.parametrize("framework", ["trainer", "accelerate"])
def test_a_bypass(framework, tmp_path):
    finding = only_finding(framework, "bypass", tmp_path)
    assert (finding["step"], "bypassed the DDP wrapper" in finding["detail"]) == (1, True)


@pytest.mark.parametrize("framework", DEEPSPEED[:3])
def test_a_checkpoint_loaded_on_one_rank(framework, tmp_path):
    finding = only_finding(framework, "load", tmp_path)
    assert (finding["step"], "was loaded on rank 1 only" in finding["detail"]) == (10, True)


@pytest.mark.parametrize("framework", [*WITH_DDP, *DEEPSPEED])
def test_the_same_batches(framework, tmp_path):
    assert only_finding(framework, "same_batch", tmp_path)["kind"] == "same_batch"


@pytest.mark.parametrize("framework", DEEPSPEED[1:])
def test_zero_discards_a_nan_gradient_but_not_a_nan_from_its_optimizer(framework, tmp_path):
    assert report_of(framework, "nan", tmp_path / "gradient")[0] == 0
    [finding] = report_of(framework, "nan rate", tmp_path / "optimizer")[1]["findings"]
    assert (finding["kind"], finding["step"], finding["culprits"]) == ("non_finite", 10, [1])


@pytest.mark.parametrize("framework", [*WITH_DDP, "deepspeed-0"])
def test_a_nan(framework, tmp_path):
    finding = only_finding(framework, "nan", tmp_path)
    assert (finding["kind"], finding["step"], finding["culprits"]) == ("non_finite", 10, [1])


@pytest.mark.parametrize("framework", WITH_DDP)
def test_datasets_that_differ_in_length(framework, tmp_path):
    finding = only_finding(framework, "length", tmp_path)
    assert "320 items on rank 0; 328 items on rank 1" in finding["detail"]
