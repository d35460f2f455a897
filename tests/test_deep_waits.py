"""Reads and writes before a wait, and the correct programs that look most like them."""

import copy
import gc
import io
import pickle
import threading
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.parallel import DistributedDataParallel

import rankguard
from tests import stand_in
from tests.deep import Cases, arrived, assert_each_finds, assert_none_finds, findings_by_case
from tests.jobs import (
    ACCELERATOR_PATH,
    DEEP,
    PATHS,
    RAISE,
    assert_clean,
    assert_row,
    await_condition,
    line_of,
    log_of,
    repeat,
    run_job,
)
from tests.test_on_stand_in import on_nccl


def data(rank, *shape):
    return torch.rand(shape or 4) + rank


def summing(tensor):
    return arrived(dist.all_reduce(tensor, async_op=True))


def gathering(rank):
    output, mine = torch.zeros(8), data(rank)
    return output, mine, dist.all_gather_into_tensor(output, mine, async_op=True)


def before_the_wait(use, make=lambda rank: data(rank, 2, 2)):
    def case(rank):
        work = summing(tensor := make(rank))
        use(tensor)
        work.wait()

    return case


def pickled(tensor):
    assert type(pickle.loads(pickle.dumps(tensor))) is torch.Tensor


class Marked(torch.Tensor):
    pass


class Doubling(torch.autograd.Function):
    forward = staticmethod(lambda context, tensor: 2 * tensor)


READS = {
    "operator": lambda t: 1 + t,
    "method": lambda t: t.sum(),
    "function": lambda t: torch.nn.functional.softmax(t, 0),
    "item": lambda t: t[0, 0].item(),
    "float": lambda t: float(t[0, 1]),
    "branch": lambda t: bool(t[1, 1]),
    "tolist": lambda t: t.tolist(),
    "repr": repr,
    "format": lambda t: f"{t[0, 0]:.2f}",
    "clone": lambda t: t.detach().clone(),
    "conversion": lambda t: t.to(torch.float64),
    "copy of a view": lambda t: t.T.reshape(-1),
    "data": lambda t: t.data.mean(),
    "list": lambda t: torch.cat([torch.ones(1, 2), t]),
    "keyword": lambda t: torch.add(torch.ones(1), other=t),
    "source of a copy": lambda t: torch.empty(2, 2).copy_(t),
    "source of an assignment": lambda t: torch.empty(3, 2, 2).__setitem__(0, t),
    "index list": lambda t: t[[0]],
    "rows": lambda t: [row.sum() for row in t],
    "equal": lambda t: torch.equal(t, torch.ones(2, 2)),
    "save": lambda t: torch.save(t, io.BytesIO()),
    "pickle": pickled,
    "deepcopy": copy.deepcopy,
    "module": lambda t: torch.nn.Linear(2, 1)(t),
    "op": lambda t: torch.ops.aten.relu.default(t),
    "foreach": lambda t: torch._foreach_norm([t]),
    "with a subclass": lambda t: torch.ones(1).as_subclass(Marked) + t,
    "custom function": Doubling.apply,
    "another collective": lambda t: dist.all_gather([torch.empty(2, 2) for _ in "ab"], t),
    "a thread": lambda t: (thread := threading.Thread(target=t.sum), thread.start(), thread.join()),
}
WRITES = {
    "operator": lambda t: t.__itruediv__(2),
    "method": lambda t: t.mul_(0.5),
    "assignment": lambda t: t.__setitem__(0, 1.0),
    "view": lambda t: t.view(-1)[1:].zero_(),
    "data": lambda t: t.data.div_(2),
    "out": lambda t: torch.mul(torch.ones(2, 2), 2, out=t),
    "inplace": lambda t: torch.nn.functional.relu(t, inplace=True),
    "foreach": lambda t: torch._foreach_div_([t], 2.0),
    "init": torch.nn.init.uniform_,
    "op": lambda t: torch.ops.aten.add_.Scalar(t, 1),
}
NEITHER = {
    "description": lambda t: (t.shape, t.dtype, t.device, len(t), t.stride(), t.nbytes, hash(t)),
    "questions": lambda t: (t.is_contiguous(), torch.numel(t), t.data_ptr(), t.grad, t.type()),
    "views": lambda t: (t.view(-1), t.T, t[0], t[:, None], t.chunk(2), list(t), t.detach(), t.data),
    "no copy needed": lambda t: (t.contiguous(), t.float(), t.cpu(), t.flatten(), t.to("cpu")),
    "its like": lambda t: (torch.zeros_like(t), t.new_ones(3), t.new(2), t.to("meta")),
    "as a model": lambda t: (torch.ones(4).view_as(t), torch.ones(1).int().to(t).type_as(t)),
    "expanded to it": lambda t: (torch.ones(1).expand_as(t), torch.broadcast_tensors(t, t[:1])),
    "reshaped in place": lambda t: t.unsqueeze_(0).squeeze_(0).t_(),
    "nothing of it": lambda t: t[:0].sum(),
    "gradient settings": lambda t: t.requires_grad_().register_hook(print),
    "storage": lambda t: t.untyped_storage().nbytes(),
    "numpy's view": lambda t: t.numpy(),
    "in containers": lambda t: ({t: 1}, t in [t], isinstance(t, torch.Tensor), torch.is_tensor(t)),
    "result type": lambda t: torch.result_type(t, 1),
    "pointed elsewhere": lambda t: (setattr(t, "data", torch.ones(3)), t.sum(), t.add_(1)),
    "a shallow copy": copy.copy,
}

reads = Cases({name: before_the_wait(use) for name, use in READS.items()})
writes = Cases({name: before_the_wait(use) for name, use in WRITES.items()})
correct = Cases({name: before_the_wait(use) for name, use in NEITHER.items()})


@reads
def views_of_views_taken_early(rank):
    output, _, work = gathering(rank)
    theirs = output.view(2, 4).unbind()[1 - rank][1:]
    theirs.sum()
    work.wait()


@reads
def a_list_of_slots(rank):
    work = dist.all_gather(slots := [torch.zeros(4), torch.zeros(4)], data(rank), async_op=True)
    torch.stack(slots)
    work.wait()


@reads
def the_base_that_the_slots_fill(rank):
    table = torch.zeros(2, 4)
    work = dist.all_gather(list(table), data(rank), async_op=True)
    table.mean()
    work.wait()


@reads
def the_handle_is_dropped(rank):
    summing(tensor := data(rank))
    dist.all_reduce(data(rank))
    tensor.sum()


@reads
def a_receive(rank):
    sending, receiving = dist.isend(data(rank), 1 - rank), dist.irecv(got := data(0), 1 - rank)
    got.sum()
    receiving.wait(), sending.wait()


@reads
def a_broadcast_each_way(rank):
    tensors = [data(rank), data(rank)]
    works = [dist.broadcast(tensors[root], root, async_op=True) for root in (0, 1)]
    tensors[1 - rank].sum()
    [work.wait() for work in works]


@reads
def an_all_to_all(rank):
    work = dist.all_to_all_single(output := torch.zeros(4), data(rank), async_op=True)
    output.max()
    work.wait()


@reads
def a_groups_own_method(rank):
    work = dist.group.WORLD.allreduce([tensor := data(rank)])
    tensor.sum()
    work.wait()


@reads
def under_inference_mode(rank):
    with torch.inference_mode():
        work = summing(tensor := data(rank))
        tensor.reshape(2, 2).mean()
        work.wait()


@reads
def under_a_mode_of_the_programs(rank):
    with torch.device("cpu"), torch.autocast("cpu"):
        work = summing(tensor := data(rank))
        tensor @ tensor
        work.wait()


@reads
def an_optimizer_steps_too_early(rank):
    model = torch.nn.Linear(2, 1, bias=False)
    model(data(rank, 2)).backward()
    work = summing(model.weight.grad)
    torch.optim.SGD(model.parameters()).step()
    work.wait()


@reads
def the_call_was_given_a_gradients_data(rank):
    weight = torch.ones(2, requires_grad=True)
    weight.sum().backward()
    work = summing(weight.grad.data)
    torch.optim.SGD([weight]).step()
    work.wait()


@reads
def the_call_was_given_a_detached_loss(rank):
    loss = torch.ones(2, requires_grad=True).sum()
    work = summing(loss.detach())
    loss.item()
    work.wait()


@writes
def a_gradients_data_is_scaled(rank):
    weight = torch.ones(2, requires_grad=True)
    weight.sum().backward()
    work = dist.all_reduce(weight.grad.data, async_op=True)
    weight.grad.data /= 2
    work.wait()


@correct
def the_call_marks_its_tensor_dirty(rank):
    class Starting(torch.autograd.Function):
        @staticmethod
        def forward(context, tensor):
            works.append(summing(tensor))
            context.mark_dirty(tensor)
            return tensor

    works = []
    Starting.apply(torch.ones(2, requires_grad=True) * 2)
    works[0].wait()


@correct
def autograd_still_takes_a_gradient_in_flight_without_a_copy(rank):
    weight, works = torch.ones(2, requires_grad=True), []
    weight.register_hook(
        lambda gradient: works.append(dist.all_reduce(gradient.data, async_op=True))
    )
    time.sleep(0.05 * rank)
    (weight * (rank + 1)).sum().backward()
    works[0].wait()
    assert weight.grad.tolist() == [3, 3]


@correct
def another_of_its_type_is_made(rank):
    work = summing(weight := torch.nn.Parameter(data(rank), requires_grad=False))
    assert type(type(weight)(torch.zeros_like(weight))) is torch.nn.Parameter
    work.wait()


@reads
def a_parameter(rank):
    model = torch.nn.Linear(2, 1, bias=False)
    work = summing(model.weight)
    model(data(rank, 2))
    work.wait()


@writes
def an_input_is_refilled(rank):
    _, mine, work = gathering(rank)
    arrived(work)
    mine.fill_(7)
    work.wait()


@writes
def an_input_is_changed_and_changed_back(rank):
    _, mine, work = gathering(rank)
    arrived(work)
    mine.neg_().neg_()
    work.wait()


@writes
def an_input_is_changed_behind_torchs_back(rank):
    _, mine, work = gathering(rank)
    arrived(work)
    mine.numpy()[2] = 7
    work.wait()


@writes
def an_input_that_is_part_of_a_buffer(rank):
    buffer = data(rank, 2, 4)
    work = dist.all_gather_into_tensor(torch.zeros(8), buffer[0], async_op=True)
    arrived(work)
    buffer.zero_()
    work.wait()


@writes
def an_input_under_inference_mode(rank):
    with torch.inference_mode():
        an_input_is_refilled(rank)


@writes
def a_view_that_was_taken_before_the_call(rank):
    views = [(tensor := data(rank)).view(2, 2)]
    work = summing(tensor)
    views[0] /= 2
    work.wait()


@writes
def a_send_buffer(rank):
    receiving = dist.irecv(data(0), 1 - rank)
    sending = dist.isend(buffer := data(rank), 1 - rank)
    buffer += 1
    sending.wait(), receiving.wait()


@writes
def a_reduce_scatters_input(rank):
    work = dist.reduce_scatter_tensor(torch.zeros(2), whole := data(rank), async_op=True)
    whole.zero_()
    work.wait()


@writes
def another_collectives_output(rank):
    work = summing(tensor := data(rank, 8))
    dist.all_gather_into_tensor(tensor, data(rank))
    work.wait()


def after(complete):
    def case(rank):
        output, mine, work = gathering(rank)
        view = output[4 - 4 * rank :]
        complete(work)
        assert (type(output), type(view)) == (torch.Tensor, torch.Tensor)
        output.sum(), view.mul_(2), mine.zero_()

    return case


def on_a_thread(work):
    (thread := threading.Thread(target=work.wait)).start()
    thread.join()


correct |= {
    "wait": after(lambda work: work.wait()),
    "two waits": after(lambda work: (work.wait(), work.wait())),
    "polling": after(lambda work: await_condition(work.is_completed)),
    "future": after(lambda work: work.get_future().wait()),
    "barrier": after(lambda work: dist.barrier()),
    "async barrier": after(lambda work: dist.barrier(async_op=True).wait()),
    "wait on a thread": after(on_a_thread),
}


@correct
def the_input_is_read(rank):
    _, mine, work = gathering(rank)
    mine.sum(), mine.clone()
    assert type(mine) is torch.Tensor
    work.wait()


@correct
def the_root_reads_what_it_broadcasts(rank):
    work = dist.broadcast(tensor := data(rank), 0, async_op=True)
    rank or tensor.sum()
    work.wait()


@correct
def the_own_slot_of_a_gather_in_place(rank):
    table = data(rank, 2, 4)
    work = dist.all_gather_into_tensor(table.view(-1), table[rank], async_op=True)
    table[rank].sum(), table[[rank]], table.chunk(2)[rank][0, 1:].clone()
    work.wait()


@correct
def the_own_slot_of_a_list(rank):
    slots = [data(rank), data(rank)]
    work = dist.all_gather(slots, slots[rank].clone(), async_op=True)
    slots[rank].sum()
    work.wait()


@correct
def buckets_of_one_buffer_in_a_pipeline(rank):
    buffer, works = torch.empty(4, 8), []
    for index in range(4):
        buffer[index] = data(rank, 8)
        works.append(dist.all_reduce(buffer[index], async_op=True))
    for index, work in enumerate(works):
        work.wait()
        buffer[index] /= 2


@correct
def inputs_of_one_buffer_in_a_pipeline(rank):
    buffer, works = torch.empty(3, 4), []
    for row in buffer:
        row.copy_(data(rank))
        works.append(dist.all_gather_into_tensor(torch.empty(8), row, async_op=True))
    [work.wait() for work in works]


@correct
def two_buffers_in_turn(rank):
    buffers, works = [data(rank), data(rank)], [None, None]
    for step in range(6):
        if works[step % 2] is not None:
            works[step % 2].wait()
        works[step % 2] = summing(buffers[step % 2].copy_(data(rank)))
    [work.wait() for work in works]


@correct
def columns_beside_the_slots(rank):
    table = torch.zeros(4, 3)
    work = dist.all_gather(list(table.unbind(1)[:2]), data(rank), async_op=True)
    table[:, 2].add_(1).sum()
    work.wait()


@correct
def the_input_is_given_other_memory(rank):
    _, mine, work = gathering(rank)
    arrived(work)
    mine.data = torch.ones(4)
    mine.add_(1)
    work.wait()


@correct
def the_input_is_reshaped_in_place(rank):
    _, mine, work = gathering(rank)
    arrived(work)
    mine.unsqueeze_(0)
    work.wait()


@correct
def one_input_for_two_calls(rank):
    _, mine, first = gathering(rank)
    second = dist.broadcast(mine if rank == 0 else data(0), 0, async_op=True)
    first.wait(), second.wait()


@correct
def a_strided_tensor_that_the_backend_copies(rank):
    dist.all_reduce(data(rank, 2, 2).T, async_op=True).wait()
    dist.broadcast(data(rank, 2, 2).T, 0, async_op=True).wait()
    dist.reduce(data(rank), 0, async_op=True).wait()


@correct
def a_callback_scales_the_sum(rank):
    tensor = data(rank)
    summing(tensor).get_future().then(lambda future: tensor.div_(2)).wait()


@correct
def a_reply_shows_that_the_send_is_done(rank):
    if rank == 0:
        sending = dist.isend(buffer := data(0), 1)
        dist.recv(data(0), 1)
        buffer.zero_()
        sending.wait()
    else:
        dist.recv(data(0), 0)
        dist.send(data(0), 0)


@correct
def a_batch_of_messages(rank):
    got = data(0)
    batch = [dist.P2POp(dist.isend, data(rank), 1 - rank), dist.P2POp(dist.irecv, got, 1 - rank)]
    [work.wait() for work in dist.batch_isend_irecv(batch)]
    got.sum()


@correct
def a_coalescing_manager(rank):
    tensors = [data(rank), data(rank)]
    with dist._coalescing_manager(async_ops=True) as manager:
        [dist.all_reduce(tensor) for tensor in tensors]
    manager.wait()
    sum(tensors)


@correct
def functional_collectives(rank):
    (funcol.all_reduce(data(rank), "sum", dist.group.WORLD) + 1).tolist()
    (funcol.all_gather_tensor(data(rank), 0, dist.group.WORLD) + 1).tolist()


@correct
def calls_that_cpp_waits_for(rank):
    dist._broadcast_coalesced(dist.group.WORLD, [tensor := data(rank)], 1024)
    assert type(tensor) is torch.Tensor
    DistributedDataParallel(torch.nn.Linear(4, 1))(tensor).backward()


@correct
def a_parameter_is_made_of_it(rank):
    work = summing(tensor := data(rank))
    assert type(torch.nn.Parameter(tensor)) is torch.nn.Parameter
    work.wait()


@correct
def gradients_are_reduced_by_hooks(rank):
    model, works = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)), []
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda p: works.append(summing(p.grad)))
    model(data(rank)).backward()
    [work.wait() for work in works]
    torch.optim.AdamW(model.parameters(), foreach=True).step()


@correct
def it_passes_through_a_custom_function(rank):
    class Launching(torch.autograd.Function):
        @staticmethod
        def forward(context, tensor):
            works.append(summing(total := tensor.clone()))
            return total

        backward = staticmethod(lambda context, gradient: gradient)

    works, mine = [], data(rank).requires_grad_()
    total = Launching.apply(mine)
    works[0].wait()
    total.sum().backward()


@correct
def a_sparse_sum(rank):
    dist.all_reduce(torch.eye(2).to_sparse(), async_op=True).wait()


@correct
def the_output_is_freed(rank):
    _, mine, work = gathering(rank)
    work.get_future().wait()
    mine.untyped_storage().resize_(0)
    work.wait()


def test_each_way_to_read_early_is_found():
    assert_each_finds("read_before_wait", findings_by_case(reads))


def test_each_way_to_write_early_is_found():
    assert_each_finds("write_before_wait", findings_by_case(writes))


def test_on_the_accelerator_path_a_changed_input_is_found_by_its_digest():
    cases = {case.__name__: case for case in [an_input_is_changed_behind_torchs_back]}
    assert_each_finds("write_before_wait", findings_by_case(cases, env=ACCELERATOR_PATH))


@pytest.mark.parametrize("env", [*PATHS, pytest.param(RAISE, id="raise", marks=repeat)])
def test_correct_programs_that_look_like_them_have_no_finding(env):
    assert_none_finds(findings_by_case(correct, env=env))


def only_the_last_is_waited_for(rank):
    outputs, _, works = zip(*(gathering(rank) for _ in range(2)), strict=True)
    works[-1].wait()
    total = outputs[0] + outputs[1]
    works[0].wait()
    return total.shape


def test_the_finding_is_at_the_reading_line_and_shows_the_calls():
    for rank in (ranks := run_job(only_the_last_is_waited_for, env=DEEP | RAISE)):
        [finding] = rank.findings
        assert (finding.kind, finding.severity) == ("read_before_wait", "warning")
        assert finding.site.endswith(line_of(only_the_last_is_waited_for, "total ="))
    assert_row(log_of(ranks), line_of(gathering, "async_op"), "dist.all_gather_into_tensor(")


def test_a_changed_input_is_reported_at_its_call():
    [finding] = run_job(an_input_is_refilled, env=DEEP)[0].findings
    assert finding.site.endswith(line_of(gathering, "async_op"))
    assert "changed the input" in finding.detail


def test_without_deep_mode_no_class_changes_and_nothing_is_found():
    def program(rank):
        work = summing(tensor := data(rank))
        return type(tensor) is torch.Tensor, tensor.sum().dim(), work.wait()

    assert_clean(ranks := run_job(program))
    assert ranks[0].value[0]
    assert not run_job(program, env=DEEP)[0].value[0]


@pytest.mark.parametrize("end", [rankguard.disable, lambda: rankguard.enable(deep=False)])
def test_switching_off_takes_the_wires_and_hooks_off(end):
    def hooks():
        owners = torch.nn.Parameter, torch._dynamo.eval_frame
        return [{name: id(value) for name, value in vars(owner).items()} for owner in owners]

    def program(rank):
        before = hooks()
        rankguard.enable(deep=True)
        work = summing(tensor := data(rank))
        states = [(type(tensor) is torch.Tensor, hooks() == before)]
        end()
        work.wait()
        return [*states, (type(tensor) is torch.Tensor, hooks() == before)]

    assert run_job(program)[0].value == [(False, False), (True, True)]


@pytest.mark.parametrize("launch", ["outside", "inside"])
def test_compiled_code_never_meets_the_wire(launch):
    def program(rank):
        def finish(tensor, work):
            work = work or dist.all_reduce(tensor, async_op=True)
            shape = torch.ones_like(tensor)
            work.wait()
            return tensor * shape

        compiled = torch.compile(finish, backend="aot_eager")
        for _ in range(3):
            tensor = torch.ones(4)
            total = compiled(tensor, summing(tensor) if launch == "outside" else None)
        counters = torch._dynamo.utils.counters
        return type(total), total.tolist(), dict(counters["frames"]), dict(counters["stats"])

    assert_clean(deep := run_job(program, env=DEEP))
    assert deep[0].value == run_job(program)[0].value


def test_a_wired_tensor_raises_torchs_own_errors():
    def program(rank):
        work, messages = summing(tensor := data(rank)), []
        for misuse in (lambda: tensor + "a", lambda: tensor.view(3), lambda: tensor.nothing):
            with pytest.raises((TypeError, RuntimeError, AttributeError)) as caught:
                misuse()
            messages.append(repr(caught.value))
        work.wait()
        return messages

    assert run_job(program, env=DEEP)[0].value == run_job(program)[0].value


def test_no_tensor_outlives_its_wait_and_few_outlive_a_dropped_handle():
    def program(rank):
        gc.disable()
        awaited, forgotten = [], []
        for _ in range(50):
            work = dist.all_reduce(tensor := data(rank), async_op=True)
            awaited.append(StorageWeakRef(tensor.view(2, 2).untyped_storage()))
            work.wait()
            dist.all_reduce(tensor := data(rank), async_op=True)
            forgotten.append(StorageWeakRef(tensor.untyped_storage()))
        del work, tensor
        for _ in range(4):  # Gloo's threads each keep their last call.
            dist.all_reduce(data(rank))
        return [sum(not storage.expired() for storage in kept) for kept in (awaited, forgotten)]

    assert_clean(ranks := run_job(program, env=DEEP))
    assert ranks[0].value == [0, 16]


on_a_stream = Cases(only_the_last_is_waited_for=only_the_last_is_waited_for)


@on_a_stream
def a_later_synchronous_call(rank):
    work = dist.all_reduce(tensor := data(rank), async_op=True)
    dist.all_reduce(data(rank))
    tensor.sum()
    work.wait()


@on_a_stream
def a_chain_of_calls(rank):
    shard = torch.zeros(2)
    first = dist.reduce_scatter_tensor(shard, whole := data(rank), async_op=True)
    dist.all_gather_into_tensor(whole, shard, async_op=True).wait()
    whole.sum()
    first.wait()


@on_a_stream
def a_later_functional_call(rank):
    work = dist.all_reduce(tensor := data(rank), async_op=True)
    funcol.all_reduce(data(rank), "max", dist.group.WORLD).wait()
    tensor.sum()
    work.wait()


@pytest.mark.usefixtures("compiled_stand_in")
def test_on_nccl_a_later_wait_on_the_group_covers_the_earlier_calls():
    assert_none_finds(findings_by_case(on_a_stream, run=on_nccl))


@pytest.mark.usefixtures("compiled_stand_in")
def test_on_nccl_a_wait_on_another_group_does_not():
    def program(rank):
        other = dist.new_group()
        work = dist.all_reduce(tensor := data(rank), async_op=True)
        dist.all_reduce(data(rank), group=other)
        tensor.sum()
        work.wait()
        stand_in.synchronise()

    assert [rank.kinds for rank in on_nccl(program, env=DEEP)] == [["read_before_wait"]] * 2
