"""A send against its receive: the mistakes, and the correct programs that look like them."""

import contextlib
import os
import signal
import threading

import pytest
import torch
import torch.distributed as dist

import rankguard
from rankguard._checks import evidence
from tests import stand_in
from tests.jobs import RAISE, assert_clean, assert_row, line_of, log_of, report_on, run_job
from tests.test_on_stand_in import on_nccl
from tests.versions import PIPELINES_RUN_ON_GLOO

UNMATCHED = "a send could not be matched with its receive"
stand_in_built = pytest.mark.usefixtures("compiled_stand_in")


def zeros(count, dtype=torch.float32):
    return torch.zeros(count, dtype=dtype)


def pass_on(rank, sent, received, **options):
    if rank == 0:
        dist.send(sent, 1, **options)
    elif rank == 1:
        dist.recv(received, 0, **options)


def run_and_meet(program, size=2, **options):
    """Without the barrier, one rank may leave before the other has noted its last launch."""
    return run_job(lambda rank: (program(rank), dist.barrier())[0], size, **options)


def counts_of(ranks):
    return [(rank.stats.compared.get("sends", 0), rank.stats.not_compared) for rank in ranks]


def findings_of(ranks):
    return [[(finding.kind, finding.severity) for finding in rank.findings] for rank in ranks]


def blocking(rank, sent, received):
    pass_on(rank, sent, received)


def awaited(rank, sent, received):
    (dist.irecv(received, 0) if rank else dist.isend(sent, 1)).wait()


def batched(rank, sent, received):
    op = dist.P2POp(dist.irecv, received, 0) if rank else dist.P2POp(dist.isend, sent, 1)
    for work in dist.batch_isend_irecv([op]):
        work.wait()


def on_the_group(rank, sent, received):
    group = dist.group.WORLD
    (group.recv([received], 0, 0) if rank else group.send([sent], 1, 0)).wait()


@pytest.mark.parametrize("route", [blocking, awaited, batched, on_the_group])
def test_a_receive_of_another_dtype_is_found_by_every_route(route):
    def program(rank):
        route(rank, zeros(4), zeros(4))
        route(rank, zeros(4, torch.bfloat16), zeros(4))
        route(rank, zeros(4), zeros(4))

    ranks = run_and_meet(program)
    assert findings_of(ranks) == [[("dtype_mismatch", "warning")]] * 2
    assert counts_of(ranks) == [(3, {})] * 2
    assert log_of(ranks).count("dtype_mismatch in") == 1


def test_the_message_shows_both_lines_and_the_report_has_the_counts(tmp_path):
    def program(rank):
        pass_on(rank, zeros(4, torch.int32), zeros(4))

    ranks = run_and_meet(program, 3, env={"RANKGUARD_REPORT": str(tmp_path)})
    assert_row(log_of(ranks), "rank 0", "send", "int32", line_of(pass_on, "dist.send"))
    assert_row(log_of(ranks), "rank 1", "recv", "float32", line_of(pass_on, "dist.recv"))
    assert (ranks[2].findings, ranks[0].findings[0].sequence) == ([], None)
    status, report = report_on(tmp_path, "--strict")
    assert (status, report["compared"]) == (1, {"sends": 2})


def test_a_mistake_is_found_in_a_subgroup_and_among_other_tags():
    def program(rank):
        group = dist.new_group([1, 2])
        for tag in range(100) if rank else ():
            tensor = zeros(2, torch.int32 if (rank, tag) == (2, 77) else torch.float32)
            dist.send(tensor, 2, group, tag) if rank == 1 else dist.recv(tensor, 1, group, tag)
        dist.barrier()

    ranks = run_job(program, 3)
    assert [rank.kinds for rank in ranks] == [[], ["dtype_mismatch"], ["dtype_mismatch"]]
    assert counts_of(ranks) == [(0, {}), (100, {}), (100, {})]


@pytest.mark.parametrize("then", [dist.barrier, lambda: None], ids=["goes on", "ends"])
@pytest.mark.parametrize(
    ("received", "kind"), [(zeros(3), "shape_mismatch"), (zeros(4).half(), "dtype_mismatch")]
)
def test_the_sender_tells_of_a_receive_so_small_that_gloo_aborts_its_rank(received, kind, then):
    def program(rank):
        pass_on(rank, zeros(4), zeros(4))
        with contextlib.suppress(RuntimeError):
            pass_on(rank, zeros(4), received)
            then()

    sender, receiver = run_job(program, dying=[1])
    assert (set(*findings_of([sender])), receiver.status) == ({(kind, "error")}, -signal.SIGABRT)
    assert sender.stderr.count(f"{kind} in send") == 1
    assert_row(sender.stderr, "rank 1", "recv", line_of(pass_on, "dist.recv"))


@pytest.mark.parametrize("doubt", [None, "any source", "tag"])
def test_the_report_tells_of_it_if_both_ranks_are_killed_and_their_numbers_are_sure(
    doubt, tmp_path
):
    def program(rank):
        if doubt == "any source":
            dist.recv(zeros(4)) if rank else dist.send(zeros(4), 1)
            pass_on(rank, zeros(1), zeros(1))
        elif doubt == "tag":
            by_tags_out_of_order(rank, tags=(0, 64))
        else:
            pass_on(rank, zeros(4), zeros(1))
        os.kill(os.getpid(), signal.SIGKILL)

    env = {"RANKGUARD_REPORT": str(tmp_path), "TMPDIR": str(tmp_path)}
    run_job(program, env=env, dying=[0, 1])
    found = [(f["kind"], f["ranks"]) for f in report_on(tmp_path)[1]["findings"]]
    assert found == ([] if doubt else [("shape_mismatch", [0, 1])])


@stand_in_built
def test_on_nccl_a_receive_may_not_be_larger_than_its_send():
    def program(rank):
        pass_on(rank, zeros(2), zeros(4))
        stand_in.synchronise()

    assert findings_of(on_nccl(program)) == [[("shape_mismatch", "warning")]] * 2


def into_a_larger_buffer(rank):
    pass_on(rank, zeros(3), zeros(100))


def as_bytes(rank):
    pass_on(rank, zeros(3), zeros(12, torch.uint8))


def of_complex_numbers(rank):
    tensor = zeros(2, torch.complex64)
    dist.recv(tensor, 0) if rank else dist.group.WORLD.send([tensor], 1, 0).wait()


def in_another_shape(rank):
    pass_on(rank, torch.zeros(2, 3), zeros(6))


def with_nothing_in_it(rank):
    pass_on(rank, zeros(0, torch.int64), zeros(0))


def as_objects(rank):
    if rank == 0:
        dist.send_object_list([{"step": 1}, "text"], 1)
    else:
        dist.recv_object_list([None, None], 0)


def in_both_directions(rank):
    tensors = zeros(2, torch.int64), zeros(5)
    works = dist.isend(tensors[rank], 1 - rank), dist.irecv(tensors[1 - rank], 1 - rank)
    for work in works:
        work.wait()


def by_tags_out_of_order(rank, tags=(1, 2)):
    tensors = dict(zip(tags, (zeros(2, torch.int64), zeros(5)), strict=True))
    if rank == 0:
        works = [dist.isend(tensors[tag], 1, tag=tag) for tag in tags]
    else:
        works = [dist.irecv(tensors[tag], 0, tag=tag) for tag in reversed(tags)]
    for work in works:
        work.wait()


@pytest.mark.parametrize(
    "program",
    [
        into_a_larger_buffer,
        as_bytes,
        of_complex_numbers,
        in_another_shape,
        with_nothing_in_it,
        as_objects,
        in_both_directions,
        by_tags_out_of_order,
    ],
)
def test_a_correct_exchange_is_compared_and_silent(program):
    assert_clean(ranks := run_and_meet(program, env=RAISE))
    assert all(compared > 0 and skipped == {} for compared, skipped in counts_of(ranks))


def test_tags_that_share_their_numbers_and_overtake_each_other_are_not_compared():
    def program(rank):
        by_tags_out_of_order(rank, tags=(1, 65))
        pass_on(rank, zeros(1), zeros(1), tag=1)

    assert_clean(ranks := run_and_meet(program, env=RAISE))
    assert counts_of(ranks) == [(1, {UNMATCHED: 2})] * 2


def test_a_receive_from_any_source_leaves_that_tag_uncompared_and_the_others_checked():
    def program(rank):
        if rank == 0:
            dist.recv(zeros(2, torch.int64))
            dist.recv(zeros(5), 1)
            dist.recv(zeros(1), 1, tag=3)
        else:
            dist.send(zeros(2, torch.int64), 0)
            dist.send(zeros(5), 0)
            dist.send(zeros(1), 0, tag=3)

    assert_clean(ranks := run_and_meet(program, env=RAISE))
    assert [(compared, sum(rest.values())) for compared, rest in counts_of(ranks)] == [(1, 2)] * 2


def test_a_sender_keeps_only_so_many_sends_that_no_receive_is_matched_with():
    def program(rank):
        evidence.MOST_WAITING_EVIDENCE = 10
        for tag in range(30):
            dist.send(zeros(1), 0, tag=tag) if rank else dist.recv(zeros(1), tag=tag)
        return rankguard.stats().not_compared, dist.barrier()

    counts, _ = run_job(program)[1].value
    assert counts == {"check still pending": 10, "over the memory budget": 20}


def test_messages_of_one_tag_from_two_threads_are_not_compared():
    def program(rank):
        pass_on(rank, zeros(1), zeros(1))
        arguments = rank, zeros(2, torch.int32), zeros(2)  # Two threads' calls have no order.
        (thread := threading.Thread(target=pass_on, args=arguments)).start()
        thread.join()

    assert_clean(ranks := run_and_meet(program))
    assert counts_of(ranks) == [(1, {UNMATCHED: 1})] * 2


def test_a_message_sent_on_the_backend_itself_does_not_shift_the_others():
    def program(rank):
        backend = dist.group.WORLD._get_backend(torch.device("cpu"))
        first = zeros(2, torch.int64)
        dist.recv(first, 0) if rank else backend.send([first], 1, 0).wait()
        pass_on(rank, zeros(5), zeros(5))

    assert_clean(ranks := run_job(program))
    assert [compared for compared, _ in counts_of(ranks)] == [0, 0]


def test_a_message_that_is_on_its_way_at_a_late_start_does_not_shift_the_others():
    def program(rank):
        work = dist.isend(zeros(2, torch.int64), 1) if rank == 0 else None
        rankguard.enable()
        work.wait() if work else dist.recv(zeros(2, torch.int64), 0)
        pass_on(rank, zeros(5), zeros(5))

    assert_clean(run_job(program, unguarded=(0, 1)))


@pytest.mark.skipif(not PIPELINES_RUN_ON_GLOO, reason="this torch runs no pipeline on gloo")
def test_every_message_of_torchs_pipeline_is_compared():
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    def program(rank):
        stage = PipelineStage(torch.nn.Linear(4, 4), rank, 3, torch.device("cpu"))
        schedule = Schedule1F1B(stage, 4, torch.nn.functional.mse_loss)
        inputs = [torch.rand(8, 4)] if rank == 0 else []
        schedule.step(*inputs, target=torch.rand(8, 4) if rank == 2 else None)

    assert_clean(ranks := run_and_meet(program, 3))
    first, middle, last = counts_of(ranks)
    assert (first[1], middle[1], last[1]) == ({}, {}, {})
    assert middle[0] == first[0] + last[0] >= 16


def test_a_stage_that_sends_what_autocast_gave_it_is_found_in_a_pipeline():
    def program(rank):
        for _ in range(4):
            hidden = torch.rand(2, 4)
            if rank > 0:
                dist.recv(hidden, rank - 1)
            with torch.autocast("cpu", enabled=rank == 1):
                hidden = hidden @ torch.rand(4, 4)
            if rank < 2:
                dist.send(hidden, rank + 1)

    ranks = run_and_meet(program, 3)
    assert [set(rank.kinds) for rank in ranks] == [set(), {"dtype_mismatch"}, {"dtype_mismatch"}]
    assert_row(log_of(ranks), "rank 1", "16 B bfloat16")
