"""A job that stalls once, and then hangs for good. It does not import rankguard."""

import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(32, 8))

for step in range(5):
    if (step, rank) == (2, 2):
        time.sleep(5)  # A slow batch.
    loss = model(torch.ones(32)).sum()
    loss.backward()
    if (step, rank) == (3, 2):  # As if its clock alone said that a checkpoint is due.
        dist.barrier()
