"""A NaN that reaches the weights is traced to the rank and the step at which it began."""

import os
import signal

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from tests.jobs import PATHS, log_of, needs_fsdp, run_job
from tests.test_stores import needs_queues
from tests.training import (
    Net,
    adam,
    average_gradients,
    batch,
    ddp,
    fsdp1,
    fsdp2,
    loss_of,
    sgd,
    steps_of,
    the_finding,
    train,
)


def spoilt(step, rank, value=torch.nan):
    """Batches, of which one has a bad value on one rank."""

    def data(now):
        x = batch(now)
        if (now, dist.get_rank()) == (step, rank):
            x[1, 2] = value
        return x

    return data


def origin(program, size=3, **options):
    finding = the_finding("non_finite", program, size, **options)
    assert finding.severity == "warning"
    return finding.step, finding.culprits, finding


@pytest.mark.parametrize("env", PATHS)
@pytest.mark.parametrize(
    "wrap", [DDP, *(pytest.param(w, marks=needs_fsdp) for w in (fsdp2, fsdp1))]
)
@pytest.mark.thinned("env", every=3)
def test_a_nan_in_one_ranks_input(wrap, env):
    step, culprits, finding = origin(lambda _: train(wrap(Net()), None, 20, spoilt(9, 2)), env=env)
    assert (step, culprits) == (9, (2,))
    assert finding.detail.startswith(
        f"a NaN reached the weights in step 9\nIt began in step 9 on rank 2 ({finding.host}, pid "
    )
    assert finding.detail.endswith("The model's input there already had a NaN.")


def test_a_nan_from_one_ranks_loss_in_the_last_step():
    def program(rank):
        optimizer = adam(model := ddp())
        for step in range(10):
            (loss_of(model(batch(step))) / ((step, rank) != (9, 1))).backward()
            optimizer.step(), optimizer.zero_grad()

    step, culprits, finding = origin(program)
    assert (step, culprits, "input there was finite" in finding.detail) == (9, (1,), True)


def test_an_infinity_in_the_input():
    step, culprits, finding = origin(lambda _: train(ddp(), None, 20, spoilt(4, 0, torch.inf)))
    assert (step, culprits, "already had an infinity" in finding.detail) == (4, (0,), True)


@pytest.mark.parametrize("env", PATHS)
def test_a_single_nan_in_one_gradient(env):
    def program(rank):
        def spoil(gradient):
            spoilt = gradient.clone()
            spoilt[3, 3] = torch.nan
            return spoilt if (len(steps), rank) == (6, 1) else gradient

        steps = []
        (model := ddp()).module.body.weight.register_hook(spoil)
        for step in steps_of(model, sgd(model), 20):
            steps.append(step)

    assert origin(program, env=env)[:2] == (6, (1,))


def test_a_nan_that_the_first_of_several_reductions_spreads():
    def program(rank):
        optimizer = sgd(model := ddp())
        for step in range(30):
            loss_of(model(spoilt(15, 1)(step))).backward()
            if step % 3 == 2:
                optimizer.step(), optimizer.zero_grad()

    assert origin(program)[:2] == (5, (1,))


def test_an_earlier_overflow_that_was_skipped_is_not_blamed():
    def program(rank):
        optimizer = sgd(model := ddp())
        for step in range(20):
            optimizer.zero_grad()
            loss_of(model(spoilt(*(3, 0) if step < 9 else (11, 2))(step))).backward()
            if step != 3:
                optimizer.step()

    assert origin(program)[:2] == (10, (2,))


@pytest.mark.parametrize(
    "drop",
    [
        lambda model: model.zero_grad(set_to_none=False),
        lambda model: [setattr(each, "grad", None) for each in model.parameters()],
    ],
    ids=["zeroed", "set to None by hand"],
)
def test_an_overflow_in_the_iteration_just_before_is_not_blamed(drop):
    def program(rank):
        optimizer = sgd(model := ddp())
        for step in range(20):
            drop(model)
            loss_of(model(spoilt(*(3, 0) if step < 4 else (4, 2))(step))).backward()
            if step != 3:
                optimizer.step()

    assert origin(program)[:2] == (3, (2,))


def test_a_metric_that_is_always_nan_on_one_rank_is_not_blamed():
    def program(rank):
        for _ in steps_of(model := ddp(), sgd(model), 30, spoilt(20, 1)):
            dist.all_reduce(torch.tensor([1.0, torch.nan if rank == 0 else 1]))
            Net().zero_grad()  # Nor does another module's loss of its gradients matter.

    assert origin(program)[:2] == (20, (1,))


def test_an_optimizer_that_drops_the_gradients():
    def program(rank):
        optimizer = sgd(model := ddp())
        optimizer.register_step_post_hook(lambda *_: model.zero_grad())
        train(model, optimizer, 20, spoilt(9, 2))

    assert origin(program)[:2] == (9, (2,))


def test_an_attention_mask_is_not_taken_for_an_infinity_in_the_input():
    class Masked(Net):
        def forward(self, x, mask):
            return super().forward(x)

    def program(rank):
        model, mask = DDP(Masked()), torch.full((4,), torch.finfo().min)
        optimizer = sgd(model)
        for step in range(8):
            (loss_of(model(batch(step), mask)) / ((step, rank) != (5, 1))).backward()
            optimizer.step(), optimizer.zero_grad()

    step, culprits, finding = origin(program)
    assert (step, culprits, "input" in finding.detail) == (5, (1,), False)


def test_gradients_averaged_by_hand():
    def program(rank):
        for _ in steps_of(model := Net(), sgd(model), 20, spoilt(7, 0)):
            average_gradients(model)

    step, culprits, finding = origin(program)
    assert (step, culprits, "input" in finding.detail) == (7, (0,), False)


@needs_fsdp
def test_hybrid_sharding_names_the_rank_and_not_its_shard_group():
    def program(rank):
        optimizer = sgd(model := fsdp2(Net(), (2, 2)))
        for step in range(10):
            (loss_of(model(batch(step))) / ((step, rank) != (5, 3))).backward()
            optimizer.step(), optimizer.zero_grad()

    assert origin(program, 4)[:2] == (5, (3,))


def test_a_gradient_that_is_read_in_stripes():
    def program(rank):
        torch.manual_seed(0)
        train(DDP(nn.Sequential(nn.Linear(8, 1100), nn.Linear(1100, 1100))), None, 6, spoilt(2, 1))

    assert origin(program, 2)[:2] == (2, (1,))


@needs_fsdp
def test_a_nan_from_a_middle_layer_among_many_reductions():
    def program(rank):
        from torch.distributed.fsdp import fully_shard

        def spoil(layer, inputs, output):
            if (len(steps), rank) == (4, 1):
                output.register_hook(lambda gradient: gradient * torch.nan)

        torch.manual_seed(0)
        steps, model = [], nn.Sequential(*[nn.LayerNorm(8) for _ in range(40)])
        model[21].register_forward_hook(spoil)
        mesh = dist.init_device_mesh("cpu", (2,))
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        steps.extend(steps_of(model, sgd(model), 8))

    assert origin(program, 2)[:2] == (4, (1,))


def test_a_divergence_on_all_ranks_blames_none():
    def program(rank):
        optimizer = sgd(model := ddp())
        for step in range(10):
            (loss_of(model(batch(step))) / (step != 5)).backward()
            optimizer.step(), optimizer.zero_grad()

    step, culprits, finding = origin(program)
    assert (step, culprits, "on all 3 ranks at once" in finding.detail) == (5, (), True)


def test_a_nan_that_the_optimizer_makes():
    def program(rank):
        for step in steps_of(model := ddp(), optimizer := sgd(model), 10):
            optimizer.param_groups[0]["lr"] = torch.nan if step == 4 else 0.05

    step, culprits, finding = origin(program)
    assert (step, culprits, "No gradient was seen to have it" in finding.detail) == (4, (), True)


def test_a_program_that_stops_at_its_first_nan_loss():
    def program(rank):
        optimizer = sgd(model := ddp())
        for step in range(10):
            loss = loss_of(model(batch(step)))
            if not loss.isfinite():
                raise SystemExit(3)
            (loss / ((step, rank) != (5, 1))).backward()
            optimizer.step(), optimizer.zero_grad()

    log = log_of(run_job(program, dying=(0, 1)))
    assert (log.count("non_finite in"), "It began in step 5 on rank 1 " in log) == (1, True), log


def test_a_nan_among_the_ranks_that_train_while_others_do_not():
    def program(rank):
        team = dist.new_group([1, 2])
        if rank:
            train(DDP(Net(), process_group=team), None, 10, spoilt(3, 2))
        dist.barrier()

    ranks = run_job(program, 3)
    assert [rank.kinds for rank in ranks] == [[], ["non_finite"], ["non_finite"]]
    assert [(r.findings[0].step, r.findings[0].culprits) for r in ranks[1:]] == [(3, (2,))] * 2


@needs_queues
def test_a_rank_that_cannot_hear_the_others_still_tells_of_its_own_nan(store_server):
    def program(rank, start):
        start(store=dist.TCPStore("127.0.0.1", store_server.port))
        for step in steps_of(model := ddp(), sgd(model), 20, spoilt(9, 1)):
            # Checks end once the store is seen to be gone, so it is only frozen during the NaN.
            if step in (8, 12):
                dist.barrier()
                os.kill(store_server.pid, signal.SIGSTOP if step == 8 else signal.SIGKILL)

    ranks = run_job(program, init=False)
    assert [(finding.kind, finding.step) for finding in ranks[1].findings] == [("non_finite", 9)]
