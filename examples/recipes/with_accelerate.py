"""An evaluation loop under accelerate whose findings carry the batch. Run it with torchrun."""

import structlog
import torch
from accelerate import Accelerator

accelerator = Accelerator(cpu=True)
model = torch.nn.Identity()
loader = accelerator.prepare(torch.utils.data.DataLoader(range(22), batch_size=3))
predictions = []

for number, batch in enumerate(loader):
    with structlog.contextvars.bound_contextvars(batch=number):
        predictions.append(accelerator.gather_for_metrics(model(batch)))

accelerator.print(len(torch.cat(predictions)), "predictions")
accelerator.end_training()
