"""In deep mode: tensors declared to be replicated, and plain values in a distributed checkpoint."""

import inspect

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.nn.parallel import DistributedDataParallel as DDP

from tests.jobs import DEEP, PATHS, assert_clean, each_with, line_of, run_job
from tests.training import Net, adam, batch, tensor_parallel, the_finding, train


def mismatch(program, size=2, env=DEEP):
    return the_finding("replica_mismatch", program, size, env=env)


def mesh():
    return dist.init_device_mesh("cpu", (dist.get_world_size(),))


@pytest.mark.parametrize("env", each_with(DEEP, PATHS))
def test_tensor_parallel_ranks_on_different_inputs(env):
    def program(rank):
        tensor_parallel(Net())(batch(0))

    finding = mismatch(program, env=env)
    assert (finding.op, finding.severity) == ("DTensor.from_local", "warning")
    assert "Tensor-parallel ranks must get the same input" in finding.remedy
    assert_clean(run_job(program))  # It is not looked for by default.


@pytest.mark.parametrize("dtype", [torch.int64, torch.bfloat16])
def test_a_tensor_that_is_wrongly_declared_replicated_names_the_rank(dtype):
    def program(rank):
        ours = mesh()
        DTensor.from_local(torch.ones(4), ours, [Replicate()])
        DTensor.from_local(torch.full((4,), 1 + (rank == 1), dtype=dtype), ours)
        dist.barrier()

    finding = mismatch(program, 3)
    assert (finding.culprits, finding.site.endswith(line_of(program, "full"))) == ((1,), True)


def test_tensors_that_rightly_differ():
    def program(rank):
        ours, model = mesh(), tensor_parallel(Net())
        for step in range(3):
            model(batch(step, 0) * (1 + rank * 1e-6)).sum().backward()
        (
            DTensor.from_local(batch(0), ours, [Shard(0)]),
            DTensor.from_local(batch(0), ours, [Partial()]),
        )
        DTensor.from_local(batch(0), ours, [Replicate()], run_check=True)
        DTensor.from_local(torch.empty(64), ours, [Replicate()])
        garbage = torch.tensor([3e-41 * rank, 1.0, 7e33 * rank])
        DTensor.from_local(garbage, ours, [Replicate()])
        if rank == 0:
            DTensor.from_local(batch(1), ours, [Replicate()])
        dist.barrier()

    ranks = run_job(program, env=DEEP)
    assert_clean(ranks)
    assert ranks[0].stats.compared["replicated tensors"] == 4


def test_a_compiled_tensor_parallel_model_keeps_its_one_graph():
    def program(rank):
        model = torch.compile(tensor_parallel(Net()), backend="aot_eager", fullgraph=True)
        return model(batch(0, 0)).tolist()

    ranks = run_job(program, env=DEEP, timeout=180)
    assert_clean(ranks)
    assert ranks[0].value == ranks[1].value


@pytest.mark.parametrize("is_async", [False, True])
def test_a_value_of_each_ranks_own_in_a_checkpoint(is_async, tmp_path):
    def program(rank):
        torch.manual_seed(rank)
        state = {"loader": {"position": 7 + rank}, "random": torch.get_rng_state(), "step": 5}
        if is_async:
            dcp.async_save(state, checkpoint_id=tmp_path).result()
        else:
            dcp.save(state, checkpoint_id=tmp_path)

    finding = mismatch(program)
    assert finding.detail.endswith("but the ranks' differ: loader.position, random")


def test_a_checkpoint_that_loses_nothing(tmp_path):
    def program(rank):
        torch.manual_seed(0)
        model = DDP(nn.Sequential(nn.BatchNorm1d(8), Net()))
        train(model, optimizer := adam(model), steps=3)
        state = {
            "model": model.state_dict(),
            "optimizer": optimizer.state_dict(),
            "shards": DTensor.from_local(batch(0), mesh(), [Shard(0)]),
            f"loader {rank}": rank,
            "rounded": torch.ones(8) + rank * 1e-7,
        }
        dcp.save(state, checkpoint_id=tmp_path / "all")
        if "no_dist" in inspect.signature(dcp.save).parameters:  # Torch 2.6 lacks it.
            dcp.save({"position": rank}, checkpoint_id=tmp_path / str(rank), no_dist=True)

    ranks = run_job(program, env=DEEP)
    assert_clean(ranks)
    assert ranks[0].stats.compared["checkpoints"] == 1
