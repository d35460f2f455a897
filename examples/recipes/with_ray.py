"""Ray Train on a cluster of its own. The argument is a folder that every worker can write."""

import os
import sys
import tempfile

import ray
import structlog
import torch
import torch.distributed as dist
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer


def train():
    for step in range(3):
        structlog.contextvars.bind_contextvars(step=step)
        loss = torch.tensor([dist.get_rank() + 1 / (step + 1)])
        dist.all_gather([torch.empty(1) for _ in range(dist.get_world_size())], loss)


shared_folder = os.path.abspath(sys.argv[1])
guard = {"RANKGUARD": "1", "RANKGUARD_REPORT": shared_folder}
ray.init(runtime_env={"env_vars": guard})

with tempfile.TemporaryDirectory() as results:
    workers = ScalingConfig(num_workers=2, resources_per_worker={"CPU": 0.5})
    TorchTrainer(train, scaling_config=workers, run_config=RunConfig(storage_path=results)).fit()
