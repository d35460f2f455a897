"""Weights that should be equal and are not: each cause is planted in a real job, and named."""

import contextlib
import copy
import logging
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms import Join
from torch.nn.parallel import DistributedDataParallel as DDP

import rankguard
from tests.jobs import PATHS, line_of, log_of, needs_fsdp, run_job
from tests.training import (
    PLANTED,
    STEPS,
    Net,
    adam,
    average,
    average_gradients,
    batch,
    ddp,
    fsdp1,
    fsdp2,
    loss_of,
    sgd,
    steps_of,
    tensor_parallel,
    the_finding,
    train,
)

CAUSES = {
    "bypass": "bypassed the DDP wrapper",
    "no_sync": "under `no_sync`",
    "unreduced": "No gradient was reduced in the step before.",
    "left out": "No gradient was reduced for these parameters",
    "rate": "learning rates differ",
    "decay": "differ in weight_decay",
    "loaded": "A checkpoint was loaded on rank",
    "all loaded": "loaded checkpoints that differ",
    "moved": "moved or converted",
    "added": "added or replaced later",
    "unfrozen": "unfrozen later",
    "skipped": "step was skipped",
    "state": "optimizer's state differs",
    "gradients": "gradients differ when the optimizer steps",
    "max_norm": "rescales only the rows",
    "start": "did not start from the same weights",
    "written": "written to between two steps",
    "memory": "one rank's memory changed",
}


def drift(program, cause, size=2, **options):
    """The finding, which names that cause and no other."""
    finding = the_finding("replica_mismatch", program, size, **options)
    assert [name for name, words in CAUSES.items() if words in str(finding)] == [cause], finding
    assert finding.severity == "warning"
    return finding


def flip_a_bit(tensor, index, bit):
    tensor.detach().view(-1).view(torch.int32)[index] ^= 1 << bit


@pytest.mark.parametrize("env", PATHS)
@pytest.mark.thinned("env")
def test_a_learning_rate_that_differs_names_the_step_the_rank_its_host_and_the_gap(env):
    def program(rank):
        optimizer = sgd(model := ddp())
        for step in steps_of(model, optimizer):
            optimizer.param_groups[0]["lr"] = 0.1 if rank == 2 and step >= PLANTED else 0.05

    finding = drift(program, "rate", 3, env=env)
    assert (finding.step, finding.culprits) == (PLANTED + 1, (2,))
    assert finding.site.endswith(line_of(steps_of, "optimizer.step()"))
    headline, who, cause = finding.detail.splitlines()
    assert headline == "the ranks' weights differ since step 71, and were equal at step 70"
    assert who.startswith(f"rank 2 ({finding.host}, pid ")
    assert ") differs from ranks 0-1 in all 6 parameters: " in who
    assert "%, and 2 more" in who
    assert cause == "The learning rates differ: 0.1 on rank 2, 0.05 on ranks 0-1."


def test_a_finding_comes_while_the_job_runs_and_is_made_once():
    def program(rank):
        optimizer = sgd(model := ddp())
        for step in steps_of(model, optimizer, STEPS + 40):
            optimizer.param_groups[0]["lr"] = 0.05 + 0.01 * rank * (step >= PLANTED)
            if step == STEPS:
                so_far = [finding.step for finding in rankguard.findings()]
        return so_far

    for rank in run_job(program):
        assert (rank.value, rank.kinds) == ([PLANTED + 1], ["replica_mismatch"])
        assert rank.findings[0].culprits == ()  # Neither of two ranks is the minority.


def test_a_rate_too_small_to_tell_from_rounding_is_found_by_its_cause():
    def program(rank):
        model = ddp()
        train(model, sgd(model, lr=1e-5 * (1 + rank)), steps=8)

    assert drift(program, "rate").step == 1


def test_a_rate_that_differs_for_one_group_of_parameters_names_those():
    def program(rank):
        net = (model := ddp()).module
        rest = [each for each in net.parameters() if each is not net.body.weight]
        optimizer = torch.optim.SGD([{"params": rest}, {"params": [net.body.weight]}], lr=0.05)
        for step in steps_of(model, optimizer):
            optimizer.param_groups[1]["lr"] = 0.5 if rank and step >= PLANTED else 0.05

    finding = drift(program, "rate")
    assert "in 1 of 6 parameters: body.weight by " in finding.detail
    assert PLANTED < finding.step <= PLANTED + 12


def test_another_setting_of_the_optimizer():
    def program(rank):
        model = ddp()
        train(model, sgd(model, weight_decay=0.1 * rank), steps=8)

    drift(program, "decay")


@pytest.mark.parametrize("since", [0, PLANTED])
def test_a_forward_pass_that_bypasses_the_wrapper(since):
    def program(rank):
        optimizer = adam(model := ddp())
        for step in range(STEPS):
            loss = loss_of((model.module if step >= since else model)(batch(step)))
            loss.backward()
            dist.all_reduce(loss.detach())
            optimizer.step(), optimizer.zero_grad()

    assert drift(program, "bypass").step == since + 1


def test_a_bypass_is_a_notice_at_first_and_a_finding_after_a_thousand_steps():
    def program(rank):
        optimizer, counts = sgd(model := ddp()), []
        for step in steps_of(model.module, optimizer, 1200):
            if step in (32, 900, 1199):
                dist.barrier(), rankguard.flush()
                counts.append(len(rankguard.findings()))
            if step == 32:
                print("32 steps are done", file=sys.stderr)
        return counts

    ranks = run_job(program)
    assert [rank.value for rank in ranks] == [[0, 0, 1]] * 2
    notice, mark, finding, *_ = ranks[0].stderr.splitlines()
    assert (CAUSES["bypass"] in notice, "local SGD" in notice) == (True, True)
    assert (mark, finding.split()[1]) == ("32 steps are done", "replica_mismatch")


@pytest.mark.parametrize("late", [0, 1])
def test_a_bypass_is_found_though_one_rank_has_finished_before_the_other_begins(late):
    def program(rank):
        optimizer = sgd(model := ddp())
        time.sleep(0.5 * (rank == late))
        train(model.module, optimizer, steps=10)

    assert drift(program, "bypass").step == 1


def test_a_bypass_is_not_excused_by_metrics_that_are_as_large_as_the_model():
    def program(rank):
        (net := Net()).requires_grad_(False).head.requires_grad_(True)
        optimizer = sgd(model := DDP(net))
        for _ in range(3):
            train(model.module, optimizer, steps=20)
            dist.all_reduce(torch.ones(100))

    drift(program, "bypass")


def test_a_setting_that_differs_in_a_later_group():
    def program(rank):
        net = (model := ddp()).module
        rest = [each for each in net.parameters() if each is not net.body.weight]
        groups = [{"params": rest}, {"params": [net.body.weight], "weight_decay": 0.5 * rank}]
        train(model, torch.optim.SGD(groups, lr=0.05), steps=8)

    drift(program, "decay")


def test_one_gradient_changed_in_one_step_is_not_taken_for_a_flipped_bit():
    def program(rank):
        for step in steps_of(model := ddp(), sgd(model)):
            if (step, rank) == (PLANTED, 1):
                model.module.head.bias.grad.mul_(20)

    drift(program, "written")


def test_the_check_goes_on_after_one_rank_has_taken_steps_alone():
    def program(rank):
        optimizer = sgd(model := ddp())
        if rank == 0:  # It looks for a learning rate, and puts the weights back.
            kept = copy.deepcopy(model.state_dict())
            train(model.module, optimizer, steps=20)
            model.load_state_dict(kept)
        for step in steps_of(model, optimizer):
            optimizer.param_groups[0]["lr"] = 0.05 + 0.05 * rank * (step >= PLANTED)

    assert drift(program, "rate").step == 20 + PLANTED + 1


def test_one_of_a_gans_two_models_bypassed():
    def program(rank):
        generator, critic = DDP(nn.Linear(8, 8)), ddp()
        optimizers = sgd(generator), sgd(critic)
        for step in range(20):
            loss_of(critic.module(generator(batch(step)))).backward()
            for optimizer in optimizers:
                optimizer.step(), optimizer.zero_grad()

    assert "in all 6 parameters" in drift(program, "bypass").detail


@pytest.mark.parametrize("unsynced", [range(PLANTED, STEPS), [PLANTED]], ids=["always", "once"])
def test_a_step_whose_passes_are_all_under_no_sync(unsynced):
    def program(rank):
        optimizer = sgd(model := ddp())
        for step in range(STEPS):
            with model.no_sync() if step in unsynced else contextlib.nullcontext():
                loss_of(model(batch(step))).backward()
            optimizer.step(), optimizer.zero_grad()
        dist.barrier()
        assert len(rankguard.findings()) == (len(unsynced) == 1)  # That is no local SGD.

    assert drift(program, "no_sync").step == PLANTED + 1


def test_a_checkpoint_loaded_on_one_rank():
    def program(rank):
        saved = copy.deepcopy((model := ddp()).module.state_dict())
        for step in steps_of(model, adam(model)):
            if (step, rank) == (PLANTED, 0):
                model.module.load_state_dict(saved)

    finding = drift(program, "loaded", 3)
    assert (finding.step, finding.culprits) == (PLANTED, (0,))
    assert line_of(program, "load_state_dict") in finding.detail


def test_a_checkpoint_loaded_on_one_rank_before_the_first_step():
    def program(rank):
        model = ddp()
        if rank == 0:
            model.module.load_state_dict(Net(seed=1).state_dict())
        train(model, steps=4)

    assert (finding := drift(program, "loaded")).step == 0
    assert finding.culprits == (0,)


def test_checkpoints_that_differ():
    def program(rank):
        for step in steps_of(model := ddp(), sgd(model)):
            if step == PLANTED:
                model.module.load_state_dict(Net(seed=rank).state_dict())

    drift(program, "all loaded")


def test_an_old_load_or_another_models_is_not_blamed():
    def program(rank):
        model, other = ddp(), Net()
        for step in steps_of(model, sgd(model)):
            if (step, rank) == (PLANTED - 20, 0):
                model.load_state_dict(model.state_dict())
            if (step, rank) == (PLANTED, 0):
                other.load_state_dict(model.module.state_dict())
                for each in model.parameters():
                    each.data.mul_(1.5)

    assert drift(program, "written").step == PLANTED


@pytest.mark.parametrize("back", [False, True], ids=["converted", "and converted back"])
def test_a_model_moved_after_wrapping(back):
    def program(rank):
        model = ddp().double()
        data = batch if back else lambda step: batch(step).double()
        train(model.float() if back else model, steps=8, data=data)
        dist.barrier()
        assert rankguard.findings()  # That is no local SGD, so it is not left for the end.

    assert drift(program, "moved").step == 1


def test_a_model_extended_after_wrapping():
    def program(rank):
        optimizer = sgd(model := ddp())
        for step in steps_of(model, optimizer):
            if step == PLANTED:
                model.module.dropout = nn.Linear(16, 16)
                optimizer.add_param_group({"params": model.module.dropout.parameters()})

    finding = drift(program, "added")
    assert "in 2 of 8 parameters: dropout." in finding.detail
    assert "were equal" not in finding.detail  # They were never seen to be.
    assert PLANTED < finding.step <= STEPS


def test_a_layer_unfrozen_after_wrapping():
    def program(rank):
        (net := Net()).stem.requires_grad_(False)
        for step in steps_of(model := DDP(net), sgd(model)):
            if step == PLANTED:
                net.stem.requires_grad_(True)

    assert "stem.weight, stem.bias had `requires_grad=False`" in drift(program, "unfrozen").detail


@pytest.mark.parametrize("skipped", [1, PLANTED])
def test_a_step_skipped_on_one_rank(skipped):
    def program(rank):
        optimizer = adam(model := ddp())
        for step in range(STEPS):
            optimizer.zero_grad()
            loss_of(model(batch(step))).backward()
            if (step, rank) != (skipped, 1):
                optimizer.step()

    finding = drift(program, "skipped")
    assert (finding.step, finding.culprits) == (skipped + 1, (1,))


def test_an_optimizer_state_reset_on_one_rank():
    def program(rank):
        for step in steps_of(model := ddp(), optimizer := adam(model)):
            if (step, rank) == (PLANTED, 1):
                optimizer.state.clear()

    finding = drift(program, "state", 3)
    assert (finding.step, finding.culprits) == (PLANTED + 1, (1,))


def test_join_with_adam_drifts_from_the_second_epoch():
    def program(rank):
        optimizer = adam(model := ddp())
        for _ in range(2):
            with Join([model]):
                train(model, optimizer, steps=15 + 5 * rank)

    drift(program, "state")


def test_gradients_that_each_rank_changes_after_the_reduction():
    def program(rank):
        for step in steps_of(model := ddp(), sgd(model)):
            if step >= PLANTED:
                nn.utils.clip_grad_norm_(model.parameters(), 0.05 * (1 + rank))

    assert PLANTED < drift(program, "gradients").step <= STEPS


def test_an_embedding_that_renormalizes_the_rows_it_looks_up():
    def program(rank):
        torch.manual_seed(0)
        model = DDP(nn.Sequential(nn.Embedding(500, 8, max_norm=1), Net()))
        train(model, steps=8, data=lambda step: torch.arange(4) + 8 * step + 4 * rank)

    assert "0.weight" in drift(program, "max_norm").detail


@pytest.mark.parametrize("env", PATHS)
@pytest.mark.parametrize(("index", "bit"), [(3, 0), (3, 22), (127, 0), (127, 22)])
@pytest.mark.thinned("env", every=4)
def test_one_flipped_bit_points_at_the_hardware(index, bit, env):
    """The value at 127 is among those that are sampled."""

    def program(rank):
        for step in steps_of(model := ddp(), sgd(model, lr=1e-4)):
            if (step, rank) == (PLANTED, 1):
                flip_a_bit(model.module.body.weight, index, bit)
        assert rankguard.findings()

    finding = drift(program, "memory", 3, env=env)
    assert (finding.culprits, PLANTED <= finding.step <= PLANTED + 12) == ((1,), True)
    assert "in 1 of 6 parameters: body.weight" in finding.detail


def test_a_flipped_bit_is_found_among_more_parameters_than_one_sweep_takes():
    def program(rank):
        torch.manual_seed(0)
        model = DDP(nn.Sequential(*[nn.LayerNorm(8) for _ in range(150)], Net()))
        for step in steps_of(model, sgd(model, lr=1e-6), 64):
            if (step, rank) == (5, 0):
                flip_a_bit(model.module[-1].body.weight, 200, 5)

    assert "out of 306: 150.body.weight in values" in drift(program, "memory").detail


def test_a_flipped_bit_in_a_frozen_bfloat16_weight_in_another_memory_format():
    def program(rank):
        (net := Net()).unused = nn.Conv2d(4, 4, 3).to(torch.bfloat16).requires_grad_(False)
        net.unused.to(memory_format=torch.channels_last)
        for step in steps_of(model := DDP(net), sgd(model)):
            if (step, rank) == (PLANTED, 0):
                net.unused.weight.view(torch.int16)[0, 1, 0, 0] ^= 1

    assert "unused.weight" in drift(program, "memory").detail


def test_rounding_that_grows_into_a_drift():
    def program(rank):
        for step in steps_of(model := ddp(), sgd(model)):
            for each in model.parameters():
                each.data.mul_(1 + rank * (1e-7 if step < PLANTED else 1e-2))

    assert drift(program, "written").step == PLANTED


def test_gradients_averaged_by_hand_with_a_rate_that_differs():
    def program(rank):
        for step in steps_of(model := Net(), optimizer := sgd(model)):
            average_gradients(model)
            optimizer.param_groups[0]["lr"] = 0.05 + 0.01 * rank * (step >= PLANTED)

    finding = drift(program, "rate")
    assert (finding.step, "head.bias by" in finding.detail) == (PLANTED + 1, True)


def test_averaging_by_hand_that_stops():
    def program(rank):
        for step in steps_of(model := Net(), sgd(model)):
            if step < PLANTED:
                average_gradients(model)

    assert drift(program, "unreduced").step == PLANTED + 1


def test_a_layer_left_out_of_the_averaging_by_hand():
    def program(rank):
        for _ in steps_of(model := Net(), sgd(model), 20):
            average_gradients(model.stem), average_gradients(model.body)

    assert "in 2 of 6 parameters: head." in drift(program, "left out").detail


def test_a_head_outside_the_wrapper():
    def program(rank):
        model, head = ddp(), nn.Linear(4, 3)
        optimizer = torch.optim.SGD([*model.parameters(), *head.parameters()], lr=0.05)
        train(lambda x: head(model(x)), optimizer, steps=20)

    assert "param_groups[0]['params'][6] (3x4)" in drift(program, "left out").detail


def test_an_optimizer_that_steps_on_master_copies():
    def program(rank):
        model = ddp()
        masters = [each.detach().clone().requires_grad_() for each in model.parameters()]
        optimizer = torch.optim.SGD(masters, lr=0.05 * (1 + rank))
        for step in range(20):
            model.zero_grad(), loss_of(model(batch(step))).backward()
            for master, each in zip(masters, model.parameters(), strict=True):
                master.grad = each.grad
            optimizer.step()
            for master, each in zip(masters, model.parameters(), strict=True):
                each.data.copy_(master)

    drift(program, "rate")


def test_a_step_with_a_closure_and_an_optimizer_that_calls_its_parent():
    class Mine(torch.optim.SGD):
        def step(self, closure):
            return super().step(closure)

    def program(rank):
        torch.optim.SGD(Net().parameters())  # So that the parent's step has the hooks too.
        optimizer = Mine((model := ddp()).parameters(), lr=0.05)
        for step in range(20):
            optimizer.param_groups[0]["lr"] = 0.05 + 0.01 * rank * (step >= 10)
            optimizer.zero_grad()
            optimizer.step(lambda step=step: loss_of(model(batch(step))).backward())

    assert drift(program, "rate").step == 11


@needs_fsdp
@pytest.mark.parametrize("shard", [fsdp2, fsdp1])
def test_hybrid_sharding_compares_each_shard_with_its_replicas(shard):
    def program(rank):
        for step in steps_of(model := shard(Net(), (2, 2)), optimizer := sgd(model), 30):
            optimizer.param_groups[0]["lr"] = 0.1 if rank >= 2 and step >= 10 else 0.05

    finding = drift(program, "rate", 4)
    assert (finding.step, "ranks 0,2 differ" in finding.detail) == (11, True)
    assert "head" in finding.detail


@needs_fsdp
def test_hybrid_sharding_from_different_seeds():
    def program(rank):
        train(fsdp2(Net(seed=rank), (2, 1)), steps=4)

    assert drift(program, "start").step == 0


@needs_fsdp
def test_a_flipped_bit_under_hybrid_sharding():
    def program(rank):
        for step in steps_of(model := fsdp2(Net(), (2, 1)), sgd(model, lr=1e-4), 30):
            if (step, rank) == (10, 1):
                flip_a_bit(model.body.weight.detach().to_local(), 3, 0)

    drift(program, "memory")


def test_a_tensor_parallel_copy_whose_gradient_differs():
    def program(rank):
        model = tensor_parallel(Net())
        for step in steps_of(model, sgd(model, foreach=False), 30, lambda step: batch(step, 0)):
            if step >= 10:
                model.head.bias.grad.to_local().add_(rank)

    assert "head.bias by" in drift(program, "gradients").detail


class SplitByHand(nn.Module):
    """As in Megatron: the norm is a copy, and the ranks add up the outputs of their parts."""

    def __init__(self, rank):
        super().__init__()
        torch.manual_seed(0)
        self.norm, self.part = nn.LayerNorm(8), nn.Linear(8, 4, bias=False)
        self.part.weight.tensor_model_parallel = True
        self.rank = rank

    def forward(self, x):
        output = self.part(self.norm(x).roll(self.rank, 1))
        dist.all_reduce(total := output.detach().clone())
        return output + (total - output.detach())


def test_megatrons_marks_show_which_parameters_are_copies():
    def program(rank):
        train(SplitByHand(rank), steps=10, data=lambda step: batch(step, 0))

    assert "in 2 of 3 parameters: norm." in drift(program, "left out").detail


def test_megatrons_wrapper(tmp_path):
    """Megatron needs a GPU, so this is a module with its name and its wrapper's attributes."""
    name = "megatron.core.distributed.distributed_data_parallel"
    path = tmp_path.joinpath(*name.split(".")).with_suffix(".py")
    path.parent.mkdir(parents=True)
    path.write_text(
        "class DistributedDataParallel:\n"
        "    def __init__(self, module, group):\n"
        "        self.module, self.dp_cp_group = module, group\n"
    )

    def program(rank):
        sys.path.insert(0, str(tmp_path))
        from megatron.core.distributed.distributed_data_parallel import DistributedDataParallel

        (net := Net()).head.weight.allreduce = False
        wrapper = DistributedDataParallel(net, dist.group.WORLD)
        for step in steps_of(net, optimizer := sgd(net), 30):
            average([p.grad for p in wrapper.module.parameters() if p is not net.head.weight])
            optimizer.param_groups[0]["lr"] = 0.05 + 0.01 * rank * (step >= 10)

    finding = drift(program, "rate")
    assert (finding.step, "in all 5 parameters" in finding.detail) == (11, True)


def test_a_drift_never_raises_and_can_be_ignored():
    def program(rank):
        model = ddp()
        train(model, sgd(model, lr=0.05 * (1 + rank)), steps=8)
        rankguard.flush(), dist.barrier()

    drift(program, "rate", env={"RANKGUARD_ACTION": "raise"})
    ranks = run_job(program, env={"RANKGUARD_IGNORE": "replica_mismatch"})
    assert [(rank.findings, rank.stats.ignored) for rank in ranks] == [([], 1)] * 2
    assert ("agreed" in log_of(ranks), "1 ignored" in log_of(ranks)) == (False, True)


def test_a_logging_handler_that_blocks_on_a_drift_does_not_hold_up_the_program():
    def program(rank):
        handler, done = logging.Handler(), threading.Event()
        handler.emit = lambda record: done.wait()
        logging.getLogger("rankguard").addHandler(handler)
        train(model := ddp(), sgd(model, lr=0.05 * (1 + rank)), steps=8)
        rankguard.flush()
        done.set()

    assert run_job(program, timeout=40)[0].kinds == ["replica_mismatch"]


def test_reading_the_stats_at_each_step_does_not_cost_a_finding_its_cause():
    def program(rank):
        for step in steps_of(model := ddp(), optimizer := adam(model)):
            rankguard.stats()
            if (step, rank) == (PLANTED, 1):
                optimizer.state.clear()

    drift(program, "state")


def test_a_guard_that_is_switched_on_in_the_middle_of_training():
    def program(rank):
        train(model := ddp(), optimizer := sgd(model), steps=5)
        rankguard.enable()
        optimizer.param_groups[0]["lr"] = 0.05 * (1 + rank)
        train(model, optimizer, steps=20)

    drift(program, "rate", unguarded=(0, 1))
