"""A small job under a real framework: framework_gradients.py FRAMEWORK RANKS [wrong]."""

import sys

import torch
from torch.utils.data import DataLoader

from tests.trainers import classify, network, table

FRAMEWORK, RANKS = sys.argv[1], int(sys.argv[2])
DIVISOR = RANKS if "wrong" in sys.argv else 1


def trainer():
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=30, num_hidden_layers=1, attention_dropout=0.1, **sizes
    )
    rows = [torch.randint(1, 30, (3 + 7 * at % 19,)) for at in range(96)]

    def collate(rows):
        tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        return {"input_ids": tokens, "labels": tokens.masked_fill(tokens == 0, -100)}

    class Mine(transformers.Trainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) / DIVISOR

    options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 4 // RANKS}
    arguments = transformers.TrainingArguments(
        "out", use_cpu=True, report_to=[], save_steps=1, **options
    )
    model = transformers.LlamaForCausalLM(config)
    Mine(model, arguments, collate, rows).train()


def accelerate():
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), network()
    parts = model, torch.optim.AdamW(model.parameters()), DataLoader(table(), 4, shuffle=True)
    model, optimizer, loader = accelerator.prepare(*parts)
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(classify(model, batch) / DIVISOR)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step(), optimizer.zero_grad()
    accelerator.save_state("out")


def lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network(torch.nn.Dropout(0.1))

        def training_step(self, batch, index):
            self.log("loss", loss := classify(self.net, batch), sync_dist=True)
            return loss / DIVISOR

        def validation_step(self, batch, index):
            self.log("validation", classify(self.net, batch), sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.01, "default_root_dir": "out"}
    fitter = lightning.Trainer(accelerator="cpu", devices=RANKS, max_epochs=2, **options)
    fitter.fit(Module(), DataLoader(table(), 4, shuffle=True), DataLoader(table(20), 4))


globals()[FRAMEWORK]()
