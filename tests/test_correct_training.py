"""The correct programs that look most like a drift, a repeated batch or a NaN get no finding."""

import contextlib
import copy
import gc
import random
import weakref
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms import Join
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.algorithms.ddp_comm_hooks import (
    default_hooks,
    post_localSGD_hook,
    powerSGD_hook,
)
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import PostLocalSGDOptimizer, ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import rankguard
from tests.deep import Cases
from tests.jobs import PATHS, assert_clean, in_one_job, log_of, needs_fsdp, run_job
from tests.training import (
    Net,
    adam,
    average,
    average_gradients,
    batch,
    ddp,
    fsdp1,
    fsdp2,
    loss_of,
    one_batch,
    sgd,
    steps_of,
    tensor_parallel,
    train,
)

compared, not_compared = Cases(), Cases()  # By whether the weights are ever compared.
on_four, sharded = Cases(), Cases()


@compared
def plain_ddp(rank):
    train(model := ddp(dropout=0.1), adam(model))


@compared
def averaged_by_hand(rank):
    for _ in steps_of(model := Net(), adam(model)):
        average_gradients(model)


@compared
def local_sgd_under_no_sync(rank):
    optimizer = sgd(model := ddp())
    for step in range(110):  # It ends between two averagings.
        with model.no_sync():
            loss_of(model(batch(step))).backward()
        optimizer.step(), optimizer.zero_grad()
        if step % 25 == 24:
            average(model.parameters())


@compared
def local_sgd_past_the_wrapper(rank):
    optimizer = adam(model := ddp())
    for _ in range(10):
        train(model.module, optimizer, steps=7)
        average(model.parameters())
    train(model.module, optimizer, steps=5)


@compared
def local_sgd_that_reduces_the_gradients_at_each_averaging(rank):
    optimizer = sgd(model := ddp())
    for step in range(43):
        with contextlib.nullcontext() if step % 8 == 7 else model.no_sync():
            loss_of(model(batch(step))).backward()
        optimizer.step(), optimizer.zero_grad()
        if step % 8 == 7:
            average(model.parameters())


@compared
def local_sgd_after_a_warm_up_by_hand(rank):
    optimizer = sgd(model := Net())
    for step in range(75):
        loss_of(model(batch(step))).backward()
        if step < 20:
            average_gradients(model)
        optimizer.step(), optimizer.zero_grad()
        if step >= 20 and step % 10 == 9:
            average(model.parameters())


def diloco(model, inner, merge):
    outer_model = copy.deepcopy(model)
    outer = sgd(outer_model, lr=0.7, momentum=0.9, nesterov=True)
    for _ in range(4):
        train(model, inner, steps=20)
        for shared, own in zip(outer_model.parameters(), model.parameters(), strict=True):
            shared.grad = shared.data - own.data
        average_gradients(outer_model)
        outer.step()
        for shared, own in zip(outer_model.parameters(), model.parameters(), strict=True):
            own.data.lerp_(shared.data, merge)
    train(model, inner, steps=5)


@compared
def diloco_with_a_wrapper(rank):
    diloco((model := ddp()).module, adam(model), merge=1.0)


@compared
def diloco_that_merges_only_in_part(rank):
    diloco((model := ddp()).module, adam(model), merge=0.5)


def diloco_without_a_wrapper(rank):
    diloco(model := Net(), adam(model), merge=1.0)


def post_local_sgd(rank):
    alone = [dist.new_group([each]) for each in range(2)][rank]
    model = ddp()
    state = post_localSGD_hook.PostLocalSGDState(None, alone, start_localSGD_iter=10)
    model.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
    train(model, PostLocalSGDOptimizer(sgd(model), PeriodicModelAverager(8, 10)), steps=45)


@compared
def accumulation_with_and_without_no_sync(rank):
    optimizer = adam(model := ddp())
    for step in range(120):
        is_held = step % 3 != 2 and step < 60
        with model.no_sync() if is_held else contextlib.nullcontext():
            loss_of(model(batch(step))).backward()
        if step % 3 == 2:
            optimizer.step(), optimizer.zero_grad()


@compared
def join_with_sgd(rank):
    optimizer = sgd(model := ddp())
    for epoch in range(4):
        with Join([model]):
            train(model, optimizer, steps=10 + 7 * ((rank + epoch) % 2))


@compared
def a_gan_whose_noise_is_the_same_on_all_ranks(rank):
    generator, critic = DDP(nn.Linear(8, 8)), ddp()
    for_generator, for_critic = adam(generator), adam(critic)
    for step in range(60):
        fake = generator(one_batch(step))
        critic.requires_grad_(True)
        (loss_of(critic(batch(step + 100))) - loss_of(critic(fake.detach()))).backward()
        for_critic.step(), for_critic.zero_grad()
        critic.requires_grad_(False)
        loss_of(critic.module(fake)).backward()
        for_generator.step(), for_generator.zero_grad()


@not_compared
def an_ensemble_from_one_seed_that_averages_its_loss(rank):
    for _ in steps_of(model := Net(), adam(model), 40):
        dist.all_reduce(torch.ones(2))


@not_compared
def an_ensemble_on_one_batch(rank):
    train(Net(seed=rank), data=one_batch, steps=40)


@not_compared
def an_ensemble_that_distills_its_members(rank):
    optimizer = sgd(model := Net())
    for step in range(40):
        average([target := (output := model(batch(step))).detach().clone()])
        (loss_of(output) + (output - target).square().mean()).backward()
        optimizer.step(), optimizer.zero_grad()


@compared
def zero(rank):
    model = ddp()
    train(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01), 40)


def zero_by_hand(rank):
    model = Net()
    flat = nn.utils.parameters_to_vector(model.parameters()).detach()
    shard = flat.chunk(2)[rank].clone().requires_grad_()
    optimizer = torch.optim.AdamW([shard], lr=0.01)
    for step in range(40):
        model.zero_grad(), loss_of(model(batch(step))).backward()
        shard.grad = torch.empty_like(shard)
        dist.all_reduce(whole := torch.cat([each.grad.view(-1) for each in model.parameters()]))
        shard.grad.copy_(whole.chunk(2)[rank])
        optimizer.step()
        dist.all_gather_into_tensor(flat, shard.detach())
        nn.utils.vector_to_parameters(flat.clone(), model.parameters())


@compared
def power_sgd(rank):
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.5)
    (model := ddp()).register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    train(model, steps=40)


@compared
def half_precision_compression(rank):
    hook = default_hooks.fp16_compress_wrapper(default_hooks.allreduce_hook)
    (model := ddp()).register_comm_hook(None, hook)
    train(model, steps=40)


@not_compared
def a_hook_that_mixes_in_the_ranks_own_gradient(rank):
    def hook(state, bucket):
        own = bucket.buffer().clone()
        return default_hooks.allreduce_hook(None, bucket).then(lambda done: done.value() + own)

    (model := ddp()).register_comm_hook(None, default_hooks.fp16_compress_wrapper(hook))
    train(model, steps=40)


@compared
def ignored_parameters(rank):
    DDP._set_params_and_buffers_to_ignore_for_model(net := Net(), ["head.weight", "head.bias"])
    train(DDP(net), steps=40)


class Experts(nn.Module):
    """Each rank has one, from one seed, which is first used late."""

    def __init__(self):
        super().__init__()
        self.net, self.expert, self.calls = Net(), nn.Linear(8, 8), 0

    def forward(self, x):
        self.calls += 1
        dist.all_to_all_single(routed := torch.empty_like(x), x)
        return self.net(x + self.expert(routed) * (self.calls > 10))


@compared
def experts_by_hand(rank):
    for _ in steps_of(model := Experts(), adam(model), 40):
        average_gradients(model.net)


@compared
def experts_with_megatrons_mark(rank):
    for each in (model := Net()).head.parameters():
        each.allreduce = False
    for _ in steps_of(model, adam(model), 40):
        average_gradients(model.stem), average_gradients(model.body)


@compared
def a_head_for_each_rank_from_its_own_seed(rank):
    model = ddp()
    torch.manual_seed(rank)
    head = nn.Linear(4, 3)
    train(lambda x: head(model(x)), torch.optim.SGD([*model.parameters(), *head.parameters()]), 40)


@compared
def a_private_model_on_one_rank(rank):
    model, probe = ddp(), Net()
    optimizer, private = adam(model), adam(probe)
    for _ in range(8):
        train(model, optimizer, steps=5)
        if rank == 0:
            train(probe, private, steps=3)
    assert not rankguard.stats().not_compared.get(
        "the ranks were at different points of their loops"
    )


@compared
def batch_norm(rank):
    torch.manual_seed(0)
    train(DDP(nn.Sequential(nn.BatchNorm1d(8), Net()), broadcast_buffers=False), steps=40)


@compared
def a_perturbation_that_is_undone(rank):
    for step in steps_of(model := ddp(), sgd(model)):
        for each in model.parameters():
            each.data.add_(noise := batch(step).mean() / 10).sub_(noise)


@compared
def gradients_that_differ_by_rounding(rank):
    for _ in steps_of(model := ddp(), sgd(model, lr=1e-3)):
        for each in model.parameters():
            each.grad.mul_(1 + rank * 2e-7)


@compared
def rounding_between_tensor_parallel_copies(rank):
    model = tensor_parallel(Net())
    for _ in steps_of(model, sgd(model, foreach=False), 40, one_batch):
        model.head.bias.grad.to_local().mul_(1 + rank * 2e-7)


@compared
def the_best_weights_loaded_on_one_rank_after_training(rank):
    train(model := ddp(), steps=20)
    if rank == 0:
        model.module.load_state_dict(Net(seed=1).state_dict())
        model.half()


@compared
def an_average_swapped_in_on_one_rank_for_evaluation(rank):
    optimizer = sgd(model := ddp())
    for _ in range(5):
        train(model, optimizer, steps=7)
        if rank == 0:
            kept = copy.deepcopy(model.state_dict())
            model.module.load_state_dict(Net(seed=1).state_dict())
            model.load_state_dict(kept)


@compared
def sparse_and_unused_parameters(rank):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Embedding(50, 8, sparse=True), Net())
    train(DDP(net), steps=20, data=lambda step: torch.arange(4) + step + rank)
    (net := Net()).unused = nn.Parameter(torch.full((3,), torch.nan))
    train(DDP(net, find_unused_parameters=True), steps=20)


@compared
def one_optimizer_for_each_parameter(rank):
    model = ddp()
    optimizers = [torch.optim.SGD([each], lr=0.05) for each in model.parameters()]
    for step in range(20):
        loss_of(model(batch(step))).backward()
        for optimizer in optimizers:
            optimizer.step(), optimizer.zero_grad()
    assert rankguard.stats().steps == 20


@compared
def many_models_in_turn(rank):
    sampler = DistributedSampler(data := TensorDataset(torch.randn(32, 8)))
    for seed in range(70):
        optimizer = sgd(model := ddp(seed=seed))
        for (x,) in DataLoader(data, 4, sampler=sampler):
            loss_of(model(x)).backward()
            optimizer.step(), optimizer.zero_grad()


def a_pipeline_on_one_batch(rank):
    torch.manual_seed(0)
    optimizer = sgd(stage := nn.Linear(8, 8))
    for step in range(40):
        if rank == 0:
            dist.send((output := stage(one_batch(step))).detach(), 1)
            dist.recv(gradient := torch.empty(4, 8), 1)
            output.backward(gradient)
        else:
            dist.recv(x := torch.empty(4, 8), 0)
            loss_of(stage(x.requires_grad_())).backward()
            dist.send(x.grad, 0)
        optimizer.step(), optimizer.zero_grad()


class OwnRows(Net):
    def __init__(self, exchanges, **options):
        super().__init__(**options)
        self.exchanges = exchanges

    def forward(self, x):
        own = x.chunk(2)[dist.get_rank() % 2]
        if self.exchanges:
            dist.all_gather_into_tensor(torch.empty(2 * dist.get_world_size(), 8), own)
        return super().forward(own)


@compared
def context_parallelism_on_one_batch(rank):
    model = DDP(OwnRows(exchanges=True, dropout=0.1))
    torch.manual_seed(rank)
    train(model, steps=40, data=one_batch)


@compared
def a_model_that_takes_its_part_of_the_batch(rank):
    train(DDP(OwnRows(exchanges=False, dropout=0.1)), steps=40, data=one_batch)


@compared
def one_input_with_a_target_for_each_rank(rank):
    model = ddp()
    train(lambda x: model(x) + rank * x[:, :4], sgd(model), steps=40, data=one_batch)


@compared
def validation_on_every_rank(rank):
    model, data = ddp(), TensorDataset(torch.cat([one_batch(step) for step in range(12)]))
    optimizer, shuffled = sgd(model), DataLoader(data, 4, sampler=DistributedSampler(data))
    for epoch in range(4):
        for (x,) in (*DataLoader(data, 4), *shuffled):
            with torch.set_grad_enabled(epoch % 2 == 0), model.no_sync():
                model(x)
        train(model, optimizer, steps=6, data=lambda step, epoch=epoch: batch(6 * epoch + step))


@compared
def a_benchmark_on_a_constant_batch(rank):
    class Indexed(Net):
        def forward(self, arguments):
            return super().forward(arguments["x"])

    train(DDP(Indexed()), steps=40, data=lambda step: {"x": one_batch(0), "index": step})


@compared
def a_few_warm_up_steps_on_one_batch(rank):
    train(ddp(), steps=40, data=lambda step: batch(step, rank * (step > 2)))


def overflow(rank, **options):
    optimizer = torch.optim.AdamW((model := ddp()).parameters(), **options)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127, growth_interval=4)
    for step in range(40):
        loss = loss_of(model(batch(step))) * (1e3 if rank else 1)
        scaler.scale(loss).backward()
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
    assert scaler.get_scale() < 2.0**126


@compared
def overflow_under_a_scaler(rank):
    overflow(rank)


@compared
def overflow_under_a_scaler_with_a_fused_optimizer(rank):
    overflow(rank, fused=True)


@compared
def bad_gradients_that_the_program_skips_or_zeroes(rank):
    optimizer = sgd(model := ddp())
    for step in range(60):
        optimizer.zero_grad()
        loss_of(model(batch(step) / (step % 7 != rank))).backward()
        dist.all_reduce(torch.tensor(torch.nan))
        for each in model.parameters():
            each.grad.nan_to_num_(0, 0, 0) if step > 30 else None
        if all(each.grad.isfinite().all() for each in model.parameters()):
            optimizer.step()


@compared
def a_trained_mask_of_infinities(rank):
    class Masked(Net):
        def __init__(self):
            super().__init__()
            self.mask = nn.Parameter(torch.tensor([0, 0, 0, -torch.inf]))

        def forward(self, x):
            return (super().forward(x) + self.mask).softmax(1)

    train(DDP(Masked()), steps=20)


@compared
def a_mask_of_infinities_and_one_bad_gradient_that_is_cleaned_up(rank):
    (net := Net()).mask = nn.Parameter(torch.tensor([0, 0, 0, -torch.inf]))
    net.register_forward_hook(lambda net, inputs, output: (output + net.mask).softmax(1))
    for _ in steps_of(
        model := DDP(net), sgd(model), 20, lambda s: batch(s) / ((s, rank) != (9, 1))
    ):
        for each in model.parameters():
            each.grad.nan_to_num_(0, 0, 0)


def scripted_and_traced_models(rank):
    train(DDP(torch.jit.script(Net())), steps=10)
    train(DDP(torch.jit.trace(Net(), batch(0))), steps=10)
    assert rankguard.stats().not_compared.keys() <= {"check still pending"}


if hasattr(torch.jit, "script"):  # Torch 2.16 has removed it.
    compared(scripted_and_traced_models)


@compared
def activation_checkpointing(rank):
    net = Net()
    net.body = checkpoint_wrapper(net.body)
    model = DDP(checkpoint_wrapper(net))
    train(model, optimizer := sgd(model), steps=10)
    whole = partial(checkpoint, model, use_reentrant=True)
    train(whole, optimizer, steps=30, data=lambda step: batch(step).requires_grad_())
    assert rankguard.stats().not_compared.keys() <= {"check still pending"}


@compared
def a_classifier_of_which_each_rank_has_a_part(rank):
    def forward(x):
        dist.all_gather(features := [torch.empty(4, 4) for _ in "ab"], (own := model(x)).detach())
        features[rank] = own
        return part(torch.cat(features)) + rank

    model, part = ddp(), nn.Linear(4, 5)
    train(forward, torch.optim.SGD([*model.parameters(), *part.parameters()]), steps=20)


@compared
def elastic_averaging(rank):
    optimizer = sgd(model := ddp())
    for _ in range(40):
        train(model.module, optimizer, steps=1)
        average(means := [each.detach().clone() for each in model.parameters()])
        for each, mean in zip(model.parameters(), means, strict=True):
            each.data.lerp_(mean, 0.02)


@compared
def one_layer_averaged_at_a_time(rank):
    optimizer = sgd(model := ddp())
    for layer in [model.module.stem, model.module.body, model.module.head] * 3:
        train(model.module, optimizer, steps=6)
        average(layer.parameters())
    train(model.module, optimizer, steps=3)


@sharded
def fully_sharded(rank):
    train(model := fsdp2(Net()), adam(model), steps=30)
    train(model := fsdp1(Net()), adam(model), steps=30)
    train(model := fsdp1(Net(), use_orig_params=True), adam(model), steps=30)


@on_four
def hybrid_sharding(rank):
    train(model := fsdp2(Net(), (2, 2)), adam(model), steps=20)
    train(model := fsdp1(Net(), (2, 2)), adam(model), steps=20)


@on_four
def fsdp_over_tensor_parallelism(rank):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    model = fully_shard(tensor_parallel(Net(), mesh["tensor"]), mesh=mesh["data"])
    train(model, sgd(model, foreach=False), 20, lambda step: batch(step, rank // 2))


@on_four
def fsdp_over_context_parallelism(rank):
    train(fsdp2(OwnRows(exchanges=True)), steps=20, data=lambda step: batch(step, rank // 2))


@on_four
def two_teams_that_train_apart(rank):
    team = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank // 2]
    model = DDP(Net(seed=rank // 2), process_group=team)
    train(model, steps=20 + 5 * (rank // 2), data=lambda step: batch(step, rank % 2))


@on_four
def two_ranks_that_do_not_train(rank):
    team = dist.new_group([0, 1])
    if rank < 2:
        train(DDP(Net(), process_group=team), steps=20)
    dist.barrier()


OTHERS = diloco_without_a_wrapper, post_local_sgd, zero_by_hand, a_pipeline_on_one_batch


def run_clean(program, size=2, **options):
    ranks = run_job(program, size, **options)
    assert_clean(ranks)
    assert all("check still pending" not in rank.stats.not_compared for rank in ranks)
    return ranks


@pytest.mark.parametrize("env", PATHS)
@pytest.mark.parametrize("name", compared)
@pytest.mark.thinned("env", every=6)
def test_a_correct_program_has_its_weights_compared_and_no_finding(name, env):
    for rank in run_clean(compared[name], env=env):
        assert rank.stats.compared["weights"] > 0


@pytest.mark.parametrize("name", not_compared)
def test_a_program_without_replicas_is_told_that_they_were_not_compared(name):
    ranks = run_clean(not_compared[name])
    assert "weights" not in ranks[0].stats.compared
    assert "Weights were not compared: " in ranks[0].stderr


@pytest.mark.parametrize("program", OTHERS)
def test_other_correct_programs(program):
    assert run_clean(program)[0].stats.steps >= 40


@needs_fsdp
def test_a_fully_sharded_model_has_its_batches_compared_and_not_its_weights():
    last_line = run_clean(sharded["fully_sharded"])[0].stderr
    assert "their batches differed, as they should. Weights were not compared: a fully" in last_line


@needs_fsdp
@pytest.mark.parametrize("name", on_four)
def test_a_correct_program_on_four_ranks(name):
    assert run_clean(on_four[name], 4)[0].stats.steps >= 20


def test_the_notice_of_local_sgd_is_withdrawn():
    notice, withdrawal, _ = log_of(run_clean(local_sgd_under_no_sync)).splitlines()
    assert "That is right for local SGD" in notice
    assert "averaged their weights by step 25" in withdrawal


@pytest.mark.parametrize("env", PATHS)
def test_the_weights_and_the_random_state_are_those_of_an_unguarded_run(env):
    def program(rank):
        random.seed(0)
        data = TensorDataset(torch.cat([one_batch(step) for step in range(20)]))
        optimizer = adam(model := ddp(dropout=0.5))
        sampler = DistributedSampler(data)
        for epoch in range(3):
            sampler.set_epoch(epoch)
            for (x,) in DataLoader(data, 4, sampler=sampler):
                loss_of(model(x)).backward()
                optimizer.step(), optimizer.zero_grad()
        weights = [(each.tolist(), each._version) for each in model.parameters()]
        return weights, torch.get_rng_state().tolist(), random.random()

    guarded, plain = run_clean(program, env=env), run_job(program, unguarded=(0, 1))
    assert [rank.value for rank in guarded] == [rank.value for rank in plain]


def test_the_guard_keeps_no_parameter_batch_or_model_and_lets_tensors_be_swapped():
    def program(rank):
        x = batch(0)
        train(model := ddp(), optimizer := adam(model), steps=5, data=lambda step: x)
        for _ in steps_of(net := Net(), sgd(net), 5):
            average_gradients(net)
        net.zero_grad()
        torch.utils.swap_tensors(net.head.bias, nn.Parameter(torch.zeros(4)))
        kept = [weakref.ref(each) for each in (x, model, optimizer, net, *model.parameters())]
        model = optimizer = net = x = None
        gc.collect()
        return [each() for each in kept]

    assert all(rank.value == [None] * 10 for rank in run_clean(program))


def test_a_model_whose_memory_is_freed_between_steps_is_not_read():
    def program(rank):
        (net := Net()).offloaded = nn.Parameter(torch.ones(1 << 20)[5:], requires_grad=False)
        model = DDP(net)
        net.offloaded.untyped_storage().resize_(0)
        train(model, steps=5)

    for rank in run_clean(program):
        assert rank.stats.not_compared["some parameters are not plain tensors on one device"] > 0


class Plain(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for each in self.param_groups[0]["params"]:
            each.sub_(each.grad, alpha=0.05)


def graphs_of(whole, rank):
    torch.compiler.reset()
    graphs = []

    def compiled(function, **options):
        def backend(graph, inputs):
            graphs.append(len(graph.graph.nodes))
            return graph

        return torch.compile(function, backend=backend, **options)

    model = DDP(compiled(Net(), fullgraph=True) if whole == "module" else Net())
    optimizer = Plain(model.parameters()) if whole == "optimizer of its own" else adam(model)
    forward = compiled(model) if whole == "wrapper" else model
    step = optimizer.step
    if whole not in ("wrapper", "module"):
        step = compiled(step, fullgraph=whole != "step")
    for number in range(8):
        loss_of(forward(batch(number))).backward()
        step(), optimizer.zero_grad()
    return graphs


def test_a_compiled_program_keeps_its_graphs():
    wholes = "wrapper", "module", "step", "optimizer of its own"
    programs = {whole: partial(graphs_of, whole) for whole in wholes}
    plain = run_job(in_one_job(programs), unguarded=(0, 1), timeout=180)[0].value
    for whole, program in programs.items():
        guarded = run_clean(program, timeout=180)[0]
        assert guarded.value == plain[whole].value != [], whole
        seen = {"batches"} if whole == "optimizer of its own" else {"batches", "weights"}
        assert guarded.stats.compared.keys() - {"weight samples"} == seen, whole
