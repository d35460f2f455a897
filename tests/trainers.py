"""Training programs for `rankguard compare --gradients`: `trainers.py RANKS NAME [bfloat16]`.

Each is listed with the exit status that it should get, and with words from the answer.
"""

import contextlib
import copy
import gc
import os
import random
import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as funcol
from torch.distributed.nn import functional as differentiable
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from tests.forking import launch
from tests.versions import FUNCTIONAL_CALLS_HAVE_GRADIENTS

BATCH = 8
DTYPE = torch.bfloat16 if "bfloat16" in sys.argv else torch.float32
CORRECT, WRONG, UNCLEAR = {}, {}, {}


def listed(table, *words, name=None):
    def register(program):
        table[name or program.__name__] = program, words
        return program

    return register


def world():
    return dist.get_world_size()


def table(rows=192):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(rows, 16, generator=generator)
    return TensorDataset(x.to(DTYPE), x[:, :4].argmax(1))


def loader_of(data=None, batch=BATCH, **options):
    data = table() if data is None else data
    return DataLoader(data, batch, sampler=DistributedSampler(data), **options)


def network(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 36), *middle, nn.GELU(), nn.Linear(36, 4)).to(DTYPE)


def classify(model, batch):
    return functional.cross_entropy(model(batch[0]), batch[1])


def train(model, loss_of=classify, loader=None, after_backward=lambda: None, optimizers=None):
    optimizers = optimizers or [torch.optim.AdamW(model.parameters(), lr=0.01 * world())]
    for batch in loader_of() if loader is None else loader:
        model.zero_grad()
        loss_of(model, batch).backward()
        after_backward()
        for optimizer in optimizers:
            optimizer.step()
    torch.save(model.state_dict(), "checkpoint.pt")


def average(parameters, divisor=None):
    for parameter in parameters:
        dist.all_reduce(parameter.grad)
        parameter.grad /= divisor or world()


def fsdp2(model, **options):
    from torch.distributed.fsdp import fully_shard

    options.setdefault("mesh", dist.init_device_mesh("cpu", (world(),)))
    for module in (model[0], model):
        fully_shard(module, **options)
    return model


def fsdp1(model, **options):
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    policy, cpu = ModuleWrapPolicy([nn.Linear]), torch.device("cpu")
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=cpu, **options)


def tensor_parallel(model, mesh):
    from torch.distributed.tensor import parallel

    plan = {"0": parallel.ColwiseParallel(), str(len(model) - 1): parallel.RowwiseParallel()}
    return parallel.parallelize_module(model, mesh, plan)


AGREES = "the ranks have the gradient of all rows as one batch"
SPLIT = "right for a batch norm"
CLEARED = "depends on the size of the global batch, which is no mistake"
SMALL, LARGE = "is {N} times too small", "is {N} times too large"


# Wrappers, and averaging by hand.


@listed(CORRECT, AGREES)
def ddp():
    train(DDP(network()))


@listed(CORRECT, AGREES)
def by_hand():
    train(model := network(), after_backward=lambda: average(model.parameters()))


@listed(WRONG, LARGE, "dist.all_reduce(parameter.grad)", "Divide them by the world size")
def by_hand_with_no_division():
    def sum_and_clip():
        average(model.parameters(), divisor=1)
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)

    train(model := network(), after_backward=sum_and_clip)


@listed(WRONG, SMALL, "second division")
def divided_again():
    train(DDP(network()), lambda model, batch: classify(model, batch) / world())


@listed(WRONG, "for 2 of its 4 parameters", "times too large: 2.weight, 2.bias", "Right: 0.weight")
def one_layer_is_summed():
    def reduce():
        average(model[0].parameters())
        average(model[2].parameters(), divisor=1)

    train(model := network(), after_backward=reduce)


@listed(WRONG, "Missing: 0.weight, 0.bias")
def features_are_detached_on_several_ranks():
    def loss_of(model, batch):
        features = model[:2](batch[0])
        return functional.cross_entropy(
            model[2](features.detach() if world() > 1 else features), batch[1]
        )

    train(model := network(), loss_of, after_backward=lambda: average(model[2].parameters()))


@listed(WRONG, "is not averaged over the ranks", "head.weight, head.bias")
def a_head_outside_ddp():
    body, head = DDP(network()), nn.Linear(4, 4).to(DTYPE)
    optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()], lr=0.1)
    train(body, lambda _, batch: classify(lambda x: head(body(x)), batch), optimizers=[optimizer])


@listed(WRONG, "No forward pass went through the DDP wrapper")
def ddp_is_bypassed():
    train(DDP(network()), lambda model, batch: classify(model.module, batch))


@listed(CORRECT, AGREES)
def a_layer_that_ddp_is_told_to_leave():
    model = network()
    DDP._set_params_and_buffers_to_ignore_for_model(model, ["2.weight", "2.bias"])
    train(DDP(model))


@listed(UNCLEAR, "local SGD")
def local_sgd():
    train(network())


@listed(WRONG, SMALL, "0.weight")
def freezes_its_objects():
    model = DDP(network())
    gc.freeze()
    train(model, lambda model, batch: classify(model, batch) / world())


@listed(UNCLEAR, "the run on 1 rank failed", "ValueError: no such layer")
def fails_before_its_first_step():
    def loss_of(model, batch):
        classify(model, batch)
        raise ValueError("no such layer")

    train(DDP(network()), loss_of)


@listed(CORRECT, AGREES)
def under_fsdp2():
    train(fsdp2(network()))


@listed(WRONG, SMALL)
def under_fsdp2_divided_again():
    train(fsdp2(network()), lambda model, batch: classify(model, batch) / world())


@listed(CORRECT, AGREES)
def under_fsdp2_from_the_meta_device():
    """Each rank draws its own shard's weights, so they are not those of one rank."""
    with torch.device("meta"):
        model = fsdp2(network())
    for layer in model.to_empty(device="cpu")[::2]:
        for parameter in layer.parameters():
            parameter.detach().to_local().normal_(std=0.2)
    train(model)


@listed(CORRECT, AGREES)
def under_fsdp2_in_mixed_precision():
    from torch.distributed.fsdp import MixedPrecisionPolicy

    train(fsdp2(network(), mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)))


@listed(CORRECT, AGREES)
def under_fsdp1():
    model = fsdp1(network())
    train(model, after_backward=lambda: model.clip_grad_norm_(0.01))


@listed(CORRECT, AGREES)
def under_fsdp1_with_its_original_parameters():
    train(fsdp1(network(), use_orig_params=True))


@listed(WRONG, LARGE, "0.weight, 0.bias, 2.weight, 2.bias")
def under_fsdp1_multiplied():
    model = fsdp1(network())
    clip = partial(model.clip_grad_norm_, max_norm=0.01)
    train(model, lambda model, batch: classify(model, batch) * world(), after_backward=clip)


@listed(CORRECT, "the ranks share the loader's batch")
def with_tensor_parallelism():
    model = tensor_parallel(network(nn.Dropout(0.3)), dist.init_device_mesh("cpu", (world(),)))
    train(model, loader=DataLoader(table(), BATCH))


@listed(WRONG, SMALL)
def with_tensor_parallelism_divided():
    model = tensor_parallel(network(), dist.init_device_mesh("cpu", (world(),)))
    train(model, lambda model, batch: classify(model, batch) / world(), DataLoader(table(), BATCH))


def on_a_mesh():
    """For four ranks."""
    side = round(world() ** 0.5)
    mesh = dist.init_device_mesh("cpu", (side, side), mesh_dim_names=("data", "tensor"))
    model = fsdp2(tensor_parallel(network(), mesh["tensor"]), mesh=mesh["data"])
    sampler = DistributedSampler(data := table(), side, mesh["data"].get_local_rank())
    train(model, loader=DataLoader(data, BATCH, sampler=sampler))


def hybrid_sharding():
    """For four ranks."""
    side = round(world() ** 0.5)
    mesh = dist.init_device_mesh("cpu", (side, side), mesh_dim_names=("replicate", "shard"))
    train(fsdp2(network(), mesh=mesh))


@listed(CORRECT, AGREES)
def with_a_sharded_optimizer():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DDP(network())
    train(model, optimizers=[ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)])


@listed(CORRECT, AGREES)
def with_compressed_gradients():
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

    (model := DDP(network())).register_comm_hook(None, fp16_compress_hook)
    train(model)


# Loops.


def accumulate(divisor):
    model, passes = DDP(network(nn.Dropout(0.2))), 12 // world()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for number, batch in enumerate(loader_of(table(1200), num_workers=1), 1):
        with model.no_sync() if number % passes else contextlib.nullcontext():
            (classify(model, batch) / (divisor or passes)).backward()
        if number % passes == 0:
            nn.utils.clip_grad_value_(model.parameters(), 0.001)
            optimizer.step(), optimizer.zero_grad()


listed(CORRECT, AGREES, name="with_accumulation")(partial(accumulate, None))
listed(WRONG, SMALL, name="with_accumulation_divided_by_the_global_count")(partial(accumulate, 12))


@listed(UNCLEAR, "an epoch ended within the first step")
def with_less_data_than_a_step():
    model, loader = DDP(network()), loader_of(table(6 * BATCH))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in loader:
        (classify(model, batch) / 6).backward()
    optimizer.step()


def scaled(fused):
    model, scaler = DDP(network().float()), torch.amp.GradScaler("cpu", init_scale=2.0**22)
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    for x, y in loader_of(table(1200)):
        with torch.autocast("cpu", torch.float16):
            loss = classify(model, (x.float(), y))
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer), scaler.update()


listed(CORRECT, AGREES, name="with_a_scaler")(partial(scaled, False))
listed(CORRECT, AGREES, name="with_a_scaler_and_a_fused_optimizer")(partial(scaled, True))


@listed(CORRECT, AGREES)
def with_a_closure():
    model = DDP(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in loader_of():
        optimizer.zero_grad()
        optimizer.step(lambda batch=batch: classify(model, batch).backward())


@listed(CORRECT, AGREES)
def with_two_optimizers_for_one_model():
    model = DDP(network())
    matrices, rest = ([p for p in model.parameters() if p.ndim == n] for n in (2, 1))
    train(model, optimizers=[torch.optim.SGD(matrices, lr=world()), torch.optim.Adam(rest)])


def gan(divisor):
    generator, critic = DDP(network()), DDP(nn.Linear(4, 1).to(DTYPE))
    for_generator, for_critic = (torch.optim.Adam(m.parameters()) for m in (generator, critic))
    torch.manual_seed(dist.get_rank())
    for number, (x, _) in enumerate(loader_of(), 1):
        fake = generator(torch.randn_like(x))
        for_critic.zero_grad()
        critic(torch.cat([fake.detach(), -x[:, :4]])).sigmoid().mean().backward()
        for_critic.step()
        if number % 3 == 0:
            for_generator.zero_grad()
            (-critic(fake).sigmoid().mean() / divisor()).backward()
            for_generator.step()


listed(CORRECT, "a pass draws random numbers", name="a_gan")(partial(gan, lambda: 1))
listed(WRONG, SMALL, "generator.0.weight", name="a_gan_with_one_wrong")(partial(gan, world))


@listed(CORRECT, SPLIT)
def with_a_batch_norm():
    train(DDP(network(nn.BatchNorm1d(36))))


@listed(CORRECT, AGREES)
def compiled_and_checkpointed():
    from torch.utils.checkpoint import checkpoint

    model = DDP(torch.compile(network(nn.Dropout(0.5)), fullgraph=True))
    train(model, lambda _, batch: checkpoint(classify, model, batch, use_reentrant=False))


@listed(CORRECT, AGREES)
def with_an_evaluation_on_rank_0_first():
    model = DDP(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if dist.get_rank() == 0:
        next(iter(loader_of(table(50))))
        with torch.no_grad():
            [classify(model.module, batch) for batch in DataLoader(table(20), 5)]
    train(model, optimizers=[optimizer])


@listed(WRONG, "times too small: 0.weight, 0.bias")
def behind_a_layer_of_zeros():
    model = network()
    nn.init.zeros_(model[2].weight)
    model[0].weight.register_hook(lambda gradient: gradient / world())
    model[0].bias.register_hook(lambda gradient: gradient / world())
    train(DDP(model))


@listed(CORRECT, "no optimizer stepped")
def with_an_optimizer_for_later():
    later = torch.optim.SGD(nn.Linear(2, 2).parameters(), lr=0.1)
    train(DDP(network()))
    later.step()


@listed(UNCLEAR, "before all its optimizers had stepped", "about to write latest.pt")
def saves_between_two_optimizers():
    model = DDP(network())
    first, second = (torch.optim.SGD(model.module[at].parameters(), lr=0.1) for at in (0, 2))
    for batch in loader_of():
        classify(model, batch).backward()
        first.step()
        if dist.get_rank() == 0:
            torch.save(model.state_dict(), "latest.pt")
        dist.barrier()
        second.step()


@listed(UNCLEAR, "took no step of a torch optimizer", "about to write weights.txt")
def updates_its_weights_itself():
    model = DDP(network())
    for batch in loader_of():
        classify(model, batch).backward()
        for parameter in model.parameters():
            parameter.data -= 0.1 * parameter.grad
    Path("weights.txt").write_text(str(list(model.parameters())))


# Data and noise.


@listed(CORRECT, "With different batches the ranks agree")
def with_random_batches_and_no_loader():
    model, generator = DDP(network()), torch.Generator().manual_seed(100 + dist.get_rank())
    draw = partial(torch.randn, BATCH, 16, generator=generator, dtype=DTYPE)
    train(model, loader=((x := draw(), x[:, :4].argmax(1)) for _ in range(20)))


def reading_ahead(divisor):
    """As nanoGPT does."""
    model, data, passes = DDP(network()), table(), 6 // world()
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(1337 + dist.get_rank())
    batch = data[torch.randint(len(data), (BATCH,))]
    for _ in range(20):
        for _ in range(passes):
            loss, batch = classify(model, batch), data[torch.randint(len(data), (BATCH,))]
            (loss / passes / divisor()).backward()
        optimizer.step(), optimizer.zero_grad()


listed(CORRECT, name="reads_ahead_with_no_loader")(partial(reading_ahead, lambda: 1))
listed(WRONG, SMALL, name="reads_ahead_and_divides")(partial(reading_ahead, world))


@listed(CORRECT)
def with_noise_for_each_rank():
    model, rank = network(), dist.get_rank()
    generator, own = np.random.default_rng(rank), random.Random(rank)
    np.random.seed(rank), torch.manual_seed(rank)

    def loss_of(model, batch):
        noise = torch.randn_like(batch[0]) * generator.random() * own.random()
        return classify(model, (batch[0] + noise * np.random.rand(), batch[1]))

    train(DDP(model), loss_of)


@listed(CORRECT, AGREES)
def with_no_seed_and_data_of_each_ranks_own():
    x = torch.randn(64, 16, generator=torch.Generator().manual_seed(dist.get_rank()), dtype=DTYPE)
    model = DDP(nn.Sequential(nn.Linear(16, 4)).to(DTYPE))
    train(model, loader=DataLoader(TensorDataset(x, x[:, :4].argmax(1)), BATCH, shuffle=True))


def sliced(divisor):
    def loss_of(model, batch):
        return classify(model, [each.chunk(world())[dist.get_rank()] for each in batch]) / divisor()

    train(DDP(network()), loss_of, DataLoader(table(), 24))


listed(CORRECT, name="slices_a_global_batch")(partial(sliced, lambda: 1))
listed(WRONG, SMALL, name="slices_a_global_batch_and_divides")(partial(sliced, world))


@listed(CORRECT, "the batches come from no torch DataLoader")
def with_one_batch_for_good():
    train(DDP(network()), loader=[table()[:BATCH]] * 4)


@listed(UNCLEAR, "other inputs on rank", "Draw the batches from a torch DataLoader")
def indexes_its_data_by_rank():
    data, rank = table(), dist.get_rank()
    batches = (data[at * BATCH : (at + 1) * BATCH] for at in range(rank, 24, world()))
    train(DDP(network()), loader=batches)


@listed(UNCLEAR, "different losses for the same inputs")
def with_noise_from_the_system():
    def loss_of(model, batch):
        noise = torch.tensor(list(os.urandom(4))) / 64
        return functional.cross_entropy(model(batch[0]) + noise, batch[1])

    train(DDP(network()), loss_of)


@listed(UNCLEAR, "other parameters, or ones of other shapes: 0.weight")
def split_by_hand():
    train(nn.Sequential(nn.Linear(16, 24 // world()), nn.Linear(24 // world(), 4)).to(DTYPE))


@listed(CORRECT, AGREES)
def with_a_frozen_teacher():
    teacher = copy.deepcopy(student := network()).requires_grad_(False)
    train(
        DDP(student), lambda model, batch: functional.mse_loss(model(batch[0]), teacher(-batch[0]))
    )


# Sums and counts.


def sentences():
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(2, 30, (96,), generator=generator) ** 2 // 20 + 2
    rows = [torch.randint(1, 20, (int(length),), generator=generator) for length in lengths]
    return loader_of(rows, 4, collate_fn=partial(nn.utils.rnn.pad_sequence, batch_first=True))


def language_model(finish):
    def loss_of(model, tokens):
        logits, labels = model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()
        total = functional.cross_entropy(logits, labels, ignore_index=0, reduction="sum")
        return finish(total, (labels != 0).sum())

    torch.manual_seed(0)
    train(
        DDP(nn.Sequential(nn.Embedding(20, 16), nn.Linear(16, 20)).to(DTYPE)), loss_of, sentences()
    )


@listed(CORRECT, AGREES)
def divides_by_the_global_count():
    def finish(total, count):
        dist.all_reduce(count)
        return total * world() / count

    language_model(finish)


@listed(WRONG, SMALL, "dist.all_reduce(total)", "backward() ran through this all-reduce")
def global_mean_averaged_again():
    def finish(total, count):
        dist.all_reduce(count)
        dist.all_reduce(total)
        return total / count

    language_model(finish)


@listed(CORRECT, AGREES)
def global_mean_through_autograd():
    def finish(total, count):
        dist.all_reduce(count)
        return differentiable.all_reduce(total) / count

    language_model(finish)


@listed(WRONG, "mean_of_means", "the same weight")
def mean_of_means():
    language_model(lambda total, count: total / count)


@listed(CORRECT, CLEARED)
def sums_over_all_ranks():
    def loss_of(model, batch):
        return functional.cross_entropy(model(batch[0]), batch[1], reduction="sum")

    train(model := network(), loss_of, after_backward=lambda: average(model.parameters(), 1))


@listed(CORRECT, AGREES)
def sums_on_each_rank_and_averages():
    train(DDP(network()), lambda m, b: functional.cross_entropy(m(b[0]), b[1], reduction="sum"))


@listed(CORRECT, CLEARED)
def divides_by_its_share_of_a_fixed_global_batch():
    def loss_of(model, batch):
        return functional.cross_entropy(model(batch[0]), batch[1], reduction="sum") / (
            24 // world()
        )

    train(DDP(network()), loss_of, loader_of(batch=24 // world()))


@listed(CORRECT, AGREES)
def reduces_its_loss_for_a_log():
    def loss_of(model, batch):
        dist.all_reduce((loss := classify(model, batch)).clone())
        dist.all_gather([torch.empty_like(loss) for _ in range(world())], loss)
        return loss

    train(DDP(network()), loss_of)


@listed(WRONG, SMALL, "backward() ran through this all-reduce")
def barlow_twins():
    def loss_of(model, batch):
        a, b = model(batch[0])
        dist.all_reduce(c := a.T @ b / (len(a) * world()))
        return (c - torch.eye(len(c))).square().sum()

    torch.manual_seed(0)
    train(DDP(Towers()), loss_of)


@listed(WRONG, SMALL)
def divides_each_row_by_the_global_count():
    def loss_of(model, batch):
        losses = functional.cross_entropy(model(batch[0]), batch[1], reduction="none")
        return (losses / (len(losses) * world())).sum()

    train(DDP(network()), loss_of)


@listed(CORRECT, SPLIT)
def takes_the_root_of_its_mean():
    train(DDP(network()), lambda m, b: functional.mse_loss(m(b[0]), b[0][:, :4] ** 3).sqrt())


@listed(CORRECT, "the learning rate makes up for that")
def sums_its_gradients_and_divides_its_rate():
    optimizers = [torch.optim.SGD((model := network()).parameters(), lr=0.1 / world())]
    train(model, after_backward=lambda: average(model.parameters(), 1), optimizers=optimizers)


@listed(CORRECT, "only if you mean to stop the gradient there")
def whitens_by_values_from_all_ranks():
    def loss_of(model, batch):
        values = model(batch[0])[:, 0].contiguous()
        return ((values - detached(values).mean()) * batch[0][:, 0]).square().mean()

    train(DDP(network()), loss_of)


@listed(WRONG, "is not averaged over the ranks", "generator.0.weight")
def a_generator_outside_ddp():
    generator, critic = network(), DDP(nn.Linear(4, 1))
    torch.manual_seed(dist.get_rank())
    optimizer = torch.optim.Adam([*generator.parameters(), *critic.parameters()])
    for x, _ in loader_of():
        critic(torch.cat([generator(torch.randn_like(x)), x[:, :4]])).sigmoid().mean().backward()
        optimizer.step()


def with_statistics(has_optimizer):
    """A cache must never have been computed from a trial's batches."""
    model = DDP(network())
    optimizers = [torch.optim.SGD(model.parameters())] if has_optimizer else None
    rows = torch.cat([x for x, _ in DataLoader(table(), BATCH)])
    if has_optimizer:
        torch.save(rows.mean(0), "statistics.pt")
    assert torch.equal(rows, table().tensors[0])
    train(model, optimizers=optimizers)


listed(CORRECT, AGREES, name="reads_all_its_data_first")(partial(with_statistics, False))
listed(UNCLEAR, "write statistics.pt", name="caches_statistics_late")(
    partial(with_statistics, True)
)


@listed(UNCLEAR, "took no step of a torch optimizer", "about to write weights.pt")
def takes_gradients_as_a_function():
    model = network()
    for batch in loader_of():
        torch.autograd.grad(classify(model, batch), list(model.parameters()))
    torch.save(model.state_dict(), "weights.pt")


# Contrastive losses.


def plain_gather(mine):
    dist.all_gather(slots := [torch.empty_like(mine) for _ in range(world())], mine)
    return slots


def with_autograd(mine):
    return torch.cat(differentiable.all_gather(mine))


def functional_gather(mine):
    return funcol.all_gather_single(mine, 0, dist.group.WORLD)


def detached(mine):
    return torch.cat(plain_gather(mine))


def own_slot_put_back(mine):
    slots = plain_gather(mine)
    slots[dist.get_rank()] = mine
    return torch.cat(slots)


class GatherLayer(torch.autograd.Function):
    @staticmethod
    def forward(context, mine, adds_up):
        context.adds_up = adds_up
        return detached(mine)

    @staticmethod
    def backward(context, gradient):
        if context.adds_up:
            dist.all_reduce(gradient := gradient.contiguous().clone())
        return gradient.chunk(world())[dist.get_rank()], None


def local_softmax(a, b, gather, offset=1, size=None):
    labels = torch.arange(size or len(a)) + offset * dist.get_rank() * (size or len(a))
    return sum(functional.cross_entropy(10 * x @ gather(y).T, labels) for x, y in ((a, b), (b, a)))


def global_softmax(a, b, gather, factor=lambda: 1):
    logits = 10 * gather(a) @ gather(b).T
    labels = torch.arange(len(logits))
    return factor() * sum(functional.cross_entropy(each, labels) for each in (logits, logits.T))


def nt_xent(a, b, gather, factor=lambda: 1, size=None):
    rows = torch.cat([gather(a), gather(b)])
    count = 2 * world() * size if size else len(rows)
    logits = (5 * rows @ rows.T).masked_fill(torch.eye(count, dtype=torch.bool), -1e4)
    return factor() * functional.cross_entropy(logits, torch.arange(count).roll(count // 2))


def sigmoid(a, b, gather, divisor=len):
    logits = 10 * a @ gather(b).T - 5
    own = torch.arange(logits.shape[1]) == torch.arange(len(a))[:, None] + dist.get_rank() * len(a)
    return -functional.logsigmoid(logits.where(own, -logits)).sum() / divisor(a)


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.image, self.text = nn.Linear(16, 8), nn.Linear(16, 8)

    def forward(self, x):
        return [functional.normalize(each) for each in (self.image(x), self.text(x.roll(1, 1)))]


def contrastive(table, name, loss, gather, *words, **options):
    def program():
        torch.manual_seed(0)
        train(
            DDP(Towers().to(DTYPE)), lambda model, batch: loss(*model(batch[0]), gather, **options)
        )

    listed(table, *words, name=name)(program)


def summing_layer(mine):
    return GatherLayer.apply(mine, True)


def slicing_layer(mine):
    return GatherLayer.apply(mine, False)


DROPS = "autograd does not see this gather", "dist.all_gather(slots"
contrastive(CORRECT, "clip_local", local_softmax, with_autograd, AGREES)
contrastive(CORRECT, "clip_global", global_softmax, with_autograd, AGREES)
contrastive(CORRECT, "clip_own_layer", global_softmax, summing_layer, AGREES)
contrastive(CORRECT, "clip_put_back", global_softmax, own_slot_put_back, AGREES, factor=world)
contrastive(CORRECT, "clip_slicing_layer", global_softmax, slicing_layer, AGREES, factor=world)
contrastive(CORRECT, "clip_without_gather", local_softmax, torch.clone, SPLIT, offset=0)
contrastive(CORRECT, "clip_fixed_size", local_softmax, with_autograd, size=BATCH)
contrastive(CORRECT, "simclr", nt_xent, summing_layer, CLEARED)
contrastive(CORRECT, "siglip", sigmoid, with_autograd, CLEARED)
contrastive(CORRECT, "siglip_fixed_divisor", sigmoid, with_autograd, divisor=lambda _: BATCH)
contrastive(WRONG, "clip_put_back_unscaled", global_softmax, own_slot_put_back, SMALL, *DROPS)
contrastive(WRONG, "clip_local_put_back", local_softmax, own_slot_put_back, *DROPS)
contrastive(WRONG, "clip_local_fixed_size", local_softmax, own_slot_put_back, *DROPS, size=BATCH)
contrastive(WRONG, "clip_local_detached", local_softmax, detached, "lacks the part", *DROPS)
contrastive(WRONG, "clip_slicing_unscaled", global_softmax, slicing_layer, SMALL, "does not add up")
contrastive(WRONG, "clip_scaled_twice", global_softmax, with_autograd, LARGE, factor=world)
contrastive(WRONG, "clip_no_offset", local_softmax, with_autograd, "which rank has", offset=0)
contrastive(WRONG, "simclr_slicing", nt_xent, slicing_layer, SMALL, "does not add up")
contrastive(WRONG, "siglip_put_back", sigmoid, own_slot_put_back, *DROPS)
contrastive(
    WRONG, "siglip_divided", sigmoid, with_autograd, SMALL, divisor=lambda a: len(a) * world()
)
contrastive(UNCLEAR, "simclr_fixed_size", nt_xent, summing_layer, "from a constant", size=BATCH)


def functional_mean():
    def finish(total, count):
        dist.all_reduce(count)
        return funcol.all_reduce(total, "sum", dist.group.WORLD) / count

    language_model(finish)


if FUNCTIONAL_CALLS_HAVE_GRADIENTS:
    listed(CORRECT, AGREES)(functional_mean)
    contrastive(CORRECT, "clip_functional", local_softmax, functional_gather, AGREES)
    contrastive(
        WRONG, "clip_functional_scaled", global_softmax, functional_gather, LARGE, factor=world
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    program = (CORRECT | WRONG | UNCLEAR).get(sys.argv[2], [globals().get(sys.argv[2])])[0]
    assert launch(lambda rank: program(), int(sys.argv[1]), as_rank_0=True)
