"""`rankguard compare`, on real programs."""

import json
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from rankguard._cli import main
from tests import evaluations
from tests.evaluations import CORRECT, FAULTY
from tests.interpreters import PYTHON, ROOT, WARM_PYTHON
from tests.jobs import await_condition, run_command, start_command, torchrun, write_program

FINDINGS = ("misordered", "padded", "repeated", "scaled")
PRELUDE = """\
import json, os, sys, time, torch, torch.distributed as dist, rankguard
from torch.utils.data import DistributedSampler
from tests.evaluations import classifier, gather, interleave, predict, report
from tests.forking import launch
world = int(sys.argv[1])
"""


@pytest.fixture
def compare(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # This process is pytest's.

    def run(script, *arguments, options=(), ranks=3):
        command = *WARM_PYTHON, script, "{ranks}", *arguments
        own = "compare", "--ranks", ranks, "--json", "verdicts.json", "--timeout", 60, *options
        status = main(list(map(str, (*own, "--", *command))))
        results = json.loads(Path("verdicts.json").read_text())["results"]
        stdout, stderr = capsys.readouterr()
        found = [result for result in results if result["verdict"] in FINDINGS]
        verdicts = {result["name"]: result["verdict"] for result in results}
        return SimpleNamespace(
            status=status, found=found, verdicts=verdicts, stdout=stdout, stderr=stderr
        )

    return run


@pytest.fixture
def compare_source(compare, tmp_path):
    def run(body, **keywords):
        source = write_program(tmp_path, body).read_text()
        return compare(
            write_program(tmp_path, f"{PRELUDE}{source}\nassert launch(main, world)"), **keywords
        )

    return run


@pytest.mark.parametrize("name", FAULTY)
def test_a_faulty_program_gets_its_diagnosis_and_its_twin_none(name, compare):
    expected = FAULTY[name]
    if expected.library:
        pytest.importorskip(expected.library)
    run = compare(evaluations.__file__, name)
    assert run.status == 1, run
    assert {(each["verdict"], each["layout"]) for each in run.found} == {
        (expected.verdict, expected.layout)
    }, run.stdout
    assert [words for words in expected.words if words not in run.stdout] == [], run.stdout
    twin = compare(evaluations.__file__, name, "fixed")
    assert twin.status == 0, twin


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_program_has_no_finding(name, compare):
    run = compare(evaluations.__file__, name)
    assert run.status == 0, run
    assert "it failed" not in run.stderr


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("name", ["sampler_order", "padding_in_metric", "zigzag_loss", "fused_qkv"])
@pytest.mark.thinned("ranks", every=4)
def test_other_numbers_of_ranks(name, ranks, compare):
    run = compare(evaluations.__file__, name, ranks=ranks)
    assert {each["verdict"] for each in run.found} == {FAULTY[name].verdict}, run


def test_a_finding_names_the_line_of_the_result_and_that_of_its_gather(compare_source):
    run = compare_source(
        """
        def main(rank):
            logits, labels, _ = predict(*classifier(54))
            dist.all_gather(guesses := [labels.clone() for _ in range(world)], logits.argmax(1))
            dist.all_gather(truths := [labels.clone() for _ in range(world)], labels)
            rankguard.observe("truths", interleave(truths))
            rankguard.observe("guesses", torch.cat(guesses))
        """
    )
    [finding] = run.found
    assert run.verdicts == {"truths": "same", "guesses": "misordered"}
    assert [Path(line).name for line in (finding["site"], *finding["origins"])] == [
        "program.py:11",
        "program.py:8",
    ]
    assert run.stderr.splitlines() == ["run 1: 3 ranks", "run 2: 1 rank"]


def test_a_number_is_traced_to_the_one_gather_that_is_joined_wrongly(compare_source):
    run = compare_source(
        """
        def main(rank):
            logits, labels, _ = predict(*classifier(54))
            dist.all_gather(truths := [labels.clone() for _ in range(world)], labels)
            dist.all_gather(slots := [logits.clone() for _ in range(world)], logits)
            loss = torch.nn.functional.cross_entropy(torch.cat(slots), interleave(truths))
            if rank == world - 1:
                torch.save(loss, "loss.pt")
        """
    )
    [finding] = run.found
    assert [Path(line).name for line in finding["origins"]] == ["program.py:9"]
    assert f"is {torch.load('loss.pt').item():.7g} on 3 ranks" in finding["summary"]


@pytest.mark.parametrize(
    ("around_gather", "around_save", "ignore", "verdict"),
    [
        ("rankguard.order_matters()", "torch.no_grad()", "", "excused"),
        ("torch.no_grad()", "rankguard.order_matters()", "", "excused"),
        ("torch.no_grad()", "torch.no_grad()", "misordered:program.py:10", "excused"),
        ("torch.no_grad()", "torch.no_grad()", "padded, Misordered:evaluations.py", "excused"),
        ("torch.no_grad()", "torch.no_grad()", "padded,misordered:program.py:99", "misordered"),
    ],
)
def test_what_is_declared_or_ignored_is_excused(
    around_gather, around_save, ignore, verdict, compare_source
):
    run = compare_source(
        f"""
        def main(rank):
            with {around_gather}:
                slots = gather(predict(*classifier(54))[0])
            with {around_save}:
                torch.save(torch.cat(slots), f"logits{{rank}}.pt")
        """,
        options=["--ignore", ignore],
    )
    assert (run.status, list(run.verdicts.values())) == (int(verdict != "excused"), [verdict])


def test_a_training_or_shuffled_sampler_is_never_changed(compare_source):
    run = compare_source(
        """
        def main(rank):
            weight, data = torch.ones(1, requires_grad=True), range(50)
            dealt = {"train": list(DistributedSampler(data, shuffle=False))}
            (weight * sum(dealt["train"])).backward()
            dealt["shuffled"] = list(DistributedSampler(data))
            dealt["test"] = list(DistributedSampler(data, shuffle=False))
            for name, indices in dealt.items():
                dist.all_reduce(total := torch.tensor(indices).add(0.5).sqrt().sum())
                rankguard.observe(name, total)
                if rank == 2:
                    open(name, "a").write(f"{indices[-1]} ")
        """
    )
    assert run.verdicts == {"train": "differs", "shuffled": "differs", "test": "padded"}
    assert [len(set(Path(name).read_text().split())) for name in run.verdicts] == [1, 1, 2]


def test_a_number_that_only_flickers_is_no_finding(compare_source):
    """Like a time of few digits, it comes out just as it would if the padding mattered."""
    run = compare_source(
        """
        def main(rank):
            list(DistributedSampler(range(50), shuffle=False))
            if rank == 0:
                open("runs", "a").write(".")
                print("took", {2: 0.1, 4: 0.3, 5: 0.3}.get(os.path.getsize("runs"), 0.2))
        """
    )
    assert (run.status, run.verdicts) == (0, {"took": "differs"})
    assert "run 7: 3 ranks, with other samples as padding, again" in run.stderr


def test_the_last_run_is_a_plain_one_so_that_its_files_are_right(compare):
    run = compare(evaluations.__file__, "padding_in_validation_after_training", "fixed")
    assert "with other samples as padding" in run.stderr.splitlines()[-2]
    assert run.stderr.splitlines()[-1].endswith("again, to leave the command's own files")


def test_what_is_too_large_is_left_out_and_said_to_be(compare_source):
    run = compare_source(
        """
        def main(rank):
            rankguard.observe("state", {"large": torch.zeros(1).expand(1 << 40), "step": 3})
            print("x" * (1 << 27))
        """
    )
    assert (run.status, run.verdicts["state.large"]) == (0, "not_compared")
    assert run.verdicts["state.step"] == "same"
    assert run.stdout.count("past the limit") == 2


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("assert world == 1, 'no dataset'", "the run on 3 ranks failed, with exit status 1"),
        ("assert world > 1, 'no dataset'", "the run on 1 rank failed"),
        ("print('done')", "no result in common"),
        ("__import__('warnings').warn('lr is 0.1'); gather(torch.ones(1))", "no result in common"),
        ("rankguard.observe(f'on {world}', 1)", "no result in common"),
    ],
)
def test_with_nothing_to_compare_there_is_no_verdict(body, reason, compare_source):
    run = compare_source(f"def main(rank):\n    {body}")
    assert run.status == 2
    assert reason in run.stderr.splitlines()[-1]
    assert ("no dataset" in run.stderr) == ("failed" in reason)


def test_ranks_that_do_not_follow_the_placeholder_are_no_verdict(compare_source):
    run = compare_source("world = 2\ndef main(rank):\n    print(1.5)")
    assert (run.status, "both runs had 2 ranks" in run.stderr) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--ranks 3 -- python train.py", "has no {ranks}"),
        ("--ranks 1 -- echo {ranks}", "from 2 up"),
        ("--ranks two -- echo {ranks}", "from 2 up"),
        ("-- echo {ranks}", "--ranks"),
        ("--ranks 3 --ignore train.py -- echo {ranks}", "KIND:SITE_GLOB"),
        ("--ranks 3 --json no/such/folder -- echo {ranks}", "No such file"),
        ("--ranks 3 -- no-such-launcher {ranks}", "no-such-launcher: No such file"),
    ],
)
def test_bad_usage_is_named(arguments, message):
    result = run_command(*PYTHON, "-m", "rankguard", "compare", *arguments.split())
    assert (result.returncode, message in result.stderr) == (2, True), result.stderr


def test_a_later_process_without_torch_is_compared_and_its_text_stays_text(tmp_path):
    script = write_program(
        tmp_path,
        r"""
        from json import dump
        import sys
        world, rows = int(sys.argv[1]), [n * 0.37 % 1 for n in range(30)]
        dump({"\x1b[2Jrows": [x for r in range(world) for x in rows[r::world]]}, open("out", "w"))
        assert "torch" not in sys.modules

        class Log:
            file = open("log", "w")

            def __del__(self):
                print("closing")
                print("done", file=self.file, flush=True)

        log = Log()
        """,
    )
    command = "compare", "--ranks", 3, "--", sys.executable, script, "{ranks}"
    result = run_command(sys.executable, "-m", "rankguard", *command, cwd=tmp_path)
    assert result.returncode == 1, result.stderr
    assert result.stdout.startswith(r"misordered: \x1b[2Jrows saved at program.py:4 hold the right")
    assert (tmp_path / "log").read_text() == "done\n"


@pytest.mark.parametrize("ending", ["timeout", "signal"])
def test_all_workers_are_ended(ending, tmp_path):
    script = write_program(
        tmp_path,
        """
        import os, time
        if os.fork() == 0:
            os.setsid()
            open("worker", "w").write(str(os.getpid()))
        time.sleep(200)
        """,
    )
    options = ["--timeout", 3] if ending == "timeout" else []
    command = "compare", "--ranks", 2, *options, "--", sys.executable, script, "{ranks}"
    worker = tmp_path / "worker"
    with start_command(*PYTHON, "-m", "rankguard", *command, cwd=tmp_path) as process:
        await_condition(lambda: worker.exists() and worker.read_text(), 60)
        if ending == "signal":
            process.terminate()
        stderr = process.communicate(timeout=60)[1]
        path = Path(f"/proc/{worker.read_text()}/cmdline")
        await_condition(lambda: not (path.exists() and path.read_bytes()))
    assert process.returncode == (2 if ending == "timeout" else 128 + signal.SIGTERM)
    assert ("did not finish in time" in stderr) == (ending == "timeout")


def test_the_manual_shows_real_output(tmp_path):
    page = (ROOT / "docs" / "compare.md").read_text()
    shown = page.split("{ranks} examples/predict.py\n")[1].split("```")[0]
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    command = "compare", "--ranks", 3, "--", *torchrun("{ranks}"), "examples/predict.py"
    result = run_command(*PYTHON, "-m", "rankguard", *command, cwd=tmp_path)
    assert (result.returncode, result.stderr + result.stdout) == (1, shown)
