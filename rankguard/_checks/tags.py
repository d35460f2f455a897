"""A tag is what one sender says about one call. The collector deals them out to the receivers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from rankguard._checks.reduction import reduce_samples
from rankguard._model.call import Pattern
from rankguard._record.meta import TensorMeta
from rankguard._record.plan import Plan
from rankguard._record.samples import sampled_receivers

T = TypeVar("T")

# The group's origin; whether the digests are a device's; the label, the FSDP module and the reduce
# op; each chunk's meta; the strided chunks; and their digests or samples.
Tag = tuple[int | None, bool, str | None, str, str, tuple[Any, ...], tuple[int, ...], bytes]

# A receiver of a dealt call learns the digests for this many neighbours. That names the owner of
# a stray chunk, while its traffic stays linear in the group.
WINDOW = 32


class Tags(NamedTuple):
    """The senders' tags as they concern one receiver, by field, in slot order."""

    origin: int | None  # None if the senders' differ, or if one is unsure of its numbers.
    on_device: bool | None  # Which digest they took. None if they differ.
    labels: tuple[str | None, ...]
    modules: tuple[str, ...]
    metas: tuple[TensorMeta, ...]
    strided: tuple[bool, ...]
    digests: bytes  # Eight bytes for each sender.
    # The rest is about a run of neighbouring receivers, so that a stray chunk can be traced.
    first_receiver: int
    windows: tuple[bytes, ...]  # For a dealt call: each sender's digests for those receivers.
    reduced: tuple[bytes, ...]  # For a reduce-scatter: their samples' values and magnitudes.


def make_tag(plan: Plan, origin: int | None, sent: bytes) -> Tag:
    if "tag" not in plan.derived:
        plain = {meta: tuple(meta) for meta in set(plan.input_metas)}  # Marshal writes each once.
        metas = tuple(map(plain.__getitem__, plan.input_metas))
        plan.derived["tag"] = plan.label, plan.module, plan.reduce_op, metas, plan.strided_inputs
    label, module, reduce_op, metas, strided = plan.derived["tag"]
    return origin, plan.on_device, label, module, reduce_op, metas, strided, sent


def deal(
    pattern: Pattern, number: int, tags: Sequence[Tag], receivers: Iterable[int], world_size: int
) -> Iterator[tuple[Iterable[int], Tags]]:
    """From the senders' tags, in rank order: some of `receivers`, and what they are to be told."""
    origins, on_device, labels, modules, reduce_ops, metas, strided, data = zip(*tags, strict=True)
    common = _agreed(origins), _agreed(on_device), labels, modules

    def chunk(index: int) -> tuple[tuple[Any, ...], tuple[bool, ...]]:
        return tuple([row[index] for row in metas]), tuple([index in row for row in strided])

    if pattern.reduces:
        first = sampled_receivers(number, len(tags), world_size).start
        # Unequal lengths come of unequal metas, which the receivers report first.
        samples = data if len(set(map(len, data))) == 1 else ()
        for reduce_op in set(reduce_ops):
            told = Tags(*common, *chunk(0), b"", first, (), reduce_samples(samples, reduce_op))
            yield [rank for rank in receivers if reduce_ops[rank] == reduce_op], told
    elif pattern.dealt:
        for rank in receivers:
            first = max(min(rank // WINDOW * WINDOW, len(metas[0]) - WINDOW), 0)
            digests = b"".join([row[8 * rank : 8 * rank + 8] for row in data])
            windows = tuple([row[8 * first : 8 * (first + WINDOW)] for row in data])
            yield [rank], Tags(*common, *chunk(rank), digests, first, windows, ())
    else:
        yield receivers, Tags(*common, *chunk(0), b"".join(data), 0, (), ())


def _agreed(values: Sequence[T]) -> T | None:
    return values[0] if values.count(values[0]) == len(values) else None
