"""Trains with a gradient that is too small by the number of ranks. See docs/gradients.md."""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("gloo")
torch.manual_seed(0)
tokens = torch.randint(1, 20, (256, 12)) * (torch.arange(12) < torch.randint(3, 13, (256, 1)))
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Embedding(20, 16), nn.Linear(16, 20)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in DataLoader(tokens, 8, sampler=DistributedSampler(tokens)):
    logits, labels = model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten()
    total = nn.functional.cross_entropy(logits, labels, ignore_index=0, reduction="sum")
    count = (labels != 0).sum()
    dist.all_reduce(count)
    dist.all_reduce(total)
    optimizer.zero_grad()
    (total / count).backward()
    optimizer.step()
dist.destroy_process_group()
