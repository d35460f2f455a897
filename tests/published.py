"""Training programs that others publish, on tiny models: published.py LIBRARY [mistake].

Only their own arguments, configurations and callbacks are used. Rank 0 prints the weights' hash.
"""

import hashlib
import json
import os
import random
import runpy
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

LIBRARY, HAS_MISTAKE, RANK = sys.argv[1], "mistake" in sys.argv[2:], int(os.environ["RANK"])
WORDS = [f"w{number}" for number in range(40)]


def show_weights(weights):
    if RANK == 0:
        data = b"".join(weights[name].numpy().tobytes() for name in sorted(weights))
        print("\nWEIGHTS", hashlib.sha256(data).hexdigest())


def sentences(count, seed):
    generator = random.Random(seed)
    return [" ".join(generator.choices(WORDS, k=generator.randint(3, 12))) for _ in range(count)]


def save_tiny_model(kind, configuration, **sizes):
    """With a tokenizer, in a folder of this rank's."""
    import tokenizers
    import transformers

    vocabulary = {word: at for at, word in enumerate(["[PAD]", "[EOS]", *WORDS])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[EOS]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "[PAD]", "eos_token": "[EOS]"}
    folder = f"model{RANK}"
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2} | sizes
    torch.manual_seed(0)
    config = getattr(transformers, configuration)(vocab_size=42, num_hidden_layers=1, **sizes)
    getattr(transformers, kind)(config).save_pretrained(folder)
    return folder


def images():
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(200, 1, 6, 6, generator=generator)
    return torch.utils.data.TensorDataset(x, (x.mean((1, 2, 3)) > 0).long())


def convolutions():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(64, 2))


def trl():
    """Its own script for fine-tuning. The mistake is a seed for each rank."""
    from safetensors.torch import load_file

    model, data = save_tiny_model("LlamaForCausalLM", "LlamaConfig"), Path(f"data{RANK}")
    data.mkdir(exist_ok=True)
    for split, count in (("train", 80), ("test", 21)):
        lines = (json.dumps({"text": text}) + "\n" for text in sentences(count, split))
        (data / f"{split}.jsonl").write_text("".join(lines))
    sys.argv[1:] = (
        f"--model_name_or_path {model} --dataset_name {data} --output_dir out --use_cpu"
        " --bf16 false --per_device_train_batch_size 2 --gradient_accumulation_steps 2"
        " --num_train_epochs 2 --eval_strategy epoch --save_strategy epoch --report_to none"
        f" --seed {7 + RANK * HAS_MISTAKE}"
    ).split()
    runpy.run_module("trl.scripts.sft", run_name="__main__")
    show_weights(RANK == 0 and load_file("out/model.safetensors"))


def sentence_transformers():
    """Negatives from all ranks. The mistake is a callback that changes weights on rank 0 alone."""
    import sentence_transformers as library
    from datasets import Dataset
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
    from transformers import TrainerCallback

    class ShrinkEmbeddings(TrainerCallback):
        def on_epoch_end(self, args, state, control, **others):
            if HAS_MISTAKE and state.is_world_process_zero:
                next(model.parameters()).data.mul_(0.9)

    model = library.SentenceTransformer(save_tiny_model("BertModel", "BertConfig"), device="cpu")
    data = Dataset.from_dict({"anchor": sentences(96, 0), "positive": sentences(96, 1)})
    options = {"per_device_train_batch_size": 4, "num_train_epochs": 2, "eval_strategy": "epoch"}
    arguments = library.SentenceTransformerTrainingArguments(
        "out", use_cpu=True, report_to=[], ddp_find_unused_parameters=True, **options
    )
    loss = MultipleNegativesRankingLoss(model, gather_across_devices=True)
    library.SentenceTransformerTrainer(
        model, arguments, data, data.select(range(32)), loss, callbacks=[ShrinkEmbeddings()]
    ).train()
    show_weights(model.state_dict())


def mmengine():
    """Its runner, with validation. The mistake is a sampler that does not shard."""
    from mmengine.evaluator import BaseMetric
    from mmengine.model import BaseModel
    from mmengine.runner import Runner

    class Model(BaseModel):
        def __init__(self):
            super().__init__()
            self.layers = convolutions()

        def forward(self, x, labels, mode):
            if mode == "loss":
                return {"loss": nn.functional.cross_entropy(self.layers(x), labels)}
            return (self.layers(x).argmax(1) == labels).tolist()

    class Accuracy(BaseMetric):
        def process(self, batch, hits):
            self.results += hits

        def compute_metrics(self, results):
            return {"accuracy": sum(results) / len(results)}

    def loader(sampler):
        collate = {"type": "default_collate"}
        return {"dataset": images(), "batch_size": 8, "sampler": sampler, "collate_fn": collate}

    dist.init_process_group("gloo")  # Its own start needs a GPU.
    sharded = {"type": "DefaultSampler", "shuffle": True}
    Runner(
        model := Model(),
        "out",
        loader(range(200) if HAS_MISTAKE else sharded),
        loader(sharded | {"shuffle": False}),
        train_cfg={"by_epoch": True, "max_epochs": 2},
        val_cfg={},
        optim_wrapper={"optimizer": {"type": "SGD", "lr": 0.1}, "clip_grad": {"max_norm": 1}},
        val_evaluator=[Accuracy(prefix="validation")],
        launcher="pytorch",
        randomness={"seed": 0},
        cfg={"model_wrapper_cfg": {"type": "MMDistributedDataParallel", "device_ids": None}},
    ).train()
    show_weights(model.state_dict())


def ignite():
    """Its supervised trainer. The mistake is a handler for the learning rate on rank 0 alone."""
    import ignite.distributed as idist
    from ignite.contrib.engines.common import setup_common_training_handlers
    from ignite.engine import Events, create_supervised_evaluator, create_supervised_trainer
    from ignite.metrics import Accuracy

    def train(local_rank):
        model = idist.auto_model(convolutions())
        optimizer = idist.auto_optim(torch.optim.SGD(model.parameters(), lr=0.1))
        loader = idist.auto_dataloader(images(), batch_size=16, shuffle=True)
        validation = idist.auto_dataloader(
            torch.utils.data.Subset(images(), range(60)), batch_size=16
        )
        trainer = create_supervised_trainer(model, optimizer, nn.CrossEntropyLoss())
        evaluator = create_supervised_evaluator(model, {"accuracy": Accuracy()})
        setup_common_training_handlers(trainer, loader.sampler, with_pbars=False)

        def lower_the_rate():
            optimizer.param_groups[0]["lr"] /= 2

        handler = idist.one_rank_only()(lower_the_rate) if HAS_MISTAKE else lower_the_rate
        trainer.add_event_handler(Events.EPOCH_COMPLETED, handler)
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(validation))
        trainer.run(loader, max_epochs=3)
        show_weights(model.state_dict())

    with idist.Parallel("gloo") as parallel:
        parallel.run(train)


globals()[LIBRARY]()
