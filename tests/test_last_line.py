"""What a job says at its end, in its report and in its metrics, and the step of any finding."""

import copy
import re

import pytest
import torch
import torch.distributed as dist

import rankguard
from rankguard._cli import main
from rankguard._record import downloads
from tests import routes
from tests.jobs import ACCELERATOR_PATH, report_on, run_job
from tests.training import Net, ddp, sgd, steps_of, train


def healthy(rank):
    train(ddp(), steps=20)


def test_a_healthy_job_says_what_its_ranks_agreed_on():
    first, second = run_job(healthy)
    stats = first.stats
    assert first.stderr == (
        f"rankguard: no finding on rank 0 of 2. The ranks agreed on {stats.verified + stats.paired}"
        f" collectives and their weights {stats.compared['weights']} times in 20 steps; their"
        " batches differed, as they should\n"
    )
    assert second.stderr == ""
    assert stats.compared["weights"] + stats.compared["weight samples"] == stats.steps == 20
    metrics = stats.as_metrics()
    assert metrics["rankguard/weights_compared"] == stats.compared["weights"]
    assert (metrics["rankguard/batches_compared"] > 0, metrics["rankguard/steps"]) == (True, 20)


def test_a_job_with_a_finding_does_not_say_that_its_ranks_agreed():
    def program(rank):
        train(model := ddp(), sgd(model, lr=0.1 + rank), steps=20)

    last_line = run_job(program)[0].stderr.splitlines()[-1]
    assert last_line.startswith(
        "rankguard: found replica_mismatch x 1 on rank 0 of 2. The ranks co"
    )
    assert re.search(r"Not checked: \d+ comparisons of weights \(they were already", last_line)
    assert "agreed" not in last_line


def test_a_job_that_shares_no_model_says_why_nothing_was_compared():
    assert run_job(lambda rank: train(Net(), steps=3))[0].stderr == (
        "rankguard: no finding on rank 0 of 2. Nothing was compared. Weights were not compared:"
        " nothing shows that the ranks hold replicas. Batches were not compared: no forward pass of"
        " DDP, FSDP or DeepSpeed was seen\n"
    )


def test_a_job_of_one_rank_counts_its_steps_and_claims_no_comparison():
    [rank] = run_job(healthy, 1)
    assert (rank.stats.steps, rank.stats.compared, "weights" in rank.stderr) == (20, {}, False)


def test_the_report_its_page_and_its_gate_cover_a_plain_ddp_job(tmp_path, capsys):
    ranks = run_job(healthy, env={"RANKGUARD_REPORT": str(tmp_path / "reports")})
    checked = sum(rank.stats.verified + rank.stats.paired for rank in ranks)
    sweeps = sum(rank.stats.compared["weights"] for rank in ranks)
    status, report = report_on(tmp_path / "reports", "--strict", "--min-verified", str(checked))
    assert (status, report["checks"]["weights"]) == (0, {"compared": sweeps, "not_compared": {}})
    assert report_on(tmp_path / "reports", "--min-verified", str(checked + 1))[0] == 2
    main(["report", str(tmp_path / "reports"), "--html", str(tmp_path / "page.html")])
    for text in (capsys.readouterr().out, (tmp_path / "page.html").read_text()):
        assert f"weights: {sweeps} compared" in text
        assert f"; weights compared {sweeps} times; batches compared " in text


def test_a_reports_finding_has_its_step_and_its_culprits(tmp_path, capsys):
    def program(rank):
        train(model := ddp(), sgd(model, lr=0.1 + (rank == 1)), steps=5)

    run_job(program, 3, env={"RANKGUARD_REPORT": str(tmp_path)})
    [finding] = report_on(tmp_path)[1]["findings"]
    assert (finding["step"], finding["culprits"], finding["ranks"]) == (1, [1], [0, 1, 2])
    main(["report", str(tmp_path)])
    assert ", step 1, group 0):" in capsys.readouterr().out


def mislabelled(rank):
    with rankguard.label(rank):
        dist.all_reduce(torch.ones(1))


@pytest.mark.parametrize(
    "mistake",
    [
        mislabelled,
        lambda rank: routes.as_list(torch.ones(2, dtype=torch.int32 if rank else torch.float32)),
        lambda rank: dist.new_group([1, 0]),
        lambda rank: (
            dist.send(torch.ones(1), 1) if rank == 0 else dist.recv(torch.ones(1).int(), 0)
        ),
    ],
    ids=["pairing", "slots", "local", "sends"],
)
def test_any_finding_has_the_step_at_which_its_call_was_made(mistake):
    def program(rank):
        for step in steps_of(model := ddp(), sgd(model), 30):
            if step == 7:
                mistake(rank)

    for rank in run_job(program):
        assert [(finding.step, finding.culprits) for finding in rank.findings] == [(7, ())]
        assert "(step 7, " in str(rank.findings[0])


def test_the_step_is_none_without_an_optimizer_and_goes_on_with_the_next_one():
    def program(rank):
        mislabelled(rank)
        first, second = sgd(model := ddp()), sgd(Net())
        mislabelled(rank)
        for _ in steps_of(model, first, 3):
            second.step()  # Two in turn take one step together.
        train(model, sgd(model), steps=1)
        train(model, copy.deepcopy(first), steps=1)
        mislabelled(rank)

    assert [finding.step for finding in run_job(program)[0].findings] == [None, 0, 5]


def test_stats_does_not_wait_for_samples_that_a_device_has_yet_to_deliver():
    def program(rank):
        train(model := ddp(), steps=4)
        dist.barrier(), rankguard.flush()
        held = []
        downloads.start_copy = lambda host, words: held.append((host, words))
        train(model, sgd(model, lr=0.1 + rank), steps=4)
        dist.barrier()
        pending = rankguard.stats().not_compared["check still pending"], rankguard.findings()
        dist.barrier()
        for host, words in held:
            host.copy_(words)
        dist.barrier()
        return pending

    for rank in run_job(program, env=ACCELERATOR_PATH):
        pending, findings = rank.value
        assert (pending >= 4, findings, rank.kinds) == (True, [], ["replica_mismatch"])
