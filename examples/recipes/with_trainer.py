"""A Hugging Face Trainer whose findings carry the step. Run it with torchrun."""

import tempfile

import structlog
import torch
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)


class BindStep(TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        structlog.contextvars.bind_contextvars(step=state.global_step + 1)


def metrics(prediction):
    losses = torch.nn.functional.cross_entropy(
        torch.tensor(prediction.predictions), torch.tensor(prediction.label_ids), reduction="none"
    )
    return {"hardest": losses.argmax().item()}


torch.manual_seed(0)
sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
model = BertForSequenceClassification(BertConfig(vocab_size=32, num_hidden_layers=1, **sizes))
rows = [{"input_ids": torch.arange(4) + n, "labels": n % 3 // 2} for n in range(16)]
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        max_steps=4,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=2,
        eval_strategy="steps",
        eval_steps=2,
        save_strategy="no",
        report_to=[],
    )
    trainer = Trainer(
        model, arguments, train_dataset=rows, eval_dataset=rows, compute_metrics=metrics
    )
    trainer.add_callback(BindStep())
    trainer.train()
torch.distributed.destroy_process_group()
