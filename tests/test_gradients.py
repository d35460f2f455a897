"""`rankguard compare --gradients`, on real programs."""

import contextlib
import itertools
import json
import os
import re
import signal
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rankguard._cli import main
from rankguard._gradients.sketch import GRADIENT_BUCKETS, sketch_of
from rankguard._hooks.shards import Shard
from tests import trainers
from tests.interpreters import ROOT, WARM_PYTHON
from tests.jobs import await_condition, line_of, repeat, torchrun, write_program
from tests.test_recipes import OFFLINE, require
from tests.trainers import CORRECT, UNCLEAR, WRONG
from tests.versions import FSDP_RUNS_ON_CPU

MOST_RUNS = 6


@pytest.fixture
def compare_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # This process is pytest's.

    def run(*command, options=(), ranks=2):
        own = "compare", "--gradients", "--ranks", ranks, "--json", "answer.json", "--timeout", 90
        status = main(list(map(str, (*own, *options, "--", *command))))
        stdout, stderr = capsys.readouterr()
        runs = sum(line.startswith("run ") for line in stderr.splitlines())
        answer = json.loads(Path("answer.json").read_text())
        return SimpleNamespace(status=status, text=stderr + stdout, runs=runs, answer=answer)

    return run


@pytest.fixture
def compare(compare_command):
    def run(name, *arguments, **keywords):
        if not FSDP_RUNS_ON_CPU and ("fsdp" in name or keywords.get("ranks") == 4):
            pytest.skip("this torch runs FSDP on GPUs only")
        command = *WARM_PYTHON, trainers.__file__, "{ranks}", name, *arguments
        return compare_command(*command, **keywords)

    return run


def assert_answer(run, status, words, ranks=2):
    assert run.status == status, run.text
    assert [each for each in words if each.format(N=ranks) not in run.text] == [], run.text
    assert run.runs <= MOST_RUNS, run.text
    assert os.listdir() == ["answer.json"]  # No run has come as far as a checkpoint.


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_program_passes(name, compare):
    assert_answer(compare(name), 0, CORRECT[name][1])


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_gradient_is_described_and_its_cause_named(name, compare):
    assert_answer(compare(name), 1, WRONG[name][1])


@pytest.mark.parametrize("name", UNCLEAR)
def test_what_cannot_be_told_has_no_verdict_and_a_reason(name, compare):
    assert_answer(compare(name), 2, UNCLEAR[name][1])


IN_BFLOAT16 = (
    "ddp by_hand under_fsdp2 under_fsdp1 with_tensor_parallelism with_accumulation"
    " with_two_optimizers_for_one_model with_a_batch_norm divides_by_the_global_count"
    " sums_over_all_ranks clip_local clip_put_back simclr siglip"
    " global_mean_averaged_again by_hand_with_no_division clip_local_put_back mean_of_means"
)


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[repeat] * bool(at % 3)) for at, n in enumerate(IN_BFLOAT16.split())],
)
def test_in_bfloat16_and_on_three_ranks(name, compare):
    words = WRONG[name][1] if name in WRONG else ()
    assert_answer(compare(name, "bfloat16", ranks=3), int(name in WRONG), words, ranks=3)


@pytest.mark.parametrize("name", ["on_a_mesh", "hybrid_sharding"])
def test_on_a_mesh_only_data_parallel_ranks_get_different_batches(name, compare):
    assert_answer(compare(name, ranks=4), 0, [trainers.AGREES])


def test_the_json_has_each_parameter_and_the_lines_of_the_optimizer_and_of_the_cause(compare):
    run = compare("one_layer_is_summed", ranks=3)
    results = {each["name"]: (each["verdict"], each["factor"]) for each in run.answer["results"]}
    wrong = "wrong_gradient", pytest.approx(3)
    right = "same", None
    assert results == {"0.weight": right, "0.bias": right, "2.weight": wrong, "2.bias": wrong}
    [finding] = run.answer["findings"]
    assert finding["site"].endswith(line_of(trainers.train, "optimizer.step()"))
    assert finding["cause"].endswith(line_of(trainers.average, "all_reduce"))
    assert (run.answer["no_verdict"], run.runs) == (None, 3)


@pytest.mark.parametrize(
    ("rule", "status"),
    [("mean_of_means", 0), ("mean_of_means:trainers.py", 0), ("wrong_gradient", 1)],
)
def test_a_finding_can_be_ignored(rule, status, compare):
    run = compare("mean_of_means", options=["--ignore", rule])
    assert (run.status, run.answer["findings"][0]["ignored"]) == (status, not status)


def test_a_command_that_fails_or_ignores_its_ranks_has_no_verdict(compare_command):
    failed = compare_command(*WARM_PYTHON, trainers.__file__, "{ranks}", "no such program")
    assert_answer(failed, 2, ["the run on 1 rank failed"])
    fixed = compare_command(*WARM_PYTHON, trainers.__file__, "2", "ddp", "{ranks}")
    assert_answer(fixed, 2, ["both runs had 2 ranks"])


def test_a_job_that_spawns_its_ranks_over_a_file_is_ended_whole(compare_command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    program = write_program(
        folder,
        f"""
        import os, signal, sys, torch, torch.distributed as dist

        def main(rank, size):
            signal.signal(signal.SIGTERM, lambda *_: torch.save({{}}, "preempted.pt"))
            open("{folder}/pids", "a").write(f"{{os.getpid()}} ")
            dist.init_process_group("gloo", "file://{folder}/store", rank=rank, world_size=size)
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
            optimizer = torch.optim.SGD(model.parameters())
            while True:
                model(torch.randn(2, 4)).mean().backward()
                optimizer.step()

        if __name__ == "__main__":
            size = int(sys.argv[1])
            torch.multiprocessing.start_processes(main, (size,), size, start_method="fork")
            torch.save({{}}, "after.pt")
        """,
    )
    assert_answer(compare_command(sys.executable, program, "{ranks}"), 0, ["all the same"])
    pids = list(map(int, (folder / "pids").read_text().split()))
    await_condition(lambda: not any(map(is_running, pids)))
    assert (len(pids), (folder / "store").exists()) == (3, False)


def is_running(pid):
    with contextlib.suppress(OSError):
        return bool(Path(f"/proc/{pid}/cmdline").read_bytes())
    return False


def test_the_manual_shows_real_output(compare_command, monkeypatch):
    shown = (ROOT / "docs" / "gradients.md").read_text().split("examples/train.py\n")[1]
    run = compare_command(*torchrun("{ranks}"), ROOT / "examples" / "train.py")
    assert run.text.replace(f"{ROOT}/", "") == shown.split("```")[0]


@pytest.mark.parametrize("mistake", ["none", "wrong"])
@pytest.mark.parametrize("framework", ["trainer", "accelerate", "lightning"])
def test_under_a_framework(framework, mistake, compare_command, monkeypatch):
    require(["transformers", "accelerate"] if framework == "trainer" else [framework])
    for name, value in (OFFLINE | {"PYTHONPATH": str(ROOT)}).items():
        monkeypatch.setenv(name, value)
    launcher = [sys.executable] if framework == "lightning" else torchrun("{ranks}")
    program = ROOT / "tests" / "framework_gradients.py"
    run = compare_command(*launcher, program, framework, "{ranks}", mistake)
    words = "2 times too small" if mistake == "wrong" else trainers.AGREES
    assert (run.status, words in run.text) == (int(mistake == "wrong"), True), run.text
    assert not [path for path in Path().rglob("*") if re.search("checkpoint|model", str(path))]


@given(st.data(), st.lists(st.integers(1, 40), min_size=1, max_size=3))
def test_the_sketches_of_any_runs_of_a_tensor_add_up_to_its_own(data, shape):
    whole = torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)))
    cuts = sorted(data.draw(st.lists(st.integers(0, whole.numel()), max_size=4)))
    parts = [
        Shard(whole.flatten()[start:end], start, partial(torch.add, other=start))
        for start, end in itertools.pairwise([0, *cuts, whole.numel()])
    ]
    own = sketch_of(Shard(whole, (), torch.clone), whole.shape, GRADIENT_BUCKETS)
    assert torch.allclose(
        sum(sketch_of(each, whole.shape, GRADIENT_BUCKETS) for each in parts), own
    )
    assert own.norm().item() == pytest.approx(whole.norm().item(), rel=0.1)


@pytest.mark.parametrize("width", [64, 1000, 4096])
def test_a_sketch_keeps_the_length_of_a_constant_of_one_row_and_of_one_column(width):
    for index in (..., (7, ...), (..., 7)):
        (tensor := torch.zeros(2 * GRADIENT_BUCKETS, width))[index] = 1
        sketch = sketch_of(Shard(tensor, (), torch.clone), tensor.shape, GRADIENT_BUCKETS)
        assert sketch.norm().item() == pytest.approx(tensor.norm().item(), rel=0.1)
