"""One small job under a real framework, with a mistake planted: frameworks.py FRAMEWORK MISTAKE."""

import os
import sys
import tempfile

import torch
from torch.utils.data import DataLoader

from tests.training import Net, loss_of

FRAMEWORK, MISTAKE = sys.argv[1:]
RANK, PLANTED, STEPS = int(os.environ["RANK"]), 10, 40


class Rows(torch.utils.data.Dataset):
    """With `same_batch`, an index means nothing: each rank draws from one seed."""

    def __init__(self):
        self.generator = torch.Generator().manual_seed(0 if MISTAKE == "same_batch" else RANK)

    def __len__(self):
        return 8 * STEPS + 8 * RANK * (MISTAKE == "length")

    def __getitem__(self, index):
        return {"x": torch.randn(8, generator=self.generator)}


def spoil(loss, step):
    return loss * torch.nan if (MISTAKE, RANK, step) == ("nan", 1, PLANTED) else loss


def factor(step):
    if (MISTAKE, RANK, step) == ("nan rate", 1, PLANTED):
        return torch.nan
    return 2.0 if (MISTAKE, RANK) == ("rate", 1) and step >= PLANTED else 1.0


def optimizer_and_schedule(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, factor)


def trainer():
    from transformers import Trainer, TrainingArguments

    class Mine(Trainer):
        def compute_loss(self, model, inputs, **options):
            forward = self.model if MISTAKE == "bypass" else model
            return spoil(loss_of(forward(**inputs)), self.state.global_step)

    options = {"max_steps": STEPS, "per_device_train_batch_size": 4, "save_strategy": "no"}
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(folder, use_cpu=True, report_to=[], **options)
        optimizers = optimizer_and_schedule(model := Net())
        Mine(model, arguments, train_dataset=Rows(), optimizers=optimizers).train()


def accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    optimizer, schedule = optimizer_and_schedule(net := Net())
    model, optimizer, loader = accelerator.prepare(net, optimizer, DataLoader(Rows(), 4))
    for step, batch in zip(range(STEPS), loader, strict=False):
        forward = accelerator.unwrap_model(model) if MISTAKE == "bypass" else model
        accelerator.backward(spoil(loss_of(forward(batch["x"])), step))
        optimizer.step(), schedule.step(), optimizer.zero_grad()


def lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch, index):
            self.log("loss", loss := loss_of(self.net(batch["x"])), sync_dist=True)
            return spoil(loss, index)

        def configure_optimizers(self):
            optimizer, schedule = optimizer_and_schedule(self)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    fitter = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_steps=STEPS, **quiet
    )
    fitter.fit(Module(), DataLoader(Rows(), 4))


def deepspeed(stage):
    import deepspeed

    zero = {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": zero}
    deepspeed.init_distributed("gloo")
    optimizer, schedule = optimizer_and_schedule(net := Net())
    engine, *_ = deepspeed.initialize(
        model=net, optimizer=optimizer, lr_scheduler=schedule, config=config
    )
    for step, batch in zip(range(STEPS), DataLoader(Rows(), 4), strict=False):
        if (MISTAKE, RANK, step) == ("load", 1, PLANTED):
            net.load_state_dict(Net(seed=1).state_dict())
        engine.backward(spoil(loss_of(engine(batch["x"])), step))
        engine.step()


name, _, stage = FRAMEWORK.partition("-")
globals()[name](*map(int, stage))
torch.distributed.destroy_process_group()
