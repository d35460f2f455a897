"""The ways in which the ranks' calls of one number can differ, and the words for each."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from rankguard._base.teams import minority_of
from rankguard._base.text import printable
from rankguard._model.call import ALL_PATTERNS, ALL_REDUCE, BROADCAST
from rankguard._model.description import CallsByRank, Description
from rankguard._model.finding import Problem, Severity
from rankguard._record.meta import squeezed
from rankguard._report.advice import ddp_advice
from rankguard._report.call_table import call_rows, call_text, rank_list

BYTES = {"uint8", "int8"}  # A program that passes one of these means to reinterpret the data.
_SAME_ORDER = "Every rank must make the same collectives in the same order."
_AFTER_AN_EXCEPTION = (
    "Mend that exception. A collective in an `except`, a `finally` or an exit handler meets"
    " whatever call the other ranks are in, and keeps the failed rank from showing its traceback."
)


class Mismatch(NamedTuple):
    kind: str
    severity: Severity
    what: str  # How the calls differ.
    remedy: str
    blocks: bool = False  # The call may never complete.

    @property
    def cannot_complete(self) -> bool:
        return self in (_PATTERN, _ROOT)

    @property
    def ends_pairing(self) -> bool:
        """Whether later calls are likely to differ only because of this one."""
        return self.blocks and self.kind == "call_mismatch"


_PATTERN = Mismatch(
    "call_mismatch",
    "error",
    "are different collectives, so the job cannot go on",
    f"{_SAME_ORDER} Some rank took another branch or ran a loop once more: decide that on one"
    " rank, and broadcast the decision.",
    blocks=True,
)
_BARRIER_AS_SUM = Mismatch(
    "call_mismatch",
    "warning",
    "are a barrier and a sum of one float, which NCCL runs as one call",
    "The ranks in the barrier add nothing to the sum. If that is not meant, some rank took another"
    " branch or ran a loop once more.",
)
_ROOT = Mismatch(
    "call_mismatch",
    "error",
    "have different roots",
    "Give the same `src` or `dst` on every rank. It is a global rank.",
    blocks=True,
)
_SIZE = Mismatch(
    "call_mismatch",
    "error",
    "differ in size",
    f"{_SAME_ORDER} If these lines are not meant to meet, some rank skipped or added a call. If"
    " they are, pad to one size, or exchange the sizes first.",
    blocks=True,
)
_REDUCE_OP = Mismatch(
    "call_mismatch", "error", "have different reduce ops", "Give the same `op` on every rank."
)
_DTYPE = Mismatch(
    "dtype_mismatch",
    "error",
    "have different dtypes, so each rank misreads the others' bytes",
    "Convert to one dtype on all ranks before the call, as in `x.to(torch.float32)`.",
)
OTHER_CALLS = Mismatch(
    "call_mismatch",
    "error",
    "come from different lines, and have different dtypes",
    f"{_SAME_ORDER} Some rank took another branch or left a loop early, so that different calls"
    " met. If these lines are meant to meet, give them one dtype.",
)
_SHAPE = Mismatch(
    "shape_mismatch",
    "warning",
    "have one size but different shapes",
    "The elements are read in another layout. Use one shape on all ranks.",
)
_LABEL = Mismatch(
    "label_mismatch",
    "error",
    "have different labels",
    "The program's ranks make these calls in different orders. Give them one order: loop over"
    " `sorted(keys)`, with the same keys on every rank.",
)
_MODULE = Mismatch(
    "label_mismatch",
    "error",
    "belong to different FSDP modules or parameters",
    "Every rank must run the same sharded modules in the same order, and give gradients to the"
    " same parameters.",
)


def compare_calls(calls: Iterable[Description], has_stopped: bool = False) -> Mismatch | None:
    """The gravest way in which `calls` differ, if no correct program's would.

    What the tags of a completed call will show is left to them, unless the job `has_stopped`.
    """
    known = [call for call in calls if call.pattern]

    def differ(field: Callable[[Description], object], unknown: object = None) -> bool:
        return len({field(call) for call in known} - {unknown}) > 1

    if len(known) < 2:
        return None
    if differ(lambda call: call.pattern):
        return _BARRIER_AS_SUM if all(map(_is_sum_of_one_float, known)) else _PATTERN
    if differ(lambda call: call.root):
        return _ROOT
    pattern = ALL_PATTERNS[known[0].pattern]
    is_empty = all(call.nbytes == 0 for call in known)  # Then nothing can be misread.
    has_dtypes = differ(lambda call: call.dtype, "") and not is_empty
    # The root of a call is often in a branch of its own, and the other ranks hardly ever.
    are_apart = not pattern.rooted and differ(lambda c: "" if c.label is None else c.stack, "")
    dtype = OTHER_CALLS if are_apart else _DTYPE
    if has_stopped or not known[0].sizes_are_tagged:
        if differ(lambda call: call.nbytes):
            is_one_count = not differ(lambda c: c.shape if c.elements is None else c.elements)
            return dtype._replace(blocks=True) if has_dtypes and is_one_count else _SIZE
        if _uneven_split(known):
            return _SIZE
    if differ(lambda call: call.reduce_op, "") and not is_empty:
        return _REDUCE_OP
    if has_dtypes and are_apart and not pattern.dealt:
        return OTHER_CALLS
    if pattern.has_slots:
        return None
    if has_dtypes and pattern is not BROADCAST:
        return _DTYPE
    if differ(lambda call: call.label):
        return _LABEL
    # A rank may stand in for FSDP with calls of its own, so a missing name is no mismatch.
    if differ(lambda call: call.module, ""):
        return _MODULE
    if pattern is BROADCAST:  # It only copies bytes, and a program may mean to reinterpret them.
        typed = differ(lambda call: "" if call.dtype in BYTES else call.dtype, "")
        return _DTYPE._replace(severity="warning") if typed and not is_empty else None
    return _SHAPE if differ(lambda call: _layout(call.shape)) else None


def mismatch_problem(
    mismatch: Mismatch, calls: CallsByRank, absent: Sequence[int] = (), parting: str = ""
) -> Problem:
    """`absent` are the members that are not known to have made the call."""
    lines = [f"the ranks' calls {mismatch.what}:", *call_rows(calls, absent)]
    if mismatch is _SIZE and (split := _uneven_split(calls)):
        sender, receiver, sent, expected = split
        lines.append(
            f"rank {calls[sender][0]} sends {sent:,} bytes to rank {calls[receiver][0]},"
            f" which expects {expected:,}"
        )
    remedy = mismatch.remedy
    if mismatch.ends_pairing:
        if parting:
            lines.append(parting)
        own = [call.lines for call in calls if not call.by_ddp]
        remedy = "".join(ddp_advice(calls, own)) or remedy
    teams: dict[object, list[int]] = defaultdict(list)
    for call, ranks in calls.items():
        teams[call_text(call, with_shape=True)] += ranks
    # The ranks that have not been heard could turn the majority.
    culprits = minority_of(teams.values())
    if len(culprits) + len(absent) >= max(map(len, teams.values())):
        culprits = ()
    # Many programs are inside a handler on all ranks, as after an import that failed.
    failing = {call: ranks for call, ranks in calls.items() if call.handling}
    if failing and len(failing) < len(calls) and mismatch.kind == "call_mismatch":
        culprits = tuple(sorted(rank for ranks in failing.values() for rank in ranks))
        call, ranks = next(iter(failing.items()))
        lines.append(f"{rank_list(ranks)} had an exception first: {printable(call.handling)}")
        remedy = _AFTER_AN_EXCEPTION
    return Problem(mismatch.kind, mismatch.severity, "\n".join(lines), remedy, culprits=culprits)


def act_of_explaining(channel: str, number: int) -> str:
    """For the election of the process that logs why a call does not complete."""
    return f"explain/{channel}/{number}"


def _layout(shape: str) -> tuple[str, ...] | None:
    """None for a shape that is flat, since that is how any other may be passed."""
    sizes = squeezed(shape)
    return sizes if len(sizes) > 1 and "0" not in sizes else None


def _is_sum_of_one_float(call: Description) -> bool:
    is_sum = call.pattern == ALL_REDUCE.name and call.reduce_op in ("SUM", "")
    return call.runs_as_sum or (is_sum and (call.elements, call.dtype) == (1, "float32"))


def _uneven_split(calls: Iterable[Description]) -> tuple[Description, Description, int, int] | None:
    """An all-to-all's sender and receiver that disagree, and the bytes that each has in mind."""
    splits: Mapping[Description, tuple[int, Sequence[int], Sequence[int]]] = {
        call: call.splits for call in calls if call.splits
    }
    for sender, receiver in itertools.permutations(splits, 2):
        (source, sent, _), (target, _, expected) = splits[sender], splits[receiver]
        if sent[target] != expected[source]:
            return sender, receiver, sent[target], expected[source]
    return None
