"""Saves predictions as if they were in dataset order. On several ranks they are not."""

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("gloo")
torch.manual_seed(0)
dataset, model = torch.randn(53, 16), torch.nn.Linear(16, 4)
loader = DataLoader(dataset, batch_size=8, sampler=DistributedSampler(dataset, shuffle=False))
with torch.no_grad():
    mine = torch.cat([model(batch) for batch in loader])

slots = [torch.empty_like(mine) for _ in range(dist.get_world_size())]
dist.all_gather(slots, mine)
if dist.get_rank() == 0:
    torch.save(torch.cat(slots)[: len(dataset)], "predictions.pt")
dist.destroy_process_group()
