"""Compiles the Triton kernel in a child process first.

For a GPU that its LLVM does not know, Triton ends the process that compiles, with no exception.
The child touches no GPU, and leaves the kernel in Triton's cache for its parent.
"""

from __future__ import annotations

import importlib.util
import json
import os
import resource
import subprocess
import sys

import torch

from rankguard._digests.torch_ops import TILE_WORDS
from rankguard._model.call import Chunks

_LONGEST_SECONDS = 45
_PASSED = "the kernel has compiled"  # A program that ignores SIGCHLD hides the exit status.
_CHILD = f"""
import json, sys
sys.path[:], target = json.loads(sys.argv[1])
from {__name__} import compile_for
compile_for(target)
"""

Target = tuple[str, int | str, int]  # A backend, an architecture and the size of a warp.


def require_that_it_compiles(target: Target | None) -> None:
    """Raises unless a child process has survived it. No target stands for Triton's interpreter."""
    if importlib.util.find_spec("triton") is None:
        raise ModuleNotFoundError("No module named 'triton'")
    if getattr(sys, "frozen", False) or "python" not in os.path.basename(sys.executable or ""):
        raise RuntimeError("Python is embedded, so the kernel cannot be tried in a child process")
    env = {name: value for name, value in os.environ.items() if not name.startswith("RANKGUARD")}
    command = [sys.executable, "-c", _CHILD, json.dumps([list(map(str, sys.path)), target])]
    try:
        child = subprocess.run(
            command,
            env=env | {"RANKGUARD": "0"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_LONGEST_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise RuntimeError(f"it did not compile within {_LONGEST_SECONDS} s") from None
    if _PASSED not in child.stdout:
        last_line = child.stderr.strip().rpartition("\n")[2]
        raise RuntimeError(last_line or f"its trial ended with status {child.returncode}")


def target_of(device: torch.device) -> Target | None:
    if device.type == "cpu":
        return None
    gpu = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return "hip", gpu.gcnArchName.partition(":")[0], gpu.warp_size
    return "cuda", 10 * gpu.major + gpu.minor, 32


def compile_for(target: Target | None) -> None:
    """The child's part."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    from rankguard._digests.triton_kernel import digest, digests_by_triton

    words = torch.zeros(1, dtype=torch.int64)
    if target is None:
        digests_by_triton(Chunks([words], ((1,),), packed=True, even=True))
    else:
        from unittest import mock

        import triton
        from triton.backends.compiler import GPUTarget

        driver = mock.Mock(get_current_target=lambda: GPUTarget(*target), get_current_device=int)
        triton.runtime.driver.set_active(driver)
        digest.warmup(words, 0, 0, 0, 1, 0, WORDS=TILE_WORDS, grid=(1,))
    print(_PASSED)
