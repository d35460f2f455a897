"""ZeRO stage 3, whose findings carry the step. Run it with torchrun."""

import deepspeed
import structlog
import torch

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
config = {
    "train_micro_batch_size_per_gpu": 2,
    "zero_optimization": {
        "stage": 3,
        "stage3_param_persistence_threshold": 0,
        "reduce_bucket_size": 1000,
    },
}
deepspeed.init_distributed("gloo")
optimizer = torch.optim.AdamW(model.parameters())
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
batches = torch.randn(3, 2, 8) + engine.global_rank

for batch in batches:
    structlog.contextvars.bind_contextvars(step=engine.global_steps)
    engine.backward(engine(batch).square().mean())
    engine.step()

torch.distributed.destroy_process_group()
