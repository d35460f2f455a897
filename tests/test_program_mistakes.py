"""Misorders that are the program's own doing, and the ordinary code that resembles them."""

import inspect

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import rankguard
from tests import routes
from tests.jobs import RAISE, REPAIR, SETTINGS, assert_clean, needs_fsdp, run_job
from tests.routes import payload
from tests.versions import CAN_KEEP_ORDER


def findings_of(program, size=2, **options):
    return [
        rank.findings
        for rank in run_job(lambda r: (program(r), rankguard.flush())[1], size, **options)
    ]


def summaries(findings):
    return [(finding.kind, finding.severity) for finding in findings]


def here():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno}"


@pytest.mark.parametrize("env", SETTINGS)
@pytest.mark.parametrize(
    "slots",
    [
        lambda: [torch.zeros(4)] * 3,
        lambda: list(torch.zeros(10).unfold(0, 4, 3)),
        lambda: list(torch.zeros(16).as_strided((3, 4), (4, 2))),
        lambda: [(t := torch.zeros(20))[0:8:2], t[1:9:2], t[6:18:3]],
    ],
    ids=["one tensor", "windows", "strided windows", "irregular"],
)
@pytest.mark.thinned("env", every=4)
def test_overlapping_slots_are_an_error_once_data_is_lost(slots, env):
    def program(rank):
        dist.all_gather(slots(), torch.ones(4))
        dist.all_gather(slots(), torch.ones(4) * rank)

    for findings in findings_of(program, 3, env=env):
        assert sorted(summaries(findings)) == [
            ("aliased_output", "error"),
            ("aliased_output", "warning"),
        ]
        assert "empty_like" in findings[0].remedy


def test_the_parts_of_a_coalesced_gather_may_not_share_memory():
    def program(rank):
        output = torch.zeros(2)
        with dist._coalescing_manager():
            for offset in (0, 10):
                dist.all_gather_into_tensor(output, torch.ones(1) * rank + offset)

    assert summaries(findings_of(program)[0]) == [("aliased_output", "error")]


def test_disjoint_views_and_an_input_that_is_its_own_slot_are_fine():
    def program(rank):
        buffer = torch.zeros(24)
        for slots in (
            buffer.view(3, 8)[:, :4],
            buffer.view(8, 3).t(),
            buffer.view(4, 6).chunk(3, dim=1),
            [buffer[0:8:2], buffer[1:9:2], buffer[9:21:3]],
        ):
            dist.all_gather(list(slots), slots[rank].fill_(rank))

    assert_clean(run_job(program, 3, env=RAISE), verified=4)


@pytest.mark.parametrize("env", SETTINGS)
def test_strides_that_the_backend_ignores_name_the_tensor(env):
    def program(rank):
        table = torch.arange(6).view(3, 2)
        dist.scatter(torch.zeros(3, dtype=torch.int64), list(table.t()) if rank == 0 else None)
        dist.all_to_all_single(torch.zeros(4, 2)[:, 0], torch.arange(4.0) + rank + 1)

    # Newer versions of torch reject the strided all-to-all output themselves.
    def tolerant(rank):
        try:
            program(rank)
        except (RuntimeError, ValueError) as error:
            assert "contiguous" in str(error)  # noqa: PT017

    on_root, on_receiver = findings_of(tolerant, env=env)
    scattered, *exchanged = sorted(on_receiver, key=lambda finding: finding.sequence)
    assert "`scatter_list[0]` on rank 0 is not contiguous" in on_root[0].remedy
    assert scattered.kind == "content_mismatch"
    assert "`scatter_list[1]` on rank 0 is not contiguous" in scattered.remedy
    assert ".contiguous()" in scattered.remedy
    assert all("`output` is not contiguous" in finding.remedy for finding in exchanged)


def test_a_strided_output_of_a_scatter_is_named():
    def program(rank):
        dist.scatter(torch.zeros(3, 2)[:, 0], list(torch.rand(2, 3)) if rank == 0 else None)

    [finding] = findings_of(program)[1]
    assert "This rank's `tensor` is not contiguous" in finding.remedy


def test_a_reduce_scatter_names_another_shape_and_a_strided_input():
    def program(rank):
        whole = torch.arange(12.0).view((4, 3) if rank else (6, 2))
        dist.reduce_scatter_tensor(torch.empty_like(whole.chunk(2)[0]), whole)
        whole = torch.arange(12.0).view(4, 3)
        dist.reduce_scatter_tensor(torch.empty(2, 3), whole.t().contiguous().t() if rank else whole)

    shape, strides = findings_of(program)[0]
    assert shape.detail == "rank 1 sent shape 2x3, which this rank reads as 3x2"
    assert "`input` on rank 1 is not contiguous" in strides.remedy


def exchange(mine):
    dist.all_to_all_single(torch.empty_like(mine), mine)


def scatter(mine):
    dist.scatter(torch.empty_like(mine), [mine, mine] if dist.get_rank() == 0 else None)


@pytest.mark.parametrize("env", SETTINGS[:2])
@pytest.mark.parametrize("call", [routes.as_list, routes.flat, exchange, scatter])
def test_ranks_that_disagree_about_dtype_or_shape(call, env):
    def program(rank):
        call(torch.ones(2, 6, dtype=(torch.float64, torch.int64)[rank]))
        call(
            torch.ones(2, 6, dtype=torch.float32) if rank else torch.ones(2, 3, dtype=torch.float64)
        )
        call(torch.arange(12.0).view((2, 6) if rank else (2, 2, 3)))

    findings = findings_of(program, env=env)[1]
    assert summaries(findings) == [
        *[("dtype_mismatch", "error")] * 2,
        ("shape_mismatch", "warning"),
    ]
    assert "rank 0 sent dtype float64, which this rank reads as int64" in findings[0].detail
    assert "x2x3, which this rank reads as" in findings[2].detail


def test_a_slot_larger_than_what_was_sent_is_an_error():
    def program(rank):
        dist.all_to_all_single(torch.zeros(2 + rank), torch.ones(2), [1 + rank, 1], [1, 1])

    assert list(map(summaries, findings_of(program))) == [[], [("shape_mismatch", "error")]]


def test_a_mistake_that_cannot_be_repaired_raises_and_a_warning_never_does():
    def program(rank):
        routes.as_list(torch.ones((2, 3) if rank else (3, 2)))
        with pytest.raises(rankguard.RankGuardError, match="aliased_output"):
            dist.all_gather([torch.zeros(1)] * 2, torch.ones(1) * rank)

    assert len(findings_of(program, env=REPAIR)[0]) == 2


@pytest.mark.parametrize("env", SETTINGS)
@pytest.mark.parametrize("gather", [routes.as_list, routes.objects, routes.objects_to_root])
@pytest.mark.thinned("env", every=3)
def test_calls_reached_in_opposite_orders_show_both_lines(gather, env):
    def labels():
        return gather(payload(0)), here()

    def guesses():
        return gather(payload(1)), here()

    def program(rank):
        return [step()[1] for step in [labels, guesses][:: -1 if rank else 1]]

    rank = run_job(program, env=env)[0]
    assert set(summaries(rank.findings)) == {("crossed_calls", "warning")}
    assert all(line.split("/")[-1] in rank.findings[0].detail for line in rank.value)


def test_a_crossing_is_seen_when_ranks_come_to_it_from_different_branches():
    def labels():
        return routes.flat(payload(0)), here()

    def guesses():
        return routes.flat(payload(1)), here()

    def program(rank):
        if rank == 0:
            return labels()[1], guesses()[1]
        return guesses()[1], labels()[1]

    for rank in run_job(program):
        assert rank.kinds == ["crossed_calls"]
        assert all(line.split("/")[-1] in rank.findings[0].detail for line in rank.value)


def test_a_rotation_of_three_calls_is_a_crossing():
    steps = [
        lambda: routes.flat(payload(0)),
        lambda: routes.flat(payload(1)),
        lambda: routes.flat(payload(2)),
    ]

    def program(rank):
        for step in steps[rank:] + steps[:rank]:
            step()

    assert [f.sequence for f in findings_of(program)[0] if f.kind == "crossed_calls"] == [3]


def test_branches_rotating_roots_and_other_install_paths_are_no_crossing():
    source = "def step(gather):\n    gather()\n    gather()"

    def program(rank):
        exec(compile(source, f"/node{rank}/train.py", "exec"), installed := {})
        mine, slots = payload(rank), routes.empty_slots(payload(rank))
        for root in (0, 1, 2, 0, 1, 2):
            if rank == 0:
                routes.flat(mine)
            else:
                routes.flat(mine)
            if rank == root:
                dist.gather(mine, slots, dst=root), dist.scatter(mine, slots, src=root)
                dist.gather_object(rank, [None] * 3, dst=root)
                dist.scatter_object_list([None], [1, 2, 3], src=root)
            else:
                dist.gather(mine, dst=root), dist.scatter(mine, src=root)
                dist.gather_object(rank, dst=root)
                dist.scatter_object_list([None], None, src=root)
            installed["step"](lambda mine=mine: routes.flat(mine))

    assert findings_of(program, 3) == [[]] * 3


def test_a_rank_that_compiles_is_no_crossing():
    def step(x):
        dist.all_gather_into_tensor(first := routes.empty_flat(x), x, dist.group.WORLD)
        dist.all_gather_into_tensor(second := routes.empty_flat(x), x + 1, dist.group.WORLD)
        return first + second

    def program(rank):
        mine = torch.compile(step, backend="aot_eager") if rank else step
        for _ in range(3):
            mine(payload(rank))

    assert_clean(run_job(program), verified=6)


@pytest.mark.parametrize("env", SETTINGS)
def test_labels_catch_a_loop_whose_order_differs(env):
    long = "a label that is far longer than its field, and differs early on"

    def program(rank):
        for key in ["errors", "tokens"][:: -1 if rank else 1]:
            with rankguard.label("eval"), rankguard.label(key):
                routes.flat(payload(rank))
        with rankguard.label(f"{rank} {long}"):
            dist.reduce_scatter_tensor(torch.zeros(1), torch.arange(2.0))
        with rankguard.label(long):
            routes.flat(payload(rank))

    findings = findings_of(program, env=env)[0]
    assert summaries(findings) == [("label_mismatch", "error")] * 3
    assert findings[0].detail == "this rank has label 'eval/errors'; rank 1 has label 'eval/tokens'"


@needs_fsdp
@pytest.mark.parametrize("divergent", [True, False])
@pytest.mark.parametrize("shard_root", [True, False])
def test_fsdp2_gathers_are_labelled_with_their_module(shard_root, divergent):
    class Branches(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)

        def forward(self, x, go_right):
            return (self.right if go_right else self.left)(x)

    def program(rank):
        model = Branches()
        for module in (model.left, model.right, model)[: 2 + shard_root]:
            fully_shard(module, mesh=DeviceMesh("cpu", [0, 1]))
        model(torch.ones(2), divergent and rank).sum().backward()

    findings = findings_of(program)[0]
    expected = "this rank has FSDP module 'left{0}'; rank 1 has FSDP module 'right{0}'".format
    gathers = 2 if shard_root else 1  # A root keeps its parameters for the backward pass.
    details = [expected("")] * gathers + [expected(" (gradients of weight, bias)")]
    assert [finding.detail for finding in findings] == details * divergent


def test_a_sorted_rank_list_is_reported_with_both_orders():
    def program(rank):
        dist.new_group([0, 2])
        dist.new_group({2, 1})
        dist.new_group(ranks=[2, 0, 1])
        dist.new_group(reversed(range(3)))
        dist.new_subgroups_by_enumeration([[1, 0], [2]])
        if CAN_KEEP_ORDER:
            group = dist.new_group([2, 0, 1], sort_ranks=False)
            assert routes.senders(routes.as_list(payload(rank), group)) == (2, 0, 1)

    first, *others = findings_of(program, 3, env=RAISE)[0]
    assert summaries([first, *others]) == [("group_order", "warning")] * 3
    assert first.detail == "the program asked for [2, 0, 1], but slots come as [0, 1, 2]"
    assert first.site.startswith(__file__)
    assert ("sort_ranks=False" in first.remedy) == CAN_KEEP_ORDER


@pytest.mark.parametrize(
    ("ranks", "on_rank_0"),
    [
        ([3, 1, 0, 2], ["dimension 0 has the order [3, 1, 0, 2], but its group has [0, 1, 2, 3]"]),
        ([[1, 0], [3, 2]], ["dimension 1 has the order [1, 0], but its group has [0, 1]"]),
        ([[[2, 3]], [[0, 1]]], ["dimension 0 has the order [2, 0], but its group has [0, 2]"]),
        ([[0, 2], [1, 3]], []),
        ([2, 1], []),
    ],
)
def test_a_mesh_is_compared_with_its_groups(ranks, on_rank_0):
    findings = findings_of(lambda rank: DeviceMesh("cpu", ranks), 4)[0]
    assert [(f.kind, f.detail) for f in findings] == [
        ("mesh_order", f"mesh {d}") for d in on_rank_0
    ]
