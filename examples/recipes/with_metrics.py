"""Counts and alerts for wandb, and counts for Prometheus. Run it with torchrun."""

import prometheus_client
import torch
import torch.distributed as dist
import wandb

import rankguard

dist.init_process_group("gloo")
rank = dist.get_rank()

run = wandb.init(project="rankguard-example", group="job", name=f"rank {rank}")
rankguard.on_finding(lambda finding: run.alert(title=finding.kind, text=str(finding)))

gauge = prometheus_client.Gauge("rankguard", "The guard's counts", ["count", "rank"])

for step in range(3):
    loss = torch.tensor([rank + 1 / (step + 1)])
    dist.all_gather([torch.empty(1) for _ in range(dist.get_world_size())], loss)

    run.log(rankguard.stats().as_metrics(), step=step)

    for name, value in rankguard.stats().as_metrics().items():
        gauge.labels(name.removeprefix("rankguard/"), rank).set(value)

prometheus_client.write_to_textfile(f"rank{rank}.prom", prometheus_client.REGISTRY)
dist.destroy_process_group()
run.finish()
