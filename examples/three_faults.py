"""Training on three ranks that drifts, crawls, and then hangs. It does not import rankguard."""

import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(32, 8))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for step in range(200):
    if rank == 1:
        time.sleep(0.05)  # A slow disk.
    if (rank, step) == (2, 20):
        optimizer.param_groups[0]["lr"] /= 2  # A schedule that follows this rank's own loss.
    optimizer.zero_grad()
    model(torch.randn(16, 32)).sub(1).square().mean().backward()
    optimizer.step()
    if (rank, step) == (2, 150):
        dist.barrier()  # As if this rank's clock alone said that a checkpoint is due.
