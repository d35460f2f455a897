"""The Triton digest without a GPU: run in Triton's interpreter, and compiled for real GPUs."""

import importlib.util
import sys
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rankguard._digests import device, triton_trial
from rankguard._digests.torch_ops import BLOCK_BYTES, TILE_BYTES, digests_by_torch_ops
from rankguard._model.call import Chunks
from tests import routes
from tests.counting import INTERPRETING, counting
from tests.interpreters import ROOT
from tests.jobs import ACCELERATOR_PATH, assert_clean, log_of, run_command, run_job
from tests.routes import payload
from tests.test_digests import flat_output, lengths, listed, noise

HAS_TRITON = importlib.util.find_spec("triton") is not None
compiling = pytest.mark.skipif(INTERPRETING or not HAS_TRITON, reason="it needs LIBRARIES=1")
interpreted = pytest.mark.skipif(not INTERPRETING, reason="it runs in Triton's interpreter")


def by_triton(chunks):
    digester = device.digester_for(torch.device("cpu"))
    assert digester.__name__ == "digests_by_triton"
    return digester(chunks)


@compiling
def test_the_kernel_passes_these_tests_and_the_digests_own_in_the_interpreter():
    command = sys.executable, "-m", "pytest", "-q", __file__, "tests/test_digests.py"
    result = run_command(*command, env={"TRITON_INTERPRET": "1"}, cwd=ROOT, timeout=900)
    assert result.returncode == 0, result.stdout


@interpreted
@given(st.lists(lengths, min_size=1, max_size=5), st.integers(0, 7), st.booleans(), st.booleans())
def test_both_ways_give_the_same_bits(sizes, offset, packed, is_bool):
    data = noise(offset + sum(sizes))[offset:]
    data = data.view(torch.bool) if is_bool else data
    chunks = Chunks([data] if packed else data.split(sizes), [(n,) for n in sizes], packed)
    assert torch.equal(by_triton(chunks), digests_by_torch_ops(chunks))


@interpreted
def test_they_agree_where_each_program_takes_several_tiles_of_several_blocks():
    [chunks] = flat_output(noise(BLOCK_BYTES + TILE_BYTES + 6)[1:], 1)
    assert torch.equal(by_triton(chunks), digests_by_torch_ops(chunks))


@interpreted
@given(lengths, st.integers(1, 5), st.integers(0, 7))
def test_a_flat_output_takes_one_kernel_which_reads_each_byte_once(length, count, offset):
    [chunks] = flat_output(noise(offset + count * length)[offset:], count)
    by_triton(chunks)
    with counting() as counts:
        by_triton(chunks)
    assert (counts.kernels, counts.bytes_read) == (["zeros", "digest"], count * length)
    assert (counts.largest_result, counts.unaligned) == (8 * count, 0)


@interpreted
def test_a_list_takes_one_kernel_and_one_upload_of_its_addresses():
    by_triton(*(parts := listed(noise(5), noise(0), noise(2 * TILE_BYTES))))
    with counting() as counts:
        by_triton(*parts)
    assert counts.kernels == ["_to_copy", "digest"]


def fails_its_self_test():
    from rankguard._digests import triton_kernel

    right = triton_kernel.digests_by_triton
    triton_kernel.digests_by_triton = lambda chunks: right(chunks) + (not chunks.even)


def is_missing():
    sys.modules["rankguard._digests.triton_kernel"] = None


@pytest.mark.parametrize(
    "spoil", [is_missing, pytest.param(fails_its_self_test, marks=interpreted)]
)
def test_a_rank_whose_triton_is_unfit_says_so_once_and_still_agrees_with_the_others(spoil):
    def program(rank):
        device.digester_for.cache_clear()
        if rank == 1:
            spoil()
        routes.flat(payload(rank))
        routes.as_list(payload(rank))
        return device.digester_for(torch.device("cpu")).__name__

    def env(rank):
        return ACCELERATOR_PATH | {"TRITON_INTERPRET": str(int(INTERPRETING or rank))}

    assert_clean(ranks := run_job(program, env=env), verified=2)
    assert [rank.value == "digests_by_triton" for rank in ranks] == [INTERPRETING, False]
    assert log_of(ranks).count("slower without Triton") == 1


@compiling
@pytest.mark.parametrize("gpu", [("cuda", 80, 32), ("cuda", 90, 32), ("hip", "gfx942", 64)])
def test_all_launches_share_one_compiled_kernel(gpu, tmp_path):
    if gpu[0] == "hip":
        pytest.importorskip("triton", "3.6", "an older Triton may need ROCm's own linker")

    def program(rank):
        import triton
        from triton.backends.compiler import GPUTarget

        from rankguard._digests import triton_kernel

        # Triton chooses and compiles a kernel as for a launch, on a driver that has no GPU.
        driver = mock.Mock(get_current_target=lambda: GPUTarget(*gpu), get_current_device=int)
        triton.runtime.driver.set_active(driver)
        kernel, compiled = triton_kernel.digest, []

        class Compiling:
            def __getitem__(self, grid):
                return lambda *args, **kw: compiled.append(kernel.warmup(*args, grid=grid, **kw))

        triton_kernel.digest = Compiling()
        data = torch.empty(3 << 30, dtype=torch.uint8)  # Never touched, so never resident.
        for flat in (data, data[:0], data[:1], data[1:4], data[:64].view(torch.bool)):
            for parts in (flat_output(flat, 1), listed(flat), listed(flat, flat[1:])):
                triton_kernel.digests_by_triton(*parts)
        return (
            len(compiled),
            len(set(map(id, compiled))),
            compiled[0].asm.keys() & {"cubin", "hsaco"},
        )

    [rank] = run_job(program, 1, env={"TRITON_CACHE_DIR": str(tmp_path)}, timeout=120)
    assert rank.value == (15, 1, {"cubin" if gpu[0] == "cuda" else "hsaco"})


@compiling
def test_the_trial_passes_for_a_known_gpu_and_survives_one_that_llvm_does_not_know(
    monkeypatch, tmp_path
):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    triton_trial.require_that_it_compiles(("cuda", 90, 32))
    assert list(tmp_path.rglob("digest.cubin"))
    with pytest.raises(RuntimeError):
        triton_trial.require_that_it_compiles(("cuda", 990, 32))
