"""The versions, flags and variables that should be the same on all ranks of a job."""

from __future__ import annotations

import os
from typing import Any

import torch

# Only these are ever read. Each changes how ranks talk to each other, and none holds a secret or
# rightly differs between hosts, as the names of network interfaces do.
NCCL_VARIABLES = (
    "NCCL_ALGO",
    "NCCL_BUFFSIZE",
    "NCCL_COLLNET_ENABLE",
    "NCCL_CROSS_NIC",
    "NCCL_CUMEM_ENABLE",
    "NCCL_IB_DISABLE",
    "NCCL_IB_QPS_PER_CONNECTION",
    "NCCL_IB_TIMEOUT",
    "NCCL_MAX_CTAS",
    "NCCL_MAX_NCHANNELS",
    "NCCL_MIN_CTAS",
    "NCCL_MIN_NCHANNELS",
    "NCCL_MNNVL_ENABLE",
    "NCCL_NET",
    "NCCL_NET_GDR_LEVEL",
    "NCCL_NTHREADS",
    "NCCL_NVLS_ENABLE",
    "NCCL_P2P_DISABLE",
    "NCCL_P2P_LEVEL",
    "NCCL_PROTO",
    "NCCL_PXN_DISABLE",
    "NCCL_SHM_DISABLE",
    "TORCH_NCCL_ASYNC_ERROR_HANDLING",
    "TORCH_NCCL_BLOCKING_WAIT",
)
_LONGEST_VALUE = 80

_C: Any = torch._C


def read_environment() -> dict[str, str]:
    """By the name that a user knows. It starts no device, and warns of nothing."""
    matmul = torch.backends.cuda.matmul
    found = {
        "torch": torch.__version__,
        "CUDA": torch.version.cuda or torch.version.hip,
        "NCCL": _nccl_version(),
        "the default dtype": torch.get_default_dtype(),
        **_float32_precisions(),
        "allow_fp16_reduced_precision_reduction": matmul.allow_fp16_reduced_precision_reduction,
        "allow_bf16_reduced_precision_reduction": matmul.allow_bf16_reduced_precision_reduction,
        "use_deterministic_algorithms": torch.are_deterministic_algorithms_enabled(),
        "cudnn.deterministic": torch.backends.cudnn.deterministic,
        "cudnn.benchmark": torch.backends.cudnn.benchmark,
        **{name: os.environ.get(name, "").strip() or None for name in NCCL_VARIABLES},
    }
    return {name: str(value)[:_LONGEST_VALUE] for name, value in found.items() if value is not None}


def _nccl_version() -> str | None:
    if not hasattr(_C, "_nccl_version"):
        return None
    return ".".join(map(str, torch.cuda.nccl.version()))


def _float32_precisions() -> dict[str, object]:
    """Torch has two sets of switches, and the older getters raise once both have been used."""
    if not hasattr(_C, "_get_fp32_precision_getter"):
        matmul, convolution = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
    else:
        matmul, convolution = (
            _C._get_fp32_precision_getter("cuda", op) == "tf32" for op in ("matmul", "conv")
        )
    return {"TF32 for matmul": matmul, "TF32 for cudnn": convolution}
