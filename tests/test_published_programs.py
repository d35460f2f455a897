"""The guard under training programs that others wrote. Run these with `LIBRARIES=1`."""

import re

import pytest

from tests.interpreters import ROOT
from tests.jobs import DEEP, report_on, run_command, torchrun
from tests.test_recipes import OFFLINE, require

# The finding for each program's planted mistake, and words from it.
MISTAKES = {
    "trl": ("dataset_mismatch", "shuffle with different seeds: 7 on rank 0; 8 on rank 1"),
    "sentence_transformers": ("replica_mismatch", "word_embeddings.weight"),
    "mmengine": ("same_batch", "the same"),
    "ignite": ("replica_mismatch", "The learning rates differ: 0.05 on rank 0, 0.1 on rank 1"),
}


def run(library, folder, env, *arguments):
    """The hash of the weights, and the job's log."""
    require([library])
    folder.mkdir()
    env = OFFLINE | {"HF_HOME": str(folder), "RANKGUARD_REPORT": str(folder / "reports")} | env
    command = *torchrun(2), ROOT / "tests" / "published.py", library, *arguments
    result = run_command(*command, env=env, cwd=folder, timeout=400)
    assert result.returncode == 0, result.stderr
    return re.search(r"^WEIGHTS (\w+)", result.stdout, re.MULTILINE)[1], result.stderr


@pytest.mark.parametrize("library", MISTAKES)
def test_the_guard_changes_no_bit_and_finds_nothing(library, tmp_path):
    unguarded, _ = run(library, tmp_path / "unguarded", {})
    for name, env in (("default", {"RANKGUARD": "1"}), ("deep", DEEP)):
        weights, log = run(library, tmp_path / name, env)
        status, report = report_on(tmp_path / name / "reports", "--strict", "--min-verified", "40")
        assert (weights, status, report["notices"]) == (unguarded, 0, []), log
        assert report["compared"]["weights"] > 0 < report["compared"]["batches"], log


@pytest.mark.parametrize("library", MISTAKES)
def test_a_mistake_in_its_configuration_is_one_finding(library, tmp_path):
    _, log = run(library, tmp_path / "job", {"RANKGUARD": "1"}, "mistake")
    [finding] = report_on(tmp_path / "job" / "reports")[1]["findings"]
    kind, words = MISTAKES[library]
    assert (finding["kind"], words in finding["detail"]) == (kind, True), log
