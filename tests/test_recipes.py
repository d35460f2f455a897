"""The recipes, under the real frameworks. Run these with `LIBRARIES=1 scripts/test.sh`."""

import importlib.util
import json
import re
import sys
import tempfile
from pathlib import Path

import pytest
from filelock import FileLock

from tests.interpreters import ROOT
from tests.jobs import report_on, run_command, torchrun

RECIPES = ROOT / "examples" / "recipes"
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "DS_ACCELERATOR": "cpu",
}
# Its packages, its launcher, and the context and the `via` of its loop's first finding in a drill.
FRAMEWORKS = {
    "trainer": (["transformers", "accelerate"], torchrun(2), {"step": 2}, "operations.py"),
    "accelerate": (["accelerate"], torchrun(2), {"batch": 0}, "operations.py"),
    "lightning": (["lightning"], [sys.executable], {"step": 0}, "distributed.py"),
    "deepspeed": (["deepspeed"], torchrun(2), {"step": 0}, "partition_parameters.py"),
    "ray": (["ray"], [sys.executable], {"step": 0}, None),
    "metrics": (["wandb", "prometheus_client"], torchrun(2), {}, None),
}


def require(packages):
    for package in packages:  # Not imported: this process is forked from, and must have no threads.
        if importlib.util.find_spec(package) is None:
            pytest.skip(f"{package} is not installed")


def run_recipe(name, folder, env):
    packages, launcher, *_ = FRAMEWORKS[name]
    require(packages)
    env = OFFLINE | {"RANKGUARD_REPORT": str(folder / "reports")} | env
    command = *launcher, RECIPES / f"with_{name}.py", env["RANKGUARD_REPORT"]
    with FileLock(Path(tempfile.gettempdir(), f"rankguard-{name}.lock")):  # Two Rays would clash.
        result = run_command(*command, env=env, cwd=folder, timeout=400)
    log = result.stdout + result.stderr
    assert (result.returncode, "Traceback" in log) == (0, False), log
    assert re.search(
        r"on rank 0 of \d\. The ranks \w+ (on )?\d+ collectives(?!.*collectives? \()", log
    ), log
    return report_on(folder / "reports", "--strict", "--require-complete", "--min-verified", "6")


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_a_recipe_passes_the_gate_in_deep_mode(name, tmp_path):
    status, merged = run_recipe(name, tmp_path, {"RANKGUARD_DEEP": "1"})
    assert status == 0, merged


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_a_drill_shows_a_recipes_step_and_the_frameworks_line(name, tmp_path):
    spared = "*,!*/torch/*"  # DeepSpeed's own gathers are drilled only if they are named.
    env = {"RANKGUARD_CHAOS": "drill", "RANKGUARD_CHAOS_SITES": spared}
    status, merged = run_recipe(name, tmp_path, env)
    context, via = FRAMEWORKS[name][2:]
    first = next(f for f in merged["findings"] if "initialize(" not in f["source"])
    assert (status, first["context"]) == (1, context)
    assert (first["via"] and first["via"].rpartition("/")[2].partition(":")[0]) == via
    if name == "metrics":
        assert 'rankguard{count="errors",rank="1"} 3.0' in (tmp_path / "rank1.prom").read_text()
        runs = [path.read_bytes() for path in tmp_path.glob("wandb/offline-run-*/*.wandb")]
        assert [b"slot 0 holds rank 1's data" in run for run in runs] == [True, True]


def test_the_chaos_search_has_a_verdict_on_a_stock_trainer(tmp_path):
    require(FRAMEWORKS["trainer"][0])
    search = sys.executable, "-m", "rankguard", "chaos", "--json", tmp_path / "verdicts.json", "--"
    job = *torchrun(2), RECIPES / "with_trainer.py"
    result = run_command(*search, *job, env=OFFLINE, cwd=tmp_path, timeout=600)
    verdicts = json.loads((tmp_path / "verdicts.json").read_text())
    [site] = verdicts["sites"]
    assert (result.returncode, site["verdict"]) == (1, "order_dependent")
    before, after = (re.search(r"'eval_hardest': (\d+)", line)[1] for line in site["changes"][:2])
    assert before != after
    assert any("'eval_runtime': '<varies>'" in line for line in verdicts["left_out"])


def test_the_manuals_recipes_are_parts_of_the_programs_that_are_run():
    page = (ROOT / "docs" / "getting-started.md").read_text() + (
        ROOT / "docs" / "alerts.md"
    ).read_text()
    programs = [path.read_text().splitlines() for path in RECIPES.glob("*.py")]
    lines = {line.strip() for program in programs for line in program}
    shown = "".join(re.findall(r"```py\n(.*?)```", page, re.DOTALL)).splitlines()
    assert len(shown) > 5
    assert [line for line in shown if line.strip() not in lines] == []
