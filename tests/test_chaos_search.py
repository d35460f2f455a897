"""`rankguard chaos`, on real programs."""

import json
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from rankguard._chaos.baseline import Baseline
from rankguard._runs.observations import OBSERVED, PRINTED, Observation
from rankguard._runs.runner import Run
from rankguard._runs.values import Budget, encode
from tests.interpreters import FRESH_PYTHON, PYTHON
from tests.jobs import run_command, write_program

PRELUDE = """\
import os, subprocess, sys, time, torch, torch.distributed as dist, rankguard
from tests.forking import launch
slots = lambda mine: [torch.empty_like(mine) for _ in range(dist.get_world_size())]
"""


def search(tmp_path, body, *options, size=3):
    """The result, and the verdicts by the comment on each site's line."""
    source = write_program(tmp_path, body).read_text()
    folder = tmp_path / "a [b], c"
    program = write_program(folder, f"{PRELUDE}{source}\nassert launch(main, {size})")
    output = tmp_path / "verdicts.json"
    command = "chaos", "--json", output, *options, "--", *PYTHON, program
    result = run_command(*PYTHON, "-m", "rankguard", *command, timeout=240)
    sites = json.loads(output.read_text())["sites"]
    return result, {site["source"].partition("# ")[2]: site for site in sites}


def verdicts(sites):
    return {name: site["verdict"] for name, site in sites.items()}


def test_the_search_names_exactly_the_guilty_line(tmp_path):
    result, sites = search(
        tmp_path,
        """
        def main(rank):
            torch.manual_seed(rank)
            x, one = torch.randn(500), torch.ones(1)
            dist.all_gather(positional := slots(x), x)  # positional
            dist.all_gather(guesses := slots(x), x.round())  # predictions
            dist.all_gather(targets := slots(x), x.floor())  # targets
            dist.all_gather(terms := slots(x), x * 1000)  # sum
            dist.all_gather(slots(one), one)  # equal
            with rankguard.order_matters():
                dist.all_gather(declared := slots(x), x)  # declared
            rankguard.observe("sum", {"terms": sum(terms), "first": declared[0]})
            rankguard.observe("accuracy", (torch.cat(guesses) == torch.cat(targets)).sum().item())
            if rank == 2:
                rankguard.observe("neighbour", positional[1])
            print(time.time())
        """,
    )
    assert result.returncode == 1, result.stderr
    assert verdicts(sites) == {
        "positional": "order_dependent",
        "predictions": "independent",
        "targets": "independent",
        "sum": "independent",
        "equal": "not_exercised",
        "declared": "declared",
    }
    assert "run 3: 4 of 4 sites permuted" in result.stderr
    for expected in (
        "'neighbour' changed on rank 2",
        "gather_with_rank",
        "`all_reduce` is cheaper",
    ):
        assert expected in result.stdout
    replay = shlex.split(sites["positional"]["replay"])
    assert "Chaos: 4 permuted" in run_command("env", *replay).stderr


def test_a_contrastive_loss_is_flagged_by_what_it_prints(tmp_path):
    result, sites = search(
        tmp_path,
        """
        from torch.distributed.nn.functional import all_gather
        def main(rank):
            torch.manual_seed(rank)
            images, texts = torch.randn(4, 8), torch.randn(4, 8, requires_grad=True)
            logits = images @ torch.cat(all_gather(texts)).T  # loss
            print(torch.nn.functional.cross_entropy(logits, torch.arange(4) + 4 * rank).item())
        """,
        size=2,
    )
    assert (result.returncode, verdicts(sites)) == (1, {"loss": "order_dependent"})


def test_workers_that_print_in_pieces_end_abruptly_and_have_a_real_error(tmp_path):
    result, sites = search(
        tmp_path,
        """
        def main(rank):
            mine = torch.ones(1) * rank
            for word in "abc":
                print(word, end=" ", flush=True)
                time.sleep(os.urandom(1)[0] / 1e4)
            dist.all_gather([mine.clone()] * 2, mine)  # aliased
            dist.all_gather(terms := slots(mine), mine)  # sum
            dist.all_gather(positional := slots(mine), mine)  # positional
            print(sum(terms), positional[0])
            dist.barrier()
            os._exit(0)
        """,
        size=2,
    )
    expected = {"aliased": "not_exercised", "sum": "independent", "positional": "order_dependent"}
    assert verdicts(sites) == expected
    assert "error: aliased_output in all_gather" in result.stdout


def test_a_crash_and_a_hang_are_told_apart_and_the_hung_workers_are_ended(tmp_path):
    is_fresh = PYTHON == FRESH_PYTHON  # Only then can a worker be found by its environment.
    result, sites = search(
        tmp_path,
        f"""
        def main(rank):
            dist.all_gather_object(first := [0, 0], rank)  # crashes
            dist.all_gather_object(second := [0, 0], rank)  # hangs
            assert first == [0, 1]
            if second != [0, 1]:
                if {is_fresh}:
                    os.setsid()
                open("{tmp_path}/hung", "a").write(f"{{os.getpid()}} ")
                time.sleep(200)
        """,
        "--timeout",
        "12",
        size=2,
    )
    assert (result.returncode, verdicts(sites)) == (1, {"crashes": "crashed", "hangs": "hung"})
    commands = [Path(f"/proc/{pid}/cmdline") for pid in (tmp_path / "hung").read_text().split()]
    assert [path.exists() and path.read_bytes() != b"" for path in commands] == [False, False]


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("raise SystemExit('no dataset')", "the baseline failed, with exit status 1"),
        ("import os; print(os.urandom(8).hex())", "the baseline is nondeterministic"),
        ("print('no gathers')", "nothing was permuted"),
    ],
)
def test_an_unusable_baseline_is_no_verdict(source, reason):
    result = run_command(*PYTHON, "-m", "rankguard", "chaos", "--", sys.executable, "-c", source)
    assert result.returncode == 2
    assert reason in result.stderr.splitlines()[-1]


CANCELLING, LONG = torch.tensor([0.1, 0.2, -0.3]), torch.eye(2000)[1000]


def test_a_value_that_cannot_be_compared_is_refused():
    with pytest.raises(TypeError, match="cannot compare a object"):
        encode(object(), Budget(), strict=True)


def difference(before, after, tolerance):
    return Baseline([before, before], tolerance).change_in(after)


def observing(value):
    return Run(0, 1.0, "", "", [Observation(OBSERVED, "x", encode(value, Budget()))], None)


def printing(*texts):
    writes = [Observation(PRINTED, "", text, rank=str(rank)) for rank, text in enumerate(texts)]
    return Run(0, 1.0, "".join(texts), "", writes, None)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_a_reordered_sum_is_no_difference_and_another_term_is(dtype):
    terms = (
        torch.randn(8, 1000, generator=torch.Generator().manual_seed(0)).double().div(3).to(dtype)
    )
    total, reordered = sum(terms), sum(terms.flip(0))
    assert not torch.equal(total, reordered)
    assert difference(observing(total), observing(reordered), None) is None
    assert difference(observing(total), observing(sum(terms[1:])), None)


@pytest.mark.parametrize(
    ("before", "after", "differs"),
    [
        (observing(torch.tensor([2**60])), observing(torch.tensor([2**60 + 1])), True),
        (
            observing([float("nan"), {"a": 1, "b": 2}]),
            observing([float("nan"), {"b": 2, "a": 1}]),
            False,
        ),
        (observing(["a", "b"]), observing(["b", "a"]), True),
        (observing(torch.zeros(2, 3)), observing(torch.zeros(3, 2)), True),
        (
            observing(torch.tensor([0, 1, 2, -3e38])),
            observing(torch.tensor([1, 2, 0, -3e38])),
            True,
        ),
        (observing(np.float64(0.3)), observing(np.float64(0.3000001)), False),
        (
            observing(np.ma.masked_less([1.0, 3], 2)),
            observing(np.ma.masked_less([1.0, 4], 2)),
            True,
        ),
        (observing(float("inf")), observing(1.0), True),
        (observing(sum(CANCELLING)), observing(sum(CANCELLING.flip(0))), False),
        (observing(torch.tensor(0.0)), observing(torch.tensor(1e-9)), True),
        (observing(SimpleNamespace(w=LONG)), observing(SimpleNamespace(w=LONG.roll(9))), True),
        (observing(torch.eye(2).to_sparse()), observing(torch.eye(2).flip(0).to_sparse()), True),
        (printing("a\nloss 0.30000001\n"), printing("a\nloss 0.3\n"), False),
        (printing("a\nb\n"), printing("b\na\n"), True),
        (Run(0, 1, "a\nb\n", "", [], None), Run(0, 1, "b\na\n", "", [], None), False),
        (printing("loss 0.3\n"), printing("loss 0.31\n"), True),
        (printing("a\n", "b\n"), printing("b\n", "a\n"), True),
    ],
)
def test_what_counts_as_a_difference(before, after, differs):
    assert bool(difference(before, after, None)) == differs


TRAINER = "{{'eval_accuracy': '{}', 'eval_runtime': '{}', 'eval_steps_per_second': '{}'}}\n".format


@pytest.mark.parametrize(
    ("first", "second", "alike", "changed"),
    [
        (
            TRAINER(0.5, 0.02, 91),
            TRAINER(0.5, 0.03, 72),
            TRAINER(0.5, 1, 3),
            TRAINER(0.6, 0.02, 91),
        ),
        # The time was the same twice by chance.
        (
            TRAINER(0.5, 0.02, 91),
            TRAINER(0.5, 0.02, 92),
            TRAINER(0.5, 1, 3),
            TRAINER(0.6, 0.02, 91),
        ),
        (
            "2026-01-01 23:59:58 best 7\n",
            "2026-01-01 23:59:59 best 7\n",
            "2026-01-02 00:00:01 best 7\n",
            "2026-01-01 23:59:58 best 8\n",
        ),
        ("0.123\n154\n", "0.456\n154\n", "9e-05\n154\n", "0.123\n54\n"),
        (
            "eval/wall  9.1\neval/acc 0.5\n",
            "eval/wall 10.2\neval/acc 0.5\n",
            "eval/wall 110.0\neval/acc 0.5\n",
            "eval/wall  9.1\neval/acc 0.7\n",
        ),
        (
            "run calm-river in /tmp/tmpabc\nbest 7\n",
            "run dry-hill in /tmp/tmpdef\nbest 7\n",
            "run old-sun in /tmp/tmpghi\nbest 7\n",
            "run old-sun in /tmp/tmpghi\nbest 8\n",
        ),
        ("wait\nbest 7\n", "wait\nwait\nbest 7\n", "best 7\n", "wait\nbest 7\nwrong order\n"),
    ],
    ids=["trainer", "chance", "clock", "bare numbers", "padded", "random names", "retries"],
)
def test_only_what_differs_between_the_baselines_is_left_out(first, second, alike, changed):
    baseline = Baseline([printing(first), printing(second)], None)
    assert baseline.left_out
    assert baseline.leaves_a_result
    assert baseline.change_in(printing(alike)) is None
    shown = baseline.change_in(printing(changed)).lines
    assert (shown[-1], len(shown) <= 2) == (f"+ {changed.splitlines()[-1]}", True)


@pytest.mark.parametrize(
    ("first", "second", "third", "differs"),
    [
        ("acc 0.900000001", "acc 0.900000002", "acc 0.3", True),
        (
            "sentiment 0.9 runtime 1.1",
            "sentiment 0.9 runtime 1.2",
            "sentiment 0.3 runtime 1.1",
            True,
        ),
        ("f1:91.25 took 1.1", "f1:91.25 took 1.2", "f1:30.00 took 1.1", True),
        ("in 1.1 seconds: 0.9", "in 1.2 seconds: 0.9", "in 1.1 seconds: 0.3", True),
        ("top1 0.9\np50 3.1", "top1 0.9\np50 3.2", "top1 0.3\np50 3.1", True),
        ("run calm-owl: acc 0.9", "run red-fox: acc 0.9", "run shy-cat: acc 0.3", True),
        ("run calm-owl: acc 0.9", "run red-fox: acc 0.9", "run shy-cat: acc 0.9", False),
        ("took 2s, or 0:00:02", "took 2s, or 0:00:02", "took 3s, or 0:00:03", False),
        ("took 910 ms", "took 950 ms", "took 1.02 s", False),
        ("speed 1.1 it/s", "speed 1.2 it/s", "speed 1.1 s/it", False),
        ("job 1fa2 has 3", "job 9c0b has 3", "job face has 3", False),
        ("job 1fa2 has 3", "job 9c0b has 3", "job face has 4", True),
    ],
)
def test_results_that_look_like_noise_and_noise_that_looks_steady(first, second, third, differs):
    baseline = Baseline([printing(first), printing(second)], None)
    assert bool(baseline.change_in(printing(third))) == differs


def test_a_steady_epoch_is_no_result_beside_an_accuracy_that_varies():
    runs = [printing(f"world size 3\n{{'accuracy': {x}, 'epoch': 1.0}}") for x in (0.4, 0.5)]
    assert not Baseline(runs, None).leaves_a_result


@pytest.mark.parametrize(
    "outputs",
    [
        ("a1b2", "c3d4"),
        ("1a2b", "c3d4"),
        ("1a2b", "3c4d"),
        ("the cat sat down", "a dog ran off"),
        ("heads\ntook 1.1s", "tails\ntook 1.2s"),
    ],
)
def test_output_that_is_all_random_leaves_no_result_be_it_words_or_numbers(outputs):
    assert not Baseline(list(map(printing, outputs)), None).leaves_a_result


def test_output_that_is_all_timings_is_like_none_though_they_come_and_go():
    assert Baseline([printing("took 1s"), printing("took 2s\ntook 1s")], None).leaves_a_result


def test_a_timing_among_observed_metrics_is_left_out_and_the_rest_is_shown():
    runs = [observing({"accuracy": 0.5, "runtime": seconds}) for seconds in (1.0, 2.0, 3.0)]
    baseline = Baseline(runs[:2], None)
    assert baseline.left_out == ["the observed value 'x'['runtime']"]
    assert baseline.change_in(runs[2]) is None
    change = baseline.change_in(observing({"accuracy": 0.25, "runtime": 1.0}))
    assert change.lines == ("- 0.5", "+ 0.25")


def test_a_long_line_is_shown_where_it_changed():
    old, new = list(range(5000)), [*range(4000), -1, *range(4001, 5000)]
    lines = difference(printing(f"{old}"), printing(f"{new}"), None).lines
    assert ("3999, 4000," in lines[0], "3999, -1," in lines[1]) == (True, True)
    assert max(map(len, lines)) < 300


def test_a_program_that_prints_timings_gets_verdicts_and_the_lines_that_changed(tmp_path):
    result, sites = search(
        tmp_path,
        """
        def main(rank):
            mine = torch.ones(1) * rank
            dist.all_gather(terms := slots(mine), mine)  # sum
            dist.all_gather(positional := slots(mine), mine)  # positional
            print({"total": sum(terms).item(), "runtime": time.time() % 1})
            print(f"process {os.getpid()}: first {positional[0].item()}")
        """,
        size=2,
    )
    assert result.returncode == 1, result.stderr
    assert verdicts(sites) == {"sum": "independent", "positional": "order_dependent"}
    assert [line[0] + line[-10:] for line in sites["positional"]["changes"]] == [
        "- first 0.0",
        "+ first 1.0",
    ]
    assert ": first 1.0\n" in result.stdout
    assert "{'total': 1.0, 'runtime': <varies>}" in result.stdout


@pytest.mark.parametrize("put_out", ["print('step 1 loss', loss)", "rankguard.observe('x', loss)"])
def test_an_unseeded_program_is_not_called_independent_of_order(put_out, tmp_path):
    source = f"""
        def main(rank):
            mine = torch.ones(1) * rank
            dist.all_gather(positional := slots(mine), mine)  # positional
            loss = positional[0].item() + int.from_bytes(os.urandom(4), "big")
            {put_out}
    """
    result, sites = search(tmp_path, source, size=2)
    assert (result.returncode, sites) == (2, {})
    assert "the baseline is nondeterministic" in result.stderr
