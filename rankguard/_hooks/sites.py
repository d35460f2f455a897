"""Reads a call's site off the stack."""

from __future__ import annotations

import os
import sys
import sysconfig
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

import xxhash

from rankguard._base.cache import BoundedCache
from rankguard._hooks.backward import backward_caller, callers
from rankguard._hooks.purposes import purpose_of
from rankguard._hooks.stacks import is_decorators, short_stack
from rankguard._model.site import (
    SIGNATURE_LEVELS,
    STANDARD_LIBRARY,
    UNKNOWN_SITE,
    Site,
    is_installed,
    line_of,
)

_C10D = "torch.distributed.distributed_c10d"
_DISPATCH = ("rankguard", "torch._ops", "torch._library")
_FUNCTIONAL = ("torch._ops", "torch.distributed._functional_collectives")
_WAIT_IN_CPP = (
    ("torch.distributed.utils", "_verify_param_shape_across_processes"),
    ("torch.distributed.tensor._collective_utils", "shard_dim_alltoall"),
)
_CHECKPOINTING = ("torch.distributed.checkpoint", "megatron.core.dist_checkpointing")
# These gather for themselves, and put the pieces back together by position.
_OWNERS = {
    "torch.distributed.fsdp": "FSDP",
    "torch.distributed._composable": "FSDP",
    "torch.distributed.tensor": "DTensor",
    "torch.distributed._tensor": "DTensor",
    "torch.distributed._shard": "ShardedTensor",
    "torch.distributed._state_dict_utils": "checkpointing",
    "torch.distributed.checkpoint": "checkpointing",
    "torch.distributed.optim": "ZeroRedundancyOptimizer",
    "torch.distributed.pipelining": "pipelining",
    "torch.distributed.algorithms": "DDP",
    "torch.distributed.utils": "DDP",
    "torch.nn.parallel": "DDP",
    "apex": "Apex",
    "colossalai": "Colossal-AI",
    "deepspeed": "DeepSpeed",
    "fairscale": "FairScale",
    "megatron": "Megatron",
    "torchrec": "TorchRec",
}
# These only hand a call on.
_PLUMBING = ("torch", "rankguard", "wrapt", "typing_extensions", "deepspeed.comm")
_ROOTED_HELPERS = ("gather_object", "scatter_object_list")
_BLOCKING = ("send", "recv", "monitored_barrier")
_BACKWARD = (
    ("torch.autograd.graph", "_engine_run_backward"),
    ("torch.autograd", "backward"),
    ("torch.autograd", "grad"),
)
_DDP_STEP = ("torch.nn.parallel", "torch.distributed.algorithms.ddp_comm_hooks")
_DIFFERENTIABLE = {
    ("torch._library.autograd", "forward"),
    ("torch._functorch._aot_autograd.runtime_wrappers", "forward"),
    ("torch.distributed._functional_collectives", "all_gather_tensor_autograd"),
    ("torch.distributed._functional_collectives", "all_gather_single_autograd"),
}
_LAUNCHERS = sysconfig.get_path("scripts") + os.sep
_CACHE_SIZE = 4096
_MOST_CACHED_FRAMES = 1 << 17
_MOST_CALLERS = 32  # Of the program's line. Recursion could otherwise make a site very large.

# The code objects are kept so that their ids stay theirs.
_cache = BoundedCache[tuple[Site, list[CodeType]]](_MOST_CACHED_FRAMES)
_is_programs = BoundedCache[bool](_CACHE_SIZE)  # By module and file.


def find_site(start: FrameType | None = None) -> Site:
    """The caller's site. To `start` above our own frames saves time, and changes nothing."""
    key: list[int] = []
    starts = [start or sys._getframe(1)]
    if callers and (caller := backward_caller()) is not None:
        starts.append(caller.frame)
    frame: FrameType | None
    for frame in starts:
        while frame is not None:
            key += id(frame.f_code), frame.f_lasti
            frame = frame.f_back
    cached = _cache.get(tuple(key))
    if cached is None:
        frames = [frame for start in starts for frame in frames_from(start)]
        weight = max(len(frames), _MOST_CACHED_FRAMES // _CACHE_SIZE)
        cached = read_site(frames), [frame.f_code for frame in frames]
        _cache.keep(tuple(key), cached, weight)
    return cached[0]


def caller_argument(name: str) -> Any:
    """An argument of the `torch.distributed` function that made this call, which old ops lack."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_within(module_of(frame), _DISPATCH):
        frame = frame.f_back
    return frame.f_locals.get(name) if frame is not None and module_of(frame) == _C10D else None


def frames_from(frame: FrameType | None) -> list[FrameType]:
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames


def program_frames() -> list[FrameType]:
    """This thread's frames, innermost first, without torch's, ours and the standard library's."""
    frames = []
    for frame in frames_from(sys._getframe(1).f_back):
        source = module_of(frame), frame.f_code.co_filename
        if (is_programs := _is_programs.get(source)) is None:
            is_programs = not (_is_plumbing(frame) or is_within(source[0], ("torch",)))
            _is_programs.keep(source, is_programs)
        if is_programs:
            frames.append(frame)
    return frames


def is_called_from(module: str) -> bool:
    return any(module_of(frame) == module for frame in frames_from(sys._getframe()))


def read_site(frames: list[FrameType]) -> Site:
    """`frames` are one thread's, innermost first."""
    callers = [frame for frame in frames if not _is_plumbing(frame)]
    outside_torch = [frame for frame in callers if not is_within(module_of(frame), ("torch",))]
    own = [frame for frame in outside_torch if not is_installed(frame.f_code.co_filename)]
    telling = [frame for frame in callers if not is_decorators(frame)] or callers
    shown = [frame for frame in telling if frame is telling[0] or frame in outside_torch]
    site = next(iter(own or [frame for frame in shown if frame in outside_torch] or shown), None)
    maker = next(iter(callers), None)
    beneath = frames[: frames.index(maker)] if maker else frames
    functions = {(module_of(frame), frame.f_code.co_name) for frame in beneath}
    entries = (
        (module_of(f), f.f_code.co_name) for f in frames if not is_within(module_of(f), _DISPATCH)
    )
    caller = next(entries, ("", ""))
    of_torch = frames[: frames.index(outside_torch[0])] if outside_torch else frames
    site_at = outside_torch.index(site) if site in outside_torch else 0
    depths = _depths(outside_torch, own or outside_torch)
    return Site(
        where=line_of(site) if site else UNKNOWN_SITE.where,
        via=line_of(shown[0]) if shown and shown[0] is not site else None,
        stack=tuple(map(line_of, outside_torch[: site_at + 1 + _MOST_CALLERS])),
        short_stack=short_stack(shown, site) if site else (),
        signature=_signature(outside_torch, depths),
        depths=depths,
        owner=(_owner(maker) or _owner(shown[0])) if maker else None,
        in_checkpoint=any(is_within(module_of(frame), _CHECKPOINTING) for frame in frames),
        in_rooted_helper=any((_C10D, name) in functions for name in _ROOTED_HELPERS),
        compiled=any(map(_is_generated, beneath)),
        differentiable=not functions.isdisjoint(_DIFFERENTIABLE),
        returns_handle=caller[0] == _C10D,
        functional=any(is_within(module, _FUNCTIONAL) for module, _ in functions)
        or any(map(_is_generated, beneath)),
        waits_in_cpp=caller in _WAIT_IN_CPP,
        blocks=any((_C10D, name) in functions for name in _BLOCKING),
        by_ddp=caller in _BACKWARD or bool(maker and is_within(module_of(maker), _DDP_STEP)),
        in_forward=any(frame.f_code.co_name == "_call_impl" for frame in frames)
        and not any(module == "torch.nn.modules._functions" for module, _ in functions),
        in_destructor=any(frame.f_code.co_name == "__del__" for frame in frames),
        shadows=any(module_of(frame) == "torch.distributed.algorithms.join" for frame in frames),
        purpose=purpose_of([(module_of(frame), frame.f_code.co_name) for frame in of_torch]),
    )


def _depths(frames: list[FrameType], own: list[FrameType]) -> tuple[int, ...]:
    """A signature's levels end at each of the program's innermost frames, and then at the last."""
    ends = [frames.index(frame) + 1 for frame in own[: SIGNATURE_LEVELS - 1]]
    return *ends, *[len(frames)] * (SIGNATURE_LEVELS - len(ends))


def _signature(frames: list[FrameType], ends: tuple[int, ...]) -> bytes:
    lines = [(os.path.basename(frame.f_code.co_filename), frame.f_lineno) for frame in frames]
    parts = [[_name_of(frame.f_code) for frame in frames[-1:]], *(lines[:end] for end in ends)]
    return b"".join(xxhash.xxh32_digest(ascii(part).encode()) for part in parts)


def _name_of(code: CodeType) -> object:
    """A thread's target and a callback may both be lambdas."""
    return code.co_firstlineno if code.co_name == "<lambda>" else code.co_name


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


@lru_cache(maxsize=4096)
def is_within(module: str, packages: tuple[str, ...]) -> bool:
    return any(module == package or module.startswith(package + ".") for package in packages)


def _owner(frame: FrameType) -> str | None:
    module = module_of(frame)
    return next((name for package, name in _OWNERS.items() if is_within(module, (package,))), None)


def _is_generated(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith("<eval_with_key>") or is_within(
        module_of(frame), ("torch._inductor", "torch.fx")
    )


def _is_plumbing(frame: FrameType) -> bool:
    module, path = module_of(frame), frame.f_code.co_filename
    if is_within(module, _PLUMBING):
        return not (module.startswith("torch.") and _owner(frame))
    if _is_generated(frame):
        return True
    launcher = path.startswith(_LAUNCHERS) and not path.endswith(".py")
    return not is_installed(path) and (launcher or path.startswith((STANDARD_LIBRARY, "<frozen")))
