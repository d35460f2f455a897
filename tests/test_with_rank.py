"""Gathers that carry their rank."""

import pickle

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

import rankguard
from rankguard import gather_objects_with_rank, gather_with_rank
from rankguard._with_rank.envelope import Envelope, pack, slots_by_rank, unpack
from tests import faults
from tests.jobs import FAULTS, RAISE, assert_clean, run_job
from tests.routes import payload, senders
from tests.versions import CAN_KEEP_ORDER

DTYPES = (torch.bool, torch.bfloat16, torch.float8_e4m3fn, torch.int16, torch.complex128)
VIEWS = (
    lambda t: t,
    lambda t: t[0, 0],
    lambda t: t[:0],
    lambda t: t.t(),
    lambda t: t[1:, 1::2],
    lambda t: t[:1].expand(2, 3, -1),
    lambda t: t.conj(),
)


def sample(number):
    values = torch.arange(15.0).view(3, 5) % (2 + number % 7)
    dtype = DTYPES[number % len(DTYPES)]
    return VIEWS[number % len(VIEWS)]((values * 1j if dtype.is_complex else values).to(dtype))


@pytest.mark.parametrize("unguarded", [(), (0, 1, 2), (1,)])
def test_dtypes_shapes_and_strides_may_all_differ_between_ranks(unguarded):
    def program(rank):
        for first in range(len(DTYPES) * len(VIEWS)):
            mine = sample(first + rank)
            gathered = gather_with_rank(mine)
            assert mine._version == sample(first + rank)._version
            for sender, got in enumerate(gathered):
                wanted = sample(first + sender)
                assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
                assert got.tolist() == wanted.tolist()

    ranks = run_job(program, 3, fault="miswired", unguarded=unguarded, env=RAISE)
    assert ranks[1].kinds == ["order_mismatch"] * 35
    assert ranks[1].stderr.count("order_mismatch [repaired]") == 1


@pytest.mark.parametrize("dst", [None, 0])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_misorder_is_corrected_and_reported_once_without_raising(fault, dst):
    def program(rank):
        gathered = gather_with_rank(payload(rank), dst=dst)
        return gathered and senders(torch.cat(gathered).chunk(4))

    ranks = run_job(program, 4, fault=fault, env=RAISE)
    assert [rank.value for rank in ranks] == [(0, 1, 2, 3)] + [
        (0, 1, 2, 3) if dst is None else None
    ] * 3
    assert [finding.recovered_ranks for finding in ranks[0].findings] == [faults.recovered(4)]


def test_fuzz_does_not_reach_it():
    ranks = run_job(lambda r: tuple(gather_objects_with_rank(r)), 3, env={"RANKGUARD_CHAOS": "1"})
    assert_clean(ranks, verified=1)
    assert ranks[0].value == (0, 1, 2)


@pytest.mark.parametrize("members", [[0, 2, 3], [3, 0, 2]])
def test_subgroups_give_global_ranks_and_non_members_get_none(members):
    options = {} if members == sorted(members) else {"sort_ranks": False}
    if options and not CAN_KEEP_ORDER:
        pytest.skip("this torch always sorts")

    def program(rank):
        group = dist.new_group(members, **options)
        if rank == 1:
            with pytest.warns(UserWarning, match="does not belong"):
                return gather_with_rank(payload(1), group), gather_objects_with_rank(1, group)
        with pytest.raises(ValueError, match="dst=1"):
            gather_with_rank(payload(rank), group, dst=1)
        return gather_objects_with_rank({"from": "x" * rank}, group, dst=3)

    values = [rank.value for rank in run_job(program, 4)]
    assert values[:3] == [None, (None, None), None]
    assert values[3].global_ranks == tuple(members)
    assert values[3] == tuple({"from": "x" * rank} for rank in members)
    assert values[3].by_global_rank[2] == {"from": "xx"}
    assert pickle.loads(pickle.dumps(values[3])).global_ranks == tuple(members)


@pytest.mark.parametrize("duplicated", [True, False])
def test_a_duplicated_or_missing_tag_raises(duplicated):
    def forged(message):
        head = pack(Envelope(0, "float32", (1,))) if duplicated else b""
        return torch.tensor(list(head.ljust(len(message), b"\0")), dtype=torch.uint8)

    def program(rank):
        if rank == 1:
            faults.tamper_with_inputs(forged)
        with pytest.raises(rankguard.RankGuardError, match="tag is missing") as raised:
            gather_with_rank(torch.ones(1))
        return raised.value.finding.recovered_ranks

    assert run_job(program)[0].value == (0, 0 if duplicated else None)


def test_an_input_that_needs_gradients_is_refused():
    def program(rank):
        weight = torch.ones(2, requires_grad=True)
        with pytest.raises(ValueError, match=r"detach\(\).*nn.functional.all_gather"):
            gather_with_rank(weight)
        with pytest.raises(TypeError, match="gather_objects_with_rank"):
            gather_with_rank([1])
        with torch.no_grad():
            return len(gather_with_rank(weight))

    assert run_job(program)[0].value == 2


@given(
    st.integers(0, 50_000_000),
    st.sampled_from(["bool", "float8_e4m3fnuz", "complex128"]),
    st.lists(st.integers(0, 2**40), max_size=12).map(tuple),
    st.binary(max_size=40),
    st.data(),
)
def test_an_envelope_survives_the_trip_and_no_damage_passes(rank, dtype, shape, body, data):
    packed = pack(envelope := Envelope(rank, dtype, shape))
    assert unpack(packed + body) == envelope
    damaged = bytearray(packed + body)
    damaged[data.draw(st.integers(0, 47 + 8 * len(shape)))] ^= data.draw(st.integers(1, 255))
    assert unpack(bytes(damaged)) is None


@given(st.integers(2, 300).flatmap(lambda size: st.permutations(range(size))), st.data())
def test_any_order_is_recovered_and_any_gap_is_refused(ranks, data):
    assert [ranks[slot] for slot in slots_by_rank(ranks)] == sorted(ranks)
    ranks[0] = data.draw(st.sampled_from([None, ranks[1], len(ranks)]))
    assert slots_by_rank(ranks) is None


def test_two_million_ranks_are_recovered():
    size, step = 2_000_003, 1_234_567
    slots = slots_by_rank([slot * step % size for slot in range(size)])
    assert all(slots[rank] * step % size == rank for rank in range(0, size, 997))
