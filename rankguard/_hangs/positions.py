"""This rank's position, and how positions and explanations travel."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

from rankguard._exchange.messages import decode, encode
from rankguard._hangs.group import WatchedGroup
from rankguard._hangs.program import Program
from rankguard._model.description import (
    Description,
    DeviceWait,
    Launched,
    Position,
    Threads,
    decode_description,
)
from rankguard._model.ending import ending_from

# Of a large group, only this many members list it in their answers.
_LISTERS = 8


def own_position(state: str, members: Iterable[WatchedGroup], program: Program) -> Position:
    calls = program.last_calls()
    position = Position(
        state, calls, threads=program.threads(calls), partings=(partings := dict[str, str]())
    )
    program.identify(position)
    paired, listed, on_device, earlier = {}, {}, [], []
    posted: list[tuple[str, int]] = []
    joined: set[tuple[str, int]] = set()
    for member in members:
        trace, group = member.trace, member.state.group
        if trace.last_calls is None:
            continue
        # The counts are read after the calls, so that they are never the older.
        position.counts |= {trace.key: trace.begun, **trace.messages}
        paired[trace.key], listed[trace.key] = (
            max(trace.paired, member.pairing.reported),
            group.global_ranks,
        )
        if parting := member.pairing.partings.describe(before=trace.paired + 1):
            partings[trace.key] = parting
        if member.state.on_device:
            on_device.append(trace.key)
            position.has_one_queue &= member.state.rules.on_stream
            posted += [(p.channel, number) for p in list(trace.posted) for number in p.numbers]
            joined.update((trace.key, number) for number in list(trace.joined))
        receives = [Launched(place.numbers[0], place.call) for place in trace.posted_receives()]
        earlier += [old for old in receives if not any(c[:2] == old[:2] for c in calls)]
        first = member.first_open  # A host or another thread may have run far ahead of it.
        if first and not any(c.number <= first[0] and c.call.key == trace.key for c in calls):
            earlier.append(first)
    queues = {(c.thread, c.stream) for c in calls if c.call.key in on_device}
    position.has_one_queue &= position.threads.is_single and len(queues) <= 1
    calls = [*earlier, *(_as_blocking_if(joined, launched) for launched in calls)]
    return dataclasses.replace(
        position, calls=calls, paired=paired, members=listed, on_device=on_device, posted=posted
    )


def _as_blocking_if(joined: set[tuple[str, int]], launched: Launched) -> Launched:
    number, call = launched[:2]
    if call.is_message or (call.key, number) not in joined:
        return launched
    return launched._replace(call=call._replace(blocking=True))


def encode_position(position: Position, rank: int, is_brief: bool = False) -> bytes:
    """A brief one leaves out the calls that have been paired, but for the last."""
    calls = position.calls
    if is_brief:
        paired = position.paired
        calls = [c for c in calls[:-1] if c.number > paired.get(c.call.channel(rank), c.number)]
        calls += position.calls[-1:]
    listed = {
        key: tuple(ranks)
        for key, ranks in position.members.items()
        if not is_brief and rank in ranks[:: max(len(ranks) // _LISTERS, 1)]
    }
    plain = {
        "calls": [
            (number, _text_of(call), thread, stream) for number, call, thread, stream in calls
        ],
        "threads": tuple(position.threads),
        "members": listed,
        "device": position.device and _device_as_plain(position.device),
        "ending": position.ending and tuple(position.ending),
    }
    return encode(vars(position) | plain)


def decode_position(data: bytes) -> Position:
    fields: dict[str, Any] = decode(data)
    calls: Sequence[Any] = fields["calls"]
    fields["calls"] = [Launched(n, decode_description(text), *rest) for n, text, *rest in calls]
    fields["threads"] = Threads(*fields["threads"])
    fields["ending"] = ending_from(fields["ending"])
    if fields["device"] is not None:
        number, text, *rest = fields["device"]
        fields["device"] = DeviceWait(Launched(number, decode_description(text)), *rest)
    return Position(**fields)


def _device_as_plain(wait: DeviceWait) -> tuple[Any, ...]:
    return wait.launched.number, _text_of(wait.launched.call), *wait[1:]


@lru_cache(maxsize=256)  # Marshal writes one object once.
def _text_of(call: Description) -> bytes:
    return call.encode()
