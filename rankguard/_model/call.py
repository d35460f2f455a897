"""The one model of a collective: who sends which tensor to whom, and which slot should hold it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple

from rankguard._model import reasons
from rankguard._model.site import UNKNOWN_SITE, Site

if TYPE_CHECKING:
    import torch

Shape = tuple[int, ...]
Span = tuple[int, int]

TAGS_TOLD_APART = 64  # A program may use a new tag for each message, so tags share their numbers.


@dataclass(frozen=True, eq=False)
class Pattern:
    name: str
    family: str = ""  # For `RANKGUARD_OPS`. Only a pattern with slots has one.
    rooted: bool = False
    dealt: bool = False  # A sender has a different chunk for each receiver.
    reduces: bool = False

    @property
    def has_slots(self) -> bool:
        return bool(self.family)


ALL_GATHER = Pattern("all_gather", "gather")
GATHER = Pattern("gather", "gather", rooted=True)
SCATTER = Pattern("scatter", "scatter", rooted=True, dealt=True)
ALL_TO_ALL = Pattern("all_to_all", "all_to_all", dealt=True)
REDUCE_SCATTER = Pattern("reduce_scatter", "reduce_scatter", reduces=True)
PATTERNS = {p.name: p for p in (ALL_GATHER, GATHER, SCATTER, ALL_TO_ALL, REDUCE_SCATTER)}

# These are paired across ranks, and their data is not read.
ALL_REDUCE, SPARSE_ALL_REDUCE = Pattern("all_reduce"), Pattern("sparse all_reduce")
BROADCAST, REDUCE = Pattern("broadcast", rooted=True), Pattern("reduce", rooted=True)
BARRIER, MONITORED_BARRIER = Pattern("barrier"), Pattern("monitored_barrier")
_PAIRED = ALL_REDUCE, SPARSE_ALL_REDUCE, BROADCAST, REDUCE, BARRIER, MONITORED_BARRIER
# A message's root is its other end.
SEND, RECEIVE = Pattern("send", rooted=True), Pattern("recv", rooted=True)
ALL_PATTERNS = PATTERNS | {p.name: p for p in (*_PAIRED, SEND, RECEIVE)}
PAIRED_OPS = {"all_reduce_coalesced", *(pattern.name for pattern in _PAIRED)}


class Route(NamedTuple):
    """Who sends to whom."""

    pattern: Pattern
    root: int = 0

    def sends(self, rank: int) -> bool:
        return self.pattern is not SCATTER or rank == self.root

    def senders(self, rank: int, size: int) -> range:
        """The ranks that `rank` hears from, in slot order."""
        if self.pattern is SCATTER:
            return range(self.root, self.root + 1)
        return range(0 if self.pattern is GATHER and rank != self.root else size)


class Op(NamedTuple):
    """A collective, and its arguments, by the names that a program uses."""

    name: str
    pattern: Pattern
    input_name: str = "input"
    output_name: str = "output"
    may_reshape: bool = False  # A rank may shape its output unlike its own input.
    ends_in_wait: bool = False  # Gloo writes the output only when the program waits.


@dataclass(frozen=True)
class Group:
    name: str
    rank: int
    global_ranks: tuple[int, ...]

    @cached_property
    def size(self) -> int:
        return len(self.global_ranks)

    def describe(self, rank: int, suffix: str = "") -> str:
        """Name a group rank, with its global rank where the two differ."""
        global_rank = self.global_ranks[rank]
        note = "" if global_rank == rank else f" (global rank {global_rank})"
        return f"rank {rank}{suffix}{note}"


@dataclass(slots=True)
class Chunks:
    """One tensor for each peer: a list, or one contiguous tensor that holds them back to back."""

    tensors: Sequence[torch.Tensor]
    shapes: tuple[Shape, ...]
    packed: bool = False
    even: bool = False  # Known, without looking, to have one shape.

    def views(self) -> Sequence[torch.Tensor]:
        if not self.packed:
            return self.tensors
        pieces = self.tensors[0].detach().view(-1).split(list(map(math.prod, self.shapes)))
        return [piece.view(shape) for piece, shape in zip(pieces, self.shapes, strict=True)]

    def sizes_in_bytes(self) -> list[int]:
        if not self.packed:
            return [tensor.nbytes for tensor in self.tensors]
        width = self.tensors[0].itemsize
        if self.even:
            return [math.prod(self.shapes[0]) * width] * len(self.shapes)
        return [math.prod(shape) * width for shape in self.shapes]

    def addresses(self) -> list[int]:
        if not self.packed:
            return [tensor.data_ptr() for tensor in self.tensors]
        return list(accumulate(self.sizes_in_bytes()[:-1], initial=self.tensors[0].data_ptr()))

    def detached(self) -> Chunks:
        """The same memory, safe from a later `t_()` or `.data =` on the program's tensors."""
        return Chunks([t.detach() for t in self.tensors], self.shapes, self.packed, self.even)


# A coalesced call has several parts; any other has one, or none on a rank that does not take part.
Parts = Sequence[Chunks]
# A call's outputs and inputs, from the size of its group and whether its backend ignores strides.
# It may raise if torch would.
LayOut = Callable[[int, bool], tuple[Parts, Parts]]


@dataclass(slots=True)
class Call:
    op: Op
    route: Route
    process_group: Any
    device: torch.device
    device_type: str  # Reading it off the device costs a microsecond each time.
    blocking: bool  # The caller waits straight away.
    site: Site = UNKNOWN_SITE
    thread: int = 0  # The program's. On a GPU, a thread of torch's makes the calls of `backward()`.
    label: str | None = ""  # None if the thread that makes the call cannot know it.
    context: str = ""  # The program's log context.
    handling: str = ""  # In words, the exception that its thread is handling, if there is one.
    reduce_op: str = ""
    tag: int = 0  # A message's.
    is_unsure: bool = False  # A message whose number may not be that of its other end.
    parts: int = 1  # The tensors of a coalesced call with slots.
    outputs: Parts = ()
    # The rest is only for a call whose tensors or backend are on a device, behind the host.
    on_device: bool = False
    deferred: str | None = None  # Why the backend only takes note of it, to run it later.
    stream: int = 0  # A hash of the stream from which it is launched.


def tensors_of(parts: Parts) -> Sequence[torch.Tensor]:
    return parts[0].tensors if len(parts) == 1 else [t for chunks in parts for t in chunks.tensors]


def inputs_of(tensors: LayOut | Sequence[torch.Tensor], size: int) -> Sequence[torch.Tensor]:
    """From the layout of a call with slots, or from the tensors of any other call."""
    return tensors_of(tensors(size, False)[1]) if callable(tensors) else tensors


def span_of(tensor: torch.Tensor) -> Span:
    """The addresses from a tensor's first byte to just past its last."""
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.element_size()


def require_memory(parts: Parts) -> None:
    """Raise unless every tensor's storage is still there. Reading a freed one would segfault."""
    for tensor in tensors_of(parts):
        storage = tensor.untyped_storage()
        if tensor.numel() and span_of(tensor)[1] > storage.data_ptr() + storage.nbytes():
            raise Unreadable(reasons.OUTPUT_GONE)


class Unreadable(Exception):
    """A call's tensors cannot be read. The call is counted as unverified, with `reason`."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason
