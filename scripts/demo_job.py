"""Evaluates a perfect model on three ranks. It does not import rankguard."""

import torch
import torch.distributed as dist

from tests.faults import misorder_large_payloads

dist.init_process_group("gloo")
misorder_large_payloads(min_bytes=4096)  # The injected fault.
rank, size = dist.get_rank(), dist.get_world_size()

for examples in (300, 30_000):
    labels = torch.randint(100, (examples,), generator=torch.Generator().manual_seed(0))
    predictions = labels.chunk(size)[rank]
    gathered = [torch.empty_like(predictions) for _ in range(size)]
    dist.all_gather(gathered, predictions)
    accuracy = (torch.cat(gathered) == labels).float().mean()
    print(f"accuracy on {examples:,} examples: {accuracy:.0%}", flush=True)

dist.barrier()
dist.destroy_process_group()
