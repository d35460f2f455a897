"""Real libraries under the guard. Run these with `LIBRARIES=1 scripts/test.sh`."""

import os
import tempfile

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from tests import faults
from tests.jobs import DEEP, REPAIR, assert_clean, run_job

SIZE = 4


def as_torchrun_would(rank):
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": SIZE, "LOCAL_WORLD_SIZE": SIZE}
    # The job is running already, so nothing listens on this port or connects to it.
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29500, "HF_HUB_OFFLINE": 1}
    return {name: str(value) for name, value in variables.items()}


def with_accelerate(rank):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    loader = accelerator.prepare(torch.utils.data.DataLoader(range(22), batch_size=3))
    return [accelerator.gather_for_metrics(batch).tolist() for batch in loader]


def with_torchmetrics(rank):
    from torchmetrics import CatMetric

    metric = CatMetric()
    metric.update(torch.arange(3.0) + 10 * rank)
    return metric.compute().tolist()


def with_transformers(rank):
    from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    model = BertForSequenceClassification(BertConfig(vocab_size=32, num_hidden_layers=1, **sizes))
    rows = [{"input_ids": torch.arange(4) + n, "labels": n % 2} for n in range(14)]
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder, use_cpu=True, per_device_eval_batch_size=2, report_to=[], disable_tqdm=True
        )
        return Trainer(model, arguments).predict(rows).predictions.tolist()


def with_tensor_parallelism(rank):
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    plan = ColwiseParallel(output_layouts=Replicate())
    result = parallelize_module(torch.nn.Linear(4, 6), mesh["tensor"], plan)(torch.ones(4)).tolist()
    dist.barrier()  # Rank 0 hosts the store, and must not leave before the other pair has begun.
    return result


def counting_gathers(program):
    """Counts independently of the guard, by the profiler's events for the dispatcher's ops."""

    def counted(rank):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            value = program(rank)
        names = [event.name for event in profile.events() if event.name.startswith("c10d::")]
        return value, sum("gather" in name or "scatter" in name for name in names)

    return counted


LIBRARIES = {
    "accelerate": (with_accelerate, "accelerate"),
    "torchmetrics": (with_torchmetrics, "torchmetrics"),
    "transformers": (with_transformers, "accelerate"),
    "torch.distributed.tensor": (with_tensor_parallelism, os.path.join("distributed", "tensor")),
}


@pytest.mark.parametrize("library", LIBRARIES)
def test_results_are_the_same_and_an_injected_misorder_names_both_lines(library):
    pytest.importorskip(library)
    program, folder = LIBRARIES[library]
    plain = run_job(counting_gathers(program), SIZE, env=as_torchrun_would, unguarded=range(SIZE))
    assert plain[0].value[1] > 0
    for env in (as_torchrun_would, lambda rank: as_torchrun_would(rank) | DEEP):
        guarded = run_job(program, SIZE, env=env)
        assert [rank.value for rank in guarded] == [rank.value[0] for rank in plain]
        assert_clean(guarded, verified=plain[0].value[1])

    def faulty(rank):
        faults.misorder_gathers_on_every_group()
        return program(rank)

    repaired = run_job(faulty, SIZE, env=lambda rank: as_torchrun_would(rank) | REPAIR)
    assert [rank.value for rank in repaired] == [rank.value for rank in guarded]
    assert set(repaired[0].kinds) == {"order_mismatch"}
    for finding in repaired[0].findings:
        assert finding.site.startswith(__file__)
        assert f"{os.sep}{folder}{os.sep}" in finding.via
