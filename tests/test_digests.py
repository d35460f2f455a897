"""The digests' properties. `test_triton.py` runs these again, on the Triton kernel."""

import warnings
from array import array
from types import SimpleNamespace

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from rankguard._digests import torch_ops
from rankguard._digests.device import device_digests
from rankguard._digests.host import host_digests
from rankguard._digests.pinned import PinnedRing
from rankguard._digests.torch_ops import BLOCK_BYTES, TILE_BYTES, TILE_WORDS, digests_by_torch_ops
from rankguard._model.call import Chunks, Unreadable
from tests.counting import counting
from tests.test_verifier import listed

DTYPES = st.sampled_from([torch.float64, torch.float32, torch.bfloat16, torch.int8])


def flat_output(flat, count):
    return [Chunks([flat], ((flat.numel() // count,),) * count, packed=True, even=True)]


def noise(length, seed=0):
    return torch.randint(256, (length,), generator=torch.Generator().manual_seed(seed)).byte()


def on_device(parts):
    return device_digests(parts).tolist()


def on_host(parts):
    return array("Q", host_digests(parts)).tolist()


both_digests = pytest.mark.parametrize("digests", [on_host, on_device])


@st.composite
def vectors(draw):
    """Mostly zeros and small numbers: the hard case for a cheap digest."""
    numbers = st.sampled_from([0, 0, 0, 1, -1, 2, -2, 4, 64]) | st.integers(-100, 100)
    return torch.tensor(draw(st.lists(numbers, min_size=2, max_size=70))).to(draw(DTYPES))


def assert_told_apart(digests, before, after):
    assume(not torch.equal(before.view(torch.uint8), after.view(torch.uint8)))
    first, second, again = digests(listed(before, after, before.clone()))
    assert first != second
    assert first == again


@both_digests
@given(vectors(), st.data())
def test_a_digest_tells_swapped_elements_and_blocks_apart(digests, before, data):
    width = data.draw(st.integers(1, len(before) // 2))
    left = data.draw(st.integers(0, len(before) - 2 * width))
    right = data.draw(st.integers(left + width, len(before) - width))
    after = before.clone()
    after[left : left + width] = before[right : right + width]
    after[right : right + width] = before[left : left + width]
    assert_told_apart(digests, before, after)


@both_digests
@given(vectors(), st.data())
def test_a_digest_tells_sign_flips_apart(digests, before, data):
    after = before.clone()
    after[list(data.draw(st.sets(st.integers(0, len(before) - 1), min_size=1)))] *= -1
    assert_told_apart(digests, before, after)


@both_digests
@given(st.integers(1, 5000), DTYPES, st.integers(-8, 8), st.integers(-8, 8))
def test_a_digest_tells_constant_fills_apart(digests, length, dtype, first, second):
    assert_told_apart(digests, *(torch.full((length,), n, dtype=dtype) for n in (first, second)))


@both_digests
def test_a_digest_covers_every_block_of_a_large_chunk(digests):
    before = torch.zeros(3, 1 << 20, dtype=torch.int64)
    before[0, 5] = 1
    variants = before, before.roll(1, 0), before.roll(2, 0), before.t().contiguous().t()
    found = digests(listed(*variants))
    assert (len(set(found[:3])), found[3]) == (3, found[0])


@both_digests
@given(st.integers(1, 5), st.integers(0, 9), st.integers(1, 4), DTYPES, st.integers(0, 3))
def test_a_digest_does_not_depend_on_layout(digests, count, rows, columns, dtype, offset):
    flat = torch.arange(offset + count * rows * columns).to(dtype)[offset:]
    slots = flat.view(count, rows, columns)
    alone = [digests(listed(slot.clone()))[0] for slot in slots]
    assert digests([Chunks([flat], [(rows, columns)] * count, packed=True, even=True)]) == alone
    assert digests([Chunks([flat], [(rows, columns)] * count, packed=True)]) == alone
    assert digests(listed(*(slot.t().contiguous().t() for slot in slots))) == alone


@both_digests
@given(st.integers(1, 40), st.integers(1, 40))
def test_a_digest_tells_runs_of_zeros_apart(digests, first, more):
    short, long = digests(
        listed(*(torch.zeros(n, dtype=torch.uint8) for n in (first, first + more)))
    )
    assert short != long


@both_digests
def test_a_digest_tells_the_rows_of_a_hadamard_matrix_apart(digests):
    """Their sign patterns defeat polynomial hashes modulo a power of two."""
    matrix = torch.ones(1, 1)
    for _ in range(12):
        matrix = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), matrix)
    rows = matrix[63::64].contiguous()
    assert len(set(digests(flat_output(torch.cat([rows, -rows]), 128)))) == 128


def by_the_definition(data):
    total = len(data)
    for tile, start in enumerate(range(0, len(data), TILE_BYTES)):
        words = array("i", (piece := data[start : start + TILE_BYTES]) + bytes(-len(piece) % 4))
        weight = 1
        for index in (tile % TILE_WORDS, TILE_WORDS + tile // TILE_WORDS):
            weight *= 2 * torch_ops.mix(index) + 1
        total += weight * sum(word * (torch_ops.mix(at) - 2**31) for at, word in enumerate(words))
    return (total + 2**63) % 2**64 - 2**63


lengths = st.integers(0, 13) | st.builds(
    lambda tiles, more: tiles * TILE_BYTES + more, st.integers(1, 3), st.integers(-5, 5)
)


@given(lengths, st.integers(1, 4), st.integers(0, 7))
def test_the_device_digest_is_as_defined_at_any_length_and_address(length, count, misalignment):
    # Its offset in its storage is zero, so only its address shows that it is unaligned.
    memory = bytearray(noise(misalignment + count * length + 1).tolist())
    flat = torch.frombuffer(memory, dtype=torch.uint8, offset=misalignment)[:-1]
    expected = [by_the_definition(bytes(row.tolist())) for row in flat.view(count, length)]
    with counting() as counts:
        assert on_device(flat_output(flat, count)) == expected
    assert counts.unaligned == 0
    assert on_device(listed(*flat.view(count, length))) == expected


def test_no_key_is_zero_and_none_repeats():
    keys, weights = torch_ops.keys_and_weights(torch.device("cpu"))
    assert (keys.unique().count_nonzero(), len(weights.unique())) == (TILE_WORDS, TILE_WORDS)


@both_digests
@given(lengths, st.integers(0, 3))
def test_any_true_byte_is_as_good_as_another(digests, length, offset):
    raw = (noise(length + offset) * (noise(length + offset, 1) % 2))[offset:]
    assert digests(listed(raw.view(torch.bool))) == digests(listed(raw != 0))


@both_digests
@pytest.mark.parametrize("dtype", [torch.qint8, torch.quint8, torch.qint32])
def test_a_quantized_tensor_is_digested_as_its_integers(digests, dtype):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tensor = torch.quantize_per_tensor(torch.arange(30.0).view(6, 5), 0.5, 0, dtype)
    for view in (tensor, tensor[1:], tensor.t()):
        assert digests(listed(view)) == digests(listed(view.int_repr()))


def test_memory_that_has_been_freed_is_neither_read_nor_allocated_again():
    (tensor := torch.ones(100)).untyped_storage().resize_(0)
    with pytest.raises(Unreadable):
        on_device(listed(tensor))
    assert tensor.untyped_storage().nbytes() == 0


@pytest.mark.parametrize("layout", ["aligned", "odd", "strided"])
def test_the_torch_ops_make_no_temporary_that_grows_with_the_payload(layout):
    def largest(length):
        data = torch.ones(2 * length + 2, dtype=torch.uint8)
        views = {"aligned": data[:length], "odd": data[1 : length + 2], "strided": data[::2]}
        with counting() as counts:
            digests_by_torch_ops(*listed(views[layout]))
        return counts.largest_result

    assert largest(2 * BLOCK_BYTES) == largest(5 * BLOCK_BYTES) <= 2 * BLOCK_BYTES


def test_a_flat_output_takes_as_many_launches_at_any_group_size():
    def launches(size):
        parts = flat_output(torch.rand(size * 64), size)
        device_digests(parts)
        with counting() as counts:
            device_digests(parts)
        return counts.launches

    assert 0 < launches(2) == launches(64) <= 6


def test_pinned_memory_that_the_device_may_still_write_is_not_given_out_again():
    ring, user, quarter = PinnedRing(is_pinned=False), SimpleNamespace(is_done=False), 1 << 17
    ring.add_user(user)
    addresses = [ring.take(quarter).data_ptr() for _ in range(4)]
    with pytest.raises(Unreadable):
        ring.take(1)
    user.is_done = True
    assert (len(set(addresses)), ring.take(1).data_ptr()) == (4, addresses[0])
