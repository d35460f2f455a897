"""A Lightning module whose findings carry the step. Lightning starts the ranks itself."""

import lightning
import structlog
import torch


class BindStep(lightning.Callback):
    def on_train_batch_start(self, trainer, module, batch, index):
        structlog.contextvars.bind_contextvars(step=trainer.global_step)


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        loss = self.layer(batch).square().mean()
        self.log("worst_loss", self.all_gather(loss).max())
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


torch.manual_seed(0)
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=2,
    strategy="ddp",
    max_epochs=1,
    callbacks=[BindStep()],
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
trainer.fit(Regression(), torch.utils.data.DataLoader(torch.randn(16, 4), batch_size=2))
